"""Laguna: windowed and full attention, with its own number of query heads in each layer, behind a softplus gate."""

from dataclasses import replace
from typing import Any

from archc.blocks import Gqa
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import GLOBAL, LOCAL, activation, dense_or_routed, gqa, mlp, model, moe
from archc.checkpoints.families.rotary import by_layer_type, typed_layers
from archc.checkpoints.tensors.layouts import names


def _attention(c: Keys, kind: str) -> Gqa:
    c.expect_each({"attention_bias": False, "qkv_bias": False})
    per_head = c.choice("gating", {True: True, "per-head": True, "per-element": False}, True)
    label, window = ("local", c.count("sliding_window")) if kind == LOCAL else ("global", None)
    rope = by_layer_type(c, kind, ROTARY).partial(f"{label}_rotary")
    return gqa(c, label, rope=rope, window=window, qk_norm=True, gate="softplus", gate_per_head=per_head)


def laguna(c: Keys) -> Model:
    kinds = typed_layers(c, [GLOBAL] * c.depth)
    mixers = [_attention(c, kind) for kind in kinds]
    if heads := c.each_layer("num_attention_heads_per_layer"):
        mixers = [replace(mixer, heads=count) for mixer, count in zip(mixers, heads, strict=True)]
    c.expect("gating_types", ["per_head" if mixer.gate_per_head else "per_element" for mixer in mixers])
    c.expect_each({"norm_topk_prob": True, "moe_apply_router_weight_on_input": False, "decoder_sparse_step": 1})
    experts = moe(
        c,
        c.count("moe_intermediate_size"),
        activation(c),
        shared_width=c.count("shared_expert_intermediate_size"),
        score="sigmoid",
        router_bias=True,
        logit_cap=c.amount("moe_router_logit_softcapping") or None,
        scale=c.number("moe_routed_scaling_factor", default=1.0),
    )
    ffns = dense_or_routed(c, mlp(c, activation(c)), experts, 1)
    c.expect("mlp_only_layers", [layer for layer, ffn in enumerate(ffns) if ffn != experts])
    return model(c, mixers, ffns)


NAMES = names(
    "",
    "",
    {"attention.gate": "self_attn.g_proj.weight", "moe.router_bias": "mlp.{experts,gate}.e_score_correction_bias"},
)
ROTARY: dict[str, dict[str, Any]] = {
    LOCAL: {"rope_theta": 1e4},
    GLOBAL: {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
}
DEFAULTS = defaults(100352, 2048, 40, 48, 8, 131072, head_dim=128, intermediate_size=8192, sliding_window=512) | {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

FAMILIES = [Family(("laguna",), laguna, DEFAULTS, NAMES)]
