"""Attention over a window of tokens and a compressed history: CSA and HCA."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from archc.blocks.base import Boundary, HeadDim, Mini, Mixer, Problem, Rank, must_divide, shrink_groups
from archc.blocks.index import Dsa
from archc.blocks.parts import Ring, cached, pooled, project
from archc.blocks.rope import Rope, misfit, rotated, score_scale
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.attend import attend
from archc.plugins.linear import linear


@dataclass(frozen=True, kw_only=True)
class Compressed(Mixer):
    """One vector a token is key and value for every head. A softmax with a sink covers the window and the entries.

    HCA has a `rate`; CSA adds `overlap` and an `index`; with no `rate` there is only the window.

    Compressed sparse attention (CSA) and heavily compressed attention (HCA): "DeepSeek-V4" (arXiv:2606.19348).
    """

    keyword = "compressed"

    heads: int
    head_dim: HeadDim
    q_rank: Rank
    out_groups: int  # groups of heads, each projected to `out_rank` before the output projection
    out_rank: Rank
    window: Annotated[int, Mini(24)]
    rate: Annotated[int | None, Mini(16)] = None  # tokens in an entry
    overlap: bool = False  # an entry also pools the group before its own
    index: Dsa | None = None
    rope: Rope | None = None

    def conflicts(self) -> Iterator[Problem]:
        yield from must_divide(self, "out_groups", "heads")
        yield from misfit(self.rope, self.head_dim)
        for option in ("overlap", "index"):
            if getattr(self, option) and not self.rate:
                yield Problem(option, "needs a `rate`")
        if self.index and (self.index.pool or self.index.eps != Dsa.eps):
            yield Problem("index", "cannot have a `pool` or an `eps` here, where its keys are made as the entries are")

    def boundaries(self) -> Iterator[Boundary]:
        yield from self.rope.boundaries() if self.rope else ()
        yield Boundary("window", self.window)
        if self.rate:
            yield Boundary("compression rate", self.rate)
            if self.index:
                yield Boundary("top-k", (self.index.top + 1) * self.rate - 1)

    def miniature(self) -> Self:
        out_groups, heads = shrink_groups(self.out_groups, self.heads)
        return replace(super().miniature(), out_groups=out_groups, heads=heads)

    def lower(self, g: Builder, x: Value) -> Value:
        latent = g.norm("q_norm", project(g, "q_down", x, self.q_rank))
        q = rotated(g, self.rope, ops.rms(project(g, "q", latent, self.heads, self.head_dim), g.eps))
        kv = rotated(g, self.rope, g.norm("kv_norm", project(g, "kv", x, 1, self.head_dim)))
        ring = Ring.of(g, "window", kv, self.window, g.options.cache_dtype)
        history, entries_read = self._history(g, x, latent, self.rate) if self.rate else ({}, 0)
        g.charge(4 * self.heads * self.head_dim * (ring.old.shape[1] + entries_read))
        y = attend(
            q,
            g.past,
            g.lengths,
            scale=score_scale(self.rope, None, self.head_dim),
            value_dim=self.head_dim,
            ring_keys=ring.old,
            new_keys=kv,
            window=self.window,
            sinks=g.weight("sinks", self.heads, spread=1.0),
            **history,
        )
        ring.advance(g, y)
        groups = rotated(g, self.rope, y, inverse=True).reshape(self.out_groups, -1)
        groups = linear(groups, g.matrix("out_groups", self.out_groups, self.out_rank, groups.shape[1]))
        return project(g, "out", groups, *x.shape)

    def _history(self, g: Builder, x: Value, latent: Value, rate: int) -> tuple[dict[str, Any], int]:
        entries = self._entries(g, x, self.head_dim, self.rope, rate)
        if not self.index:
            return {"keys": entries, "rate": rate}, entries.shape[1]
        with g.scope("index"):
            keys = self._entries(g, x, self.index.head_dim, self.index.rope, rate)
            selection = self.index.rank(g, x, latent, keys, rate)
        return {"keys": entries, "rate": rate, "selection": selection.runs}, selection.entries

    def _entries(self, g: Builder, x: Value, width: int, rope: Rope | None, rate: int) -> Value:
        groups = 1 + self.overlap
        with g.scope("pool"):
            values, gates = (project(g, name, x, 1, groups * width) for name in ("values", "gates"))
            entries = pooled(g, values, gates, g.weight("bias", rate, groups * width, spread=0.5), overlap=self.overlap)
            return cached(g, "entries", rotated(g, rope, g.norm("norm", entries), rate=rate), rate)
