"""Differential attention (Ye et al., arXiv 2410.05258), with the weights of transformers' DiffLlama."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import exp
from typing import Self

from archc.blocks.base import HeadDim, Mixer, Problem, must_divide, shrink_groups
from archc.blocks.mixers.softmax import attention
from archc.blocks.parts import project
from archc.blocks.rope import Rope, misfit, rotated, score_scale
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value


@dataclass(frozen=True, kw_only=True)
class Differential(Mixer):
    """Head i pairs with head i + heads / 2. A pair weighs two heads' values by the difference of its softmaxes."""

    keyword = "differential"

    heads: int
    kv_heads: int
    head_dim: HeadDim
    rope: Rope | None = None

    def conflicts(self) -> Iterator[Problem]:
        yield from must_divide(self, "kv_heads", "heads")
        yield from misfit(self.rope, self.head_dim)
        if self.kv_heads % 2:
            yield Problem("kv_heads", "must be even")

    def miniature(self) -> Self:
        kv_pairs, pairs = shrink_groups(self.kv_heads // 2, self.heads // 2)
        return replace(super().miniature(), kv_heads=2 * kv_pairs, heads=2 * pairs)

    def lower(self, g: Builder, x: Value) -> Value:
        width = self.head_dim

        def halves(name: str, heads: int, rope: Rope | None) -> tuple[Value, ...]:
            return tuple(rotated(g, rope, project(g, name, x, heads, width)).split(heads // 2, heads // 2, axis=-2))

        def learned(n: int) -> Value:
            return ops.total(g.weight(f"lambda_q{n}", width, spread=0.1) * g.weight(f"lambda_k{n}", width, spread=0.1))

        # A pair's keys lie side by side, as its values do, so that each is cached once. Zeros hide one from each query.
        q1, q2 = halves("q", self.heads, self.rope)
        q = ops.concat((q1, q1 * 0, q2 * 0, q2), -1).reshape(self.heads, 2 * width)
        k, v = (ops.concat(halves(name, self.kv_heads, rope), -1) for name, rope in (("k", self.rope), ("v", None)))
        y = attention(g, q, k, v, scale=score_scale(self.rope, None, width))
        first, second = y.reshape(-1, 4 * width).split(2 * width, 2 * width)
        initial = 0.8 - 0.6 * exp(-0.3 * g.layer)
        share = learned(1).apply("exp") - learned(2).apply("exp") + initial
        return project(g, "out", ops.rms(first - second * share, g.eps) * (1 - initial), *x.shape)
