"""Gated DeltaNet-2 (arXiv 2605.22791)."""

from dataclasses import dataclass

from archc.blocks.base import HeadDim, Heads
from archc.blocks.mixers.recurrent import Convolved, decay_rates, recurrence, short_convolution, unit
from archc.blocks.parts import project
from archc.ir.builder import Builder
from archc.ir.value import Value


@dataclass(frozen=True, kw_only=True)
class Gdn2(Convolved):
    """The delta rule with one gate for each key channel that it erases, and one for each value that it writes."""

    keyword = "gdn2"

    heads: Heads
    head_dim: HeadDim
    negative_eigenvalues: bool = False  # the erase gate reaches 2

    def lower(self, g: Builder, x: Value) -> Value:
        shape = heads, width = self.heads, self.head_dim
        mixed = short_convolution(g, project(g, "qkv", x, 3 * heads * width), self.conv)
        q, k, v = mixed.reshape(-1, width).split(heads, heads, heads, axis=-2)
        step = project(g, "step", project(g, "step_down", x, width), *shape, bias=True).apply("softplus")
        decay = step * -decay_rates(g, heads).reshape(heads, 1)
        erase, write = (project(g, name, x, *shape).apply("sigmoid") for name in ("erase", "write"))
        k, erase = unit(k), erase * (2 if self.negative_eigenvalues else 1)
        y = recurrence(g, unit(q, width**-0.5), k, write * v, decay, erase=erase * k)
        gate = project(g, "gate", project(g, "gate_down", x, width), *shape, bias=True)
        return project(g, "out", g.norm("norm", y) * gate.apply("sigmoid"), *x.shape)
