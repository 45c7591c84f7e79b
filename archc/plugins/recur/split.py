"""Recurrences split among ranks by heads, and the others here by channels. See `archc.ir.split`."""

from archc.ir.split import Plan, Split, by_key_heads, rule
from archc.ir.value import Value


@rule("new", "ring", "weight", "past", "lengths", "bias", "silu", "dilation")
def convolve(wanted: Split | None) -> Plan | None:
    return Plan(wanted, dict.fromkeys(("new", "ring", "weight", "bias"), wanted)) if wanted else None


@rule("k", "v", "state", "lengths", "decay", "beta", "erase", "erase_first")
def recur(wanted: Split | None, q: Value, steps: int) -> Plan | None:
    if not wanted or wanted.axis != -2:
        return None
    heads, key_heads = by_key_heads(wanted, q.shape[0])
    if not heads:
        return None
    keys, values = key_heads and key_heads.tiled(steps), heads.tiled(steps)
    operands = {"q": key_heads, "k": keys, "erase": keys, "v": values, "beta": values.on(-1)}
    return Plan(heads, operands | {"decay": heads, "state": heads.on(-3)})


@rule("q", "k", "v", "step", "rates", "state", "lengths")
def scan(wanted: Split | None) -> Plan | None:
    return Plan(wanted, dict.fromkeys(("v", "step", "rates", "state"), wanted)) if wanted else None


@rule("x", "state", "lengths", "wrap")
def accumulate(wanted: Split | None) -> Plan | None:
    return Plan(wanted, {"x": wanted, "state": wanted}) if wanted and wanted.axis == -1 else None
