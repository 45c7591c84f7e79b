"""The nonlinearities of feed-forward blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from archc.blocks.base import Block, Problem
from archc.ir.value import Value


@dataclass(frozen=True, kw_only=True)
class Activation(Block):
    category = "activation"
    inputs: ClassVar[tuple[str, ...]] = ("gate", "up")  # the projections that it takes

    def lower(self, *projections: Value) -> Value:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class SwiGlu(Activation):
    """g * sigmoid(alpha * g) * (u + shift), after clipping g from above and u on both sides at `limit`."""

    keyword = "swiglu"

    limit: float | None = None
    clip_after: bool = False  # clip g * sigmoid(alpha * g), and not g
    alpha: float = 1.0
    shift: float = 0.0

    def conflicts(self) -> Iterator[Problem]:
        if self.clip_after and not self.limit:
            yield Problem("clip_after", "needs a `limit`")

    def lower(self, *projections: Value) -> Value:
        gate, up = projections
        gate = self._swish(gate).clip(high=self.limit) if self.clip_after else self._swish(gate.clip(high=self.limit))
        return gate * (up.clip(self.limit and -self.limit, self.limit) + self.shift)

    def _swish(self, gate: Value) -> Value:
        return (gate * self.alpha).apply("silu") * (1 / self.alpha)


@dataclass(frozen=True, kw_only=True)
class GeGlu(Activation):
    """GELU(g) * u, by the tanh formula unless `exact`."""

    keyword = "geglu"

    exact: bool = False

    def lower(self, *projections: Value) -> Value:
        gate, up = projections
        return gate.apply("gelu" if self.exact else "gelu_tanh") * up


@dataclass(frozen=True, kw_only=True)
class Situ(Activation):
    """cap(g) * sigmoid(g) * cap(u), where cap(x) is c * tanh(x / c)."""

    keyword = "situ"

    gate_cap: float
    up_cap: float | None = None

    def lower(self, *projections: Value) -> Value:
        gate, up = projections
        return gate.soft_cap(self.gate_cap) * gate.apply("sigmoid") * up.soft_cap(self.up_cap)


@dataclass(frozen=True, kw_only=True)
class SquaredRelu(Activation):
    """ReLU(u) squared, with no gate."""

    keyword = "relu2"
    inputs = ("up",)

    def lower(self, *projections: Value) -> Value:
        positive = projections[0].clip(low=0.0)
        return positive * positive


@dataclass(frozen=True, kw_only=True)
class Gelu(Activation):
    """GELU(u), with no gate, by the tanh formula unless `exact`."""

    keyword = "gelu"
    inputs = ("up",)

    exact: bool = False

    def lower(self, *projections: Value) -> Value:
        return projections[0].apply("gelu" if self.exact else "gelu_tanh")
