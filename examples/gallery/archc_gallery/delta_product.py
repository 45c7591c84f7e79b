"""Gated DeltaProduct (Siems et al., arXiv 2502.10297)."""

from collections.abc import Iterator
from dataclasses import dataclass

from archc.blocks.base import HeadDim, Heads, Problem
from archc.blocks.mixers.recurrent import Convolved, decay_rates, recurrence, short_convolution, unit
from archc.blocks.parts import project
from archc.ir.builder import Builder
from archc.ir.value import Value


@dataclass(frozen=True, kw_only=True)
class DeltaProduct(Convolved):
    """Gated DeltaNet with several steps of the delta rule a token, each with its own key, value and beta."""

    keyword = "delta_product"

    heads: Heads
    head_dim: HeadDim
    steps: int = 2
    beta_scale: float = 2.0  # at 2 a step can be a reflection, and two reflections make a rotation

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if self.beta_scale > 2:
            yield Problem("beta_scale", "must be at most 2, or the state grows without bound")

    def lower(self, g: Builder, x: Value) -> Value:
        heads, writes, width = self.heads, self.steps * self.heads, self.head_dim
        mixed = short_convolution(g, project(g, "qkv", x, (heads + 2 * writes) * width), self.conv)
        q, k, v = mixed.reshape(-1, width).split(heads, writes, writes, axis=-2)
        beta = project(g, "beta", x, writes, role="dense").apply("sigmoid") * self.beta_scale
        step = project(g, "step", x, heads, bias=True, role="dense").apply("softplus")
        decay = (step * -decay_rates(g, heads)).reshape(heads, 1)
        y = recurrence(g, unit(q, width**-0.5), unit(k), v, decay, beta, steps=self.steps)
        return project(g, "out", g.norm("norm", y) * project(g, "gate", x, heads, width).apply("silu"), *x.shape)
