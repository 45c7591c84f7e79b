"""Short convolutions that smooth a value inside another block."""

from collections.abc import Iterator
from dataclasses import dataclass

from archc.blocks.base import Block, Problem
from archc.blocks.mixers.recurrent import shifted, short_convolution
from archc.blocks.parts import project
from archc.ir.builder import Builder
from archc.ir.value import Value


@dataclass(frozen=True, kw_only=True)
class Depthwise(Block):
    """u + conv(u), where the convolution is causal and depthwise."""

    category = "conv"
    keyword = "depthwise"

    taps: int = 4
    dynamic: bool = False  # each tap gains a number for each head, projected from the block's input
    normalize: bool = False  # divide by the square root of the number of terms

    def conflicts(self) -> Iterator[Problem]:
        if not 2 <= self.taps <= 16:
            yield Problem("taps", "must be from 2 to 16")

    def lower(self, g: Builder, u: Value, x: Value) -> Value:
        """u is [heads, channels] or [channels], and was computed from x."""
        if self.dynamic:
            mixed = self._dynamic(g, u.reshape(-1, u.shape[-1]), x)
        else:
            mixed = short_convolution(g, u, self.taps, silu=False)
        terms = 1 + self.taps * (1 + self.dynamic)
        return (u + mixed.reshape(*u.shape)) * (terms**-0.5 if self.normalize else 1.0)

    def _dynamic(self, g: Builder, u: Value, x: Value) -> Value:
        """Here the first tap is the current token's."""
        static = g.weight("taps", self.taps, u.type.size, spread=self.taps**-0.5).split(*[1] * self.taps, axis=-2)
        projected = project(g, "project_taps", x, u.shape[0], self.taps, role="dense").split(*[1] * self.taps)
        tokens = [u]
        for age in range(1, self.taps):
            tokens.append(shifted(g, f"conv_inputs.{age}", tokens[-1]))
        first, *others = (
            (own + fixed.reshape(*u.shape)) * token for own, fixed, token in zip(projected, static, tokens, strict=True)
        )
        return sum(others, first)


def convolved(g: Builder, name: str, conv: Depthwise | None, u: Value, x: Value) -> Value:
    with g.scope(name):
        return conv.lower(g, u, x) if conv else u
