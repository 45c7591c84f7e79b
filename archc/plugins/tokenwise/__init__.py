"""Runs of the primitives in `archc.ir.ops` as one node, and the operators that fetch a token's operands."""

from dataclasses import replace
from typing import Any

from archc.ir import ops
from archc.ir.op import Op, Traits
from archc.ir.types import Type
from archc.ir.value import Value

PRIMITIVES = [op for op in vars(ops).values() if isinstance(op, Op)]
for _primitive in PRIMITIVES:
    _primitive.package = __name__  # this plugin's modules hold their forms too


@Traits(per_token=True, traced=True)
def tokenwise(operands: tuple[Value, ...], body: Any) -> tuple[Type, ...]:
    """`body` is a graph of primitives with a placeholder for each operand, and a tuple of results."""
    return tuple(node.meta["type"] for node in body.output_node().args[0])


@Traits(per_token=True, matrix="table")
def embed(ids: Value, table: Value) -> Type:
    """A row of a weight [rows, width] for each of a token's ids. An id out of range is an error."""
    assert ids.type.dtype == "int32" and not table.type.lead, "`ids` must be integers, and `table` a weight"
    return replace(ids.type, shape=(*ids.shape, *table.shape[1:]), dtype=table.type.dtype)


@Op
def positions(ids: Value, past: Value, rate: int = 1, offset: int = 0, step: int = 1, modulus: int = 2**30) -> Type:
    """((past // rate + i) * rate + offset) // step % modulus for each of ceil(tokens / rate) entries i.

    With the defaults this is each token's position. `ids` gives only the number of tokens.
    """
    return Type.entries((), rate, "int32")


@Traits(traced=True)
def pick(x: Value, wanted: Value) -> Type:
    """The tokens of each row that `wanted` [batch, n] lists. An index past the row's padded length is an error."""
    return replace(wanted.type, shape=x.shape, dtype=x.type.dtype)
