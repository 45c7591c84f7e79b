"""DeepSeek-V4 Pro and Flash."""

from dataclasses import replace

from archc.blocks import Compressed, Dsa, HyperConnections, Moe, SwiGlu
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import after, model, moe, mtp, silu
from archc.checkpoints.families.rotary import FRACTION, Rotary, parameters, rotary
from archc.checkpoints.tensors.layouts import Names, names
from archc.checkpoints.tensors.names import feed_forward, prediction_names

CSA, HCA, WINDOW = "compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"


def _rotaries(c: Keys) -> tuple[Rotary, Rotary]:
    """For layers with only a window, and for those that compress. Only the second is scaled."""
    p, theta = parameters(c), c.number("compress_rope_theta", default=160000.0)
    if "compress" in p.values:
        return rotary(c, p.section("main")), rotary(c, p.section("compress"), theta=theta)
    p.defaults = {"attention_factor": 1.0}
    return rotary(c, Keys({})), replace(rotary(c, p), theta=theta)


def _rotated_channels(c: Keys, settings: Rotary, head_dim: int) -> int:
    given = c.count_or_none("qk_rope_head_dim")
    if FRACTION not in settings.keys:
        return given or head_dim // 8
    if given not in (None, channels := int(settings.fraction * head_dim)):
        raise c.error("qk_rope_head_dim", f"disagrees with `{FRACTION}`")
    return channels


def _kinds(c: Keys) -> list[tuple[str, int]]:
    """Each layer's kind and rate, and last the prediction head's. That has only a window, unless the list goes on."""
    given = c.section("compress_rates")
    rates = {
        WINDOW: 0,
        CSA: c.count_or_none("compress_rate_csa") or given.count(CSA, default=4),
        HCA: c.count_or_none("compress_rate_hca") or given.count(HCA, default=128),
    }
    usual = [CSA if layer > 2 and layer % 2 else HCA for layer in range(c.depth)]
    ratios, types = c.indices("compress_ratios"), c.pattern("layer_types", {kind: kind for kind in rates})
    if ratios and not types:
        # The released code overlaps and indexes exactly the layers of rate 4.
        known = {0: WINDOW, 4: CSA, 128: HCA}
        kinds = [(known[ratio], rates[known[ratio]]) if ratio in known else (HCA, ratio) for ratio in ratios]
    else:
        kinds = [(kind, rates[kind]) for kind in types or usual]
    if len(kinds) < c.depth:
        raise c.error("layer_types" if types else "compress_ratios", f"has fewer entries than the {c.depth} layers")
    return [*kinds, (WINDOW, 0)][: c.depth + 1]


def usual_mixers(c: Keys) -> tuple[Compressed, Compressed, Dsa]:
    """A layer with only a window, the same with the rotation of a layer that compresses, and an indexer."""
    c.expect("num_key_value_heads", 1)
    c.expect("attention_bias", False)
    head_dim, index_dim = c.count("head_dim", default=512), c.count("index_head_dim", default=128)
    plain, scaled = _rotaries(c)
    rope, index_rope, window_rope = (
        settings.channels(_rotated_channels(c, settings, head_dim), width, label, last=True, pairs="adjacent")
        for settings, width, label in (
            (scaled, head_dim, "rotary"),
            (scaled, index_dim, "index_rotary"),
            (plain, head_dim, "local_rotary"),
        )
    )
    local = Compressed(
        label="local",
        heads=c.count("num_attention_heads"),
        head_dim=head_dim,
        q_rank=c.count("q_lora_rank", default=1024),
        out_groups=c.count("o_groups", default=8),
        out_rank=c.count("o_lora_rank", default=1024),
        window=c.count("sliding_window", default=128),
        rope=window_rope,
    )
    heads, top = c.count("index_n_heads", default=64), c.count("index_topk", default=512)
    index = Dsa(label="indexer", heads=heads, head_dim=index_dim, top=top, rope=index_rope)
    return local, replace(local, rope=rope), index


def _mixers(c: Keys) -> list[Compressed]:
    local, compressing, index = usual_mixers(c)
    blocks = {
        WINDOW: local,
        HCA: replace(compressing, label="hca"),
        CSA: replace(compressing, label="csa", overlap=True, index=index),
    }
    return [replace(blocks[kind], rate=rate or None) for kind, rate in _kinds(c)]


def feed_forwards(c: Keys) -> list[Moe]:
    """Each layer's, and last the prediction head's."""
    silu(c)
    c.expect("norm_topk_prob", True)
    c.expect("n_shared_experts", 1)
    c.expect("topk_method", "noaux_tc")
    c.expect("mlp_bias", False)
    c.expect("expert_dtype", "fp4", "fp8", None)
    width = c.count("moe_intermediate_size", "intermediate_size", default=2048)
    experts = moe(
        c,
        width,
        SwiGlu(label="clamped", limit=c.number_or_none("swiglu_limit", default=10.0)),
        shared_width=width,
        score=c.choice("scoring_func", {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}, "sqrtsoftplus"),
        router_bias=True,
        scale=c.number("routed_scaling_factor", default=1.5),
    )
    hashed = replace(experts, label="hashed", hashed=True, router_bias=False)
    usual = after(c, c.size("num_hash_layers", default=3), hashed, experts)
    return [*(c.per_layer("mlp_layer_types", {"hash_moe": hashed, "moe": experts}) or usual), experts]


def hyper_connections(c: Keys) -> HyperConnections:
    return HyperConnections(
        streams=c.count("hc_mult", default=4),
        rounds=c.count("hc_sinkhorn_iters", default=20),
        eps=c.number("hc_eps", default=1e-6),
    )


def deepseek_v4(c: Keys) -> Model:
    (*mixers, head_mixer), (*ffns, head_ffn) = _mixers(c), feed_forwards(c)
    head = mtp(c, head_mixer, head_ffn, reads="stream", join="sum")
    return model(c, mixers, ffns, residual=hyper_connections(c), prediction_head=head)


def deepseek_ref(c: Keys) -> Model:
    """SGLang's spelling, whose configs may lack the one key on which Pro differs from the defaults."""
    if (key := "routed_scaling_factor") not in c:
        name, scale = ("Pro", 2.5) if (c.count("hidden_size"), c.depth) == (7168, 61) else ("Flash", 1.5)
        c.defaults = {**c.defaults, key: scale}
        c.note(f"`{key}` is missing, so archc takes DeepSeek-V4 {name}'s {scale}")
    return deepseek_v4(c)


def hyper_names(ours: str, theirs: str) -> Names:
    return names(f"{ours}.hyper.", theirs, {"project": "fn", "scale": "scale", "bias": "base"})


def _pool(ours: str, theirs: str) -> Names:
    tensors = {"values": "{wkv,kv_proj}.weight", "gates": "{wgate,gate_proj}.weight", "bias": "{ape,position_bias}"}
    return names(f"compressed.{ours}", "{attn,self_attn}." + theirs, {**tensors, "norm": "{norm,kv_norm}.weight"})


# The released name of each tensor comes first, and then those that transformers gives it.
NAMES = {
    **names(
        "",
        "",
        {
            "embedding": "{embed,embed_tokens}.weight",
            "final.head": "{head,lm_head}.weight",
            "mixer.pre_norm": "{attn_norm,input_layernorm}.weight",
            "ffn.pre_norm": "{ffn_norm,post_attention_layernorm}.weight",
            "moe.table": "{ffn,mlp}.gate.tid2eid",
        },
    ),
    **names(
        "compressed.",
        "{attn,self_attn}.",
        {
            "q_down": "{wq_a,q_a_proj}.weight",
            "q_norm": "{q_norm,q_a_norm}.weight",
            "q": "{wq_b,q_b_proj}.weight",
            "kv": "{wkv,kv_proj}.weight",
            "kv_norm": "{kv_norm,norm}.weight",
            "sinks": "{attn_sink,sinks}",
            "out_groups": "{wo_a,o_a_proj}.weight",
            "out": "{wo_b,o_b_proj}.weight",
            "index.q": "{indexer.wq_b,compressor.indexer.q_b_proj}.weight",
            "index.weights": "{indexer,compressor.indexer,compressor.indexer.scorer}.weights_proj.weight",
        },
    ),
    **_pool("pool.", "compressor."),
    **_pool("index.pool.", "{indexer.compressor,compressor.indexer}."),
    **hyper_names("mixer", "{hc_attn_,attn_hc.}"),
    **hyper_names("ffn", "{hc_ffn_,ffn_hc.}"),
    **hyper_names("final", "{hc_head_,hc_head.hc_}"),
    **feed_forward("{ffn,mlp}."),
    **prediction_names("mtp.0.", {"join_embedding": "e_proj.weight", "join_hidden": "h_proj.weight"}),
}
DEFAULTS = defaults(
    129280, 4096, 43, 64, 1, 1048576, num_experts=256, num_experts_per_tok=6, num_nextn_predict_layers=1
)

FAMILIES = [
    Family(("deepseek_v4",), deepseek_v4, DEFAULTS, NAMES),
    Family(("deepseek_ref",), deepseek_ref, DEFAULTS, NAMES),
]
