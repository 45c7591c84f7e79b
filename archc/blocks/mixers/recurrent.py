"""What the recurrent mixers share."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import tau

from archc.blocks.base import Mixer, Problem
from archc.blocks.parts import Ring
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.recur import accumulate, convolve, recur


@dataclass(frozen=True, kw_only=True)
class Convolved(Mixer):
    """A mixer that starts with a short causal convolution."""

    conv: int = 4  # taps

    def conflicts(self) -> Iterator[Problem]:
        if not 2 <= self.conv <= 16:
            yield Problem("conv", "must be from 2 to 16")


def decay_rates(g: Builder, *shape: int) -> Value:
    """The positive rates A = exp(a_log). Seeded ones are small enough for a long memory."""
    return g.weight("a_log", *shape, mean=-2.0, spread=1.0).apply("exp")


def unit(x: Value, length: float = 1.0, eps: float = 1e-6) -> Value:
    """x * length / sqrt(sum(x^2) + eps), over the last axis."""
    width = x.shape[-1]
    return ops.rms(x, eps / width) * (length * width**-0.5)


def short_convolution(
    g: Builder, x: Value, taps: int, *, bias: bool = False, silu: bool = True, dilation: int = 1
) -> Value:
    ring = Ring.of(g, "conv_inputs", x.reshape(1, -1), (taps - 1) * dilation)
    weight = g.weight("conv", taps, x.type.size, spread=taps**-0.5)
    shift = g.weight("conv_bias", x.type.size) if bias else None
    y = convolve(ring.new, ring.old, weight, g.past, g.lengths, shift, silu, dilation)
    ring.advance(g, y)
    return y


def shifted(g: Builder, name: str, x: Value) -> Value:
    """The previous token's x, which is zero at the first token."""
    size = x.type.size
    ring = Ring.of(g, name, x.reshape(1, size), 1)
    y = convolve(ring.new, ring.old, g.constant([1.0] * size + [0.0] * size, 2, size), g.past, g.lengths, silu=False)
    ring.advance(g, y)
    return y.reshape(*x.shape)


def running_sum(g: Builder, name: str, x: Value, *, wrap: bool = False) -> tuple[Value, Value]:
    """The sum of x over the tokens up to this one, as the nearest float32 and the rest. Both have x's shape.

    The sum over the tokens after j and up to t keeps its digits as (high[t] - high[j]) + (low[t] - low[j]).
    Every term must be finite, so clip the logarithm of a gate that can be 0.
    """
    key, state = g.state(name, 2, x.type.size, kind="recurrent")
    sums, g.updates[key] = accumulate(x.flatten(), state, g.lengths, wrap)
    g.charge(x.type.size)
    high, low = sums.split(1, 1, axis=-2)
    return high.reshape(*x.shape), low.reshape(*x.shape)


def running_angle(g: Builder, name: str, turns: Value) -> Value:
    """The angle, in radians near [-pi, pi], after each token up to this one has turned by its `turns` of a circle."""
    high, low = running_sum(g, name, turns, wrap=True)
    return (high + low) * tau


def recurrence(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    erase: Value | None = None,
    erase_first: bool = False,
    steps: int = 1,
) -> Value:
    """The outputs [heads, value width] of `recur`, which explains the operands."""
    key, state = g.state("memory", v.shape[0] // steps, k.shape[-1], v.shape[-1], kind="recurrent")
    y, g.updates[key] = recur(
        q, k, v, state, g.lengths, decay=decay, beta=beta, erase=erase, erase_first=erase_first, steps=steps
    )
    # For each element of the state: the decay, a read, and in each step a write and the delta rule's read.
    g.charge(state.type.size * ((decay is not None) + 2 + steps * (2 if beta is None and erase is None else 4)))
    return y
