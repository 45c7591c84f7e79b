"""Mistral, Ministral, Mixtral and Mistral Small 4."""

from dataclasses import replace
from typing import Any

from archc.blocks import Gqa, Temperature
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families import deepseek
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.llama import uniform, windowed
from archc.checkpoints.families.parts import activation, expert_groups, gqa, mlp, model, moe
from archc.checkpoints.families.rotary import FRACTION, ORIGINAL, parameters, rotary


def _mistral_attention(c: Keys, *, by_layer: bool) -> list[Gqa]:
    c.expect("attention_bias", False)
    c.expect("mlp_bias", False)
    return (windowed if by_layer else uniform)(c, gqa(c, rope=rotary(c).full()), c.count_or_none("sliding_window"))


def mistral(c: Keys) -> Model:
    wrapped = bool(c.prefix) and c.values.get("model_type") != "ministral"  # transformers then ignores `layer_types`
    return model(c, _mistral_attention(c, by_layer=not wrapped), [mlp(c, activation(c))] * c.depth)


def _temperature(c: Keys, usual_rotary: dict[str, Any]) -> Temperature | None:
    """Its settings lie among the rotary embedding's, whose defaults this also sets."""
    if not (p := parameters(c)).values:
        p.defaults = usual_rotary
    p.ignore("max_position_embeddings")  # a copy, which nothing reads
    every, gain = p.count(ORIGINAL), p.amount("llama_4_scaling_beta")
    c.expect(ORIGINAL, every)
    return Temperature(every=every, gain=gain, counts_current=False) if gain else None


def ministral3(c: Keys) -> Model:
    temperature = _temperature(c, MINISTRAL3_ROTARY)
    mixers = [replace(mixer, temperature=temperature) for mixer in _mistral_attention(c, by_layer=False)]
    return model(c, mixers, [mlp(c, activation(c))] * c.depth)


def mixtral(c: Keys) -> Model:
    mixers = _mistral_attention(c, by_layer=False)
    return model(c, mixers, [moe(c, c.count("intermediate_size"), activation(c))] * c.depth)


def softmax_routing(c: Keys) -> dict[str, Any]:
    scale = c.number("routed_scaling_factor", default=1.0)
    return {"renormalize": c.flag("norm_topk_prob", default=True), "scale": scale, **expert_groups(c)}


def small4(c: Keys) -> Model:
    c.expect("sliding_window", None)
    c.expect("mlp_layer_types", None)
    attention = deepseek.mla(c, temperature=_temperature(c, SMALL4_ROTARY))
    turning, share = rotary(c, scales_scores=True), attention.rope_dim / (attention.head_dim + attention.rope_dim)
    for keys in (c, parameters(c)):  # it is a share of the whole key, and so means all of the rotary one
        keys.expect(FRACTION, share)
    rope = replace(turning, fraction=1.0).full(pairs=deepseek.pairs(c.flag("rope_interleave", default=True)))
    ffns = deepseek.dense_then_routed(c, activation(c), softmax_routing)
    return model(c, [replace(attention, rope=rope)] * c.depth, ffns)


MISTRAL = defaults(32000, 4096, 32, 32, 8, 131072, intermediate_size=14336)
MIXTRAL = MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2}
MINISTRAL3 = defaults(131072, 4096, 34, 32, 8, 262144, head_dim=128, intermediate_size=14336, rms_norm_eps=1e-5)
MINISTRAL3_ROTARY = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, ORIGINAL: 16384} | {
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}
SMALL4 = defaults(131072, 4096, 36, 32, 32, 1048576, intermediate_size=12288, q_lora_rank=1024, kv_lora_rank=256) | {
    "qk_nope_head_dim": 64,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 2048,
}
SMALL4_ROTARY = MINISTRAL3_ROTARY | {"rope_theta": 1e4, "factor": 128, ORIGINAL: 8192}
WRAPPED: dict[str, Any] = {"wrappers": ("mistral3",), "wrapper_has_head": True, "wrapper_ties": True}

FAMILIES = [
    # Of the families that a wrapper may hold, the last is its default.
    Family(("mistral4",), small4, SMALL4, deepseek.NAMES, **WRAPPED),
    Family(("ministral3",), ministral3, MINISTRAL3, **WRAPPED),
    Family(("mistral", "ministral"), mistral, MISTRAL | {"sliding_window": 4096}, **WRAPPED),
    Family(("mixtral",), mixtral, MIXTRAL),
]
