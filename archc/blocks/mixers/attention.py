"""Attention with its own keys and values: MHA, GQA and MQA, over everything, a window, a chunk or a selection."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from archc.blocks.base import Boundary, HeadDim, Heads, Mini, Mixer, Problem, must_divide, shrink_groups
from archc.blocks.depthwise import Depthwise, convolved
from archc.blocks.index import Index
from archc.blocks.mixers import softmax
from archc.blocks.parts import clipped, gate_logits, project, scaled_and_clipped
from archc.blocks.rope import Rope, misfit, rotated, score_scale
from archc.blocks.temperature import QueryFactor, query_factor
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.types import Role, Shape
from archc.ir.value import Value
from archc.plugins.attend.score import capped

# Options that refine another, which must then be given too.
REFINED = {
    "relative_extent": "relative_rank",
    "relative_clip": "relative_rank",
    "qk_norm_across_heads": "qk_norm",
    "gate_per_head": "gate",
    "gate_bias": "gate",
    "dynamic_sinks": "sinks",
}


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    heads: Heads
    head_dim: HeadDim
    value_dim: Annotated[int | None, Mini(24)] = None  # head_dim by default
    rope: Rope | None = None
    window: Annotated[int | None, Mini(24)] = None  # tokens, counting the current one
    chunk: Annotated[int | None, Mini(32)] = None  # see only tokens with the same position // chunk
    index: Index | None = None
    scale: float | None = None  # of scores; head_dim^-0.5 by default
    score_cap: float | None = None  # a scaled score s becomes cap * tanh(s / cap)
    relative_rank: Annotated[int | None, Mini(4)] = None  # of a bias on scores by query and distance
    relative_extent: Annotated[int | None, Mini(36)] = None  # the distances that have one; the window by default
    relative_clip: float | None = None  # as `qk_clip`, for the query's part of that bias
    temperature: QueryFactor | None = None
    qk_norm: bool = False
    qk_norm_weights: bool = True
    qk_norm_across_heads: bool = False  # one norm of all query heads and one of all key heads
    qk_clip: float | None = None  # the greatest length of a query or key head
    v_norm: bool = False  # without a weight
    out_norm: bool = False  # of each head's output, without a weight
    kv_conv: Depthwise | None = None  # of keys and of values, straight after their projections
    k_eq_v: bool = False  # values come from the keys' projection
    shared_kv: bool = False  # read the keys and values of the latest layer with the same shape and span
    gate: Literal["sigmoid", "softplus"] | None = None
    gate_per_head: bool = False  # one factor for a head, and not for each channel
    gate_bias: bool = False  # one for each head, even if the gate is by channel
    sinks: bool = False
    dynamic_sinks: bool = False  # a sink's logit is projected from the query's token
    qkv_bias: bool = False
    out_bias: bool = False

    @property
    def key_heads(self) -> int:
        raise NotImplementedError

    def conflicts(self) -> Iterator[Problem]:
        yield from misfit(self.rope, self.head_dim)
        if len(spans := [name for name in ("window", "chunk", "index") if getattr(self, name)]) > 1:
            yield Problem(spans[1], f"cannot be combined with `{spans[0]}`")
        for option, needed in REFINED.items():
            if getattr(self, option) and not getattr(self, needed):
                yield Problem(option, f"needs `{needed}`")
        if self.relative_rank and self.index:
            yield Problem("relative_rank", "cannot be combined with `index`")
        elif self.relative_rank and not (self.relative_extent or self.window):
            yield Problem("relative_rank", "needs `relative_extent` or `window`")
        if self.k_eq_v and self.value_dim:
            yield Problem("value_dim", "cannot be combined with `k_eq_v`")

    def unmet(self, earlier: list[Mixer]) -> Iterator[Problem]:
        if self.index:
            yield from self.index.unmet(earlier)
        if self.shared_kv and not any(isinstance(m, Attention) and m.layout == self.layout for m in earlier):
            yield Problem("shared_kv", "needs an earlier layer with the same key heads, widths, window and chunk")

    def boundaries(self) -> Iterator[Boundary]:
        yield from super().boundaries()
        if span := self.window or self.chunk:
            yield Boundary("window" if self.window else "chunk", span)
        if self.relative_extent:
            yield Boundary("relative extent", self.relative_extent)

    def lower(self, g: Builder, x: Value, key_input: Value | None = None, value_input: Value | None = None) -> Value:
        q = project(g, "q", x, self.heads, self.head_dim, bias=self.qkv_bias)
        q = scaled_and_clipped(g, "q_scales", self._normed(g, "q_norm", q), self.qk_clip)
        factor = query_factor(g, self.temperature, self.heads)
        q = rotated(g, self.rope, q) * factor
        if not self.shared_kv:
            g.shared[self.layout] = self._keys_and_values(g, key_input or x, value_input or x)
        y = self._attend(g, x, q, *g.shared[self.layout], **self._relative_bias(g, x, factor))
        if self.out_norm:
            y = ops.rms(y, g.eps)
        if self.gate:
            gate = gate_logits(g, x, y, per_head=self.gate_per_head, bias=self.qkv_bias)
            if self.gate_bias:
                gate = gate + g.weight("gate_head_bias", self.heads).reshape(-1, 1)
            y = y * gate.apply(self.gate)
        return project(g, "out", y, *x.shape, bias=self.out_bias)

    @property
    def layout(self) -> tuple[int | None, ...]:
        """What layers that share keys and values have in common."""
        return self.key_heads, self.head_dim, self.value_dim or self.head_dim, self.window, self.chunk

    @property
    def kv_shapes(self) -> tuple[Shape, Shape]:
        """Of one token."""
        return (self.key_heads, self.head_dim), (self.key_heads, self.value_dim or self.head_dim)

    def held(self, g: Builder, k: Value, v: Value) -> Any:
        """The rings or the caches of these."""
        return softmax.held(g, k, v, self.window or self.chunk)

    def _normed(self, g: Builder, norm: str, x: Value) -> Value:
        if self.qk_norm:
            rows = x.flatten() if self.qk_norm_across_heads else x
            x = (g.norm(norm, rows) if self.qk_norm_weights else ops.rms(rows, g.eps)).reshape(*x.shape)
        return x

    def _keys_and_values(self, g: Builder, key_input: Value, value_input: Value) -> tuple[Value, Value]:
        keys, values = self.kv_shapes
        k = project(g, "k", key_input, *keys, bias=self.qkv_bias)
        # Values lose the most to rounding, and where heads share them they are a small part of the layer.
        role: Role = "sensitive" if g.options.mixed_int4 and self.key_heads < self.heads else "matrix"
        v = k if self.k_eq_v else project(g, "v", value_input, *values, bias=self.qkv_bias, role=role)
        k, v = convolved(g, "k", self.kv_conv, k, key_input), convolved(g, "v", self.kv_conv, v, value_input)
        k = rotated(g, self.rope, clipped(self._normed(g, "k_norm", k), self.qk_clip))
        return k, ops.rms(v, g.eps) if self.v_norm else v

    def _relative_bias(self, g: Builder, x: Value, factor: Value | float) -> dict[str, Value]:
        """The operands of `attend` for it. The temperature's `factor` scales it along with the query."""
        if not (self.relative_rank and (extent := self.relative_extent or self.window)):
            return {}
        relative = project(g, "relative", x, self.heads, self.relative_rank, role="dense")
        return {
            "relative": scaled_and_clipped(g, "relative_scales", relative, self.relative_clip) * factor,
            "profiles": g.matrix("profiles", extent, self.relative_rank, role="dense"),
        }

    def _attend(self, g: Builder, x: Value, q: Value, k: Value, v: Value, **more: Any) -> Value:
        self.held(g, k, v)  # first, so that the keys and values precede an indexer's among the states
        if self.index:
            selection = self.index.select(g, x, x, self.key_heads)
            more |= {"selection": selection.runs, "block": selection.block, "reads": selection.entries}
        if self.dynamic_sinks:
            more["sinks"] = project(g, "sinks", x, self.heads, role="dense")
        elif self.sinks:
            more["sinks"] = g.weight("sinks", self.heads, spread=1.0)
        if self.score_cap:
            more["score"] = capped(self.score_cap)
        scale = score_scale(self.rope, self.scale, self.head_dim)
        return softmax.attention(g, q, k, v, scale=scale, window=self.window, chunk=self.chunk, **more)


@dataclass(frozen=True, kw_only=True)
class Mha(Attention):
    """Every query head has its own key head.

    Vaswani et al., "Attention Is All You Need" (arXiv:1706.03762).
    """

    keyword = "mha"

    @property
    def key_heads(self) -> int:
        return self.heads

    def miniature(self) -> Self:
        return replace(super().miniature(), heads=min(self.heads, 2))


@dataclass(frozen=True, kw_only=True)
class Mqa(Attention):
    """All query heads share one key head.

    Shazeer, "Fast Transformer Decoding: One Write-Head is All You Need" (arXiv:1911.02150).
    """

    keyword = "mqa"

    @property
    def key_heads(self) -> int:
        return 1


@dataclass(frozen=True, kw_only=True)
class Gqa(Attention):
    """Consecutive query heads share a key head.

    Ainslie et al., "GQA: Training Generalized Multi-Query Transformer Models" (arXiv:2305.13245).
    """

    keyword = "gqa"

    kv_heads: int

    @property
    def key_heads(self) -> int:
        return self.kv_heads

    def conflicts(self) -> Iterator[Problem]:
        yield from must_divide(self, "kv_heads", "heads")
        yield from super().conflicts()

    def miniature(self) -> Self:
        kv_heads, heads = shrink_groups(self.kv_heads, self.heads)
        return replace(super().miniature(), kv_heads=kv_heads, heads=heads)
