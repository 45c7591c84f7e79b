"""Linear attention, plain and with Lightning's fixed decays."""

from dataclasses import dataclass

from archc.blocks.base import HeadDim, Heads, Mixer
from archc.blocks.mixers.recurrent import recurrence
from archc.blocks.parts import project
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.tokenwise import embed, positions


@dataclass(frozen=True, kw_only=True)
class LinearAttention(Mixer):
    """Attention without the softmax: sum((q . k) v) / sqrt(head_dim) over the past, then a norm on each head.

    Katharopoulos et al., "Transformers are RNNs" (arXiv:2006.16236), without the feature map and denominator.
    """

    keyword = "linear_attention"

    heads: Heads
    head_dim: HeadDim

    def lower(self, g: Builder, x: Value) -> Value:
        q, k, v = (project(g, name, x, self.heads, self.head_dim) for name in "qkv")
        return project(g, "out", g.norm("norm", recurrence(g, q * self.head_dim**-0.5, k, v)), *x.shape)


@dataclass(frozen=True, kw_only=True)
class Lightning(Mixer):
    """Linear attention whose decay is fixed by the head and the layer's depth.

    Qin et al., "Lightning Attention-2" (arXiv:2401.04658), as used in "MiniMax-01" (arXiv:2501.08313).
    """

    keyword = "lightning"

    heads: Heads
    head_dim: HeadDim

    def slopes(self, layer: int, depth: int) -> list[float]:
        """Each head's memory shrinks by exp(-slope) for a token."""
        shallowness = 1 - layer / (depth - 1 + 1e-5) + 1e-5
        return [shallowness * 2 ** (-8 * (head + 1) / self.heads) for head in range(self.heads)]

    def lower(self, g: Builder, x: Value) -> Value:
        q, k, v = project(g, "qkv", x, self.heads, 3 * self.head_dim).apply("silu").split(*[self.head_dim] * 3)
        slopes = [-slope for slope in self.slopes(g.layer, g.depth)]
        every_token = positions(g.ids, g.past, modulus=1)
        decay = embed(every_token, g.constant(slopes, 1, self.heads)).reshape(-1, 1)
        y = g.norm("norm", recurrence(g, q, k, v, decay).flatten(), eps=1e-6)
        return project(g, "out", y * project(g, "gate", x, *y.shape).apply("sigmoid"), *x.shape)
