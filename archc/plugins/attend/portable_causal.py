"""Plain causal attention over a cache in standard ONNX, with the `Attention` operator.

Given the cache itself, ONNX Runtime's `Attention` would work through its whole capacity. So each turn of a loop gathers
the entries that it needs, for as many key heads as fit its room.
"""

from dataclasses import replace

import numpy as np

from archc.codegen.onnx.control import branch, loop
from archc.codegen.onnx.storage import widened
from archc.codegen.onnx.tensor import Scope, Tensor, ceil_div, maximum, minimum, op, where
from archc.plugins.cache.portable import head_starts

QUERIES = 128  # in a tile, at most
SCORES = 2**25  # that one `Attention` may hold, unless a single key head has more
GATHERED = 2**19  # elements of keys that a decode step copies at once, so that they stay in the processor's cache


class CausalAttention:
    """`attend` with a cache alone. Padding sees what its row's last token does, or else the first entry."""

    def __init__(self, q: Tensor, keys: Tensor, values: Tensor, past: Tensor, lengths: Tensor, scale: float) -> None:
        self.q, self.keys, self.values, self.past, self.scale = q, keys, values, past, float(scale)
        self.scope, self.batch, self.tokens = q.scope, q.dim(0), q.dim(1)
        (self.heads, self.width), self.groups, self.value_dim = q.shape, keys.shape[0], values.shape[2]
        self.sharing = self.heads // self.groups
        self.last = maximum(past + lengths - 1, 0)  # each row's last entry
        self.longest = self.last.reduce("Max", None) + 1
        self.entries = self.scope.arange(self.longest)
        # Masked entries repeat the last one, since the places after it may hold anything, or have no memory on a GPU.
        self.places = head_starts(keys)[..., None] + minimum(self.entries, self.last[:, None, None])
        self.mask = where(self.entries <= self.last[:, None, None], 0, -np.inf)  # of a call with one token

    def result(self) -> Tensor:
        one_token = self.tokens.equals(1)
        turns = self._turns(self.batch * self.longest * self.width, GATHERED)

        def looped(q: Tensor) -> Tensor:
            return branch(one_token, q, lambda q: self._long_step(q, turns), self._in_tiles)

        return branch(one_token & turns.equals(1), self.q, self._short_step, looped)

    def _short_step(self, q: Tensor) -> Tensor:
        """One token, where the nodes take longer than their arithmetic. Heads that share keys pass for its queries."""
        mask = self.scope.full(self.mask[:, None], self.batch, 1, self.sharing, self.longest)
        keys, values = self._gathered(self.places, q.scope)
        mixed = op("Attention", q.reshape(0, self.groups, -1, self.width), keys, values, mask, scale=self.scale)
        return mixed.reshape(0, 1, self.heads, self.value_dim)

    def _long_step(self, q: Tensor, turns: Tensor) -> Tensor:
        """One token, as two products. They use every thread on a single head, where `Attention` would use one."""
        places = self.places.reshape(turns, -1, self.longest)
        masks = self.scope.full(self.mask, self.batch, self.groups, self.longest).reshape(turns, -1, 1, self.longest)
        queries = (q * self.scale).reshape(turns, -1, self.sharing, self.width).transpose(0, 1, 3, 2)

        def some_heads(turn: Tensor) -> list[Tensor]:
            keys, values = self._gathered(places.take(turn), turn.scope)
            scores = (keys @ queries.take(turn)).transpose(0, 2, 1)
            return [op("Softmax", scores + masks.take(turn), axis=-1) @ values]

        return loop(q.scope, turns, some_heads)[0].reshape(-1, 1, self.heads, self.value_dim)

    def _in_tiles(self, q: Tensor) -> Tensor:
        """A turn takes one tile of one row. Its key heads pass for a batch, since OpenVINO needs fixed head counts."""
        tiles = ceil_div(self.tokens, QUERIES)
        size = ceil_div(self.tokens, tiles)
        turns = self._turns(self.sharing * size * self.longest, SCORES)  # for each tile
        tokens = minimum(self.scope.arange(tiles * size), self.tokens - 1)  # the last tile repeats the last token
        newest = minimum(self.past[:, None] + tokens, self.last[:, None]).reshape(-1, size)  # that each query sees
        starts, ends = newest.reduce("Min", 1), newest.reduce("Max", 1) + 1  # of the entries that a tile must mask
        paddings = starts * np.array([1, 0])
        places = self.places.reshape(-1, self.groups // turns, 1, self.longest)
        queries = q.take(tokens, 1).reshape(-1, size, self.heads, self.width).transpose(0, 2, 1, 3)
        queries = queries.reshape(-1, self.groups // turns, self.sharing, size, self.width)

        def some_heads(turn: Tensor) -> list[Tensor]:
            tile = turn // turns
            end, own_places = ends.take(tile), places.take(tile // tiles * turns + turn % turns)
            keys, values = self._gathered(op("Slice", own_places, [0], end, [2]), turn.scope)
            visible = op("Slice", self.entries, starts.take(tile), end) <= newest[..., None].take(tile)
            mask = op("Pad", where(visible, 0, -np.inf), paddings.take(tile), 0, [1])
            return [op("Attention", queries.take(turn), keys, values, mask, scale=self.scale)]

        (stacked,) = loop(q.scope, self.batch * tiles * turns, some_heads)
        joined = stacked.reshape(-1, self.heads, size, self.value_dim).transpose(0, 2, 1, 3)
        return joined.reshape(self.batch, -1, self.heads, self.value_dim)[:, : self.tokens]

    def _turns(self, each: Tensor, room: int) -> Tensor:
        """Into how many equal parts to divide the key heads, if one needs `each` elements of the `room`."""
        divisors = [parts for parts in range(1, self.groups + 1) if self.groups % parts == 0]
        fewest = [
            min(parts for parts in divisors if self.groups <= parts * max(fit, 1)) for fit in range(self.groups + 1)
        ]
        return self.scope.constant(fewest, "int64").take(minimum(room // each, self.groups))

    def _gathered(self, places: Tensor, scope: Scope) -> list[Tensor]:
        """Keys and values, copied only if this scope runs."""
        places = replace(places, scope=scope)
        return [widened(cache.reshape(-1, cache.shape[2]).take(places)) for cache in (self.keys, self.values)]
