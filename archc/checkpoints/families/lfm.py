"""LFM2 and LFM2.5, dense or with experts, and LFM3."""

from collections.abc import Sequence
from typing import Any

from archc.blocks import Additive, GatedConvolution, Mlp
from archc.blocks.base import FeedForward, Mixer
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import GLOBAL, LOCAL, after, gqa, mlp, model, moe, silu
from archc.checkpoints.families.rotary import by_layer_type, rotary, typed_layers
from archc.checkpoints.tensors.layouts import Rule, depthwise, names
from archc.checkpoints.tensors.names import attention as attention_names
from archc.checkpoints.tensors.names import feed_forward


def _conv(c: Keys) -> GatedConvolution:
    return GatedConvolution(label="conv", conv=c.count("conv_L_cache", default=3), bias=c.flag("conv_bias"))


def _mixers(c: Keys) -> list[Mixer]:
    rope = rotary(c)
    attention = gqa(c, rope=rope.full(), qk_norm=True)
    c.expect("use_pos_enc", True)
    c.expect("theta", rope.theta)
    c.expect("num_heads", attention.heads)
    conv = _conv(c)
    attending = c.indices("full_attn_idxs")
    usual: list[Mixer] = [attention if attending is None or layer in attending else conv for layer in range(c.depth)]
    return c.per_layer("layer_types", {"full_attention": attention, "conv": conv}) or usual


def _model(c: Keys, ffns: Sequence[FeedForward]) -> Model:
    c.ignore("*_init_scale", "*_use_xavier_init")
    c.defaults = {**c.defaults, "tie_word_embeddings": c.flag("tie_embedding", "tie_word_embeddings", default=True)}
    eps = c.number("norm_eps", default=1e-5)
    # The released configs repeat some settings in the spelling of their authors' own code.
    c.expect("block_norm_eps", eps)
    c.expect("block_use_swiglu", True)
    for key in ("block_dim", "conv_dim", "conv_dim_out"):
        c.expect(key, c.count("hidden_size"))
    return model(c, _mixers(c), ffns, norm_eps=eps)


def _dense_width(c: Keys) -> int:
    width = c.count("intermediate_size", "block_ff_dim")
    multiplier, multiple = c.number("block_ffn_dim_multiplier", default=1.0), c.count("block_multiple_of", default=256)
    if not c.flag("block_auto_adjust_ff_dim", default=True):
        return width
    return -(-int(multiplier * (2 * width // 3)) // multiple) * multiple


def dense(c: Keys) -> Model:
    return _model(c, [Mlp(label="dense", width=_dense_width(c), activation=silu(c))] * c.depth)


def routed(c: Keys) -> Model:
    renormalize = c.flag("norm_topk_prob", default=True)
    experts = moe(
        c,
        c.count("moe_intermediate_size"),
        silu(c),
        score="sigmoid",
        router_bias=c.flag("use_expert_bias", default=True),
        scale=c.number("routed_scaling_factor", default=1.0),
        **({"renormalize_eps": 1e-6} if renormalize else {"renormalize": False}),
    )
    ffns: list[FeedForward] = after(c, c.size("num_dense_layers", default=2), mlp(c, silu(c)), experts)
    return _model(c, ffns)


def _lfm3_attention(c: Keys, kind: str) -> Mixer:
    c.expect("attention_bias", False)
    gated = c.flag("use_attention_gate", default=True)
    label, window = ("local", c.count("sliding_window")) if kind == LOCAL else ("global", None)
    rope = by_layer_type(c, kind, LFM3_ROTARY).full(f"{label}_rotary")
    return gqa(c, label, rope=rope, window=window, qk_norm=True, gate="sigmoid" if gated else None, gate_per_head=gated)


def lfm3(c: Keys) -> Model:
    usual = [GLOBAL if layer % 4 == 2 else LOCAL if layer and layer % 4 == 0 else "conv" for layer in range(c.depth)]
    kinds, conv = typed_layers(c, usual, "conv"), _conv(c)
    attention = {kind: _lfm3_attention(c, kind) for kind in (LOCAL, GLOBAL) if kind in kinds}
    mixers = [attention.get(kind, conv) for kind in kinds]
    residual = Additive(post_norm=c.flag("use_sandwich_norm", default=True))
    eps = c.number("norm_eps", "rms_norm_eps", default=1e-5)
    return model(c, mixers, [mlp(c, silu(c))] * c.depth, residual=residual, norm_eps=eps)


NAMES = {
    **feed_forward("feed_forward."),
    **names("moe.", "feed_forward.", {"router_bias": "expert_bias"}),
    **names(
        "",
        "",
        {
            "mixer.pre_norm": "operator_norm.weight",
            "ffn.pre_norm": "ffn_norm.weight",
            "final.norm": "embedding_norm.weight",
        },
    ),
    **names(
        "attention.",
        "self_attn.",
        {"out": "out_proj.weight", "q_norm": "q_layernorm.weight", "k_norm": "k_layernorm.weight"},
    ),
    **names(
        "gated_conv.",
        "conv.",
        {
            "in": "in_proj.weight",
            "conv": Rule("conv.weight", depthwise()),
            "conv_bias": "conv.bias",
            "out": "out_proj.weight",
        },
    ),
}
LFM3_NAMES = {
    **NAMES,
    **attention_names(),
    **names("attention.", "self_attn.", {"gate": "{gate_proj,g_proj}.weight"}),
    **names("", "", {"mixer.post_norm": "post_operator_norm.weight", "ffn.post_norm": "post_ffn_norm.weight"}),
}
LFM3 = defaults(128000, 2048, 24, 16, 4, 128000, head_dim=128, intermediate_size=7680, tie_word_embeddings=True) | {
    "sliding_window": 256,
    "conv_L_cache": 7,
}
LFM3_ROTARY: dict[str, dict[str, Any]] = {
    LOCAL: {"rope_theta": 1e4},
    GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}
DENSE = defaults(65536, 2560, 32, 32, 8, 128000, intermediate_size=12288, rope_theta=1e6)
ROUTED = DENSE | {
    "hidden_size": 2048,
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "num_experts": 32,
    "num_experts_per_tok": 4,
}

FAMILIES = [
    Family(("lfm2",), dense, DENSE, NAMES),
    Family(("lfm2_moe",), routed, ROUTED, NAMES),
    Family(("lfm3",), lfm3, LFM3, LFM3_NAMES),
]
