"""Attention in standard ONNX: a tile of queries sweeps the keys that it can see, with a running softmax.

In a tile, tensors are [batch, key heads, queries, heads that share a key head, ...].
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from archc.codegen.onnx.control import TokenTile, by_tiles, loop, pieces
from archc.codegen.onnx.storage import narrowed, widened
from archc.codegen.onnx.tensor import LAST, Size, Tensor, maximum, minimum, op, product, where
from archc.plugins.attend.portable_causal import CausalAttention
from archc.plugins.cache.portable import entries, within

QUERIES = 128  # in a tile, where they share their keys
SELECTING_QUERIES = 16  # where each gathers its own
KEYS = 2048  # in a piece, at most


@dataclass(frozen=True)
class Source:
    """Keys and values [batch, key heads, capacity, width]. Entry e is in place e % capacity."""

    keys: Tensor
    values: Tensor | None
    capacity: Size
    longest: int | None  # the most entries that a tile can see, if that is known
    wraps: bool = True  # whether an entry can be past the last place

    @classmethod
    def of(cls, keys: Tensor, values: Tensor | None) -> "Source":
        return cls(keys, values, keys.shape[1], keys.shape[1])


class RunningSoftmax:
    """The greatest score so far, the sum of exp(score - greatest), and the values summed with those weights."""

    def __init__(
        self, q: Tensor, tile: TokenTile, shape: tuple[int, int, int, int], sinks: Tensor | None, cap: float | None
    ) -> None:
        self.cap = cap
        self.scope, self.size, self.planned = q.scope, tile.size, tile.planned
        self.groups, self.sharing, self.width, self.value_dim = shape
        self.q = q.reshape(0, 0, *shape[:3]).transpose(0, 2, 1, 3, 4)
        lead = self.q.dim(0), self.groups, self.size, self.sharing
        peak = -1e30 if sinks is None else sinks.reshape(self.groups, 1, self.sharing, 1)
        starts = (peak, 1), (float(sinks is not None), 1), (0.0, self.value_dim)
        self.sums = [self.scope.full(value, *lead, width) for value, width in starts]

    def over_range(self, source: Source, first: Tensor, end: Tensor) -> None:
        """Add the entries from `first` up to `end` [batch, queries]."""
        lowest = where(first < end, first, LAST).reduce("Min", 1)
        length = maximum((end - lowest).reduce("Max", None), 0)
        room = self.scope.dialect.room // (self.groups * maximum(self.planned * self.sharing, self.width))
        number, size = pieces(length, source.longest, minimum(maximum(room, 64), KEYS))
        size = minimum(size, source.capacity)
        if source.keys.rows:  # a row that sees nothing would count on past 2^31, where ONNX Runtime's Min is wrong
            lowest = where(lowest < LAST, lowest, 0)

        def piece(turn: Tensor) -> tuple[Tensor, Tensor]:
            entry = (lowest + turn * size + self.scope.arange(size))[:, None]
            return within(source.keys, entry, end), ((entry >= first[..., None]) & (entry < end[..., None]))[:, None]

        self._sweep(source, number, 1, piece)

    def over_selection(self, source: Source, runs: Tensor, top: int, block: int, end: Tensor) -> None:
        """Add the entries below `end` [batch, queries] in the listed runs [batch, queries, lists, top]."""
        runs = runs.to("int64").transpose(0, 2, 1, 3)
        listed = where(runs >= 0, self.scope.arange(top) + 1, 0).reduce("Max", None)
        room = self.scope.dialect.room // (self.planned * (self.groups * self.width * block))
        number, size = pieces(listed, top, room)

        def piece(turn: Tensor) -> tuple[Tensor, Tensor]:
            place = turn * size + self.scope.arange(size)
            entry = where(place < top, runs.take(minimum(place, top - 1), 3), -1)
            if block > 1:
                entry = (entry[..., None] * block + self.scope.arange(block)).reshape(0, 0, 0, -1)
            visible = (entry >= 0) & (entry < end[:, None, :, None])
            return within(source.keys, maximum(entry, 0).reshape(0, 0, -1), end), visible

        self._sweep(source, number, self.size, piece)

    def result(self) -> Tensor:
        """[batch, queries, ...]. The sum of weights is at least 1, unless a query sees nothing."""
        _, total, weighted = self.sums
        return (weighted / maximum(total, 1)).transpose(0, 2, 1, 3, 4)

    def _sweep(self, source: Source, turns: Size, sets: Size, piece: Callable[[Tensor], tuple[Tensor, Tensor]]) -> None:
        """`piece(turn)` gives entries [batch, lists, sets * n] and which each query sees [batch, lists, queries, n].

        There is one set of n entries for all the queries, or one for each.
        """

        def add(turn: Tensor, peak: Tensor, total: Tensor, weighted: Tensor) -> list[Tensor]:
            entry, visible = piece(turn)

            def fetch(cache: Tensor, width: int) -> Tensor:
                found = entries(cache, entry % source.capacity if source.wraps else entry, self.groups)
                return widened(found, self.scope.dialect.products).reshape(0, 0, sets, -1, width)

            keys = fetch(source.keys, self.width)
            values = keys if source.values is None else fetch(source.values, self.value_dim)
            scores = product(self.q.reshape(0, 0, sets, -1, self.width), keys.transpose(0, 1, 2, 4, 3))
            if self.cap:
                scores = op("Tanh", scores * (1 / self.cap)) * self.cap
            scores = scores.reshape(0, 0, self.size, self.sharing, -1) + where(visible, 0, -np.inf)[:, :, :, None]
            higher = maximum(peak, scores.reduce("Max", -1))
            weights, fading = (scores - higher).exp(), (peak - higher).exp()
            added = product(weights.reshape(0, 0, sets, -1, keys.dim(3)), values)
            added = added.reshape(0, 0, self.size, self.sharing, -1)
            if source.values is None and self.value_dim < self.width:
                added = added[..., : self.value_dim]
            return [higher, total * fading + weights.reduce("Sum", -1), weighted * fading + added]

        self.sums = loop(self.scope, turns, add, *self.sums)


def attend(
    q: Tensor,
    past: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    value_dim: int,
    keys: Tensor | None,
    values: Tensor | None,
    rate: int,
    selection: Tensor | None,
    block: int,
    ring_keys: Tensor | None,
    ring_values: Tensor | None,
    new_keys: Tensor | None,
    new_values: Tensor | None,
    window: int,
    chunked: bool,
    sinks: Tensor | None,
    score_cap: float | None,
) -> Tensor:
    heads, width = q.shape
    groups = next(source.shape[0] for source in (keys, ring_keys) if source)
    plain = rate == 1 and not (selection or ring_keys or sinks or score_cap)
    if plain and keys and values and keys.rows and q.scope.dialect.products == "float32":
        return CausalAttention(q, keys, values, past, lengths, scale).result()

    def attend_tile(tile: TokenTile) -> list[Tensor]:
        softmax = RunningSoftmax(
            tile.of(q) * scale, tile, (groups, heads // groups, width, value_dim), sinks, score_cap
        )
        real, start = tile.real(lengths), past[:, None]
        position = start + tile.tokens
        if keys:
            cache, end = replace(Source.of(keys, values), wraps=not keys.rows), where(real, (position + 1) // rate, 0)
            if selection:
                softmax.over_selection(cache, tile.of(selection), selection.shape[1], block, end)
            else:
                softmax.over_range(cache, end * 0, end)
        if ring_keys and new_keys:
            oldest = position // window * window if chunked else maximum(position - (window - 1), 0)
            softmax.over_range(Source.of(ring_keys, ring_values), oldest, where(real, start, 0))
            stored = _as_stored(new_keys, ring_keys), new_values and _as_stored(new_values, ring_keys)
            new = Source(*stored, q.dim(1), q.scope.dialect.most_tokens)
            softmax.over_range(new, maximum(oldest - start, 0), where(real, tile.tokens + 1, 0))
        return [softmax.result()]

    return by_tiles(q, SELECTING_QUERIES if selection else QUERIES, (heads, value_dim), attend_tile)[0]


def _as_stored(new: Tensor, ring: Tensor) -> Tensor:
    """This call's tokens as the ring will hold them, so that the way a sequence is split changes nothing."""
    return narrowed(new.transpose(0, 2, 1, 3), ring.dtype)
