"""Softmax attention over a cache, a ring of recent tokens, or both."""

from typing import Any

from archc.ir.op import Traits
from archc.ir.types import Type
from archc.ir.value import Value


@Traits(
    multiplies=("q", "relative"),
    narrows_in=("bfloat16", "float16"),
    rounds_like={"new_keys": "ring_keys", "new_values": "ring_values"},
    sums_products=True,
    keys=("keys", "ring_keys"),
    values=("values", "ring_values"),
)
def attend(
    q: Value,
    past: Value,
    lengths: Value,
    *,
    scale: float,
    value_dim: int,
    keys: Value | None = None,
    values: Value | None = None,
    rate: int = 1,
    selection: Value | None = None,
    block: int = 1,
    ring_keys: Value | None = None,
    ring_values: Value | None = None,
    new_keys: Value | None = None,
    new_values: Value | None = None,
    window: int = 0,
    chunked: bool = False,
    sinks: Value | None = None,
    relative: Value | None = None,
    profiles: Value | None = None,
    score: Any = None,
    query_terms: Value | None = None,
    key_terms: Value | None = None,
    ring_terms: Value | None = None,
    new_terms: Value | None = None,
) -> Type:
    """One softmax over up to two sources of keys: q [heads, width] gives [heads, value_dim].

    Consecutive query heads share a key head. Where values are absent they are the keys' first `value_dim` channels.
    A query that sees no key gives zeros.

    The cache: `keys` and `values` [key heads, capacity, width], already holding this call's entries. Position p sees
    entries below (p + 1) // rate. `selection` [1 or key heads, top] narrows that to the listed runs of `block`
    entries; -1, anywhere in the list, is no run, and no run is listed twice.

    The recent tokens: `ring_keys` and `ring_values` as they were before this call, and this call's `new_keys` and
    `new_values` [key heads, width]. Position p sees the last `window` positions, itself included, or if `chunked`
    those of the same p // window. The ring holds at least min(window, context) tokens.

    `sinks` [heads], a weight or an activation, is one more logit, unscaled, with no value.

    The relative bias: with `relative` [heads, n] and an unquantised matrix `profiles` [extent, n], a key at a distance
    d below the extent adds relative . profiles[d] to its scaled score.

    The score function: `score` is a graph from `score.traced`, whose result takes the place of each key's score. An
    entry of the cache has the position of its last token. `query_terms` is [terms, heads], a weight or an activation.
    The keys' terms are in the float32 cache `key_terms`, or in `ring_terms` and `new_terms`, which are laid out like
    the keys with a width of 1. Their first axis is the first term of each query head or key head, then the second.
    """
    heads, width = q.shape
    assert keys or ring_keys, "it needs `keys` or `ring_keys`"
    assert bool(ring_keys) == bool(new_keys) == bool(window), "`ring_keys`, `new_keys` and `window` go together"
    for source, averaged in (keys, values), (ring_keys, ring_values), (new_keys, new_values):
        if source:
            assert source.shape[-1] == width, "the queries and the keys differ in width"
            assert heads % source.shape[0] == 0, f"{heads} query heads cannot share {source.shape[0]} key heads equally"
            assert averaged.shape == (*source.shape[:-1], value_dim) if averaged else value_dim <= width, (
                f"each key needs a value of width {value_dim}"
            )
    assert not selection or selection.type.dtype == "int32", "`selection` must be integers, as `select` gives them"
    assert sinks is None or sinks.shape == (heads,), f"`sinks` must be [{heads}], one for each head"
    assert query_terms is None or query_terms.shape[1:] == (heads,), f"a query's term must be [{heads}]"
    assert (relative is None) == (profiles is None), "`relative` and `profiles` go together"
    if relative and profiles:
        assert relative.shape == (heads, profiles.shape[1]), f"`relative` must be [{heads}, {profiles.shape[1]}]"
        assert rate == 1 and selection is None, "a relative bias needs keys at consecutive positions"
    if key_terms or ring_terms:
        assert bool(key_terms) == bool(keys) and bool(ring_terms) == bool(ring_keys), "every key needs its terms"
    return q.type.shaped(q.shape[0], value_dim)


@Traits(multiplies=("q",), narrows_in=("bfloat16", "float16"), sums_products=True, keys=("cache",), values=("cache",))
def attend_latent(
    q: Value,
    past: Value,
    lengths: Value,
    *,
    cache: Value,
    up: Value,
    scale: float,
    selection: Value | None = None,
    block: int = 1,
    sinks: Value | None = None,
) -> Type:
    """Attention over a cache [1, capacity, rank + shared] of latents. A pass turns it into `attend`.

    `up` [heads, content + value width, rank] expands a latent to each head's key content and value. The last
    `shared` channels end every head's key as they are, so q is [heads, content + shared]. There may be none.
    `selection`, `block` and `sinks` are those of `attend`.
    """
    content = q.shape[1] - (cache.shape[2] - up.shape[2])
    return q.type.shaped(q.shape[0], up.shape[1] - content)
