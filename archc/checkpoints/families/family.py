"""What an importer is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from archc.blocks.heads import Head
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.tensors.layouts import Names


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    build: Callable[[Keys], Model]
    defaults: dict[str, Any]  # transformers' value of each key that a config leaves out
    names: Names = field(default_factory=dict)  # where they add to or differ from the common ones
    wrappers: tuple[str, ...] = ()  # multimodal model types that hold it under `text_config`
    wrapper_has_head: bool = False  # so the wrapper's `tie_word_embeddings` overrides the text model's
    wrapper_ties: bool = False  # a wrapper that lacks that key ties them, unless the files hold a head
    assistant: Callable[[Keys, Model], Head] | None = None  # from the config of a checkpoint that guesses for it
    sized_names: Callable[[Keys], Names] = lambda c: {}  # more `names`, whose layouts depend on the config
    undeclared_head: bool = False  # its configs do not mention the prediction head that its files may hold
    mlx_shifts_norms: bool = True  # mlx-lm's conversion adds the 1 of `norm_offset` to the stored weights


def defaults(
    vocab: int, width: int, depth: int, heads: int, kv_heads: int | None, context: int, **others: Any
) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
        **others,
    }
