"""A mixer that brings its own operator: the recurrence of RWKV-7 (Peng et al., arXiv 2503.14456)."""

from dataclasses import dataclass

from archc.blocks.base import HeadDim, Heads, Mixer
from archc.blocks.parts import project
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.op import Op
from archc.ir.types import Type
from archc.ir.value import Value


@Op
def wkv7(r: Value, w: Value, k: Value, v: Value, a: Value, b: Value, state: Value, lengths: Value) -> tuple[Type, Type]:
    """S <- diag(w) S + b (a'S) + k v' for each head, and the output is S'r. Returns outputs and the new state."""
    assert r.shape == w.shape == k.shape == a.shape == b.shape, "all but `v` must have one shape"
    assert state.shape == (*k.shape, v.shape[1]), "the state must be [heads, key width, value width]"
    return v.type, state.type


@dataclass(frozen=True, kw_only=True)
class Wkv(Mixer):
    """A state that decays, erases along one key and writes along another."""

    keyword = "wkv"

    heads: Heads
    head_dim: HeadDim

    def lower(self, g: Builder, x: Value) -> Value:
        names = "r", "k", "v", "decay", "rate", "erase"
        r, k, v, decay, rate, erase = (project(g, name, x, self.heads, self.head_dim) for name in names)
        w = (-0.6065 * decay.apply("sigmoid")).apply("exp")
        unit = ops.rms(erase, 1e-12) * self.head_dim**-0.5
        key, state = g.state("memory", self.heads, self.head_dim, self.head_dim, kind="recurrent")
        y, g.updates[key] = wkv7(r, w, k, v, -unit, unit * rate.apply("sigmoid"), state, g.lengths)
        return project(g, "out", g.norm("norm", y), *x.shape)
