"""Indexers, which choose the cache entries that a sparse attention layer reads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from archc.blocks.base import Block, Boundary, HeadDim, Mini, Mixer, Problem
from archc.blocks.parts import cached, layer_norm, pooled, project
from archc.blocks.rope import Rope, misfit, rotated
from archc.blocks.temperature import QueryFactor, query_factor
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.select import select
from archc.plugins.tokenwise import positions


@dataclass(frozen=True)
class Selection:
    runs: Value  # [lists, top]
    block: int  # entries in a run
    tail: bool = False  # one run is the query's unfinished group, which is never full

    @property
    def entries(self) -> int:
        return self.runs.shape[1] * self.block - self.tail


@dataclass(frozen=True)
class Query:
    q: Value  # [heads, head_dim], rotated
    weights: Value  # [heads]

    def best(self, g: Builder, keys: Value, rate: int, scored: int, **options: Any) -> Value:
        """`select` with these options, of which `scored` entries take part at a full context."""
        g.charge(2 * self.q.type.size * scored)
        return select(self.q, keys, g.past, g.lengths, weights=self.weights, rate=rate, **options)


@dataclass(frozen=True, kw_only=True)
class Index(Block):
    category = "index"

    def select(self, g: Builder, x: Value, query_source: Value, key_heads: int) -> Selection:
        raise NotImplementedError

    def unmet(self, earlier: list[Mixer]) -> Iterator[Problem]:
        yield from ()


@dataclass(frozen=True, kw_only=True)
class Scoring(Index):
    """Keeps the `top` entries by sum(w * relu(q . k)) over index heads, which share one key.

    An entry is a token or, with `pool`, a finished group of tokens. The unfinished group is then always seen too.
    """

    heads: Annotated[int, Mini(16)]  # with fewer, scores often tie at exactly zero
    head_dim: HeadDim
    top: Annotated[int, Mini(16)]
    pool: Annotated[int | None, Mini(4)] = None  # tokens in a group
    rope: Rope | None = None
    temperature: QueryFactor | None = None

    def conflicts(self) -> Iterator[Problem]:
        yield from misfit(self.rope, self.head_dim)

    def boundaries(self) -> Iterator[Boundary]:
        if self.pool:
            yield Boundary("pool", self.pool)
        yield Boundary("top-k", (self.top + 1) * (self.pool or 1) - 1)

    def select(self, g: Builder, x: Value, query_source: Value, key_heads: int) -> Selection:
        rate = self.pool or 1
        with g.scope("index"):
            keys = cached(g, "keys", rotated(g, self.rope, self._keys(g, x), rate=rate), rate)
            selection = self.rank(g, self.query(g, x, query_source), keys, rate)
        if self.pool:
            # Position p is in group (p + 1) // pool, unless it completes its own; that run then has nothing to see.
            tail = positions(g.ids, g.past, offset=1, step=rate).reshape(1, 1)
            selection = Selection(ops.concat((tail, selection.runs), -1), rate, tail=True)
        g.shared[Reuse] = selection
        return selection

    def query(self, g: Builder, x: Value, query_source: Value) -> Query:
        q, weights = self._queries(g, x, query_source)
        q = q * query_factor(g, self.temperature, self.heads)
        return Query(rotated(g, self.rope, q), weights)

    def rank(self, g: Builder, query: Query, keys: Value, rate: int, among: Selection | None = None) -> Selection:
        """Choose from `keys`, a cache with one entry for every `rate` tokens, or from only some of its entries."""
        scored = min(keys.shape[1], among.entries) if among else keys.shape[1]
        limits = {"among": among.runs, "among_block": among.block} if among else {}
        return Selection(g.tap("selection", query.best(g, keys, rate, scored, top=min(self.top, scored), **limits)), 1)

    def _keys(self, g: Builder, x: Value) -> Value:
        """The key [1, head_dim] of each new entry, before its rotation."""
        raise NotImplementedError

    def _queries(self, g: Builder, x: Value, source: Value) -> tuple[Value, Value]:
        """The queries that are projected from `source`, as they are before their rotation, and each head's weight."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Dsa(Scoring):
    """Each token weighs the index heads. Keys are layer-normed, and a group's are pooled by learned gates.

    DeepSeek Sparse Attention: "DeepSeek-V3.2" (arXiv:2512.02556).
    """

    keyword = "dsa"

    eps: float = 1e-6  # of the layer norms
    query_norm: bool = False  # layer-norm what the queries are projected from

    def _keys(self, g: Builder, x: Value) -> Value:
        key = layer_norm(g, "k_norm", project(g, "k", x, 1, self.head_dim), self.eps)
        if not self.pool:
            return key
        with g.scope("pool"):
            gates = project(g, "gates", x, 1, self.head_dim)
            return pooled(g, key, gates, g.weight("bias", self.pool, self.head_dim, spread=0.5))

    def _queries(self, g: Builder, x: Value, source: Value) -> tuple[Value, Value]:
        source = layer_norm(g, "q_input_norm", source, self.eps) if self.query_norm else source
        q = project(g, "q", source, self.heads, self.head_dim)
        return q, project(g, "weights", x, self.heads, role="dense") * (self.heads * self.head_dim) ** -0.5


@dataclass(frozen=True, kw_only=True)
class Qsa(Scoring):
    """The index heads count equally. Queries are normed, and a group's key is the normed mean of its tokens'."""

    keyword = "qsa"

    def _keys(self, g: Builder, x: Value) -> Value:
        key = project(g, "k", x, 1, self.head_dim)
        if self.pool:
            with g.scope("pool"):  # equal gates give the mean
                no_bias = g.constant([0.0] * (self.pool * self.head_dim), self.pool, self.head_dim)
                key = pooled(g, key, _filled(key, 0.0), no_bias)
        return g.norm("k_norm", key)

    def _queries(self, g: Builder, x: Value, source: Value) -> tuple[Value, Value]:
        q = project(g, "q", source, self.heads, self.head_dim)
        return g.norm("q_norm", q), _filled(ops.narrow(q, -1, 0, 1).flatten(), self.head_dim**-0.5)


def _filled(like: Value, number: float) -> Value:
    """One number in the shape of an activation, for an operator that reads that operand token by token."""
    return like.clip(number, number)


@dataclass(frozen=True, kw_only=True)
class Reuse(Index):
    """IndexShare: the tokens that the latest `dsa` or `qsa` indexer chose."""

    keyword = "reuse"

    def unmet(self, earlier: list[Mixer]) -> Iterator[Problem]:
        over_tokens = (getattr(mixer, "index", None) for mixer in earlier if not hasattr(mixer, "rate"))
        if not any(isinstance(index, Scoring) for index in over_tokens):
            yield Problem("index", "reuses a selection, but no earlier layer has a `dsa` or `qsa` index over tokens")

    def select(self, g: Builder, x: Value, query_source: Value, key_heads: int) -> Selection:
        return g.shared[Reuse]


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
