"""RWKV-7 (Peng et al., arXiv 2503.14456)."""

from dataclasses import dataclass
from math import exp

from archc.blocks.base import FeedForward, HeadDim, Heads, Hidden, Mixer, Rank
from archc.blocks.mixers.recurrent import recurrence, shifted, unit
from archc.blocks.parts import project
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value


@dataclass(frozen=True, kw_only=True)
class Rwkv7(Mixer):
    """S <- diag(decay) S - (kappa * rate) (kappa' S) + k v', as one step that erases and one that writes."""

    keyword = "rwkv7"

    heads: Heads
    head_dim: HeadDim
    rank: Rank = 96  # of the decay, the rate and the share of the first layer's value
    gate_rank: Rank = 256
    norm_eps: float = 64e-5  # of the output's norm

    def lower(self, g: Builder, x: Value) -> Value:
        shape, change = (self.heads, self.head_dim), shifted(g, "previous", x) - x
        mixed = {name: x + change * g.weight(f"shift_{name}", *x.shape, mean=0.5) for name in "rwkvag"}

        def low_rank_gate(name: str, down: Value) -> Value:
            return project(g, name, down, *shape, bias=True).apply("sigmoid")

        r, k, v = (project(g, name, mixed[name], *shape) for name in "rkv")
        decay = low_rank_gate("decay", project(g, "decay_down", mixed["w"], self.rank).apply("tanh")) * -exp(-0.5)
        rate = low_rank_gate("rate", project(g, "rate_down", mixed["a"], self.rank))
        first = g.once(("rwkv7 value", shape), lambda: v)
        if first is not v:
            v = v + (first - v) * low_rank_gate("share", project(g, "share_down", mixed["v"], self.rank))
        kappa = unit(k * g.weight("removal", *shape, mean=0.7), eps=1e-24)
        k = k * (1 + (rate - 1) * g.weight("replacement", *shape, mean=1.0))

        keys, values, erase = (ops.concat(steps, -2) for steps in ((kappa * rate, k), (v * 0, v), (kappa, kappa * 0)))
        y = recurrence(g, r, keys, values, decay, erase=erase, erase_first=True, steps=2)

        y = ops.rms(y - ops.total(y) / self.head_dim, self.norm_eps)
        y = y * g.weight("norm", *shape, mean=1.0) + g.weight("norm_bias", *shape)
        y = y + ops.total(r * k * g.weight("bonus", *shape)) * v
        gate = project(g, "gate", project(g, "gate_down", mixed["g"], self.gate_rank).apply("sigmoid"), *shape)
        return project(g, "out", y * gate, *x.shape)


@dataclass(frozen=True, kw_only=True)
class Rwkv7Ffn(FeedForward):
    """A squared ReLU on a blend of this token and the one before."""

    keyword = "rwkv7_ffn"

    width: Hidden

    def lower(self, g: Builder, x: Value) -> Value:
        mixed = x + (shifted(g, "previous", x) - x) * g.weight("shift", *x.shape, mean=0.5)
        return project(g, "down", project(g, "up", mixed, self.width).clip(low=0) ** 2, *x.shape)
