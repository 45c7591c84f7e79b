"""Factors on queries that depend on their position, which keep attention sharp in a long context."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from archc.blocks.base import Block, Boundary, Mini, Problem
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.tokenwise import positions


@dataclass(frozen=True, kw_only=True)
class QueryFactor(Block):
    category = "temperature"

    def factor(self, g: Builder, heads: int) -> Value:
        """[heads, 1], or [1, 1] if the heads share it."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Temperature(QueryFactor):
    """1 + gain * ln(1 + floor((t + 1) / every)), or if `smooth` 1 + gain * ln(max(1, (t + 1) / every))."""

    keyword = "logarithmic"

    every: Annotated[int, Mini(40)]
    gain: float = 0.1
    counts_current: bool = True  # if not, t stands in place of t + 1
    smooth: bool = False

    def boundaries(self) -> Iterator[Boundary]:
        yield Boundary("temperature step", self.every)

    def factor(self, g: Builder, heads: int) -> Value:
        return g.once(self, lambda: self._growth(g).apply("log") * self.gain + 1.0)

    def _growth(self, g: Builder) -> Value:
        if self.smooth:
            return (_position(g, offset=int(self.counts_current)) * (1 / self.every)).clip(low=1.0)
        return _position(g, offset=int(self.counts_current), step=self.every) + 1.0


@dataclass(frozen=True, kw_only=True)
class PowerTemperature(QueryFactor):
    """(1 + (t + 1) / every) ^ exponent."""

    keyword = "power"

    every: Annotated[int, Mini(40)]
    exponent: float = 0.1

    def conflicts(self) -> Iterator[Problem]:
        if self.exponent > 2:
            yield Problem("exponent", "must be at most 2")

    def factor(self, g: Builder, heads: int) -> Value:
        def power() -> Value:
            return ((_position(g, offset=1) * (1 / self.every) + 1.0).apply("log") * self.exponent).apply("exp")

        return g.once(self, power)


@dataclass(frozen=True, kw_only=True)
class LearnedTemperature(QueryFactor):
    """a * ln(t + 1) + b, where each head learns its own a and b.

    Nakanishi, "Scalable-Softmax Is Superior for Attention" (arXiv:2501.19399).
    """

    keyword = "learned"

    def factor(self, g: Builder, heads: int) -> Value:
        slopes = g.weight("temperature", heads, mean=0.15, spread=0.05).reshape(heads, 1)
        bias = g.weight("temperature_bias", heads, mean=0.8).reshape(heads, 1)
        return g.once(self, lambda: _position(g, offset=1).apply("log")) * slopes + bias


def _position(g: Builder, offset: int, step: int = 1) -> Value:
    """(t + offset) // step, as a number [1, 1]."""
    return positions(g.ids, g.past, offset=offset, step=step).reshape(1, 1).apply("float")


def query_factor(g: Builder, temperature: QueryFactor | None, heads: int) -> Value | float:
    return temperature.factor(g, heads) if temperature else 1.0
