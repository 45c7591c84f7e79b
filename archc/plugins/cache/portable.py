"""The cache writes in standard ONNX. Each is one scatter, which a runtime can do in place.

Rows differ in length and a scatter cannot skip, so a slot with nothing new gets its own entry back.
"""

from archc.codegen.onnx.storage import narrowed, widened
from archc.codegen.onnx.tensor import Tensor, clip, concat, minimum, op, where


def entries(cache: Tensor, slots: Tensor, heads: int) -> Tensor:
    """cache [batch, heads, slots, width] at slots [batch, 1 or heads, ...] gives [batch, heads, ..., width]."""
    return cache.take_each(op("Expand", slots, [heads, 1]) if heads > 1 else slots, 2)


def recent(ring: Tensor, new: Tensor, past: Tensor, positions: Tensor) -> Tensor:
    """Positions [batch, n] of one float32 head as [batch, n, width]: from `ring` below `past`, then from `new`."""
    slots, token = ring.shape[1], positions - past[:, None]
    both = concat([ring.reshape(0, slots, -1), new.reshape(0, 0, -1)], 1)
    return both.take_each(where(token < 0, positions % slots, slots + minimum(token, new.dim(1) - 1)), 1)


def append(cache: Tensor, new: Tensor, past: Tensor, lengths: Tensor, rate: int) -> Tensor:
    capacity, first, end = cache.shape[1], past // rate, (past + lengths) // rate
    size = minimum(new.dim(1), capacity)
    start = minimum(first, capacity - size)  # the padding of a nearly full row must not run off the end
    slots = start[:, None] + cache.scope.arange(size)
    return op("TensorScatter", cache, _merged(cache, slots, new, slots - first[:, None], end - first), start)


def write_ring(ring: Tensor, new: Tensor, past: Tensor, lengths: Tensor, after: Tensor) -> Tensor:
    scope, (heads, capacity, _) = ring.scope, ring.shape
    size = minimum(new.dim(1), capacity)
    tokens = (lengths - size)[:, None] + scope.arange(size)
    slots = (past[:, None] + tokens) % capacity
    batch = after.dim(0)  # asking `after` makes the write wait for it
    axes = scope.arange(batch)[:, None, None], scope.arange(heads)[:, None], slots[:, None]
    targets = concat([scope.full(axis, batch, heads, size)[..., None] for axis in axes], -1)
    return op("ScatterND", ring, targets, _merged(ring, slots, new, tokens, lengths))


def _merged(cache: Tensor, slots: Tensor, new: Tensor, tokens: Tensor, counts: Tensor) -> Tensor:
    """[batch, heads, n, width] for slots [batch, n]: `tokens` of `new` if among a row's first `counts`, else as is."""
    fresh = new.take_each(clip(tokens, 0, new.dim(1) - 1), 1).transpose(0, 2, 1, 3)
    old = widened(entries(cache, slots[:, None], cache.shape[0]))
    return narrowed(where(((tokens >= 0) & (tokens < counts[:, None]))[:, None, :, None], fresh, old), cache.dtype)
