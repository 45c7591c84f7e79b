"""Products with weight matrices."""

from archc.ir.op import Traits
from archc.ir.types import Type
from archc.ir.value import Value


@Traits(
    per_token=True, traced=True, matrix="weight", multiplies=("x",), rounds_like={"x": "weight"}, sums_products=True
)
def linear(x: Value, weight: Value) -> Type:
    """x [inputs] by weight [outputs, inputs], or x [groups, inputs] by weight [groups, outputs, inputs]."""
    assert x.shape == (*weight.shape[:-2], weight.shape[-1]), "`x` must be the weight's [inputs] or [groups, inputs]"
    assert not weight.type.lead and len(weight.shape) in (2, 3), "`weight` must be a weight with two or three axes"
    return x.type.shaped(*weight.shape[:-1])


@Traits(per_token=True, matrix="weight", multiplies=("x",))
def adapted_linear(
    x: Value, weight: Value, right: Value, left: Value, sizes: tuple[int, ...], ranks: tuple[int, ...]
) -> Type:
    """`linear` plus an adapter's branches, as one node. Only the CPU has a kernel for it.

    The outputs are runs of these `sizes`, and each run adds B A x with factors of its own rank, which may be 0. `right`
    [sum of the ranks, inputs] has each A in turn, and `left` [highest rank, outputs] has each B transposed.
    """
    assert right.shape == (sum(ranks), *x.shape) and left.shape == (max(ranks), sum(sizes)), f"the ranks are {ranks}"
    return linear.infer(x, weight)  # type: ignore[return-value]


@Traits(per_token=True)
def reorder(x: Value, order: Value) -> Type:
    """x [..., inputs] with its last axis in the `order` [..., inputs], a weight, that a matrix's columns are in."""
    assert x.shape == order.shape, "the two must have one shape"
    return x.type
