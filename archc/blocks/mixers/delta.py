"""The gated delta rule: Gated DeltaNet and Kimi Delta Attention."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from archc.blocks.base import HeadDim, Heads, Mini, Problem, must_divide, shrink_groups
from archc.blocks.mixers.recurrent import Convolved, decay_rates, recurrence, short_convolution, unit
from archc.blocks.parts import project
from archc.ir.builder import Builder
from archc.ir.value import Value


def _delta_rule(
    g: Builder, x: Value, taps: int, keys: tuple[int, int], values: tuple[int, int], decay: Value, beta_scale: float = 1
) -> Value:
    """The outputs [heads, value width], for keys and values of these (heads, width)."""
    key_size, value_size = keys[0] * keys[1], values[0] * values[1]
    mixed = short_convolution(g, project(g, "qkv", x, 2 * key_size + value_size), taps)
    q, k, v = mixed.split(key_size, key_size, value_size)
    q, k = unit(q.reshape(*keys), keys[1] ** -0.5), unit(k.reshape(*keys))
    beta = project(g, "beta", x, values[0], role="dense").apply("sigmoid") * beta_scale
    return recurrence(g, q, k, v.reshape(*values), decay, beta)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Convolved):
    """The delta rule with one decay for each head.

    Yang et al., "Gated Delta Networks: Improving Mamba2 with Delta Rule" (arXiv:2412.06464).
    """

    keyword = "gdn"

    key_heads: int
    value_heads: int
    head_dim: HeadDim
    value_dim: Annotated[int | None, Mini(24)] = None  # head_dim by default
    gate: Literal["silu", "sigmoid"] = "silu"  # of the output
    beta_scale: float = 1.0  # beta is this times a sigmoid; above 1, a write can flip the sign of what it replaces
    norm_eps: float | None = None  # of the output's norm; the model's by default

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        yield from must_divide(self, "key_heads", "value_heads")
        if self.beta_scale > 2:
            yield Problem("beta_scale", "must be at most 2, or the state grows without bound")

    def miniature(self) -> Self:
        key_heads, value_heads = shrink_groups(self.key_heads, self.value_heads)
        return replace(super().miniature(), key_heads=key_heads, value_heads=value_heads)

    def lower(self, g: Builder, x: Value) -> Value:
        values = self.value_heads, self.value_dim or self.head_dim
        step = project(g, "step", x, self.value_heads, bias=True, role="dense").apply("softplus")
        decay = (step * -decay_rates(g, self.value_heads)).reshape(-1, 1)
        y = _delta_rule(g, x, self.conv, (self.key_heads, self.head_dim), values, decay, self.beta_scale)
        y = g.norm("norm", y, eps=self.norm_eps, offset=False)
        return project(g, "out", y * project(g, "gate", x, *values).apply(self.gate), *x.shape)


@dataclass(frozen=True, kw_only=True)
class Kda(Convolved):
    """The delta rule with one decay for each key channel.

    Kimi Delta Attention: Kimi Team, "Kimi Linear" (arXiv:2510.26692).
    """

    keyword = "kda"

    heads: Heads
    head_dim: HeadDim
    decay_bound: float | None = None  # the log decay is -bound * sigmoid(A f), and not -A softplus(f)
    full_decay: bool = False  # the decay's projection is full-rank
    full_gate: bool = False  # the output gate's projection is full-rank

    def lower(self, g: Builder, x: Value) -> Value:
        shape = self.heads, self.head_dim
        step = project(
            g, "step", x if self.full_decay else project(g, "step_down", x, self.head_dim), *shape, bias=True
        )
        rates = decay_rates(g, self.heads).reshape(-1, 1)
        if self.decay_bound:
            decay = (step * rates).apply("sigmoid") * -self.decay_bound
        else:
            decay = step.apply("softplus") * -rates
        y = g.norm("norm", _delta_rule(g, x, self.conv, shape, shape, decay), offset=False)
        gate = project(g, "gate", x if self.full_gate else project(g, "gate_down", x, self.head_dim), *shape)
        return project(g, "out", y * gate.apply("sigmoid"), *x.shape)
