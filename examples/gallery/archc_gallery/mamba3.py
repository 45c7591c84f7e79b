"""Mamba-3 with one input and one output for each head (SISO)."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import tau
from typing import Annotated

from archc.blocks.base import HeadDim, Heads, Mini, Mixer, Problem
from archc.blocks.mixers.recurrent import recurrence, running_angle, shifted
from archc.blocks.parts import project
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value


def turned(x: Value, angle: Value) -> Value:
    """Turn the first adjacent pairs of x [heads, width] by angle [heads, pairs]."""
    (heads, width), turning = x.shape, 2 * angle.shape[1]
    phases = ops.concat((angle.apply("cos").reshape(1, -1), angle.apply("sin").reshape(1, -1)), -2)
    y = ops.rotate(ops.narrow(x, -1, 0, turning).flatten(), phases, start=0, stride=2, gap=1).reshape(heads, turning)
    return y if turning == width else ops.concat((y, ops.narrow(x, -1, turning, width - turning)), -1)


@dataclass(frozen=True, kw_only=True)
class Mamba3(Mixer):
    """A state that turns as it decays. By the trapezoid rule, a token writes the previous input and then its own."""

    keyword = "mamba3"

    heads: Heads
    head_dim: HeadDim
    state: Annotated[int, Mini(16)]
    turn_all: bool = False  # every channel of the state turns, and not half of them
    least_rate: float = 1e-4  # of decay

    def conflicts(self) -> Iterator[Problem]:
        if self.state % 4:
            yield Problem("state", "must be a multiple of 4")

    def lower(self, g: Builder, x: Value) -> Value:
        heads, pairs = self.heads, self.state // (2 if self.turn_all else 4)
        v, gate = (project(g, name, x, heads, self.head_dim) for name in ("v", "gate"))
        b, c = (g.norm(f"{name}_norm", project(g, name, x, 1, self.state)) for name in "bc")
        b_bias, c_bias = (g.weight(f"{name}_bias", heads, self.state, mean=1.0) for name in "bc")
        step, rate, blend = (project(g, name, x, heads, 1, role="dense") for name in ("step", "rate", "blend"))
        step, blend = (step + g.weight("step_bias", heads, 1, mean=-2.0)).apply("softplus"), blend.apply("sigmoid")
        decay = -step * rate.apply("softplus").clip(low=self.least_rate)
        turns = project(g, "turn", x, 1, pairs, role="dense").apply("tanh") * step / 2
        angle = running_angle(g, "angle", turns)

        keys = turned(shifted(g, "previous_b", b) + b_bias, angle - turns * tau), turned(b + b_bias, angle)
        values = shifted(g, "previous_v", v) * ((1 - blend) * step * decay.apply("exp")), v * (blend * step)
        y = recurrence(g, turned(c + c_bias, angle), ops.concat(keys, -2), ops.concat(values, -2), decay, steps=2)
        return project(g, "out", (y + v * g.weight("skip", heads, 1, mean=1.0)) * gate.apply("silu"), *x.shape)
