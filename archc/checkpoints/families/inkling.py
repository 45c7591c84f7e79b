"""Inkling 1 and 2: attention with a bias by query and distance in place of rotation, and short convolutions."""

from dataclasses import replace
from typing import Any

from archc.blocks import Additive, AttentionResiduals, Depthwise, Gqa, Mlp, Situ, Temperature
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import activation, dense_or_routed, every, gqa, model, moe, silu
from archc.checkpoints.tensors.layouts import (
    Layout,
    Names,
    Rule,
    Run,
    Site,
    alternate,
    depthwise,
    first_rows,
    half,
    names,
    transposed,
    verbatim,
)

SPELLINGS = {
    "max_position_embeddings": "model_max_length",
    "sliding_window_size": "sliding_window",
    "conv_kernel_size": "sconv_kernel_size",
}
LOCAL, GLOBAL = "hybrid_sliding", "hybrid"
# Settings of the authors' own code, with the only values that transformers builds.
FIXED = {
    **dict.fromkeys(("use_embed_norm", "use_sconv", "use_gate_bias", "norm_after_topk", "shared_expert_sink"), True),
    **dict.fromkeys(("q_bias", "o_bias", "tie_word_embeddings"), False),
    "gate_activation": "sigmoid",
    "inference_moe_w13_interleaved": True,
}


def _attention(c: Keys, **options: Any) -> tuple[Gqa, Gqa]:
    """The windowed and the full layers."""
    floor, gain = c.count_or_none("log_scaling_n_floor"), c.amount("log_scaling_alpha", default=0.1)
    temperature = Temperature(every=floor, gain=gain, smooth=True) if floor and gain else None
    options["relative_rank"] = c.count("d_rel", default=16)
    local = Gqa(
        label="local",
        heads=c.count("swa_num_attention_heads"),
        kv_heads=c.count("swa_num_key_value_heads"),
        head_dim=c.count("swa_head_dim", default=128),
        window=c.count("sliding_window_size"),
        **options,
    )
    full = gqa(c, relative_extent=c.count("rel_extent", default=1024), temperature=temperature, **options)
    c.expect_each({"swa_v_head_dim": local.head_dim, "v_head_dim": full.head_dim})
    return local, full


def _conv(c: Keys, **options: Any) -> Depthwise:
    return Depthwise(label="short", taps=c.count("conv_kernel_size", default=4), **options)


def _vocab(c: Keys) -> int:
    """The tokens that have logits. The stored embedding and head have `vocab_size` rows."""
    stored = c.count("vocab_size")
    if (vocab := c.count_or_none("unpadded_vocab_size") or stored) < stored:
        c.note(f"the vocabulary ends at `unpadded_vocab_size`, so the last {stored - vocab:,} stored rows are left out")
    return min(vocab, stored)


def inkling(c: Keys) -> Model:
    c.aliases = SPELLINGS | {"logits_mup_width_multiplier": "embedding_multiplier"}
    c.ignore("rms_norm_eps_moe_gate", "chain_hidden_post_norm", "number_of_conv_states")  # no layer here reads these
    c.expect_each(FIXED | {"use_global_scale": True, "final_logit_softcapping": None})
    conv = _conv(c)
    local, full = (replace(mixer, scale=1 / mixer.head_dim) for mixer in _attention(c, qk_norm=True, kv_conv=conv))
    listed = c.indices("local_layer_ids")
    usual = (
        every(c, 6, full, local) if listed is None else [local if layer in listed else full for layer in range(c.depth)]
    )
    mixers = c.per_layer("layer_types", {LOCAL: local, GLOBAL: full}) or usual

    dense_width, width = c.count("intermediate_size"), c.count("moe_intermediate_size")
    if given := c.count_or_none("dense_intermediate_size"):  # `intermediate_size` then speaks of the experts
        dense_width, width = given, dense_width
    dense = Mlp(label="dense", width=dense_width, activation=activation(c), learned_gain="scalar")
    shared = {"shared": c.count("n_shared_experts", default=2), "shared_scored": True}
    experts = moe(c, width, activation(c), **shared, **_routing(c), learned_gain="scalar")
    return model(
        c,
        mixers,
        dense_or_routed(c, dense, experts, c.size("dense_mlp_idx")),
        vocab=_vocab(c),
        residual=Additive(conv=conv),
        embedding_norm="weighted",
        logit_gain=1 / c.number("logits_mup_width_multiplier", default=24.0),
    )


def _routing(c: Keys) -> dict[str, Any]:
    return {"score": "sigmoid", "router_bias": True, "scale": c.number("route_scale", default=8.0)}


def inkling2(c: Keys) -> Model:
    c.aliases = SPELLINGS | {"moe_intermediate_size": "intermediate_size", "route_scale": "routed_scaling_factor"}
    silu(c)
    c.expect_each(FIXED | {"use_global_scale": False, "dense_mlp_idx": 0, "scoring_func": "sigmoid"})
    if c.count("unpadded_vocab_size") > c.count("vocab_size"):
        raise c.error("unpadded_vocab_size", "must be at most `vocab_size`")
    conv = _conv(c, normalize=True)
    local, full = _attention(
        c,
        relative_clip=c.number("rel_l2_clip_threshold", default=8.0),
        qk_clip=c.number("qk_l2_clip_threshold", default=22.627416997969522),
        v_norm=True,
        kv_conv=conv,
        gate="sigmoid",
        sinks=True,
        dynamic_sinks=True,
    )
    full = replace(full, kv_conv=replace(conv, label="dynamic", dynamic=True))
    mixers = c.per_layer("layer_types", {LOCAL: local, GLOBAL: full}) or every(c, 6, full, local)
    capped = Situ(gate_cap=c.number("mlp_gate_softcap", default=4.0), up_cap=c.number("mlp_up_softcap", default=25.0))
    experts = moe(c, c.count("moe_intermediate_size"), capped, **_routing(c))
    block = c.count("n_layers_per_attn_res_block", default=6)
    return model(
        c,
        mixers,
        [experts] * c.depth,
        vocab=_vocab(c),
        residual=AttentionResiduals(block=block, normed=True, eps=1e-6, separate_reads=True, conv=conv),
        embedding_norm="weighted",
        logit_cap=c.number("final_logit_softcapping", default=30.0),
    )


def _padded_ends(c: Keys) -> Names:
    """transformers leaves the padding out of Inkling 2's head when it saves under its own names."""
    padded = first_rows(c.count("vocab_size"))

    def unpadded(name: str, site: Site) -> Layout:
        return replace(verbatim(name, site), only_if=(name, site.shape))

    head = [Rule("lm_head.weight", unpadded), Rule("{unembed,lm_head}.weight", padded)]
    return {"embedding": [Rule("{embed,embed_tokens}.weight", padded)], "final.head": head}


def _interleaved(ours: str, released: str, *loaded: Rule) -> Names:
    """As released, gate and up rows alternate in one tensor."""
    return {ours + name: [Rule(released, alternate(which)), loaded[which]] for which, name in enumerate(("gate", "up"))}


def _query(released: str, loaded: str, *, shift: int = 0, row: int | None = None) -> list[Rule]:
    """A query of the attention residuals, or one `row` of three. As released it is numbered by its layer + `shift`."""

    def arrange(name: str, site: Site) -> Layout:
        name, (width,) = name.replace("#", str(site.layer + shift)), site.shape
        return verbatim(name, site) if row is None else Layout((Run(name, (3, width), row * width, width, flat=True),))

    return [Rule(f"/attn_res.{released}.#", arrange), Rule(f"{loaded}.query", arrange)]


def _keys_or_values(letter: str) -> Names:
    conv = f"{{{letter}_sconv,{letter}_proj.sconv}}"
    return names(
        f"attention.{letter}",
        "{attn,self_attn}.",
        {
            "": f"{{w{letter}_dv,{letter}_proj,{letter}_proj.linear}}.weight",
            ".conv": Rule(conv + ".{,conv1d.}weight", depthwise()),
            ".taps": conv + ".{static_w,static_weight}",
            ".project_taps": conv + ".weight_proj{,.weight}",
        },
    )


def _own_read(letter: str) -> Names:
    return {
        f"mixer.{letter}_input.pre_norm": [Rule(f"{letter}_input_{{norm,layernorm}}.weight")],
        f"mixer.{letter}_input.recall_query": _query(
            "attn_queries", "attention_input", shift=-1, row="qkv".index(letter)
        ),
    }


# The first spelling is the released one. The others are transformers' own, for Inkling 1 and for Inkling 2.
NAMES = {
    **names(
        "",
        "",
        {
            "embedding_norm": "{,embed_tokens.}embed_norm.weight",
            "mixer.pre_norm": "{attn_norm,input_layernorm}.weight",
            "ffn.pre_norm": "{mlp_norm,post_attention_layernorm}.weight",
            "mixer.result.conv": Rule("{attn_sconv,post_attention_convolution}.{,conv1d.}weight", depthwise()),
            "ffn.result.conv": Rule("{mlp_sconv,post_mlp_convolution}.{,conv1d.}weight", depthwise()),
            "mixer.recall_query": _query("attn_queries", "attention_input", shift=-1),
            "ffn.recall_query": _query("mlp_queries", "mlp_input"),
            "final.recall_query": "{attn_res.output_query,final_input.query}",
            "mlp.down": "mlp.{w2_md,down_proj}.weight",
            "mlp.gain": "mlp.global_scale",
            "moe.gain": "mlp.gate.global_scale",
            "moe.experts.down": Rule("mlp.experts.{w2_weight,down_proj}", verbatim),
            "moe.shared.experts.down": Rule("mlp.shared_experts.{shared_w2_weight,down_proj}", verbatim),
        },
    ),
    **names(
        "attention.",
        "{attn,self_attn}.",
        {
            "q": "{wq_du,q_proj,q_proj.linear}.weight",
            "q_norm": "q_norm.weight",
            "k_norm": "k_norm.weight",
            "q_scales": "{q_l2_clip,q_proj.norm}.scale",
            "relative": "{wr_du,r_proj,relative_position_bias.linear}.weight",
            "relative_scales": "{rel_l2_clip,relative_position_bias.norm}.scale",
            "profiles": Rule("{rel_logits_proj,relative_position_bias}.proj", transposed()),
            "sinks": "{attn_sink_proj,sink_proj}.weight",
            "gate": "{gate_attn,o_proj.gate_proj}.weight",
            "out": "{wo_ud,o_proj,o_proj.linear}.weight",
        },
    ),
    **_keys_or_values("k"),
    **_keys_or_values("v"),
    **_own_read("q"),
    **_own_read("k"),
    **_own_read("v"),
    **_interleaved("mlp.", "mlp.w13_dn.weight", Rule("mlp.gate_proj.weight"), Rule("mlp.up_proj.weight")),
    **_interleaved(
        "moe.experts.", "mlp.experts.w13_weight", *(Rule("mlp.experts.gate_up_proj", half(which)) for which in (0, 1))
    ),
    **_interleaved(
        "moe.shared.experts.",
        "mlp.shared_experts.shared_w13_weight",
        *(Rule(f"mlp.shared_experts.{name}_proj", verbatim) for name in ("gate", "up")),
    ),
}
INKLING = defaults(201024, 6144, 66, 64, 8, 131072, head_dim=128, intermediate_size=24576, sliding_window_size=512) | {
    "swa_num_attention_heads": 64,
    "swa_num_key_value_heads": 16,
    "num_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 3072,
}
INKLING2 = defaults(201024, 4608, 48, 48, 8, 1048576, head_dim=128, sliding_window_size=1024) | {
    "unpadded_vocab_size": 200058,
    "swa_num_attention_heads": 48,
    "swa_num_key_value_heads": 8,
    "log_scaling_n_floor": 128000,
    "num_experts": 384,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2304,
}

FAMILIES = [
    Family(("inkling_text",), inkling, INKLING, NAMES, ("inkling_mm_model",), sized_names=_padded_ends),
    Family(("inkling2_text",), inkling2, INKLING2, NAMES, ("inkling2",), sized_names=_padded_ends),
]
