"""Ling 3.0: Kimi Delta Attention, with gated latent attention at the end of each group of layers."""

from archc.blocks import Kda, Mla, Moe, SwiGlu
from archc.blocks.base import FeedForward, Mixer
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families import deepseek, kimi
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import activated, every, model, silu
from archc.checkpoints.families.rotary import FRACTION, rotary
from archc.checkpoints.tensors.layouts import Rule, names

# Switches of the released config that transformers never reads, each with the setting that it implements.
FIXED = {
    **dict.fromkeys(("linear_silu", "no_kda_lora", "use_qk_norm", "rope_interleave"), True),
    **dict.fromkeys(("use_kda_lora", "use_mla_nope", "use_nGPT", "use_bias", "use_qkv_bias"), False),
    **dict.fromkeys(("scale_router_input", "up_proj_norm", "value_norm"), False),
    "gated_attention_proj_granularity_type": "head_wise",
    "group_norm_size": 1,
    "num_kv_heads_for_linear_attn": 0,
    "moe_router_enable_expert_bias": True,
    "score_function": "sigmoid",
    "router_dtype": "fp32",
}


def _linear(c: Keys) -> Kda:
    """Saving overwrites `head_dim` with the rotary width, and keeps the real one as `linear_head_dim`."""
    bound, bounded = kimi.decay_bound(c, "kda_lower_bound"), c.flag("kda_safe_gate", default=True)
    if bounded and bound is None:
        raise c.error("kda_lower_bound", "must be a negative number if `kda_safe_gate` is true")
    return Kda(
        label="linear",
        heads=c.count("linear_num_heads", default=c.count("num_attention_heads")),
        head_dim=c.count("linear_head_dim", default=c.count("head_dim", default=128)),
        conv=c.count("linear_conv_kernel_dim", default=c.count("short_conv_kernel_size", default=4)),
        decay_bound=bound if bounded else None,
        full_decay=True,
        full_gate=True,
    )


def _latent(c: Keys, linear: Kda) -> Mla:
    """The whole shared key is rotated. The release gives its width again, as a share of a linear head's."""
    turning, width = rotary(c, scales_scores=True), c.count("qk_rope_head_dim", default=64)
    c.expect("rotary_dim", width)
    if turning.fraction not in (1, width / linear.head_dim):
        raise turning.keys.error(FRACTION, f"is {turning.fraction}, but this family rotates all of `qk_rope_head_dim`")
    return deepseek.mla(c, rope=turning.channels(width, width, pairs="adjacent"), gate="sigmoid", gate_per_head=True)


def _mixers(c: Keys) -> list[Mixer]:
    linear = _linear(c)
    latent = _latent(c, linear)
    usual: list[Mixer] = every(c, c.count("layer_group_size", default=6), latent, linear)
    return c.per_layer("layer_types", {"linear_attention": linear, "full_attention": latent}) or usual


def _clipped(c: Keys, key: str) -> list[SwiGlu]:
    """Each layer's activation. A limit of 0 means none."""
    limits = (0,) * c.depth if c.lookup(key)[1] is None else c.numbers(key, c.depth)
    return [SwiGlu(limit=limit, clip_after=True) if limit else SwiGlu() for limit in limits]


def _ffns(c: Keys) -> list[FeedForward]:
    c.expect("moe_shared_expert_intermediate_size", c.count("moe_intermediate_size"))
    ffns = deepseek.dense_then_routed(c, silu(c))
    layers = zip(
        ffns, _clipped(c, "expert_swiglu_limit_list"), _clipped(c, "share_expert_swiglu_limit_list"), strict=True
    )
    return [activated(ffn, routed, shared) if isinstance(ffn, Moe) else ffn for ffn, routed, shared in layers]


def ling(c: Keys) -> Model:
    c.aliases = kimi.ALIASES
    for key, setting in FIXED.items():
        c.expect(key, setting)
    c.ignore("max_window_layers")  # no layer has a window
    return model(c, _mixers(c), _ffns(c), context=c.count("max_position_embeddings", "model_max_length"))


MIXERS = kimi.NAMES | names(
    "",
    "self_attn.",
    {
        "kda.step": "{,forget_gate.}f_proj.weight",
        "kda.out": "{o_proj,dense}.weight",
        "mla.out": "{o_proj,dense}.weight",
    },
)
NAMES = {
    **{
        key: [Rule(rule.pattern.replace("self_attn.", "{attention,self_attn}."), rule.arrange) for rule in rules]
        for key, rules in MIXERS.items()
    },
    **names("", "", {"embedding": "{word_embeddings,embed_tokens}.weight"}),
    **names("moe.", "mlp.gate.", {"router_bias": "{expert_bias,e_score_correction_bias}"}),
}
DEFAULTS = defaults(157184, 2560, 42, 32, None, 262144, intermediate_size=6144, **deepseek.ROUTED) | {
    "num_experts": 512,
    "moe_intermediate_size": 768,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 2,
    "kda_lower_bound": -5.0,
    "rope_theta": 6e6,
    "num_nextn_predict_layers": 1,
}

FAMILIES = [Family(("bailing_hybrid",), ling, DEFAULTS, NAMES)]
