"""Kimi Linear, and Kimi K3, which adds options to it."""

from typing import Any

from archc.blocks import Additive, AttentionResiduals, Kda, Situ, SwiGlu
from archc.blocks.activation import Activation
from archc.blocks.base import Mixer
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families import deepseek
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import model
from archc.checkpoints.tensors.layouts import Rule, depthwise, each_of_qkv, names, one_row, padded

ALIASES = {
    "num_experts_per_tok": "num_experts_per_token",
    "n_group": "num_expert_group",
    "scoring_func": "moe_router_activation_func",
    "norm_topk_prob": "moe_renormalize",
}
# transformers has no Kimi K3, and reads it as Kimi Linear without these.
K3_OPTIONS = ("attn_res_block_size", "routed_expert_hidden_size", "mla_use_output_gate")
K3_LINEAR_OPTIONS = ("gate_lower_bound", "use_full_rank_gate")


def decay_bound(c: Keys, key: str) -> float | None:
    """Configs give the least log decay, or null."""
    bound = c.lookup(key)[1]
    if bound is not None and not (type(bound) in (int, float) and -1e30 < bound < 0):
        raise c.error(key, "must be a negative number")
    return bound and -float(bound)


def kda(c: Keys, own: Keys, **options: Any) -> Kda:
    return Kda(
        label="linear",
        heads=own.count("num_heads", default=c.count("linear_num_heads", default=32)),
        head_dim=own.count("head_dim", default=c.count("linear_head_dim", default=128)),
        conv=own.count("short_conv_kernel_size", default=c.count("linear_conv_kernel_dim", default=4)),
        **options,
    )


def _mixers(c: Keys) -> list[Mixer]:
    c.expect("mla_use_nope", True)
    c.ignore("rope_theta", "rope_scaling", "rope_parameters")  # nothing is rotated
    own = c.section("linear_attn_config")
    linear = kda(c, own, decay_bound=decay_bound(own, "gate_lower_bound"), full_gate=own.flag("use_full_rank_gate"))
    full = deepseek.mla(c, gate="sigmoid" if c.flag("mla_use_output_gate") else None)
    full_layers, linear_layers = own.indices("full_attn_layers"), own.indices("kda_layers")  # these count from 1
    if typed := c.per_layer("layer_types", {"linear_attention": linear, "full_attention": full}):
        return typed
    if full_layers is None and linear_layers is None:
        return [full if layer and not layer % 4 else linear for layer in range(c.depth)]
    if sorted([*(full_layers or ()), *(linear_layers or ())]) != list(range(1, c.depth + 1)):
        raise own.error("kda_layers", f"and `full_attn_layers` must between them list layers 1 to {c.depth} once each")
    return [full if layer + 1 in (full_layers or ()) else linear for layer in range(c.depth)]


def _activation(c: Keys) -> Activation:
    gate_cap, up_cap = c.number_or_none("activation_situ_beta") or 1.0, c.number_or_none("activation_situ_linear_beta")
    situ = Situ(label="capped", gate_cap=gate_cap, up_cap=up_cap)
    return c.choice("hidden_act", {"silu": SwiGlu(), "situ": situ}, "silu")


def kimi(c: Keys) -> Model:
    c.aliases = ALIASES
    c.expect("use_grouped_topk", True)
    for keys, options in ((c, K3_OPTIONS), (c.section("linear_attn_config"), K3_LINEAR_OPTIONS)):
        for key in filter(keys.values.get, options):
            keys.departs(key)
    latent, normed = c.count_or_none("routed_expert_hidden_size"), c.flag("latent_moe_use_norm")
    ffns = deepseek.dense_then_routed(c, _activation(c), latent=latent, latent_norm=normed and bool(latent))
    block = c.count_or_none("attn_res_block_size")
    residual = AttentionResiduals(block=block) if block else Additive()
    context = c.count("max_position_embeddings", "model_max_length")
    return model(c, _mixers(c), ffns, residual=residual, context=context)


RECALL: dict[str, str | Rule] = {"norm": "norm.weight", "query": Rule("proj.weight", one_row)}
NAMES = {
    **deepseek.NAMES,
    **names(
        "kda.",
        "self_attn.",
        {
            "qkv": Rule("#_proj.weight", each_of_qkv),
            "conv": [Rule("#_conv1d.weight", depthwise(each_of_qkv)), Rule("conv1d.weight", depthwise())],
            "step_down": "{,forget_gate.}f_a_proj.weight",
            "step": "{,forget_gate.}f_b_proj.weight",
            "step_bias": "{,forget_gate.}dt_bias",
            "a_log": Rule("{,forget_gate.}A_log", padded),
            "beta": "b_proj.weight",
            "gate_down": "g_a_proj.weight",
            "gate": "{g_b_proj,g_proj}.weight",
            "norm": "o_norm.weight",
            "out": "o_proj.weight",
        },
    ),
    **names(
        "moe.latent_",
        "{block_sparse_moe,mlp}.routed_expert_",
        {"down": "down_proj.weight", "norm": "norm.weight", "up": "up_proj.weight"},
    ),
    **names("mixer.recall_", "self_attention_res_", RECALL),
    **names("ffn.recall_", "mlp_res_", RECALL),
    **names("final.recall_", "output_attn_res_", RECALL),
}
DEFAULTS = defaults(163840, 2304, 27, 32, None, 1048576, intermediate_size=9216, rms_norm_eps=1e-5) | {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1024,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.446,
}

FAMILIES = [Family(("kimi_linear",), kimi, DEFAULTS, NAMES, wrappers=("kimi_k3",))]
