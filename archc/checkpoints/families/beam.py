"""Beam: gated attention, most of it windowed, on a stream that keeps its variance as results are added."""

from archc.blocks import Additive, Gqa, PowerTemperature
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import (
    GLOBAL,
    LOCAL,
    activation,
    dense_or_routed,
    every,
    gqa,
    grouped_routing,
    mlp,
    model,
    moe,
)
from archc.checkpoints.families.rotary import by_layer_type, typed_layers
from archc.checkpoints.tensors.layouts import names
from archc.checkpoints.tensors.names import SANDWICH_NORMS

TEMPERATURE = PowerTemperature(every=2048, exponent=0.1)  # of unrotated layers; no key gives these


def _attention(c: Keys, kind: str) -> Gqa:
    c.expect("attention_bias", False)
    label, window = ("local", c.count("sliding_window")) if kind == LOCAL else ("global", None)
    ropes = c.section("rope_parameters")
    unrotated = ropes.lookup(kind, default={})[1] is None if ropes.values else kind == GLOBAL
    rope = None if unrotated else by_layer_type(c, kind, {LOCAL: {"rope_theta": 1e4}}).full(f"{label}_rotary")
    temperature = None if rope else TEMPERATURE
    return gqa(
        c, label, window=window, rope=rope, temperature=temperature, qk_norm=True, gate="sigmoid", gate_bias=True
    )


def beam(c: Keys) -> Model:
    mixers = [_attention(c, kind) for kind in typed_layers(c, [*every(c, 6, GLOBAL, LOCAL)[:-1], GLOBAL])]
    experts = moe(c, c.count("moe_intermediate_size"), activation(c), **grouped_routing(c))
    ffns, cap = dense_or_routed(c, mlp(c, activation(c)), experts, 3), c.number_or_none("final_logit_softcapping")
    return model(c, mixers, ffns, residual=Additive(post_norm=True, blend="depth"), logit_cap=cap)


NAMES = names("", "", SANDWICH_NORMS) | names(
    "attention.", "self_attn.", {"gate": "gate_proj.weight", "gate_head_bias": "gate_bias"}
)
DEFAULTS = defaults(151936, 5120, 52, 48, 8, 8192, head_dim=128, intermediate_size=20480, sliding_window=512) | {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2560,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "final_logit_softcapping": 30.0,
}

FAMILIES = [Family(("beam",), beam, DEFAULTS, NAMES)]
