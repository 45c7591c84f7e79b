"""Attention with linear biases (Press et al., arXiv 2108.12409)."""

from dataclasses import dataclass
from typing import Annotated

from archc.blocks.base import HeadDim, Mini, Mixer
from archc.blocks.mixers.softmax import attention
from archc.blocks.parts import project
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.attend.score import Pair


def slopes(heads: int) -> list[float]:
    """They fall evenly to 2^-8 over a power of two of heads. Any further heads take the slopes between those."""
    even = 2 ** (heads.bit_length() - 1)
    steps = [*range(1, even + 1), *(head + 0.5 for head in range(heads - even))]
    return [2 ** (-8 * step / even) for step in steps]


def less_with_distance(pair: Pair) -> Value:
    (slope,) = pair.query
    return pair.score - slope * pair.distance


@dataclass(frozen=True, kw_only=True)
class Alibi(Mixer):
    """Nothing is rotated. Instead a score falls with the key's distance, at a fixed slope for each head."""

    keyword = "alibi"

    heads: Annotated[int, Mini(6)]
    head_dim: HeadDim

    def lower(self, g: Builder, x: Value) -> Value:
        q, k, v = (project(g, name, x, self.heads, self.head_dim) for name in "qkv")
        y = attention(g, q, k, v, score=less_with_distance, query_terms=[g.constant(slopes(self.heads), self.heads)])
        return project(g, "out", y, *x.shape)
