"""The cache writes in standard ONNX. Each is one scatter, which a runtime can do in place.

Rows differ in length. Where a scatter cannot list only the new entries, a place with nothing new gets its own back.
"""

from dataclasses import replace

from archc.codegen.onnx.storage import narrowed, widened
from archc.codegen.onnx.tensor import Size, Tensor, clip, concat, maximum, minimum, op, where


def own_rows(state: Tensor) -> Tensor:
    """A copy of the batch's rows of a small state tensor. For a cache, use `entries`."""
    return state.take(state.rows) if state.rows else state


def with_rows(state: Tensor, new: Tensor) -> Tensor:
    """The state, with `new` in place of the batch's rows."""
    return op("ScatterND", state, state.rows[:, None], new) if state.rows else new


def entries(cache: Tensor, places: Tensor, heads: int) -> Tensor:
    """cache [rows, heads, capacity, width] at places [batch, 1 or heads, n] gives [batch, heads, n, width]."""
    if not cache.rows:  # such as a call's new tokens
        cache = widened(cache) if cache.dtype == "uint8" else cache  # on CUDA, GatherND cannot read bytes
        return cache.take_each(op("Expand", places, [heads, 1]) if heads > 1 else places, 2)
    return cache.reshape(-1, cache.shape[2]).take(head_starts(cache)[..., None] + places)


def head_starts(cache: Tensor) -> Tensor:
    """[batch, heads]: where each head of the batch's rows begins, among all the entries of a cache that has `rows`."""
    assert cache.rows
    heads, capacity, _ = cache.shape
    return (cache.rows[:, None] * heads + cache.scope.arange(heads)) * capacity


def within(cache: Tensor, places: Tensor, ends: Tensor) -> Tensor:
    """Places [batch, _, n], lowered to below their row's greatest end [batch, _].

    A reader masks those entries anyway, and on a GPU a row has no memory behind the places that it has not reached.
    """
    return minimum(places, maximum(ends.reduce("Max", 1) - 1, 0)[..., None]) if cache.rows else places


def recent(ring: Tensor, new: Tensor, past: Tensor, positions: Tensor) -> Tensor:
    """Positions [batch, n] of one float32 head as [batch, n, width]: from `ring` below `past`, then from `new`."""
    capacity, token = ring.shape[1], positions - past[:, None]
    both = concat([own_rows(ring).reshape(0, capacity, -1), new.reshape(0, 0, -1)], 1)
    return both.take_each(where(token < 0, positions % capacity, capacity + minimum(token, new.dim(1) - 1)), 1)


def append(cache: Tensor, new: Tensor, past: Tensor, lengths: Tensor, rate: int) -> Tensor:
    capacity, first, end = cache.shape[1], past // rate, (past + lengths) // rate
    if cache.rows:
        fresh = op("NonZero", cache.scope.arange(new.dim(1)) < (end - first)[:, None], dtype="int64")
        row, entry = fresh.take(0), fresh.take(1)
        indices = _indices(cache, cache.rows.take(row), (first.take(row) + entry)[:, None], row.dim(0), 1).take(0, 2)
        return op("ScatterND", cache, indices, narrowed(op("GatherND", new, fresh.transpose(1, 0)), cache.dtype))
    size = minimum(new.dim(1), capacity)
    start = minimum(first, capacity - size)  # the padding of a nearly full row must not run off the end
    places = start[:, None] + cache.scope.arange(size)
    return op("TensorScatter", cache, _merged(cache, places, new, places - first[:, None], end - first), start)


def write_ring(ring: Tensor, new: Tensor, past: Tensor, lengths: Tensor, after: Tensor) -> Tensor:
    scope, capacity = ring.scope, ring.shape[1]
    size = minimum(new.dim(1), capacity)
    tokens = (lengths - size)[:, None] + scope.arange(size)
    places = (past[:, None] + tokens) % capacity
    batch = replace(after, sized_like=None).dim(0)  # asking `after` itself makes the write wait for it
    indices = _indices(ring, ring.rows or scope.arange(new.dim(0)), places, new.dim(0), size)
    return op("ScatterND", ring, scope.full(indices, batch, 1, 1, 1), _merged(ring, places, new, tokens, lengths))


def read_rows(like: Tensor, state: Tensor, past: Tensor, lengths: Tensor, rate: int) -> Tensor:
    rows = widened(own_rows(state))
    if rate:
        reached = state.scope.arange(state.shape[1]) < ((past + lengths) // rate)[:, None]
        rows = where(reached[:, None, :, None], rows, 0.0)
    return rows[:, None]


def write_rows(new: Tensor, state: Tensor) -> Tensor:
    return with_rows(state, new.reshape(0, *state.shape))


def _indices(cache: Tensor, rows: Tensor, places: Tensor, batch: Tensor, size: Size) -> Tensor:
    """[batch, heads, size, 3]: the cache's row, head and place for rows [batch] and places [batch, size]."""
    scope, heads = cache.scope, cache.shape[0]
    axes = rows[:, None, None], scope.arange(heads)[:, None], places[:, None]
    return concat([scope.full(axis, batch, heads, size)[..., None] for axis in axes], -1)


def _merged(cache: Tensor, places: Tensor, new: Tensor, tokens: Tensor, counts: Tensor) -> Tensor:
    """[batch, heads, n, width] for places [batch, n]: `tokens` of `new` if among a row's first `counts`, else as is."""
    fresh = new.take_each(clip(tokens, 0, new.dim(1) - 1), 1).transpose(0, 2, 1, 3)
    old = widened(entries(cache, places[:, None], cache.shape[0]))
    return narrowed(where(((tokens >= 0) & (tokens < counts[:, None]))[:, None, :, None], fresh, old), cache.dtype)
