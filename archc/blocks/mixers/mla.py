"""Multi-head latent attention."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from archc.blocks.base import HeadDim, Heads, Mini, Mixer, Problem, Rank
from archc.blocks.index import Index, Msa
from archc.blocks.parts import cached, gate_logits, project
from archc.blocks.rope import Rope, misfit, rotated, score_scale
from archc.blocks.temperature import QueryFactor, query_factor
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
    may_be_zero = ("rope_dim",)

    heads: Heads
    head_dim: HeadDim  # the key's channels that come from the latent
    rope_dim: int  # its channels that all heads share
    kv_rank: Rank
    q_rank: Annotated[int | None, Mini(40)] = None
    value_dim: Annotated[int | None, Mini(24)] = None  # head_dim by default
    rope: Rope | None = None
    index: Index | None = None
    scale: float | None = None
    temperature: QueryFactor | None = None
    shared_kv: bool = False  # read the latents and shared keys of the latest layer that lends the same kind
    lends_kv: bool = True
    gate: Literal["sigmoid", "softplus"] | None = None
    gate_per_head: bool = False  # one factor for a head, and not for each channel
    sinks: bool = False
    latent_eps: float = 1e-6

    def conflicts(self) -> Iterator[Problem]:
        yield from misfit(self.rope, self.rope_dim)
        if isinstance(self.index, Msa):
            yield Problem("index", "cannot be `msa`, which needs key heads")
        if self.gate_per_head and not self.gate:
            yield Problem("gate_per_head", "needs `gate`")

    def unmet(self, earlier: list[Mixer]) -> Iterator[Problem]:
        if self.index:
            yield from self.index.unmet(earlier)
        if self.shared_kv and not any(isinstance(m, Mla) and m.lends_kv and m.layout == self.layout for m in earlier):
            yield Problem(
                "shared_kv", "needs an earlier `mla` that lends, with the same `kv_rank`, `rope_dim` and `rope`"
            )

    @property
    def layout(self) -> tuple[int, int, Rope | None]:
        """What layers that share latents have in common."""
        return self.kv_rank, self.rope_dim, self.rope

    def miniature(self) -> Self:
        return replace(super().miniature(), rope_dim=16 if self.rope_dim else 0)

    def lower(self, g: Builder, x: Value) -> Value:
        key_dim, value_dim = self.head_dim + self.rope_dim, self.value_dim or self.head_dim
        source = g.norm("q_norm", project(g, "q_down", x, self.q_rank), eps=self.latent_eps) if self.q_rank else x
        q = project(g, "q", source, self.heads, key_dim)
        if self.rope:
            content, rotary = q.split(self.head_dim, self.rope_dim)
            q = ops.concat((content, self.rope.rotate(g, rotary)), -1)
        q = q * query_factor(g, self.temperature, self.heads)

        entry, read = g.shared[self.layout] if self.shared_kv else self._entry(g, x), g.options.max_context
        if self.lends_kv:
            g.shared[self.layout] = entry
        selected: dict[str, Any] = {}
        if self.index:
            selection = self.index.select(g, x, source, 1)
            selected, read = {"selection": selection.runs, "block": selection.block}, min(read, selection.entries)
        g.charge(2 * self.heads * (key_dim + value_dim) * read)
        y = attend_latent(
            q,
            g.past,
            g.lengths,
            cache=g.once((entry, g.stage), lambda: cached(g, "latents", entry)),  # one for all its readers in a stage
            up=g.matrix("kv_up", self.heads, self.head_dim + value_dim, self.kv_rank, role="dense"),
            scale=score_scale(self.rope, self.scale, key_dim),
            sinks=g.weight("sinks", self.heads, spread=1.0) if self.sinks else None,
            **selected,
        )
        if self.gate:
            y = y * gate_logits(g, x, y, per_head=self.gate_per_head).apply(self.gate)
        return project(g, "out", y, *x.shape)

    def _entry(self, g: Builder, x: Value) -> Value:
        """What is cached of a token: its normed latent, and then its shared key."""
        projected = project(g, "kv_down", x, 1, self.kv_rank + self.rope_dim)
        if not self.rope_dim:
            return g.norm("kv_norm", projected, eps=self.latent_eps)
        latent, shared = projected.split(self.kv_rank, self.rope_dim)
        return ops.concat((g.norm("kv_norm", latent, eps=self.latent_eps), rotated(g, self.rope, shared)), -1)
