"""What tensor-parallel ranks do together. These have no forms: the host or TensorRT runs them, always in float32.

Every rank must make its collectives in the same order, so each takes the one before it as `after`, which it does not
read.
"""

from archc.ir.op import Op
from archc.ir.types import Type
from archc.ir.value import Value


@Op
def all_reduce(x: Value, after: Value | None = None) -> Type:
    """The sum of every rank's x. All ranks get the same bits."""
    assert x.type.dtype == "float32"
    return x.type


@Op
def all_gather(x: Value, ranks: int, after: Value | None = None) -> Type:
    """Every rank's x, flattened, as [ranks, size]."""
    assert x.type.dtype == "float32"
    return x.type.shaped(ranks, x.type.size)


COLLECTIVE_OPS = (all_reduce, all_gather)
