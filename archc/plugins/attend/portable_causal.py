"""Plain causal attention over a cache in standard ONNX.

Given the cache itself, ONNX Runtime's `Attention` would work through its whole capacity. So each turn of a loop gathers
the entries that it needs, for as many key heads as fit its room. A short context then takes `Attention`. A long one
takes two products and a softmax, which are faster there since only the newest entries need a mask.
"""

from dataclasses import replace

import numpy as np

from archc.codegen.onnx.control import branch, loop
from archc.codegen.onnx.storage import widened
from archc.codegen.onnx.tensor import Scope, Tensor, ceil_div, concat, maximum, minimum, op, where
from archc.plugins.cache.portable import head_starts

QUERIES = 128  # in a tile, at most
GATHERED = 2**19  # elements of keys that a decode step copies at once, so that they stay in the processor's cache
SCORES = 2**23  # of a tile, past which they leave the processor's cache and `Attention` is the slower
BLOCK = 128  # entries that a decode step copies in one piece


class CausalAttention:
    """`attend` with a cache alone. Padding sees what its row's last token does, or else the first entry."""

    def __init__(self, q: Tensor, keys: Tensor, values: Tensor, past: Tensor, lengths: Tensor, scale: float) -> None:
        self.q, self.keys, self.values, self.past, self.scale = q, keys, values, past, float(scale)
        self.scope, self.batch, self.tokens = q.scope, q.dim(0), q.dim(1)
        (self.heads, self.width), self.groups, self.value_dim = q.shape, keys.shape[0], values.shape[2]
        self.sharing = self.heads // self.groups
        self.last = maximum(past + lengths - 1, 0)  # each row's last entry
        self.longest = self.last.reduce("Max", None) + 1
        self.starts, self.entries = head_starts(keys), self.scope.arange(self.longest)
        self.tiles = ceil_div(self.tokens, QUERIES)  # of each row
        self.tile = ceil_div(self.tokens, self.tiles)
        self.tiled = minimum(self.scope.arange(self.tiles * self.tile), self.tokens - 1)  # the last token repeats
        # [batch * tiles, tile]: the last entry that each query sees.
        self.newest = minimum(past[:, None] + self.tiled, self.last[:, None]).reshape(-1, self.tile)

    def result(self) -> Tensor:
        one_token = self.tokens.equals(1)
        fits = self._turns(self.batch * self.longest * self.width).equals(1)

        def prompt(q: Tensor) -> Tensor:
            return branch(self.heads * self.tile * self.longest < SCORES, q, self._short_prompt, self._long_prompt)

        def looped(q: Tensor) -> Tensor:
            return branch(one_token, q, self._long_step, prompt)

        shape = self.batch, self.tokens, self.heads, self.value_dim
        return branch(one_token & fits, self.q, self._short_step, looped, *shape)

    def _short_step(self, q: Tensor) -> Tensor:
        """One token, where the nodes take longer than their arithmetic. Heads that share keys pass for its queries."""
        mask = where(self.entries <= self.last[:, None, None], 0, -np.inf)
        mask = self.scope.full(mask[:, None], self.batch, 1, self.sharing, self.longest)
        keys, values = self._gathered(self._places(self.entries), q.scope)
        mixed = op("Attention", q.reshape(0, self.groups, -1, self.width), keys, values, mask, scale=self.scale)
        return mixed.reshape(0, 1, self.heads, self.value_dim)

    def _long_step(self, q: Tensor) -> Tensor:
        """One token. A turn takes some key heads of one row: their full blocks, and apart from those the last one."""
        turns = self._turns(self.longest * self.width)  # for each row
        together = self.groups // turns
        full = self.last // BLOCK
        newest = full[:, None, None] * BLOCK + self.scope.arange(BLOCK)
        newest_places = self._places(newest).reshape(-1, together, 1, BLOCK)
        masks = where(newest <= self.last[:, None, None], 0, -np.inf).reshape(-1, BLOCK, 1)
        queries = (q * self.scale).reshape(-1, together, 1, self.sharing, self.width).transpose(0, 1, 2, 4, 3)
        starts = self.starts.reshape(-1, together, 1)

        def some_heads(turn: Tensor) -> list[Tensor]:
            row, query = turn // turns, queries.take(turn)
            keys, values = self._blocks(starts.take(turn), full.take(row))
            new_keys, new_values = self._gathered(newest_places.take(turn), turn.scope)
            scores = concat([new_keys @ query + masks.take(row), keys @ query], 1)  # [heads, blocks, BLOCK, sharing]
            weights = op("Softmax", scores.reshape(0, -1, self.sharing).transpose(0, 2, 1), axis=-1)
            weights = weights.reshape(0, 0, -1, BLOCK).transpose(0, 2, 1, 3)
            return [concat([weights[:, :1] @ new_values, weights[:, 1:] @ values], 1).reduce("Sum", 1)]

        return loop(q.scope, self.batch * turns, some_heads)[0].reshape(-1, 1, self.heads, self.value_dim)

    def _short_prompt(self, q: Tensor) -> Tensor:
        """A turn takes one tile of one row. Its key heads pass for a batch, since OpenVINO needs fixed head counts."""
        queries = self._in_tiles(q).reshape(-1, self.groups, self.sharing, self.tile, self.width)
        firsts, ends = self.newest.reduce("Min", 1), self.newest.reduce("Max", 1) + 1  # of the entries that it masks
        paddings, places = firsts * np.array([1, 0]), self._places(self.entries)[:, :, None]

        def one_tile(turn: Tensor) -> list[Tensor]:
            end = ends.take(turn)
            keys, values = self._gathered(op("Slice", places.take(turn // self.tiles), [0], end, [2]), turn.scope)
            visible = op("Slice", self.entries, firsts.take(turn), end) <= self.newest[..., None].take(turn)
            mask = op("Pad", where(visible, 0, -np.inf), paddings.take(turn), 0, [1])
            return [op("Attention", queries.take(turn), keys, values, mask, scale=self.scale)]

        return self._joined(loop(q.scope, self.batch * self.tiles, one_tile)[0])

    def _long_prompt(self, q: Tensor) -> Tensor:
        """A turn takes one key head of one tile. It masks only the tile's own entries, which get a softmax apart.

        In the softmax over the earlier entries, the tile's first stands for them all. One more channel raises its
        score to their log-sum-exp, so that its weight is their share of the whole.
        """
        queries = self._in_tiles(q * self.scale).reshape(-1, self.sharing * self.tile, self.width)
        firsts, starts = self.newest.reduce("Min", 1), self.starts.reshape(-1)

        def one_head(turn: Tensor) -> list[Tensor]:
            tile, query = turn // self.groups, queries.take(turn)
            first, newest = firsts.take(tile), self.newest.take(tile)
            start = starts.take(tile // self.tiles * self.groups + turn % self.groups)
            own_keys, own_values = self._gathered(start + newest, turn.scope)
            scores = query @ own_keys.transpose(1, 0)
            mask = where(first + self.scope.arange(self.tile) <= newest[:, None], 0, -np.inf)
            scores = (scores.reshape(self.sharing, self.tile, -1) + mask).reshape(-1, self.tile)
            peak = scores.reduce("Max", -1)
            own_weights = (scores - peak).exp()
            total = own_weights.reduce("Sum", -1)

            seen = self.entries[: first.take(0) + 1]
            keys, values = self._gathered(start + seen, turn.scope)
            keys = concat([keys, seen.equals(first).to("float32")[:, None]], 1)
            query = concat([query, peak - scores[:, :1] + op("Log", total)], 1)
            weights = op("Softmax", query @ keys.transpose(1, 0), axis=-1)
            return [weights @ values + weights[:, -1:] * (own_weights @ own_values / total - own_values[:1])]

        return self._joined(loop(q.scope, self.batch * self.tiles * self.groups, one_head)[0])

    def _in_tiles(self, q: Tensor) -> Tensor:
        """[batch * tiles, heads, tile, width]."""
        return q.take(self.tiled, 1).reshape(-1, self.tile, self.heads, self.width).transpose(0, 2, 1, 3)

    def _joined(self, tiles: Tensor) -> Tensor:
        joined = tiles.reshape(-1, self.heads, self.tile, self.value_dim).transpose(0, 2, 1, 3)
        return joined.reshape(self.batch, -1, self.heads, self.value_dim)[:, : self.tokens]

    def _places(self, entries: Tensor) -> Tensor:
        """[batch, key heads, n]. Entries past a row's last repeat it: their places may hold anything, or no memory."""
        return self.starts[..., None] + minimum(entries, self.last[:, None, None])

    def _turns(self, each: Tensor) -> Tensor:
        """Into how many equal parts to divide the key heads, if one needs `each` of the GATHERED elements."""
        divisors = [parts for parts in range(1, self.groups + 1) if self.groups % parts == 0]
        fewest = [
            min(parts for parts in divisors if self.groups <= parts * max(fit, 1)) for fit in range(self.groups + 1)
        ]
        return self.scope.constant(fewest, "int64").take(minimum(GATHERED // each, self.groups))

    def _gathered(self, places: Tensor, scope: Scope) -> list[Tensor]:
        """Keys and values, copied only if this scope runs."""
        places = replace(places, scope=scope)
        return [widened(cache.reshape(-1, cache.shape[2]).take(places)) for cache in (self.keys, self.values)]

    def _blocks(self, starts: Tensor, count: Tensor) -> list[Tensor]:
        """The first keys and values [heads, count, BLOCK, width] of the heads that begin at `starts` [heads, 1]."""
        blocks = count.scope.arange(count)
        if self.keys.shape[1] % BLOCK:
            return self._gathered((starts + blocks * BLOCK)[..., None] + self.scope.arange(BLOCK), count.scope)
        whole = (cache.reshape(-1, BLOCK, cache.shape[2]) for cache in (self.keys, self.values))
        return [widened(cache.take(starts // BLOCK + blocks)) for cache in whole]  # one copy a block, not an entry
