"""Selection in standard ONNX: a tile of queries scores the entries seen so far, a piece at a time."""

import numpy as np

from archc.codegen.onnx.control import TokenTile, by_tiles, pieces, stack
from archc.codegen.onnx.storage import widened
from archc.codegen.onnx.tensor import Tensor, ceil_div, concat, maximum, minimum, op, product, top_k, where
from archc.plugins.cache.portable import entries, within

QUERIES = 32
ENTRIES = 4096  # scored at once, at most


def select(
    q: Tensor,
    keys: Tensor,
    past: Tensor,
    lengths: Tensor,
    *,
    top: int,
    weights: Tensor | None,
    rate: int,
    block: int,
    local: int,
) -> Tensor:
    scope, (heads, width), cache_size = q.scope, q.shape, keys.shape[1]
    lists, capacity = heads if weights is None else 1, ceil_div(cache_size, block)

    def best(tile: TokenTile) -> list[Tensor]:
        visible = where(tile.real(lengths), (past[:, None] + tile.tokens + 1) // rate, 0)[..., None, None]
        seen = ceil_div(visible, block)  # runs
        room = minimum(scope.dialect.room // (tile.planned * heads), ENTRIES)
        number, runs = pieces(maximum(seen.reduce("Max", None), 1), capacity, room // block)
        queries = tile.of(q).reshape(0, -1, width)

        def score(piece: Tensor) -> Tensor:
            entry = piece * (runs * block) + scope.arange(runs * block)
            if keys.rows:
                found = entries(keys, within(keys, entry[None, None], visible.reshape(0, -1)), 1)
            else:
                found = keys.take(minimum(entry, cache_size - 1), 2)
            found = widened(found, scope.dialect.products).reshape(0, -1, width)
            scores = product(queries, found.transpose(0, 2, 1)).reshape(0, tile.size, heads, -1)
            if weights is not None:
                scores = tile.of(weights)[:, :, None] @ op("Relu", scores)
            scores = scores + where(entry < visible, 0, -np.inf)
            return op("ReduceMax", scores.reshape(0, 0, 0, -1, block), [-1], keepdims=0) if block > 1 else scores

        most = ceil_div(capacity, runs)
        scores = stack(queries.scope, number, most, score, scope.full(-np.inf, q.dim(0), tile.size, lists, runs))
        scores = scores.transpose(1, 2, 3, 0, 4).reshape(0, 0, 0, -1)
        scored = (most if scope.dialect.fixed_shapes else number) * runs
        if local:
            run = scope.arange(scored)
            scores = where((run >= seen - local) & (run < seen), np.inf, scores)
        kept = minimum(scored, top)
        values, chosen = top_k(scores, kept)
        chosen = where(values > -np.inf, chosen.to("int32"), -1)
        if kept is top:
            return [chosen]
        rest = scope.full(-1, *map(chosen.dim, range(3)), top - kept, dtype="int32")
        return [concat([chosen, rest], 3)]  # on CUDA, Pad cannot take integers

    return by_tiles(q, QUERIES, (lists, top), best)[0]
