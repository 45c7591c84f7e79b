"""Gated linear attention (Yang et al., arXiv 2312.06635)."""

from collections.abc import Iterator
from dataclasses import dataclass

from archc.blocks.base import HeadDim, Heads, Mixer, Problem
from archc.blocks.mixers.recurrent import recurrence
from archc.blocks.parts import project
from archc.ir.builder import Builder
from archc.ir.value import Value


@dataclass(frozen=True, kw_only=True)
class Gla(Mixer):
    """Linear attention whose state decays by sigmoid(W x) ^ (1 / slowness) in each key channel."""

    keyword = "gla"

    heads: Heads
    head_dim: HeadDim
    slowness: float = 16.0

    def conflicts(self) -> Iterator[Problem]:
        if self.slowness < 1:
            yield Problem("slowness", "must be at least 1")

    def lower(self, g: Builder, x: Value) -> Value:
        q, k, v, keep, gate = (
            project(g, name, x, self.heads, self.head_dim) for name in ("q", "k", "v", "keep", "gate")
        )
        log_decay = (-keep).apply("softplus") / -self.slowness
        y = recurrence(g, q * self.head_dim**-0.5, k, v, log_decay)
        return project(g, "out", g.norm("norm", y) * gate.apply("silu"), *x.shape)
