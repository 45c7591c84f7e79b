"""Hunyuan 3, and V4: gated sparse latent attention with sinks, between hyper-connections whose streams never mix."""

from dataclasses import replace

from archc.blocks import Dsa, HyperConnections, Moe, Reuse, SwiGlu
from archc.blocks.base import FeedForward, Mixer
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families import deepseek, deepseek_v4
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import (
    activated,
    activation,
    attention_bias,
    dense_or_routed,
    gqa,
    mlp,
    model,
    moe,
    one_dense_layer,
    silu,
)
from archc.checkpoints.families.rotary import rotary
from archc.checkpoints.tensors.layouts import Names, names
from archc.checkpoints.tensors.names import mlp as mlp_names

ALWAYS_ON = ("use_mla", "use_dsa", "gated_mla", "learnable_sink", "enable_ihc")
IRRELEVANT = ("learnable_sink_init", "bitwise_backward_align", "enable_lm_head_fp32")  # training, and a precision


def hunyuan3(c: Keys) -> Model:
    for key in ("qk_norm", "route_norm", "moe_router_use_sigmoid", "moe_router_enable_expert_bias"):
        c.expect(key, True)
    c.ignore("enable_moe_fp32_combine", "enable_lm_head_fp32", "enable_attention_fp32_softmax")  # precisions
    c.expect("mlp_bias", False)
    one_dense_layer(c)
    width = c.count("moe_intermediate_size")
    c.expect("expert_hidden_dim", width)
    routing = {"score": "sigmoid", "router_bias": True, "scale": c.number("router_scaling_factor")}
    experts = moe(c, width, activation(c), shared_width=width * c.count("num_shared_experts", default=1), **routing)
    attention = gqa(c, rope=rotary(c).full(), qk_norm=True, **attention_bias(c))
    return model(c, [attention] * c.depth, dense_or_routed(c, mlp(c, activation(c)), experts, 1))


def _mixers(c: Keys) -> list[Mixer]:
    c.expect("gating_type", "elementwise")
    c.per_layer("layer_types", dict.fromkeys(deepseek.INDEXED))
    c.count("q_lora_rank")  # the indexer reads that latent
    turning, width = rotary(c, scales_scores=True), c.count("index_head_dim", default=128)
    attention = deepseek.mla(c, any_key_heads=True, rope=turning.full(pairs="adjacent"), gate="sigmoid", sinks=True)
    index = Dsa(
        label="indexer",
        heads=c.count("index_n_heads", default=16),
        head_dim=width,
        top=c.count("index_topk", default=2048),
        rope=turning.channels(attention.rope_dim, width, "index_rotary", last=True, pairs="adjacent"),
        eps=c.number("rms_norm_eps"),
    )
    own, shared = replace(attention, label="sparse", index=index), replace(attention, label="reused", index=Reuse())
    usual: list[Mixer] = [shared if layer and layer % 4 != 1 else own for layer in range(c.depth)]
    return c.per_layer("indexer_types", {"full": own, "shared": shared}) or usual


def _ffns(c: Keys) -> list[FeedForward]:
    """Only routed experts are clipped."""
    one_dense_layer(c)
    plain, clamped = silu(c), SwiGlu(label="clamped", limit=c.number("swiglu_limit", default=10.0))
    ffns = deepseek.dense_then_routed(c, plain)
    return [activated(ffn, clamped, plain) if isinstance(ffn, Moe) else ffn for ffn in ffns]


def hunyuan(c: Keys) -> Model:
    for key in ALWAYS_ON:
        c.expect(key, True)
    c.ignore(*IRRELEVANT)
    eps, magnitude = c.number("hc_eps", default=1e-6), c.number("hc_magnitude", default=2.0)
    streams = c.count("hc_mult", default=4)
    residual = HyperConnections(streams=streams, mixing=False, eps=eps, write_scale=magnitude, write_eps=eps)
    return model(c, _mixers(c), _ffns(c), residual=residual)


def _hyper(ours: str, released: str, loaded: str) -> Names:
    """transformers saves `hc_pre` in front of the released name, where the release has it inside."""
    return deepseek_v4.hyper_names(ours, f"{{{released}.hc_pre.hc_,hc_pre.{released}.hc_,{released}.hc_,{loaded}.}}")


GATE = "{gate_proj,linear_gate}.weight"  # transformers saves every gate under the released name of attention's
NAMES = {
    **deepseek.NAMES,
    **names("mla.", "self_attn.", {"gate": GATE, "sinks": "{learnable_sink_param,sinks}"}),
    **names("", "mlp.", {"mlp.gate": GATE, "moe.shared.gate": f"shared_experts.{GATE}"}),
    **_hyper("mixer", "hc_attn_layer", "attn_hc"),
    **_hyper("ffn", "hc_mlp_layer", "ffn_hc"),
    **deepseek_v4.hyper_names("final", "{,hc_pre.}hc_head.hc_{head_,}"),
}
DEFAULTS = defaults(120832, 2816, 34, 32, None, 262144, intermediate_size=6912, **deepseek.ROUTED) | {
    "moe_intermediate_size": 768,
    "routed_scaling_factor": 2.827,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
}

V3_NAMES = mlp_names("moe.shared.", "mlp.{shared_mlp,shared_experts}.") | names(
    "moe.", "mlp.", {"router": "{router.gate,gate}.weight", "router_bias": "{expert_bias,e_score_correction_bias}"}
)
V3 = defaults(120832, 4096, 80, 64, 8, 131072, head_dim=128, intermediate_size=13312, rms_norm_eps=1e-5) | {
    "rope_theta": 11158840.0,
    "num_experts": 192,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "router_scaling_factor": 2.826,
}

FAMILIES = [Family(("hy_v3",), hunyuan3, V3, V3_NAMES), Family(("hy_v4",), hunyuan, DEFAULTS, NAMES)]
