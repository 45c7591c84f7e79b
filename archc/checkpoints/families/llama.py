"""Llama 2 and 3 and their look-alikes, such as SmolLM2, and SmolLM3."""

from dataclasses import replace

from archc.blocks import Gqa
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import activation, attention_bias, every, gqa, mlp, model
from archc.checkpoints.families.rotary import rotary


def llama(c: Keys) -> Model:
    c.ignore("is_llama_config")
    c.expect("rope_interleaved", False)
    attention = gqa(c, rope=rotary(c).full(), **attention_bias(c))
    return model(c, [attention] * c.depth, [mlp(c, activation(c), bias=c.flag("mlp_bias"))] * c.depth)


def smollm3(c: Keys) -> Model:
    plain = gqa(c, **attention_bias(c))
    rotated = replace(plain, label="rotated", rope=rotary(c).full())
    usual = every(c, c.count("no_rope_layer_interval", default=4), plain, rotated)
    layers = c.per_layer("no_rope_layers", {0: plain, 1: rotated}) or usual  # despite its name, 1 means RoPE is on
    window = optional_window(c)
    windows = c.per_layer("layer_types", {"full_attention": None} | ({"sliding_attention": window} if window else {}))
    windows = windows or [None if layer.rope else window for layer in layers]
    mixers = [replace(layer, window=window) for layer, window in zip(layers, windows, strict=True)]
    return model(c, mixers, [mlp(c, activation(c), bias=c.flag("mlp_bias"))] * c.depth)


def optional_window(c: Keys, default: int | None = None) -> int | None:
    c.ignore("sliding_window")  # unless it is switched on
    return c.count_or_none("sliding_window", default=default) if c.flag("use_sliding_window") else None


def windowed(c: Keys, full: Gqa, window: int | None, first: int = 0) -> list[Gqa]:
    """A window in the layers that `layer_types` marks, or else from the `first` onwards."""
    local = replace(full, label="local", window=window) if window else full
    marked = c.per_layer("layer_types", {"full_attention": full} | ({"sliding_attention": local} if window else {}))
    return marked or [full if layer < first else local for layer in range(c.depth)]


def uniform(c: Keys, full: Gqa, window: int | None) -> list[Gqa]:
    """For families whose window covers every layer. `layer_types` may say the same, and nothing else."""
    mixer = replace(full, label="local", window=window) if window else full
    c.per_layer("layer_types", {"sliding_attention" if window else "full_attention": mixer})
    return [mixer] * c.depth


SMOLLM3 = defaults(128256, 2048, 36, 16, 4, 32768, intermediate_size=11008, rope_theta=2e6, tie_word_embeddings=True)

FAMILIES = [
    Family(("llama",), llama, defaults(32000, 4096, 32, 32, None, 2048, intermediate_size=11008)),
    Family(("smollm3",), smollm3, SMOLLM3),
]
