"""Attention splits among ranks by heads. A key head that serves several ranks is on each. See `archc.ir.split`."""

from typing import Any

import numpy as np

from archc.ir.split import Plan, Split, by_key_heads, rule
from archc.ir.tracing import inlined, trace_elementwise
from archc.ir.value import Value
from archc.plugins import attend as attention
from archc.plugins.attend.score import HEAD, count_terms


@rule(
    *("q", "past", "lengths", "scale", "value_dim", "values", "rate", "block", "ring_keys", "ring_values"),
    *("new_values", "window", "chunked", "sinks", "relative", "profiles", "ring_terms"),
)
def attend(
    wanted: Split | None,
    keys: Value | None,
    new_keys: Value | None,
    selection: Value | None,
    score: Any,
    query_terms: Value | None,
    key_terms: Value | None,
    new_terms: Value | None,
) -> Plan | None:
    counts = {source.shape[0] for source in (keys, new_keys) if source}
    if not wanted or wanted.axis != -2 or len(counts) != 1:
        return None
    heads, key_heads = by_key_heads(wanted, *counts)
    if not heads:
        return None
    operands: dict[str, Split | None] = {
        "q": heads,
        "relative": heads,
        "sinks": heads.on(-1),
        "query_terms": heads.on(-1),
    }
    if key_heads:
        operands |= dict.fromkeys(("keys", "values", "ring_keys", "ring_values"), key_heads.on(-3))
        operands |= {"new_keys": key_heads, "new_values": key_heads, "selection": key_heads.of(selection)}
    if terms := key_terms or new_terms:
        _, count = count_terms(score, query_terms)
        if owners := heads if terms.shape[0] == count * heads.size else key_heads:
            rows = owners.tiled(count)
            operands |= {"key_terms": rows.on(-3), "ring_terms": rows.on(-3), "new_terms": rows}
    if not (score and score.find_nodes(op="placeholder")[HEAD].users):
        return Plan(heads, operands)
    if (np.diff(heads.indices) != 1).any():
        return None

    def record(rank: int, /, score: Any, **arguments: Any) -> Value:
        return attention.attend(score=_from_head(int(heads.indices[rank, 0]), score, arguments["q"]), **arguments)

    return Plan(heads, operands, record=record)


def _from_head(first: int, score: Any, like: Value) -> Any:
    """A score function that reads the head's number, for a rank whose first head is this one."""

    def renumbered(*inputs: Value) -> Value:
        return inlined(score, [x + first if place == HEAD else x for place, x in enumerate(inputs)])

    return trace_elementwise(like.builder, renumbered, len(score.find_nodes(op="placeholder")))


@rule("q", "past", "lengths", "cache", "up", "scale", "selection", "block", "sinks")
def attend_latent(wanted: Split | None) -> Plan | None:
    if not wanted or wanted.axis != -2:
        return None
    return Plan(wanted, {"q": wanted, "up": wanted.on(-3), "sinks": wanted.on(-1)})
