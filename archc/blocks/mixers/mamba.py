"""Selective state spaces: Mamba-1 and Mamba-2."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Self

from archc.blocks.base import HeadDim, Mini, Problem, must_divide, shrink_groups
from archc.blocks.mixers.recurrent import Convolved, decay_rates, recurrence, short_convolution
from archc.blocks.parts import project
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.recur import scan


@dataclass(frozen=True, kw_only=True)
class Mamba(Convolved):
    state: Annotated[int, Mini(16)]
    conv_bias: bool = True
    bias: bool = False  # on the input and output projections


@dataclass(frozen=True, kw_only=True)
class Mamba1(Mamba):
    """Each channel has `state` numbers, each with its own decay.

    Gu and Dao, "Mamba: Linear-Time Sequence Modeling with Selective State Spaces" (arXiv:2312.00752).
    """

    keyword = "mamba1"

    step_rank: Annotated[int, Mini(8)]
    expand: Annotated[int, Mini(2)] = 2
    norms: bool = False  # RMS norms on the step's latent, B and C

    def lower(self, g: Builder, x: Value) -> Value:
        channels = self.expand * x.type.size
        v = short_convolution(g, project(g, "in", x, channels, bias=self.bias), self.conv, bias=self.conv_bias)
        parts = project(g, "select", v, self.step_rank + 2 * self.state).split(self.step_rank, self.state, self.state)
        if self.norms:
            parts = [g.norm(f"{name}_norm", part) for name, part in zip(("step", "b", "c"), parts, strict=True)]
        latent, b, c = parts
        step = project(g, "step", latent, channels, bias=True).apply("softplus")
        key, state = g.state("memory", self.state, channels, kind="recurrent")
        y, g.updates[key] = scan(c, b, v, step, -decay_rates(g, self.state, channels), state, g.lengths)
        g.charge(6 * state.type.size)
        y = (y + v * g.weight("skip", channels, mean=1.0)) * project(g, "gate", x, channels, bias=self.bias).apply(
            "silu"
        )
        return project(g, "out", y, *x.shape, bias=self.bias)


@dataclass(frozen=True, kw_only=True)
class Mamba2(Mamba):
    """Each head has one decay. Heads share B and C, and the output norm, in `groups`.

    Dao and Gu, "Transformers are SSMs" (arXiv:2405.21060).
    """

    keyword = "mamba2"

    heads: int
    head_dim: HeadDim
    groups: int = 1
    norm: bool = True  # of the output
    norm_before_gate: bool = False
    step_bias: bool = False  # on the step's projection, besides the one that every step has
    # These multiply the five parts of the input projection.
    gate_gain: float = 1.0
    u_gain: float = 1.0
    b_gain: float = 1.0
    c_gain: float = 1.0
    step_gain: float = 1.0

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        yield from must_divide(self, "groups", "heads")
        if self.norm_before_gate and not self.norm:
            yield Problem("norm_before_gate", "needs `norm`")

    def miniature(self) -> Self:
        groups, heads = shrink_groups(self.groups, self.heads)
        return replace(super().miniature(), groups=groups, heads=heads)

    def lower(self, g: Builder, x: Value) -> Value:
        channels, shared = self.heads * self.head_dim, self.groups * self.state
        mixed = project(g, "in", x, channels + 2 * shared, bias=self.bias)
        if (self.u_gain, self.b_gain, self.c_gain) != (1, 1, 1):
            v, b, c = mixed.split(channels, shared, shared)
            mixed = ops.concat((v * self.u_gain, b * self.b_gain, c * self.c_gain), -1)
        v, b, c = short_convolution(g, mixed, self.conv, bias=self.conv_bias).split(channels, shared, shared)
        v, b, c = v.reshape(self.heads, -1), b.reshape(self.groups, -1), c.reshape(self.groups, -1)
        step = self._step(g, x)
        y = recurrence(g, c, b, v * step, step * -decay_rates(g, self.heads).reshape(-1, 1))
        y = (y + v * g.weight("skip", self.heads, mean=1.0).reshape(-1, 1)).flatten()
        gate = (project(g, "gate", x, channels, bias=self.bias) * self.gate_gain).apply("silu")
        y = self._normed(g, y) * gate if self.norm_before_gate else self._normed(g, y * gate)
        return project(g, "out", y, *x.shape, bias=self.bias)

    def _step(self, g: Builder, x: Value) -> Value:
        """Each head's step size, [heads, 1]."""
        raw = project(g, "step", x, self.heads, role="dense")
        if self.step_bias:
            raw = raw + g.weight("step_input_bias", self.heads)
        return (raw * self.step_gain + g.weight("step_bias", self.heads)).reshape(-1, 1).apply("softplus")

    def _normed(self, g: Builder, y: Value) -> Value:
        if not self.norm:
            return y
        return ops.rms(y.reshape(self.groups, -1), g.eps).flatten() * g.gain("norm", *y.shape, offset=False)
