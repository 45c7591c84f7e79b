"""Attention over a window of tokens and a compressed history: CSA and HCA."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Annotated, Any, Literal, Self

from archc.blocks.base import Boundary, HeadDim, Mini, Mixer, Problem, Rank, must_divide, shrink_groups
from archc.blocks.index import Dsa, Index, Query, Reuse, Selection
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

    HCA has a `rate`; CSA adds `overlap` and an `index`; with no `rate` there is only the window. Layers of one
    `rate` can share entries, selections and candidates.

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
    position_bias: bool = True  # of the gates, for each token of a group
    shared_kv: bool = False  # read the entries and index keys of the latest layer that made them
    index: Index | None = None
    index_keys: Literal["pooled", "entries"] = "pooled"  # pooled from the tokens, or projected from the entries
    candidates: Annotated[int | None, Mini(8)] = None  # blocks of entries that the index keeps for `confined` layers
    candidate_block: Annotated[int | None, Mini(4)] = None  # entries
    confined: bool = False  # the index chooses among the latest candidates
    head_norm: bool = True  # of each query head, without a weight
    rope: Rope | None = None

    def conflicts(self) -> Iterator[Problem]:
        yield from must_divide(self, "out_groups", "heads")
        yield from misfit(self.rope, self.head_dim)
        for option in ("overlap", "shared_kv", "index"):
            if getattr(self, option) and not self.rate:
                yield Problem(option, "needs a `rate`")
        if not isinstance(self.index, Dsa | Reuse | None):
            yield Problem("index", "must be `dsa` or `reuse` here")
        if self._indexer and (self._indexer.pool or self._indexer.eps != Dsa.eps):
            yield Problem("index", "cannot have a `pool` or an `eps` here, where its keys are made as the entries are")
        for option in ("candidates", "confined"):
            if getattr(self, option) and not self._indexer:
                yield Problem(option, "needs a `dsa` index")
        for option, needed in permutations(("candidates", "candidate_block")):
            if getattr(self, option) and not getattr(self, needed):
                yield Problem(option, f"needs `{needed}`")
        if self.candidates and self.confined:
            yield Problem("confined", "cannot be combined with `candidates`")

    def unmet(self, earlier: list[Mixer]) -> Iterator[Problem]:
        alike = [mixer for mixer in earlier if isinstance(mixer, Compressed) and mixer.rate == self.rate]
        if self.shared_kv and not any(set(mixer._widths.items()) >= set(self._widths.items()) for mixer in alike):
            yield Problem("shared_kv", "needs an earlier layer with the same `rate`, and entries and keys as wide")
        if isinstance(self.index, Reuse) and not any(mixer._indexer for mixer in alike):
            yield Problem("index", "reuses a selection, but no earlier layer with the same `rate` has a `dsa` index")
        if self.confined and not any(mixer.candidates for mixer in alike):
            yield Problem("confined", "needs an earlier layer with the same `rate` that has `candidates`")

    @property
    def _indexer(self) -> Dsa | None:
        return self.index if isinstance(self.index, Dsa) else None

    @property
    def _widths(self) -> dict[str, int]:
        """Of what it caches."""
        return {"entries": self.head_dim} | ({"keys": self._indexer.head_dim} if self._indexer else {})

    def boundaries(self) -> Iterator[Boundary]:
        yield from self.rope.boundaries() if self.rope else ()
        yield Boundary("window", self.window)
        if self.rate:
            yield Boundary("compression rate", self.rate)
            if self._indexer:
                yield Boundary("top-k", (self._indexer.top + 1) * self.rate - 1)
            if self.candidates and self.candidate_block:
                yield Boundary("candidates", (self.candidates * self.candidate_block + 1) * self.rate - 1)

    def miniature(self) -> Self:
        out_groups, heads = shrink_groups(self.out_groups, self.heads)
        return replace(super().miniature(), out_groups=out_groups, heads=heads)

    def lower(self, g: Builder, x: Value) -> Value:
        latent = g.norm("q_norm", project(g, "q_down", x, self.q_rank))
        q = project(g, "q", latent, self.heads, self.head_dim)
        q = rotated(g, self.rope, ops.rms(q, g.eps) if self.head_norm else q)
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
        """The arguments of `attend` for the entries, and how many of them a token reads."""
        made = None if self.shared_kv else self._pooled(g, x, self.head_dim, rate)
        entries = self._cache(g, "entries", made and rotated(g, self.rope, made, rate=rate), rate)
        if not self.index:
            return {"keys": entries, "rate": rate}, entries.shape[1]
        if index := self._indexer:
            with g.scope("index"):
                keys = self._cache(g, "keys", made and self._index_keys(g, x, made, index, rate), rate)
                query = index.query(g, x, latent)
                g.shared[Reuse, rate] = index.rank(g, query, keys, rate, self._among(g, query, keys, index.top, rate))
        selection = g.shared[Reuse, rate]
        return {"keys": entries, "rate": rate, "selection": selection.runs}, selection.entries

    def _pooled(self, g: Builder, x: Value, width: int, rate: int) -> Value:
        """The entries [1, width] that this call's tokens complete, before their rotation."""
        wide = (1 + self.overlap) * width
        with g.scope("pool"):
            values = project(g, "values", x, 1, wide)
            if rate == 1 and not (self.overlap or self.position_bias):  # a softmax over one token needs no gate
                return g.norm("norm", values)
            gates = project(g, "gates", x, 1, wide)
            if self.position_bias:
                bias = g.weight("bias", rate, wide, spread=0.5)
            else:
                bias = g.constant([0.0] * (rate * wide), rate, wide)
            return g.norm("norm", pooled(g, values, gates, bias, overlap=self.overlap))

    def _index_keys(self, g: Builder, x: Value, entries: Value, index: Dsa, rate: int) -> Value:
        if self.index_keys == "pooled":
            keys = self._pooled(g, x, index.head_dim, rate)
        else:
            keys = g.norm("k_norm", project(g, "k", entries, 1, index.head_dim))
        return rotated(g, index.rope, keys, rate=rate)

    def _cache(self, g: Builder, name: str, new: Value | None, rate: int) -> Value:
        """That of `new`, or else of the latest layer's. Layers share one cache only within a pipeline stage."""
        layout = name, self._widths[name], rate
        latest = g.shared[layout] = new or g.shared[layout]
        with g.scope("pool"):
            return g.once((latest, g.stage), lambda: cached(g, "entries", latest, rate))

    def _among(self, g: Builder, query: Query, keys: Value, top: int, rate: int) -> Selection | None:
        """The blocks of entries that hold this layer's selection, if some are ruled out. It may leave its own."""
        if not (self.candidates and (block := self.candidate_block)):
            return g.shared["candidates", rate] if self.confined else None
        blocks = None
        if keys.shape[1] > self.candidates * block:
            runs = query.best(g, keys, rate, keys.shape[1], top=self.candidates, block=block, local=1)
            blocks = Selection(g.tap("candidates", runs), block)
        g.shared["candidates", rate] = blocks
        # The best entries lie in at most `top` blocks, and those rank first after the newest block.
        return blocks if self.candidates > top else None
