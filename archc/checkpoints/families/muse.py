"""Muse Glimmer, and Muse Spark, which adds latent experts and a learned blend of each result with the stream."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from archc.blocks import Additive, Gqa
from archc.blocks.base import FeedForward
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import (
    ACTIVATIONS,
    GLOBAL,
    LOCAL,
    activation,
    dense_or_routed,
    gqa,
    head_dim,
    mlp,
    model,
    moe,
)
from archc.checkpoints.families.rotary import parameters, rotary
from archc.checkpoints.tensors.layouts import names
from archc.checkpoints.tensors.names import SANDWICH_NORMS


def _mixers(c: Keys, **options: Any) -> list[Gqa]:
    """Unless the lists say otherwise, every fourth layer from the end sees the whole past and is not rotated."""
    c.expect("attention_bias", False)
    scale, rope = c.number("qk_scale_factor") * head_dim(c) ** -0.5, rotary(c).full()
    full = gqa(c, scale=scale, qk_norm=True, qk_norm_weights=False, gate="sigmoid", **options)
    local = replace(full, label="local", window=c.count("sliding_window"))
    usual = [local if (c.depth - 1 - layer) % 4 else full for layer in range(c.depth)]
    mixers = c.per_layer("layer_types", {LOCAL: local, GLOBAL: full}) or usual
    # transformers takes a layer's theta only as a switch.
    thetas = c.each_layer("layer_rope_theta", whole=False) or [mixer is local for mixer in usual]
    if "layer_rope_theta" in c and not set(thetas) <= {0, rope.theta}:
        c.note("`layer_rope_theta` only says which layers are rotated, as in transformers; all use `rope_theta`")
    return [replace(mixer, rope=rope if theta else None) for mixer, theta in zip(mixers, thetas, strict=True)]


def _model(c: Keys, mixers: list[Gqa], ffns: Sequence[FeedForward], **residual: Any) -> Model:
    return model(
        c,
        mixers,
        ffns,
        residual=Additive(post_norm=True, post_norm_eps=c.number("post_norm_eps"), **residual),
        norm_offset=True,
        final_norm_offset=False,
        embedding_norm="unweighted",
        logit_gain=c.number("output_multiplier"),
        logit_cap=c.number("final_logit_softcapping"),
    )


def glimmer(c: Keys) -> Model:
    return _model(c, _mixers(c), [mlp(c, c.choice("hidden_activation", ACTIVATIONS, "silu"))] * c.depth)


def spark(c: Keys) -> Model:
    """Only feed-forward results have weights in their norm, and those come before it."""
    if not parameters(c).values:
        c.expect("rope_theta", SPARK_THETA)
        parameters(c).defaults = {"rope_theta": SPARK_THETA}
    experts = moe(
        c,
        c.count("moe_intermediate_size"),
        activation(c),
        score="sigmoid",
        logit_gain=c.number("output_multiplier"),
        router_bias=True,
        renormalize_eps=1e-15,
        scale=c.number("routed_scaling_factor", default=1.0),
        expert_norm_eps=c.number("post_norm_eps"),
        latent=c.count("moe_hidden_size"),
        latent_input_norm=True,
        learned_gain="channels",
    )
    ffns = dense_or_routed(c, mlp(c, activation(c), learned_gain="channels"), experts, 0)
    blend = {"blend": "learned", "blend_temperature": c.number("residual_gate_temperature", default=0.3)}
    return _model(c, _mixers(c, out_norm=True), ffns, post_norm_weights=False, **blend)


NAMES = names(
    "",
    "",
    {
        **SANDWICH_NORMS,
        "attention.gate": "self_attn.gate_proj.weight",
        "mixer.blend": "post_attention_residual_gate.gate",
        "ffn.blend": "post_feedforward_residual_gate.gate",
        "ffn.gain": "post_feedforward_layernorm.weight",
        "moe.latent_down": "mlp.pre_expert_proj.weight",
        "moe.latent_input_norm": "mlp.pre_expert_norm.weight",
        "moe.expert_norm": "mlp.experts.post_expert_norm.weight",
        "moe.latent_up": "mlp.post_expert_proj.weight",
    },
)
BOTH = {"sliding_window": 2048, "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8, "final_logit_softcapping": 20.0}
GLIMMER = defaults(202048, 6656, 52, 32, 2, 131072, head_dim=128, intermediate_size=19968, **BOTH) | {
    "qk_scale_factor": 3.87,
    "output_multiplier": 0.19611613513818404,
}
SPARK_THETA = 5e5  # only where `rope_parameters` is missing altogether
SPARK = defaults(202048, 8192, 62, 128, 16, 1048576, head_dim=64, intermediate_size=16384, **BOTH) | {
    "qk_scale_factor": 5.4730064863875,
    "output_multiplier": 0.1767766952966369,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 4096,
    "moe_hidden_size": 4096,
}

FAMILIES = [
    Family(("muse_glimmer_text",), glimmer, GLIMMER, NAMES, ("muse_glimmer",)),
    Family(("muse_spark_text",), spark, SPARK, NAMES, ("muse_spark",)),
]
