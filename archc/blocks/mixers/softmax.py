"""Softmax attention as a part of a mixer: the operator, with its caches or rings."""

from collections.abc import Sequence
from typing import Any

from archc.blocks.parts import Ring, cached
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.attend import attend
from archc.plugins.attend.score import ScoreFunction, traced
from archc.plugins.tokenwise import positions


def attention(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    *,
    scale: float | None = None,
    window: int | None = None,
    chunk: int | None = None,
    score: ScoreFunction | None = None,
    query_terms: Sequence[Value] = (),
    key_terms: Sequence[Value] = (),
    reads: int | None = None,
    **more: Any,
) -> Value:
    """Causal attention of q [heads, width] to k [key heads, width] and v [key heads, value width].

    `score` gives the score of each `Pair` of a query and a key, and finds the terms there. A query's term is a weight
    or an activation [heads]. The keys' are activations, all [heads] or all [key heads], and are kept in float32.
    `more` goes to `attend`: `sinks`, `relative` with `profiles`, or `selection` with `block`. `reads` is the most keys
    that a query is charged for, where that is fewer than its selection has room for.
    """
    (heads, width), key_heads, span = q.shape, k.shape[0], window or chunk
    assert heads % key_heads == 0, f"{key_heads} key heads cannot be shared evenly by {heads} query heads"
    assert (k.shape[1], v.shape[0]) == (width, key_heads), f"q, k and v do not fit: {q.shape}, {k.shape}, {v.shape}"
    assert not (window and chunk), "`window` and `chunk` cannot be combined"
    assert score or not (query_terms or key_terms), "terms need a `score` function to read them"
    state = held(g, k, v, span)
    if key_terms:
        assert {term.shape for term in key_terms} in ({(heads,)}, {(key_heads,)}), (
            f"the keys' terms must all be [{heads}] or all be [{key_heads}]"
        )
        terms = _stacked(g, key_terms, by_token=True).reshape(-1, 1)
        kept = Ring.of(g, "terms", terms, span) if span else cached(g, "terms", terms, dtype="float32")
        state = state | {"terms": kept}
    if query_terms:
        assert {term.shape for term in query_terms} == {(heads,)}, f"a query's term must be [{heads}]"
        more["query_terms"] = _stacked(g, query_terms, by_token=any(term.type.lead for term in query_terms))
    if score:
        more["score"] = traced(g.recorder, score, len(query_terms), len(key_terms))
    if span:
        more |= {"window": span, "chunked": bool(chunk)}
        for name, ring in state.items():
            more |= {f"ring_{name}": ring.old, f"new_{name}": ring.new}
    else:
        more |= {"keys": state["keys"], "values": state["values"], "key_terms": state.get("terms")}

    if reads is None and (selection := more.get("selection")):
        reads = selection.shape[1] * more.get("block", 1)
    g.charge(2 * heads * (width + v.shape[1]) * min(filter(None, (g.options.max_context, span, reads))))
    y = attend(q, g.past, g.lengths, scale=width**-0.5 if scale is None else scale, value_dim=v.shape[1], **more)
    for ring in state.values() if span else ():
        ring.advance(g, y)
    return y


def held(g: Builder, k: Value, v: Value, span: int | None) -> dict[str, Any]:
    """Rings of `span` tokens, or else caches. Layers that share keys share their state too, within a pipeline stage."""

    def hold(name: str, new: Value) -> Ring | Value:
        return Ring.of(g, name, new, span, g.options.cache_dtype) if span else cached(g, name, new)

    return g.once((k, v, span, g.stage), lambda: {"keys": hold("keys", k), "values": hold("values", v)})


def _stacked(g: Builder, terms: Sequence[Value], *, by_token: bool) -> Value:
    """[terms, heads]. With `by_token`, a weight among them is repeated for each token."""
    rows = [term.reshape(1, -1) for term in terms]
    if by_token and not all(row.type.lead for row in rows):
        zero = positions(g.ids, g.past).reshape(1, 1) * 0.0
        rows = [row if row.type.lead else zero + row for row in rows]
    return rows[0] if len(rows) == 1 else ops.concat(tuple(rows), -2)
