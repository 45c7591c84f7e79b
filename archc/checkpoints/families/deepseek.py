"""DeepSeek-V2, V3 and V3.2, and the models that share their layers: Kimi K2 and K2.5, and GLM-4.5, 4.7-Flash and 5."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from archc.blocks import Dsa, Mla, Reuse, Rope
from archc.blocks.activation import Activation
from archc.blocks.base import FeedForward, Mixer
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import (
    activation,
    dense_or_routed,
    expert_groups,
    gqa,
    grouped_routing,
    mlp,
    model,
    moe,
    mtp,
    one_dense_layer,
)
from archc.checkpoints.families.rotary import rotary
from archc.checkpoints.tensors.layouts import names
from archc.checkpoints.tensors.names import prediction_names

INDEXED = ("indexed_attention", "deepseek_sparse_attention")  # spellings in `layer_types`


def mla(c: Keys, *, any_key_heads: bool = False, **options: Any) -> Mla:
    heads, value_dim = c.count("num_attention_heads"), c.count("v_head_dim", default=128)
    head_dim, rope_dim = c.count("qk_nope_head_dim", default=128), c.size("qk_rope_head_dim", default=64)
    c.ignore("head_dim")  # transformers overwrites it
    c.expect("qk_head_dim", head_dim + rope_dim)
    c.expect("num_key_value_heads", c.count_or_none("num_key_value_heads") if any_key_heads else heads, None)
    c.expect("attention_bias", False)
    return Mla(
        label="latent",
        heads=heads,
        head_dim=head_dim,
        rope_dim=rope_dim,
        value_dim=None if value_dim == head_dim else value_dim,
        kv_rank=c.count("kv_lora_rank", default=512),
        q_rank=c.count_or_none("q_lora_rank"),
        **options,
    )


def dense_then_routed(
    c: Keys, activation: Activation, routing: Callable[[Keys], dict[str, Any]] = grouped_routing, **options: Any
) -> list[FeedForward]:
    c.expect("moe_layer_freq", 1)
    c.expect("mlp_bias", False)
    c.expect("moe_router_dtype", "float32", None)
    width, dense = c.count("moe_intermediate_size"), mlp(c, activation)
    shared = width * c.size("n_shared_experts", "num_shared_experts", default=1)
    experts = moe(c, width, activation, shared_width=shared, **routing(c), **options)
    return dense_or_routed(c, dense, experts, c.size("first_k_dense_replace"))


def pairs(interleaved: bool) -> str:
    return "adjacent" if interleaved else "halves"


def _rope(c: Keys) -> Rope:
    return rotary(c, scales_scores=True).full(pairs=pairs(c.flag("rope_interleave", default=True)))


def _indexed(c: Keys) -> Mla:
    c.per_layer("layer_types", dict.fromkeys(INDEXED))
    attention, width = mla(c, rope=_rope(c)), c.count("index_head_dim", default=128)
    pairing = pairs(c.flag("indexer_rope_interleave"))
    rope = rotary(c, scales_scores=True).channels(attention.rope_dim, width, "index_rotary", pairs=pairing)
    top = c.count("index_topk", default=2048)
    index = Dsa(label="indexer", heads=c.count("index_n_heads"), head_dim=width, top=top, rope=rope)
    return replace(attention, label="sparse", index=index)


def _softmax_routing(c: Keys) -> dict[str, Any]:
    c.expect("scoring_func", "softmax")
    c.expect("norm_topk_prob", False, None)
    groups = expert_groups(c)
    if not c.choice("topk_method", {"greedy": False, "group_limited_greedy": True}, "greedy"):
        groups = {}
    ranking = {"group_best": 1} if groups else {}
    return {"renormalize": False, "scale": c.number("routed_scaling_factor", default=1.0), **groups, **ranking}


def deepseek_v2(c: Keys) -> Model:
    attention = mla(c, rope=rotary(c, scales_scores=True).full(pairs="adjacent"))
    return model(c, [attention] * c.depth, dense_then_routed(c, activation(c), _softmax_routing))


def _with_head(c: Keys, mixer: Mixer, mixers: list[Mla] | None = None) -> Model:
    """`mixer` is the prediction head's, and every layer's unless `mixers` are given."""
    ffns = dense_then_routed(c, activation(c))
    return model(c, mixers or [mixer] * c.depth, ffns, prediction_head=mtp(c, mixer, ffns[-1]))


def deepseek_v3(c: Keys) -> Model:
    return _with_head(c, mla(c, rope=_rope(c)))


def deepseek_v32(c: Keys) -> Model:
    c.expect("rope_interleave", True)
    c.expect("indexer_rope_interleave", False)
    return _with_head(c, _indexed(c))


def glm4(c: Keys) -> Model:
    attention = gqa(c, rope=rotary(c).partial(), qkv_bias=c.flag("attention_bias"), qk_norm=c.flag("use_qk_norm"))
    return _with_head(c, attention)


def glm4_lite(c: Keys) -> Model:
    one_dense_layer(c)
    attention = mla(c, rope=_rope(c))
    c.expect("head_dim", attention.rope_dim)  # transformers takes it as a name for `qk_rope_head_dim`
    return _with_head(c, attention)


def reusing(c: Keys) -> list[bool]:
    """Whether each layer takes an earlier one's selection."""
    kinds = {"full": False, "F": False, "shared": True, "S": True}
    period, offset = c.size("index_topk_freq") or 1, c.size("index_skip_topk_offset", default=2)
    usual = [bool(max(layer - offset + 1, 0) % period) for layer in range(c.depth)]
    patterned = c.per_layer("index_topk_pattern", kinds) or usual
    return c.per_layer("indexer_types", kinds) or patterned


def glm(c: Keys) -> Model:
    own = replace(_indexed(c), latent_eps=c.number("rms_norm_eps"))  # as in Z.ai's training code, vLLM and SGLang
    if own.latent_eps != Mla.latent_eps:
        c.note("archc uses `rms_norm_eps` in the latents' norms, as GLM's own code does; transformers uses 1e-6")
    for key in ("rope_interleave", "indexer_rope_interleave"):
        if not c.flag(key, default=True):
            c.departs(key)
    shared = replace(own, label="reused", index=Reuse())
    return _with_head(c, own, [shared if reuses else own for reuses in reusing(c)])


NAMES = names(
    "mla.",
    "self_attn.",
    {
        "q_down": "q_a_proj.weight",
        "q_norm": "q_a_layernorm.weight",
        "q": "{q_b_proj,q_proj}.weight",
        "kv_down": "kv_a_proj_with_mqa.weight",
        "kv_norm": "kv_a_layernorm.weight",
        "kv_up": "kv_b_proj.weight",
        "gate": "g_proj.weight",
        "out": "o_proj.weight",
        "index.q": "indexer.wq_b.weight",
        "index.k": "indexer.wk.weight",
        "index.k_norm": "indexer.k_norm.weight",
        "index.weights": "indexer.weights_proj.weight",
    },
)
HEAD_NAMES = prediction_names("layers.#.", {"final.norm": "shared_head.norm.weight"})
NAMES |= HEAD_NAMES
K25_NAMES = NAMES | names("", "", {"layers": "{layers,blocks}"})  # transformers saves K2.5's layers as `blocks`

ROUTED = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "routed_scaling_factor": 2.5}
V3 = defaults(129280, 7168, 61, 128, None, 4096, intermediate_size=18432, first_k_dense_replace=3, **ROUTED) | {
    "q_lora_rank": 1536,
    "n_group": 8,
    "topk_group": 4,
    "num_nextn_predict_layers": 1,
}
V2 = defaults(102400, 4096, 32, 32, None, 2048, intermediate_size=11008, q_lora_rank=1536) | {
    "num_experts": 64,
    "n_shared_experts": 2,
    "moe_intermediate_size": 1407,
}
GLM4 = defaults(151552, 4096, 46, 96, 8, 131072, intermediate_size=10944, first_k_dense_replace=1) | {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "num_nextn_predict_layers": 1,
}
GLM4_LITE = defaults(154880, 2048, 47, 20, 20, 202752, intermediate_size=10240, first_k_dense_replace=1) | {
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "routed_scaling_factor": 1.8,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "rms_norm_eps": 1e-5,
}
V32 = V3 | {"max_position_embeddings": 163840, "index_n_heads": 64, "num_nextn_predict_layers": 0}
GLM = defaults(154880, 6144, 78, 64, None, 202752, intermediate_size=12288, first_k_dense_replace=3, **ROUTED) | {
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
    "rms_norm_eps": 1e-5,
}

FAMILIES = [
    Family(("deepseek_v2",), deepseek_v2, V2, NAMES),
    Family(
        ("deepseek_v3", "kimi_k2"), deepseek_v3, V3, K25_NAMES, ("kimi_k25",), wrapper_has_head=True, wrapper_ties=True
    ),
    Family(("glm4_moe",), glm4, GLM4, HEAD_NAMES),
    Family(("glm4_moe_lite",), glm4_lite, GLM4_LITE, NAMES),
    Family(("deepseek_v32",), deepseek_v32, V32, NAMES),
    Family(("glm_moe_dsa",), glm, GLM, NAMES),
]
