"""Mixture of block attention (Lu et al., arXiv 2502.13189)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Self

from archc.blocks.base import Boundary, HeadDim, Mini, Mixer, Problem, must_divide, shrink_groups
from archc.blocks.mixers.softmax import attention
from archc.blocks.parts import block_means, project
from archc.blocks.rope import Rope, misfit, rotated, score_scale
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.select import select


@dataclass(frozen=True, kw_only=True)
class Moba(Mixer):
    """Each query head sees its own block of tokens, and the `top` - 1 earlier ones whose mean keys it scores best."""

    keyword = "moba"

    heads: int
    kv_heads: int
    head_dim: HeadDim
    block: Annotated[int, Mini(8)]
    top: Annotated[int, Mini(4)]
    rope: Rope | None = None

    def conflicts(self) -> Iterator[Problem]:
        yield from must_divide(self, "kv_heads", "heads")
        yield from misfit(self.rope, self.head_dim)

    def boundaries(self) -> Iterator[Boundary]:
        yield from (*super().boundaries(), Boundary("block", self.block), Boundary("top-k", self.top * self.block))

    def miniature(self) -> Self:
        kv_heads, heads = shrink_groups(self.kv_heads, self.heads)
        return replace(super().miniature(), kv_heads=kv_heads, heads=heads)

    def lower(self, g: Builder, x: Value) -> Value:
        q = rotated(g, self.rope, project(g, "q", x, self.heads, self.head_dim))
        k = rotated(g, self.rope, project(g, "k", x, self.kv_heads, self.head_dim))
        v = project(g, "v", x, self.kv_heads, self.head_dim)
        means = block_means(g, "mean_keys", k, self.block)
        g.charge(2 * q.type.size * means.shape[1])
        top = min(self.top, means.shape[1] + 1)
        chosen = select(q, means, g.past, g.lengths, top=top, rate=self.block, local=1, unfinished=True)

        # A key head reads one selection at a time, so the query heads that share it take turns.
        turns, scale = self.heads // self.kv_heads, score_scale(self.rope, None, self.head_dim)
        queries = q.reshape(self.kv_heads, -1).split(*[self.head_dim] * turns)
        selections = g.tap("selection", chosen).reshape(self.kv_heads, -1).split(*[top] * turns)
        results = (
            attention(g, query, k, v, scale=scale, selection=selection, block=self.block)
            for query, selection in zip(queries, selections, strict=True)
        )
        return project(g, "out", ops.concat(tuple(results), -1), *x.shape)
