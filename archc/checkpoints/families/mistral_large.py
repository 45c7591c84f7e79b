"""Mistral Large 4: sparse latent attention whose layers share latents, with learned frequencies and temperatures."""

from dataclasses import replace
from typing import Any

from archc.blocks import Dsa, LearnedTemperature, Mla, Reuse
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families import deepseek
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.mistral import softmax_routing
from archc.checkpoints.families.parts import activation, every, model
from archc.checkpoints.families.rotary import ORIGINAL, parameters, rotary
from archc.checkpoints.tensors.layouts import names
from archc.checkpoints.tensors.names import feed_forward
from archc.checkpoints.tensors.names import mlp as mlp_names


def _rotated_and_unrotated(c: Keys) -> tuple[Mla, Mla]:
    c.expect("q_lora_rank", None)
    c.per_layer("layer_types", dict.fromkeys(deepseek.INDEXED))
    if not (p := parameters(c)).values:
        p.defaults = ROTARY
        c.expect("rope_theta", ROTARY["rope_theta"])
    turning, width = rotary(c, scales_scores=True), c.count("index_head_dim", default=128)
    pairs: dict[str, Any] = {"pairs": "adjacent", "learned": True}
    rope, temperature = turning.full(**pairs), LearnedTemperature()
    latent = deepseek.mla(c, rope=rope, temperature=temperature, latent_eps=c.number("rms_norm_eps"))
    heads, top = c.count("index_n_heads", default=32), c.count("index_topk", default=2048)
    index = Dsa(label="indexer", heads=heads, head_dim=width, top=top, temperature=temperature, query_norm=True)
    index_rope = turning.channels(latent.rope_dim, width, "index_rotary", **pairs)
    # An unrotated layer has no shared key, and expands the whole of its keys from the latent. YaRN still scales it.
    key_dim, gain = latent.head_dim + latent.rope_dim, rope.scaling.score_gain() if rope.scaling else 1.0
    unrotated = replace(
        latent,
        label="unrotated",
        head_dim=key_dim,
        rope_dim=0,
        value_dim=latent.value_dim or latent.head_dim,
        rope=None,
        scale=None if gain == 1 else gain * key_dim**-0.5,
        index=replace(index, label="unrotated_indexer"),
    )
    return replace(latent, label="rotated", index=replace(index, rope=index_rope)), unrotated


def _mixers(c: Keys) -> list[Mla]:
    rotated, unrotated = _rotated_and_unrotated(c)
    usual = every(c, c.count("no_rope_layer_interval", default=4), unrotated, rotated)
    mixers = c.per_layer("no_rope_layers", {0: unrotated, 1: rotated}) or usual  # despite its name, 1 means RoPE is on
    for layer, reuses in enumerate(deepseek.reusing(c)):
        if reuses:
            mixers[layer] = replace(mixers[layer], label=f"{mixers[layer].label}_reused", index=Reuse())
    return _sharing_latents(c, mixers)


def _sharing_latents(c: Keys, mixers: list[Mla]) -> list[Mla]:
    """transformers lends the latest source that rotates alike, so that is the only one that a layer may name."""
    sources = c.each_layer("kv_source_layers") or list(range(c.depth))
    lenders = {source for layer, source in enumerate(sources) if source != layer}
    for layer, source in enumerate(sources):
        if source == layer:
            continue
        alike = [earlier for earlier in range(layer) if mixers[earlier].layout == mixers[layer].layout]
        if source != max(lenders & set(alike), default=None) or sources[source] != source:
            problem = f"must name for layer {layer} the latest source that rotates alike and has latents of its own"
            raise c.error("kv_source_layers", problem)
        for between in alike:
            if between > source and sources[between] == between:
                mixers[between] = replace(mixers[between], lends_kv=False)
        mixers[layer] = replace(mixers[layer], label=f"{mixers[layer].label}_shared", shared_kv=True)
    return mixers


def large4(c: Keys) -> Model:
    c.expect("norm_topk_prob", True)
    ffns = deepseek.dense_then_routed(c, activation(c), softmax_routing)
    return model(c, _mixers(c), ffns, logit_cap=c.number("final_logit_softcapping", default=30.0))


# Of each pair of spellings, the first is Mistral's own and the second is transformers'.
SLOPES, BIASES = "{ssmax_scaling.s,softmax_scaling.scale}", "{ssmax_scaling.b,softmax_scaling.bias}"
NAMES = {
    **feed_forward("{,mlp.}"),
    **mlp_names("mlp.", "{feed_forward,mlp}."),
    **names(
        "",
        "",
        {
            "embedding": "{tok_embeddings,embed_tokens}.weight",
            "final.head": "{output,lm_head}.weight",
            "mixer.pre_norm": "{attention_norm,input_layernorm}.weight",
            "ffn.pre_norm": "{ffn_norm,post_attention_layernorm}.weight",
            "mla.rope_log_factors": "/{lerope,rotary_emb}.alpha",
        },
    ),
    **names(
        "mla.",
        "{attention,self_attn}.",
        {
            "q": "{wq,q_proj}.weight",
            "temperature": SLOPES,
            "temperature_bias": BIASES,
            "kv_down": "{wkv_a_with_mqa,kv_a_proj_with_mqa}.weight",
            "kv_norm": "{kv_a_norm,kv_a_layernorm}.weight",
            "kv_up": "{wkv_b,kv_b_proj}.weight",
            "out": "{wo,o_proj}.weight",
            "index.q_input_norm": "indexer.q_input_norm.weight",
            "index.q": "indexer.wq_b.weight",
            "index.temperature": f"indexer.{SLOPES}",
            "index.temperature_bias": f"indexer.{BIASES}",
            "index.k": "indexer.wk.weight",
            "index.k_norm": "indexer.k_norm.weight",
            "index.weights": "indexer.weights_proj.weight",
        },
    ),
}
ROTARY = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2048, ORIGINAL: 512, "attention_factor": 1}
DEFAULTS = defaults(204800, 6144, 72, 64, 64, 1048576, intermediate_size=24576, first_k_dense_replace=1) | {
    "qk_nope_head_dim": 64,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 6144,
    "rms_norm_eps": 1e-5,
}

FAMILIES = [Family(("mistral_large4_text",), large4, DEFAULTS, NAMES, ("mistral_large4",), wrapper_has_head=True)]
