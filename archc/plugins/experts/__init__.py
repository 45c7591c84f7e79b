"""A routed feed-forward layer that reads only the chosen experts."""

from typing import Any

from archc.ir.op import Traits
from archc.ir.types import Type
from archc.ir.value import Value


@Traits(per_token=True, matrix="up", multiplies=("x",), rounds_like={"x": "up"}, sums_products=True)
def experts(
    x: Value,
    ids: Value,
    shares: Value,
    *,
    gate: Value | None,
    up: Value,
    down: Value,
    activation: Any,
    weigh_input: bool,
    gate_bias: Value | None = None,
    up_bias: Value | None = None,
    down_bias: Value | None = None,
    order: Value | None = None,
    hidden_order: Value | None = None,
) -> Type:
    """The sum over a token's experts e of share * down[e] activation(gate[e] x, up[e] x).

    x is [width]; `ids` and `shares` are [active], and an id may repeat. `gate` and `up` are [experts, hidden, width]
    and `down` is [experts, width, hidden]. `activation` is a graph of `unary` and `binary` nodes from (gate, up), or
    up alone, to a 1-tuple. With `weigh_input` the share multiplies x and not the result. A bias is float32
    [experts, outputs], and is added to its matrix's product. Where the columns of `gate` and `up` are shuffled,
    `order` [experts, width] gives the input of each, and `hidden_order` [experts, hidden] does the same for `down`.
    Without `weigh_input`, an expert whose share is 0 adds nothing, and the kernels do not read it.
    """
    count, hidden, _ = up.shape
    assert up.shape == (count, hidden, *x.shape) and (gate or up).shape == up.shape, "`gate` and `up` do not fit `x`"
    assert down.shape == (count, *x.shape, hidden), "`down` must be [experts, width, hidden]"
    assert ids.shape == shares.shape and ids.type.dtype == "int32", "`ids` must be integers, one for each share"
    return x.type


@Traits(per_token=True, matrix="weight", multiplies=("x",), rounds_like={"x": "weight"}, sums_products=True)
def expert_linear(x: Value, ids: Value, weight: Value, order: Value | None = None) -> Type:
    """One product of a routed layer: weight[e] x for each of a token's experts e, as [active, outputs].

    `weight` is [experts, outputs, inputs]. x is [inputs], or [active, inputs] if each expert has an input of its own.
    `ids` and `order` are as in `experts`.
    """
    assert x.shape in (weight.shape[2:], (*ids.shape, weight.shape[2])), "`x` must be [inputs] or [active, inputs]"
    return x.type.shaped(*ids.shape, weight.shape[1])
