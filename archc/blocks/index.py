"""Indexers, which choose the cache entries that a sparse attention layer reads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Self

from archc.blocks.base import Block, Boundary, HeadDim, Mini, Mixer, Problem
from archc.blocks.parts import cached, project
from archc.blocks.rope import Rope, misfit, rotated
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.select import select


@dataclass(frozen=True)
class Selection:
    runs: Value  # [lists, top]
    block: int  # entries in a run

    @property
    def entries(self) -> int:
        return self.runs.shape[1] * self.block


@dataclass(frozen=True, kw_only=True)
class Index(Block):
    category = "index"

    def select(self, g: Builder, x: Value, query_source: Value, key_heads: int) -> Selection:
        raise NotImplementedError

    def unmet(self, earlier: list[Mixer]) -> Iterator[Problem]:
        yield from ()


@dataclass(frozen=True, kw_only=True)
class Dsa(Index):
    """Keeps the `top` entries by sum(w * relu(q . k)) over index heads, which share one key.

    DeepSeek Sparse Attention: "DeepSeek-V3.2" (arXiv:2512.02556).
    """

    keyword = "dsa"

    heads: Annotated[int, Mini(16)]  # with fewer, scores often tie at exactly zero
    head_dim: HeadDim
    top: Annotated[int, Mini(16)]
    rope: Rope | None = None

    def conflicts(self) -> Iterator[Problem]:
        yield from misfit(self.rope, self.head_dim)

    def boundaries(self) -> Iterator[Boundary]:
        yield Boundary("top-k", self.top)

    def select(self, g: Builder, x: Value, query_source: Value, key_heads: int) -> Selection:
        with g.scope("index"):
            key = project(g, "k", x, 1, self.head_dim)
            key = key - ops.total(key) * (1 / self.head_dim)
            key = g.norm("k_norm", key, eps=1e-6, offset=False) + g.weight("k_norm_bias", self.head_dim)
            g.shared[Dsa] = self.rank(g, x, query_source, cached(g, "keys", rotated(g, self.rope, key)), rate=1)
        return g.shared[Dsa]

    def rank(self, g: Builder, x: Value, query_source: Value, keys: Value, rate: int) -> Selection:
        """Choose among `keys`, a cache with one entry for every `rate` tokens."""
        q = rotated(g, self.rope, project(g, "q", query_source, self.heads, self.head_dim))
        weights = project(g, "weights", x, self.heads, role="dense") * (self.heads * self.head_dim) ** -0.5
        g.charge(2 * self.heads * self.head_dim * keys.shape[1])
        runs = select(q, keys, g.past, g.lengths, top=min(self.top, keys.shape[1]), weights=weights, rate=rate)
        return Selection(g.tap("selection", runs), 1)


@dataclass(frozen=True, kw_only=True)
class Reuse(Index):
    """IndexShare: the tokens that the latest `dsa` indexer chose."""

    keyword = "reuse"

    def unmet(self, earlier: list[Mixer]) -> Iterator[Problem]:
        if not any(isinstance(getattr(mixer, "index", None), Dsa) and not hasattr(mixer, "rate") for mixer in earlier):
            yield Problem("index", "reuses a selection, but no earlier layer has a `dsa` index over tokens")

    def select(self, g: Builder, x: Value, query_source: Value, key_heads: int) -> Selection:
        return g.shared[Dsa]


@dataclass(frozen=True, kw_only=True)
class Msa(Index):
    """Each key head keeps the `top` blocks of tokens by their best q . k, the last `local` blocks among them.

    Lai et al., "MiniMax Sparse Attention" (arXiv:2606.13392).
    """

    keyword = "msa"
    may_be_zero = ("local",)

    head_dim: HeadDim
    block: Annotated[int, Mini(8)]
    top: Annotated[int, Mini(4)]
    local: int = 1
    rope: Rope | None = None

    def conflicts(self) -> Iterator[Problem]:
        yield from misfit(self.rope, self.head_dim)
        if self.local > self.top:
            yield Problem("local", f"must be at most `top` ({self.top})")

    def boundaries(self) -> Iterator[Boundary]:
        yield Boundary("block", self.block)
        yield Boundary("top-k", self.top * self.block)

    def miniature(self) -> Self:
        return replace(super().miniature(), local=min(self.local, 2))

    def select(self, g: Builder, x: Value, query_source: Value, key_heads: int) -> Selection:
        with g.scope("index"):
            q = rotated(g, self.rope, g.norm("q_norm", project(g, "q", x, key_heads, self.head_dim)))
            keys = cached(g, "keys", rotated(g, self.rope, g.norm("k_norm", project(g, "k", x, 1, self.head_dim))))
            g.charge(2 * key_heads * self.head_dim * keys.shape[1])
            top = min(self.top, -(-keys.shape[1] // self.block))
            runs = select(q, keys, g.past, g.lengths, top=top, block=self.block, local=self.local)
            return Selection(g.tap("selection", runs), self.block)
