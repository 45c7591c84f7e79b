"""Nemotron-H and Nemotron 3, whose layers are each one sublayer."""

from archc.blocks import Mamba2, Mtp
from archc.blocks.base import FeedForward, Mixer, Sublayer
from archc.blocks.model import MOST_LAYERS, Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.mamba import BACKBONE, expect_unlimited_steps, mamba2_names
from archc.checkpoints.families.parts import UNGATED, attention_bias, gqa, grouped_routing, mlp, model, moe, mtp
from archc.checkpoints.tensors.layouts import names
from archc.checkpoints.tensors.names import attention, feed_forward, prediction_names

# For initialising or running the model, or left over from another: attention here has no rotary embedding.
UNUSED = """
    time_step_min time_step_max time_step_floor time_step_rank mamba_dt_min mamba_dt_max mamba_dt_init_floor
    rescale_prenorm_residual residual_in_fp32 use_mamba_kernels chunk_size mamba_chunk_size mamba_ssm_cache_dtype
    moe_shared_expert_overlap expand mamba_expand rope_theta partial_rotary_factor norm_eps rms_norm_eps
"""
ATTENTION_THEN_EXPERTS = (None, "*E", ["attention", "moe"], ["full_attention", "moe"])  # spellings of the usual head


def _mamba(c: Keys) -> Mamba2:
    c.expect("mamba_hidden_act", "silu", "swish")
    c.expect("mamba_proj_bias", False)
    c.expect("use_bias", False)
    for key in ("time_step_limit", "mamba_dt_limit"):
        expect_unlimited_steps(c, key)
    return Mamba2(
        label="mamba",
        heads=c.count("mamba_num_heads", default=128),
        head_dim=c.count("mamba_head_dim", default=64),
        state=c.count("ssm_state_size", "mamba_state_dim", default=128),
        groups=c.count("n_groups", "mamba_n_groups", "mamba_num_groups", default=8),
        conv=c.count("conv_kernel", "mamba_d_conv", default=4),
        conv_bias=c.flag("use_conv_bias", "mamba_conv_bias", default=True),
    )


def _sublayers(c: Keys) -> tuple[list[Sublayer], Mtp | None]:
    c.expect("sliding_window", None)
    c.expect("n_shared_experts", 1)
    activation = c.choice("mlp_hidden_act", UNGATED, "relu2")
    mamba, dense = _mamba(c), mlp(c, activation, bias=c.flag("mlp_bias"))
    full = gqa(c, head_dim=c.count("head_dim", "attention_head_dim"), **attention_bias(c))
    experts = moe(
        c,
        c.count("moe_intermediate_size", default=7688),
        activation,
        shared_width=c.count("moe_shared_expert_intermediate_size", default=7688),
        latent=c.count_or_none("moe_latent_size"),
        **grouped_routing(c),
    )
    kinds: dict[str, Sublayer] = {"linear_attention": mamba, "moe": experts, "full_attention": full, "mlp": dense}
    usual, letters = list(kinds.values()), dict(zip("ME*-", kinds.values(), strict=True))
    kinds |= {"mamba": mamba, "attention": full}
    given = [
        c.pattern("layers_block_type", kinds),
        c.pattern("layer_types", kinds),
        c.pattern("hybrid_override_pattern", letters),
    ]
    layers = next(filter(None, given), usual)
    if len(layers) > MOST_LAYERS or c.size("num_hidden_layers") not in (0, len(layers)):
        raise c.error(
            "num_hidden_layers", f"must be at most {MOST_LAYERS:,} and match the {len(layers):,} in the pattern"
        )
    if dense.bias and experts in layers:
        raise c.error("mlp_bias", "is not implemented for layers of experts")
    head_layers = c.lookup("mtp_layers_block_type")[1] or c.lookup("mtp_hybrid_override_pattern")[1]
    return layers, mtp(c, full, experts) if head_layers in ATTENTION_THEN_EXPERTS else None


def nemotron(c: Keys) -> Model:
    c.ignore(*UNUSED.split())
    layers, head = _sublayers(c)
    mixers = [block if isinstance(block, Mixer) else None for block in layers]
    ffns = [block if isinstance(block, FeedForward) else None for block in layers]
    return model(c, mixers, ffns, norm_eps=c.number("layer_norm_epsilon", default=1e-5), prediction_head=head)


NAMES = {
    **attention("mixer."),
    **feed_forward("mixer."),
    **names("moe.latent_", "mixer.", {"down": "fc1_latent_proj.weight", "up": "fc2_latent_proj.weight"}),
    **BACKBONE,
    **names("", "", {"ffn.pre_norm": "norm.weight"}),
    **mamba2_names("mixer."),
    **prediction_names("mtp.layers.0.", {"final.norm": "/mtp.layers.1.final_layernorm.weight"}, ffn="mtp.layers.1."),
}
DEFAULTS = defaults(131072, 4096, 0, 32, 8, 4096, head_dim=128, intermediate_size=21504) | {
    "num_experts": 8,
    "num_experts_per_tok": 2,
}

FAMILIES = [Family(("nemotron_h",), nemotron, DEFAULTS, NAMES)]
