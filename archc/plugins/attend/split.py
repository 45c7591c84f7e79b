"""Attention splits among ranks by heads. A key head that serves several ranks is on each. See `archc.ir.split`."""

from archc.ir.split import Plan, Split, by_key_heads, rule
from archc.ir.value import Value


@rule(
    *("q", "past", "lengths", "scale", "value_dim", "values", "rate", "block"),
    *("ring_keys", "ring_values", "new_values", "window", "chunked", "sinks", "score_cap"),
)
def attend(wanted: Split | None, keys: Value | None, new_keys: Value | None, selection: Value | None) -> Plan | None:
    counts = {source.shape[0] for source in (keys, new_keys) if source}
    if not wanted or wanted.axis != -2 or len(counts) != 1:
        return None
    heads, key_heads = by_key_heads(wanted, *counts)
    if not heads:
        return None
    operands: dict[str, Split | None] = {"q": heads, "sinks": heads.on(-1)}
    if key_heads:
        operands |= dict.fromkeys(("keys", "values", "ring_keys", "ring_values"), key_heads.on(-3))
        operands |= {"new_keys": key_heads, "new_values": key_heads, "selection": key_heads.of(selection)}
    return Plan(heads, operands)


@rule("q", "past", "lengths", "cache", "up", "scale", "selection", "block", "sinks")
def attend_latent(wanted: Split | None) -> Plan | None:
    if not wanted or wanted.axis != -2:
        return None
    return Plan(wanted, {"q": wanted, "up": wanted.on(-3), "sinks": wanted.on(-1)})
