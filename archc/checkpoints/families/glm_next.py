"""GLM-5.3 Flash: Kimi Delta Attention, and latent attention that chooses pooled groups of tokens."""

from dataclasses import replace

from archc.blocks import Dsa, Kda, Mla, Reuse, SwiGlu
from archc.blocks.base import Mixer
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families import deepseek, deepseek_v4, kimi
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import every, model, silu, whole_groups
from archc.checkpoints.tensors.layouts import names


def _linear(c: Keys) -> Kda:
    own, bound = c.section("linear_attn_config"), kimi.decay_bound(c, "linear_lower_bound")
    if "gate_lower_bound" in own.values:
        bound = kimi.decay_bound(own, "gate_lower_bound")
    if own.flag("safe_gate", default="linear_attn_config" in c) and bound is None:
        bound = 5.0
    return kimi.kda(c, own, decay_bound=bound)


def _sparse(c: Keys) -> Mla:
    c.expect("mla_use_nope", True)
    c.expect("qk_rope_head_dim", 0)
    c.ignore("rope_theta", "rope_scaling", "rope_parameters", "*rope_interleave")  # nothing is rotated
    c.expect("index_kpool_compress", True)
    c.expect("index_kpool_always_select_tail", True)
    c.count("q_lora_rank")  # the indexer reads that latent
    groups = whole_groups(c, "index_topk", "index_kpool")
    index = Dsa(label="indexer", heads=c.count("index_n_heads"), head_dim=c.count("index_head_dim"), **groups)
    return replace(deepseek.mla(c, index=index, latent_eps=c.number("rms_norm_eps")), label="sparse")


def _is_sparse(c: Keys) -> list[bool]:
    own, usual = c.section("linear_attn_config"), every(c, 4, True, False)
    kinds = dict.fromkeys((*deepseek.INDEXED, "full_attention"), True) | {"linear_attention": False}
    if typed := c.per_layer("layer_types", kinds):
        own.ignore("full_attn_layers", "kda_layers")
        return typed
    own.expect("full_attn_layers", [layer for layer, sparse in enumerate(usual) if sparse])
    own.expect("kda_layers", [layer for layer, sparse in enumerate(usual) if not sparse])
    return usual


def _mixers(c: Keys) -> list[Mixer]:
    linear, indexed = _linear(c), _sparse(c)
    mixers: list[Mixer] = []
    for layer, (sparse, reuses) in enumerate(zip(_is_sparse(c), deepseek.reusing(c), strict=True)):
        if sparse and reuses and mixers[-1:] != [indexed]:
            raise c.error("indexer_types", f"shares a selection in layer {layer}, but the layer before has no indexer")
        mixers.append(linear if not sparse else replace(indexed, label="reused", index=Reuse()) if reuses else indexed)
    return mixers


def glm_next(c: Keys) -> Model:
    silu(c)
    c.expect("mhc", True)
    if "mlp_layer_types" not in c:
        c.expect("first_k_dense_replace", 3)
    ffns = deepseek.dense_then_routed(c, SwiGlu(label="clamped", limit=c.number("swiglu_limit")))
    return model(c, _mixers(c), ffns, residual=replace(deepseek_v4.hyper_connections(c), merge="mean"))


NAMES = {
    **kimi.NAMES,
    **names("mla.index.pool.", "self_attn.indexer.index_kpool_compress_", {"gates": "gate", "bias": "ape"}),
    **deepseek_v4.hyper_names("mixer", "{hc_attn_,attn_hc.}"),
    **deepseek_v4.hyper_names("ffn", "{hc_ffn_,ffn_hc.}"),
}
DEFAULTS = defaults(154880, 4096, 45, 64, None, 1048576, intermediate_size=12288, **deepseek.ROUTED) | {
    "num_experts": 288,
    "first_k_dense_replace": 3,
    "swiglu_limit": 10.0,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "index_kpool": 16,
    "linear_num_heads": 64,
    "linear_lower_bound": -5.0,
}

FAMILIES = [Family(("glm5_next_text",), glm_next, DEFAULTS, NAMES, ("glm5_next",), wrapper_has_head=True)]
