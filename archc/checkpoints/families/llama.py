"""Llama 2 and 3 and their look-alikes, such as SmolLM2; SmolLM3; Mistral and Mixtral."""

from dataclasses import replace

from archc.blocks import Gqa, Temperature
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import activation, attention_bias, every, gqa, mlp, model, moe
from archc.checkpoints.families.rotary import ORIGINAL, parameters, rotary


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


def _mistral_attention(c: Keys, *, by_layer: bool) -> list[Gqa]:
    c.expect("attention_bias", False)
    c.expect("mlp_bias", False)
    return (windowed if by_layer else uniform)(c, gqa(c, rope=rotary(c).full()), c.count_or_none("sliding_window"))


def mistral(c: Keys) -> Model:
    wrapped = bool(c.prefix) and c.values.get("model_type") != "ministral"  # transformers then ignores `layer_types`
    return model(c, _mistral_attention(c, by_layer=not wrapped), [mlp(c, activation(c))] * c.depth)


def ministral3(c: Keys) -> Model:
    if not (p := parameters(c)).values:
        p.defaults = MINISTRAL3_ROTARY
    p.ignore("max_position_embeddings")  # a copy, which nothing reads
    every, gain = p.count(ORIGINAL), p.amount("llama_4_scaling_beta")
    c.expect(ORIGINAL, every)
    temperature = Temperature(every=every, gain=gain, counts_current=False) if gain else None
    mixers = [replace(mixer, temperature=temperature) for mixer in _mistral_attention(c, by_layer=False)]
    return model(c, mixers, [mlp(c, activation(c))] * c.depth)


def mixtral(c: Keys) -> Model:
    mixers = _mistral_attention(c, by_layer=False)
    return model(c, mixers, [moe(c, c.count("intermediate_size"), activation(c))] * c.depth)


MISTRAL = defaults(32000, 4096, 32, 32, 8, 131072, intermediate_size=14336)
MIXTRAL = MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2}
MINISTRAL3 = defaults(131072, 4096, 34, 32, 8, 262144, head_dim=128, intermediate_size=14336, rms_norm_eps=1e-5)
MINISTRAL3_ROTARY = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, ORIGINAL: 16384} | {
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}
SMOLLM3 = defaults(128256, 2048, 36, 16, 4, 32768, intermediate_size=11008, rope_theta=2e6, tie_word_embeddings=True)

FAMILIES = [
    Family(("llama",), llama, defaults(32000, 4096, 32, 32, None, 2048, intermediate_size=11008)),
    # Of the families that a wrapper may hold, the last is its default.
    Family(("ministral3",), ministral3, MINISTRAL3, wrappers=("mistral3",), wrapper_has_head=True, wrapper_ties=True),
    Family(
        ("mistral", "ministral"),
        mistral,
        MISTRAL | {"sliding_window": 4096},
        wrappers=("mistral3",),
        wrapper_has_head=True,
        wrapper_ties=True,
    ),
    Family(("smollm3",), smollm3, SMOLLM3),
    Family(("mixtral",), mixtral, MIXTRAL),
]
