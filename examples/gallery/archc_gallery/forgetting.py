"""Forgetting attention (Lin et al., arXiv 2503.02130)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from archc.blocks.base import Boundary, HeadDim, Heads, Mini, Mixer
from archc.blocks.mixers.recurrent import running_sum
from archc.blocks.mixers.softmax import attention
from archc.blocks.parts import project
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.attend.score import Pair


def less_what_is_forgotten(pair: Pair) -> Value:
    """The sums grow with the context, so each comes in two parts. Subtracting part from part keeps the digits."""
    (query_high, query_low), (key_high, key_low) = pair.query, pair.key
    return pair.score + (query_high - key_high) + (query_low - key_low)


@dataclass(frozen=True, kw_only=True)
class Forgetting(Mixer):
    """Each token has a forget gate for each head. A key's weight is multiplied by the gates of the tokens after it."""

    keyword = "forgetting"

    heads: Heads
    head_dim: HeadDim
    window: Annotated[int | None, Mini(24)] = None

    def boundaries(self) -> Iterator[Boundary]:
        if self.window:
            yield Boundary("window", self.window)

    def lower(self, g: Builder, x: Value) -> Value:
        q, k, v = (project(g, name, x, self.heads, self.head_dim) for name in "qkv")
        gate = project(g, "forget", x, self.heads, role="dense") + g.weight("forget_bias", self.heads, mean=3.0)
        sums = running_sum(g, "forgotten", -(-gate).apply("softplus"))  # of the logarithms of sigmoid(gate)
        y = attention(g, q, k, v, window=self.window, score=less_what_is_forgotten, query_terms=sums, key_terms=sums)
        return project(g, "out", y, *x.shape)
