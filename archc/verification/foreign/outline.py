"""What a check has to know of a model: from its description in archc, or else from what its config names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from archc.blocks.base import Boundary, Mixer
from archc.blocks.mixers.attention import Attention
from archc.blocks.mixers.mla import Mla
from archc.blocks.model import Model

USUAL_CONTEXT = 1024  # of a model that does not say
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
BOUNDARY_KEYS = {
    "sliding_window": "window",
    "sliding_window_size": "window",
    "window_size": "window",
    "attention_window_size": "window",
    "attention_chunk_size": "chunk",
    "chunk_size": "scan chunk",
    "mamba_chunk_size": "scan chunk",
    "index_topk": "top-k",
}
# These scalings change every earlier token's angles once a row outgrows the original context, which no cache follows.
GROWING_ROPE = ("dynamic", "longrope", "su")


class CacheSizes(NamedTuple):
    """Those that a graph may leave open. 0 where they are not known."""

    key: int = 0  # the width of a head
    value: int = 0  # the same, or the last axis of a recurrent state
    window: int = 0


@dataclass(frozen=True)
class Outline:
    context: int = USUAL_CONTEXT
    boundaries: tuple[Boundary, ...] = ()
    relative: bool = False  # only the distances between positions are known to matter
    spec: Model | None = None
    sizes: CacheSizes = CacheSizes()  # noqa: RUF009 (of every layer, if there is no `spec`)

    @classmethod
    def of(cls, spec: Model) -> Self:
        return cls(min(spec.context, spec.unchanged_up_to()), tuple(spec.boundaries()), True, spec)

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> Self:
        """`config` is that of the text model, in transformers' words or in GenAI's."""
        context = _size(config, *CONTEXT_KEYS) or USUAL_CONTEXT
        boundaries = [Boundary(name, n) for key, name in BOUNDARY_KEYS.items() if (n := _size(config, key))]
        ropes = [rope for key in ("rope_parameters", "rope_scaling") if isinstance(rope := config.get(key), dict)]
        ropes += [of_layers for rope in ropes for of_layers in rope.values() if isinstance(of_layers, dict)]
        for rope in ropes:
            if original := _size({**config, **rope}, "original_max_position_embeddings"):
                boundaries.append(Boundary("original context", original, abrupt=False))
                context = min(context, original) if rope.get("rope_type", rope.get("type")) in GROWING_ROPE else context
        heads = _size(config, "num_attention_heads", "n_head") or 1
        width = _size(config, "head_dim", "head_size") or _size(config, "hidden_size", "n_embd") // heads
        sizes = CacheSizes(width, width, _size(config, "sliding_window"))
        return cls(context, tuple(dict.fromkeys(boundaries)), bool(ropes) or "rope_theta" in config, None, sizes)

    def cache_sizes(self, layer: int, *, attends: bool) -> CacheSizes:
        """Of two mixers in one layer, the one that `attends` has the keys and values."""
        if not self.spec:
            return self.sizes
        if layer >= len(self.spec.layers) or not (whole := self.spec.layers[layer].mixer):
            return CacheSizes()
        mixer: Mixer = next((part for part in whole.parts() if isinstance(part, Attention | Mla) == attends), whole)
        head, rope, value, window = (
            getattr(mixer, option, None) or 0 for option in ("head_dim", "rope_dim", "value_dim", "window")
        )
        return CacheSizes(head + rope, value or head, window)


def _size(config: Mapping[str, Any], *keys: str) -> int:
    return next((size for key in keys if type(size := config.get(key)) is int and size > 0), 0)
