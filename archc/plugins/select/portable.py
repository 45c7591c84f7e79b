"""Selection in standard ONNX: a tile of queries scores the entries seen so far, a piece at a time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import fx

from archc.codegen.onnx.control import TokenTile, by_tiles, loop, pieces, stack
from archc.codegen.onnx.storage import widened
from archc.codegen.onnx.tensor import (
    Size,
    Tensor,
    ceil_div,
    clip,
    concat,
    maximum,
    minimum,
    node,
    op,
    product,
    top_k,
    where,
)
from archc.plugins.cache.portable import entries, within
from archc.plugins.select import LARGEST, count_lists
from archc.plugins.tokenwise.portable import tokenwise

QUERIES = 32
ENTRIES = 4096  # scored at once, at most


def select(q: Tensor, keys: Tensor, weights: Tensor | None, lists: int | None, top: int, **given: Any) -> Tensor:
    lists = count_lists(q.shape[0], keys.shape[0], weights, lists)
    return by_tiles(q, QUERIES, (lists, top), lambda tile: [Ranking(tile, q, keys, weights, lists, **given).best(top)])[
        0
    ]


@dataclass(frozen=True)
class Ranking:
    """One tile of queries. The entries that a query scores have consecutive *places*, in the cache's order."""

    tile: TokenTile
    q: Tensor
    keys: Tensor
    weights: Tensor | None
    lists: int
    past: Tensor
    lengths: Tensor
    rate: int
    block: int
    local: int
    initial: int
    unfinished: bool
    scale: float
    softmax: bool
    score: fx.Graph | None
    pool: fx.Graph | None
    among: Tensor | None
    among_block: int

    def best(self, top: int) -> Tensor:
        scope, tile, block, (key_heads, room, width) = self.q.scope, self.tile, self.block, self.keys.shape
        each = self.q.shape[0]  # elements that a place costs a query
        if self.among:
            room, each = self.among.shape[1] * self.among_block, max(each, key_heads * width)
        capacity = ceil_div(room + self.unfinished, block)
        seen = ceil_div(self._entries(self.rate - 1) if self.unfinished else self.places, block)  # runs
        at_once = minimum(scope.dialect.room // (tile.planned * each), ENTRIES)
        number, runs = pieces(maximum(seen.reduce("Max", None), 1), capacity, at_once // block)
        log_mass = self._log_mass(number, runs * block) if self.softmax else None

        most, filler = ceil_div(capacity, runs), scope.full(-np.inf, self.q.dim(0), tile.size, self.lists, runs)
        scores = stack(seen.scope, number, most, lambda piece: self._run_scores(piece, runs * block, log_mass), filler)
        scores = scores.transpose(1, 2, 3, 0, 4).reshape(0, 0, 0, -1)
        scored = (most if scope.dialect.fixed_shapes else number) * runs
        run = scope.arange(scored)
        if self.local:
            scores = where((run >= seen - self.local) & (run < seen), np.inf, scores)
        if self.initial:
            scores = where(run < minimum(seen, self.initial), np.inf, scores)
        kept = minimum(scored, top)
        values, chosen = top_k(scores, kept)
        if self.among:
            slots = self._slots(chosen).reshape(0, 0, -1)
            firsts = op("GatherElements", self.candidates, slots, axis=2).reshape(0, 0, self.lists, -1)
            chosen = firsts + chosen % self.among_block
        chosen = where(values > -np.inf, chosen.to("int32"), -1)
        if kept is top:
            return chosen
        rest = scope.full(-1, *map(chosen.dim, range(3)), top - kept, dtype="int32")
        return concat([chosen, rest], 3)  # on CUDA, Pad cannot take integers

    def _entries(self, ahead: int = 0) -> Tensor:
        """[batch, queries, 1, 1]: the entries that are finished `ahead` tokens after each query."""
        finished = (self.past[:, None] + self.tile.tokens + (1 + ahead)) // self.rate
        return where(self.tile.real(self.lengths), finished, 0)[..., None, None]

    @cached_property
    def candidates(self) -> Tensor:
        """[batch, queries, n]: the first entry of each listed run, in rising order. No run begins past the cache."""
        assert self.among
        runs = self.tile.of(self.among).reshape(0, 0, -1).to("float32")  # TopK takes no integers in TensorRT
        runs = where(runs < 0, self.keys.shape[1], runs)
        ordered, _ = node("TopK", [runs, [self.among.shape[1]]], [None, "int64"], largest=0)
        return ordered.to("int64") * self.among_block

    @cached_property
    def places(self) -> Tensor:
        """[batch, queries, 1, 1]: how many entries each query scores."""
        if not self.among:
            return self._entries()
        return clip(self._entries() - self.candidates[:, :, None], 0, self.among_block).reduce("Sum", 3)

    def _slots(self, places: Tensor) -> Tensor:
        """Which of the candidates holds each place."""
        assert self.among
        return minimum(places // self.among_block, self.among.shape[1] - 1)

    def _products(self, piece: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        """A piece of `size` places: their products [batch, queries, heads, size], and which of them are visible."""
        keys, tile, (key_heads, capacity, width) = self.keys, self.tile, self.keys.shape
        place = piece * size + self.q.scope.arange(size)
        entry, sets = place[None, None], tile.size if self.among else 1  # the queries share their entries, or do not
        if self.among:
            entry = (self.candidates.take(self._slots(place), 2) + place % self.among_block).reshape(0, 1, -1)
        if keys.rows:
            found = entries(keys, within(keys, entry, self._entries().reshape(0, -1)), key_heads)
        elif self.among:
            found = entries(keys, minimum(entry, capacity - 1), key_heads)
        else:
            found = keys.take(minimum(place, capacity - 1), 2)
        found = widened(found, keys.scope.dialect.products).reshape(0, 0, sets, -1, width)
        queries = tile.of(self.q).reshape(0, 0, key_heads, -1).transpose(0, 2, 1, 3).reshape(0, 0, sets, -1, width)
        products = product(queries, found.transpose(0, 1, 2, 4, 3)) * self.scale
        if key_heads > 1:
            products = products.reshape(0, 0, tile.size, -1).transpose(0, 2, 1, 3)
        return products.reshape(0, tile.size, self.q.shape[0], -1), place < self.places

    def _log_mass(self, number: Size, size: Size) -> Tensor:
        """[batch, queries, heads, 1]: the logarithm of each softmax's denominator, from a pass of its own."""

        def add(piece: Tensor, peak: Tensor, mass: Tensor) -> list[Tensor]:
            products, visible = self._products(piece, size)
            products = products + where(visible, 0, -np.inf)
            higher = maximum(peak, products.reduce("Max", -1))
            return [higher, mass * (peak - higher).exp() + (products - higher).exp().reduce("Sum", -1)]

        starts = (self.q.scope.full(start, self.q.dim(0), self.tile.size, self.q.shape[0], 1) for start in (-1e30, 0))
        peak, mass = loop(self.places.scope, number, add, *starts)
        return peak + op("Log", mass)

    def _run_scores(self, piece: Tensor, size: Size, log_mass: Tensor | None) -> Tensor:
        """[batch, queries, lists, size / block], with -inf for a run that has no visible entry."""
        products, visible = self._products(piece, size)
        scores = self._entry_scores((products - log_mass).exp() if log_mass else products)
        if self.pool and self.block > 1:
            scores, visible = self._pooled(self.pool, scores, visible)
        if self.score or self.pool or self.softmax:  # a hidden entry's score may be NaN
            scores = where(visible, clip(scores, -LARGEST, LARGEST), -np.inf)
        else:
            scores = scores + where(visible, 0, -np.inf)
        if self.pool or self.block == 1:
            return scores
        return op("ReduceMax", scores.reshape(0, 0, 0, -1, self.block), [-1], keepdims=0)

    def _entry_scores(self, terms: Tensor) -> Tensor:
        summed, weights = self.q.shape[0] // self.lists, self.weights and self.tile.of(self.weights)
        if self.score:
            (terms,) = tokenwise((terms, weights[..., None]) if weights else (terms,), self.score)
        elif weights:
            terms = op("Relu", terms).reshape(0, 0, self.lists, summed, -1)
            return (weights.reshape(0, 0, self.lists, 1, summed) @ terms).reshape(0, 0, 0, -1)
        return op("ReduceSum", terms.reshape(0, 0, self.lists, summed, -1), [3], keepdims=0) if summed > 1 else terms

    def _pooled(self, pool: fx.Graph, scores: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Each run's score, and whether it is visible."""
        scores, visible = (x.reshape(0, 0, 0, -1, self.block) for x in (scores, visible.to("float32")))

        def add(turn: Tensor, so_far: Tensor) -> list[Tensor]:
            (joined,) = tokenwise((so_far, scores.take(turn + 1, 4)), pool)
            return [where(visible.take(turn + 1, 4) > 0, joined, so_far)]

        return loop(scores.scope, self.block - 1, add, scores.take(0, 4))[0], visible.take(0, 4) > 0
