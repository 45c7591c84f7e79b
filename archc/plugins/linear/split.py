"""How products split among ranks: by their outputs, or by their inputs into a sum. See `archc.ir.split`."""

from typing import Any

from archc.ir.split import Plan, Split, rule
from archc.ir.value import Value
from archc.plugins import linear as products
from archc.plugins.tokenwise.split import unit_of


@rule("x", "weight")
def linear(wanted: Split | None) -> Plan | None:
    if not wanted:
        return None
    return Plan(wanted, {"weight": wanted.on(wanted.axis - 1), "x": None if wanted.axis == -1 else wanted})


@rule("x")
def linear_summed(inputs: Split, weight: Value) -> Plan | None:
    return Plan(operands={"x": inputs, "weight": inputs}, partial=True) if inputs.is_aligned(unit_of(weight)) else None


@rule("x", "weight", "right", "left", "ranks")
def adapted_linear(wanted: Split | None, sizes: tuple[int, ...]) -> Plan | None:
    if not wanted or len(sizes) > 1:
        return None

    def record(_: int, /, **arguments: Any) -> Value:
        return products.adapted_linear(**arguments | {"sizes": (wanted.count,)})

    return Plan(wanted, {"weight": wanted.on(-2), "left": wanted}, record=record)


@rule("x", "right", "left", "sizes", "ranks")
def adapted_linear_summed(inputs: Split, weight: Value) -> Plan | None:
    if not inputs.is_aligned(unit_of(weight)):
        return None
    return Plan(operands=dict.fromkeys(("x", "weight", "right"), inputs), partial=True)


@rule("order")
def reorder(wanted: Split | None, ranks: int, x: Value) -> Plan | None:
    """Any input may go to any rank. Gathering them costs a collective, but keeps the matrices before it split."""
    parts = wanted and Split.evenly(-1, x.shape[-1], ranks)
    return Plan(gathered={"x": parts}) if parts else None
