"""Native sparse attention (Yuan et al., arXiv 2502.11089), with means for entries as in flash-linear-attention."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Self

from archc.blocks.base import Boundary, HeadDim, Mini, Mixer, Problem, must_divide, shrink_groups
from archc.blocks.mixers.softmax import attention
from archc.blocks.parts import block_means, project
from archc.blocks.rope import Rope, misfit, rotated, score_scale
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.attend import attend
from archc.plugins.select import select


@dataclass(frozen=True, kw_only=True)
class Nsa(Mixer):
    """Three gated softmaxes: over the blocks' means, the `top` blocks that the first weighs most, and a window."""

    keyword = "nsa"

    heads: int
    kv_heads: int
    head_dim: HeadDim
    block: Annotated[int, Mini(8)]
    top: Annotated[int, Mini(6)]  # counting the first block, the query's own and the one before that
    window: Annotated[int, Mini(24)]
    rope: Rope | None = None

    def conflicts(self) -> Iterator[Problem]:
        yield from (*must_divide(self, "kv_heads", "heads"), *misfit(self.rope, self.head_dim))
        if self.top < 3:
            yield Problem("top", "must be at least 3, since that many blocks are always kept")

    def boundaries(self) -> Iterator[Boundary]:
        yield from (*super().boundaries(), Boundary("window", self.window))
        yield from (Boundary("block", self.block), Boundary("top-k", self.top * self.block))

    def miniature(self) -> Self:
        kv_heads, heads = shrink_groups(self.kv_heads, self.heads)
        return replace(super().miniature(), kv_heads=kv_heads, heads=heads)

    def lower(self, g: Builder, x: Value) -> Value:
        q = rotated(g, self.rope, project(g, "q", x, self.heads, self.head_dim))
        k, v = (project(g, name, x, self.kv_heads, self.head_dim) for name in "kv")
        k, scale = rotated(g, self.rope, k), score_scale(self.rope, None, self.head_dim)
        keys, values = block_means(g, "mean_keys", k, self.block), block_means(g, "mean_values", v, self.block)
        g.charge(6 * q.type.size * keys.shape[1])
        over_means = {"keys": keys, "past": g.past, "lengths": g.lengths, "rate": self.block, "scale": scale}
        coarse = attend(q, values=values, value_dim=self.head_dim, **over_means)
        forced, top = {"initial": 1, "local": 2, "unfinished": True}, min(self.top, keys.shape[1] + 1)
        chosen = g.tap("selection", select(q, top=top, lists=self.kv_heads, softmax=True, **forced, **over_means))
        fine = attention(g, q, k, v, scale=scale, selection=chosen, block=self.block)
        with g.scope("window"):
            near = attention(g, q, k, v, scale=scale, window=self.window)
        gates = project(g, "gates", x, self.heads, 3, role="dense").apply("sigmoid").split(1, 1, 1)
        return project(g, "out", coarse * gates[0] + fine * gates[1] + near * gates[2], *x.shape)
