"""How routed experts split among ranks. See `archc.ir.split`."""

from typing import Any

from archc.ir import ops
from archc.ir.split import Plan, Split, rule
from archc.ir.tracing import inlined
from archc.ir.value import Value
from archc.plugins import experts as routed
from archc.plugins.tokenwise.split import owned, renumbered, unit_of

BY_EXPERT = ("gate", "up", "down", "gate_bias", "up_bias", "down_bias", "order", "hidden_order")
MOST_UNEVEN = 1.25  # times an even share of the width that a rank may have to hold


@rule("x", "shares", "gate", "up", "gate_bias", "up_bias", "down_bias", "order")
def experts(
    _: Split | None, ranks: int, ids: Value, down: Value, activation: Any, weigh_input: bool, hidden_order: Value | None
) -> Plan | None:
    """Each rank takes a slice of every expert's width, so that all have the same work whichever experts are chosen.

    A group of a packed matrix cannot be cut, so some slices may be a group wider than others. If there are too few
    groups for that to be nearly even, each rank takes whole experts, and gives the others a share of 0.
    """
    count, _width, hidden = down.shape
    elementwise = all(node.target in (ops.unary, ops.binary) for node in activation.nodes if node.op == "call_function")
    slices = Split.evenly(-1, hidden, ranks, unit_of(down)) if elementwise and hidden_order is None else None
    if slices and slices.indices.size <= MOST_UNEVEN * hidden:
        return _by_width(slices)
    # With `weigh_input`, a share of 0 would not silence an expert. If there is only one, its result can be masked.
    return None if weigh_input and ids.shape != (1,) else _by_expert(Split.evenly(-1, count, ranks))


def _by_width(hidden: Split) -> Plan:
    def record(rank: int, /, activation: Any, down_bias: Value | None, **arguments: Any) -> Value:
        width = arguments["down"].shape[-1]
        types = [node.meta["type"].shaped(width) for node in activation.find_nodes(op="placeholder")]
        narrower = arguments["x"].builder.trace(lambda *inputs: inlined(activation, inputs), *types)
        return routed.experts(activation=narrower, down_bias=down_bias if rank == 0 else None, **arguments)

    rows = hidden.on(-2)
    operands = {"gate": rows, "up": rows, "down": hidden, "gate_bias": hidden, "up_bias": hidden}
    return Plan(operands=operands, partial=True, uneven=True, record=record)


def _by_expert(held: Split | None) -> Plan | None:
    if not held:
        return None

    def record(rank: int, /, ids: Value, shares: Value, **arguments: Any) -> Value:
        local, mask = renumbered(ids, held, rank).flatten(), ops.take(owned(held, rank, ids), ids)
        if arguments["weigh_input"]:
            return routed.experts(ids=local, shares=shares, **arguments) * mask
        return routed.experts(ids=local, shares=shares * mask, **arguments)

    operands = {name: held.on(-3 if name in ("gate", "up", "down") else -2) for name in BY_EXPERT}
    return Plan(operands=operands, partial=True, record=record)


@rule("x", "ids", "weight", "order")
def expert_linear(wanted: Split | None) -> Plan | None:
    return Plan(wanted, {"weight": wanted.on(-2)}) if wanted and wanted.axis == -1 else None


@rule("x", "ids")
def expert_linear_summed(inputs: Split, weight: Value) -> Plan | None:
    return Plan(operands={"x": inputs, "weight": inputs}, partial=True) if inputs.is_aligned(unit_of(weight)) else None
