"""Attention in standard ONNX: a tile of queries sweeps the keys that it can see, with a running softmax.

In a tile, tensors are [batch, key heads, queries, heads that share a key head, ...].
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import fx

from archc.codegen.onnx.control import TokenTile, by_tiles, loop, pieces
from archc.codegen.onnx.storage import narrowed, widened
from archc.codegen.onnx.tensor import LAST, Size, Tensor, clip, maximum, minimum, op, product, where
from archc.plugins.attend.portable_causal import CausalAttention
from archc.plugins.attend.rules import oldest_seen
from archc.plugins.attend.score import count_terms
from archc.plugins.cache.portable import entries, within
from archc.plugins.tokenwise.portable import tokenwise

QUERIES = 128  # in a tile, where they share their keys
SELECTING_QUERIES = 16  # where each gathers its own
KEYS = 2048  # in a piece, at most


@dataclass(frozen=True)
class Source:
    """Keys, values and the keys' terms [batch, heads, capacity, width]. Entry e is in place e % capacity."""

    keys: Tensor
    values: Tensor | None
    terms: Tensor | None
    capacity: Size
    longest: int | None  # the most entries that a tile can see, if that is known
    wraps: bool = True  # whether an entry can be past the last place
    rate: int = 1  # entry e has the position e * rate + origin
    origin: Size = 0

    @classmethod
    def of(cls, keys: Tensor, values: Tensor | None, terms: Tensor | None) -> "Source":
        return cls(keys, values, terms, keys.shape[1], keys.shape[1])

    def fetch(self, part: Tensor, entry: Tensor, heads: int) -> Tensor:
        return entries(part, entry % self.capacity if self.wraps else entry, heads)


@dataclass(frozen=True)
class Scoring:
    """The relative bias and the score function, for one tile."""

    position: Tensor  # [batch, 1, queries, 1, 1]
    groups: int
    sharing: int
    biases: Tensor | None  # by distance, with a zero for every distance from the `extent` on
    extent: int
    function: fx.Graph | None
    query_terms: list[Tensor]
    key_terms: int

    def __call__(self, scores: Tensor, source: Source, entry: Tensor, sets: Size) -> Tensor:
        """`entry` [batch, lists, sets * n] lists the keys that were scored."""
        if not (self.biases or self.function):
            return scores
        distance = self.position - (entry.reshape(0, 0, sets, 1, -1) * source.rate + source.origin)
        if self.biases:
            column = op("Expand", clip(distance, 0, self.extent), [self.groups, 1, self.sharing, 1])
            scores += op("GatherElements", self.biases, column, axis=-1)
        if self.function is None:
            return scores
        head = scores.scope.constant(np.arange(self.groups * self.sharing).reshape(self.groups, 1, -1, 1))
        given = [scores, distance.to("float32"), self.position.to("float32"), head, *self.query_terms]
        return tokenwise((*given, *self._of_keys(source, entry, sets)), self.function)[0]

    def _of_keys(self, source: Source, entry: Tensor, sets: Size) -> list[Tensor]:
        if source.terms is None:
            return []
        rows = source.terms.shape[0]
        each = rows // self.key_terms // self.groups  # rows of a term for one key head
        key_head = entry.scope.constant(np.arange(rows) // each % self.groups, "int64")
        lists = op("Expand", entry, [self.groups, 1]).take(key_head, 1)
        found = source.fetch(source.terms, lists, rows).reshape(0, self.key_terms, self.groups, each, sets, -1)
        return [found.take(term, 1).transpose(0, 1, 3, 2, 4) for term in range(self.key_terms)]


class RunningSoftmax:
    """The greatest score so far, the sum of exp(score - greatest), and the values summed with those weights."""

    def __init__(
        self, q: Tensor, tile: TokenTile, shape: tuple[int, int, int, int], sinks: Tensor | None, scoring: Scoring
    ) -> None:
        self.scoring = scoring
        self.scope, self.size, self.planned = q.scope, tile.size, tile.planned
        self.groups, self.sharing, self.width, self.value_dim = shape
        self.q = q
        lead = self.q.dim(0), self.groups, self.size, self.sharing
        peak = -1e30 if sinks is None else sinks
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
                found = source.fetch(cache, entry, self.groups)
                return widened(found, self.scope.dialect.products).reshape(0, 0, sets, -1, width)

            keys = fetch(source.keys, self.width)
            values = keys if source.values is None else fetch(source.values, self.value_dim)
            scores = product(self.q.reshape(0, 0, sets, -1, self.width), keys.transpose(0, 1, 2, 4, 3))
            scores = self.scoring(scores.reshape(0, 0, self.size, self.sharing, -1), source, entry, sets)
            if self.scoring.function:  # which may give anything for a key that is not seen
                scores = where(visible[:, :, :, None], scores, -np.inf)
            else:
                scores += where(visible, 0, -np.inf)[:, :, :, None]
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
    relative: Tensor | None,
    profiles: Tensor | None,
    score: fx.Graph | None,
    query_terms: Tensor | None,
    key_terms: Tensor | None,
    ring_terms: Tensor | None,
    new_terms: Tensor | None,
) -> Tensor:
    heads, width = q.shape
    groups = next(source.shape[0] for source in (keys, ring_keys) if source)
    plain = rate == 1 and not (selection or ring_keys or sinks or relative or score)
    if plain and keys and values and keys.rows and q.scope.dialect.products == "float32":
        return CausalAttention(q, keys, values, past, lengths, scale).result()

    sharing, (of_query, of_key) = heads // groups, count_terms(score, query_terms)

    def attend_tile(tile: TokenTile) -> list[Tensor]:
        def grouped(x: Tensor, size: int = 1) -> Tensor:
            """A weight or an activation [heads, size] in the tile's layout."""
            if x.is_weight:
                return x.reshape(groups, 1, sharing, size)
            return tile.of(x).reshape(0, 0, groups, sharing, size).transpose(0, 2, 1, 3, 4)

        real, start = tile.real(lengths), past[:, None]
        position, biases, extent, terms = start + tile.tokens, None, 0, []
        if relative and profiles:
            biases = product(grouped(relative, relative.shape[1]), op("Pad", profiles.transpose(1, 0), [0, 0, 0, 1]))
            extent = profiles.shape[0]
        if query_terms:
            rows = (query_terms.take(term, -2) for term in range(of_query))
            terms = [grouped(replace(row, is_weight=query_terms.is_weight)) for row in rows]
        scoring = Scoring(position[:, None, :, None, None], groups, sharing, biases, extent, score, terms, of_key)
        shape = groups, sharing, width, value_dim
        softmax = RunningSoftmax(grouped(q, width) * scale, tile, shape, sinks and grouped(sinks), scoring)
        if keys:
            cache = replace(Source.of(keys, values, key_terms), wraps=not keys.rows, rate=rate, origin=rate - 1)
            end = where(real, (position + 1) // rate, 0)
            if selection:
                softmax.over_selection(cache, tile.of(selection), selection.shape[1], block, end)
            else:
                softmax.over_range(cache, end * 0, end)
        if ring_keys and new_keys:
            oldest = maximum(oldest_seen(position, window, chunked), 0)
            softmax.over_range(Source.of(ring_keys, ring_values, ring_terms), oldest, where(real, start, 0))
            new = Source(
                _as_stored(new_keys, ring_keys),
                new_values and _as_stored(new_values, ring_keys),
                new_terms and ring_terms and _as_stored(new_terms, ring_terms),
                capacity=q.dim(1),
                longest=q.scope.dialect.most_tokens,
                origin=past[:, None, None, None, None],
            )
            softmax.over_range(new, maximum(oldest - start, 0), where(real, tile.tokens + 1, 0))
        return [softmax.result()]

    return by_tiles(q, SELECTING_QUERIES if selection else QUERIES, (heads, value_dim), attend_tile)[0]


def _as_stored(new: Tensor, ring: Tensor) -> Tensor:
    """This call's tokens as the ring will hold them, so that the way a sequence is split changes nothing."""
    return replace(narrowed(new.transpose(0, 2, 1, 3), ring.dtype), shape=ring.shape)
