"""Multi-head latent attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from archc.blocks.base import HeadDim, Heads, Mini, Mixer, Problem, Rank
from archc.blocks.index import Index, Msa
from archc.blocks.parts import cached, project
from archc.blocks.rope import Rope, misfit, rotated, score_scale
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.attend import attend_latent


@dataclass(frozen=True, kw_only=True)
class Mla(Mixer):
    """Caches one latent a token, which each head expands to a key and a value, and one shared rotary key.

    Multi-head latent attention: "DeepSeek-V2" (arXiv:2405.04434).
    """

    keyword = "mla"

    heads: Heads
    head_dim: HeadDim  # the key's channels that come from the latent
    rope_dim: Annotated[int, Mini(16, fixed=True)]  # its channels that all heads share
    kv_rank: Rank
    q_rank: Annotated[int | None, Mini(40)] = None
    value_dim: Annotated[int | None, Mini(24)] = None  # head_dim by default
    rope: Rope | None = None
    index: Index | None = None
    scale: float | None = None
    gate: Literal["sigmoid"] | None = None
    latent_eps: float = 1e-6

    def conflicts(self) -> Iterator[Problem]:
        yield from misfit(self.rope, self.rope_dim)
        if isinstance(self.index, Msa):
            yield Problem("index", "cannot be `msa`, which needs key heads")

    def unmet(self, earlier: list[Mixer]) -> Iterator[Problem]:
        if self.index:
            yield from self.index.unmet(earlier)

    def lower(self, g: Builder, x: Value) -> Value:
        key_dim, value_dim = self.head_dim + self.rope_dim, self.value_dim or self.head_dim
        source = g.norm("q_norm", project(g, "q_down", x, self.q_rank), eps=self.latent_eps) if self.q_rank else x
        q = project(g, "q", source, self.heads, key_dim)
        if self.rope:
            content, rotary = q.split(self.head_dim, self.rope_dim)
            q = ops.concat((content, self.rope.rotate(g, rotary)), -1)

        latent, shared = project(g, "kv_down", x, 1, self.kv_rank + self.rope_dim).split(self.kv_rank, self.rope_dim)
        entry = ops.concat((g.norm("kv_norm", latent, eps=self.latent_eps), rotated(g, self.rope, shared)), -1)
        selection = self.index and self.index.select(g, x, source, 1)
        g.charge(2 * self.heads * (key_dim + value_dim) * (selection.entries if selection else g.options.max_context))
        y = attend_latent(
            q,
            g.past,
            g.lengths,
            cache=cached(g, "latents", entry),
            up=g.matrix("kv_up", self.heads, self.head_dim + value_dim, self.kv_rank, role="dense"),
            scale=score_scale(self.rope, self.scale, key_dim),
            selection=selection and selection.runs,
        )
        if self.gate:
            y = y * project(g, "gate", x, *y.shape).apply(self.gate)
        return project(g, "out", y, *x.shape)
