"""Gemma 1 to 4."""

from dataclasses import replace
from typing import Any

from archc.blocks import Additive, Assistant, Dual, GeGlu, Gqa, Mlp
from archc.blocks.activation import Activation
from archc.blocks.base import FeedForward
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import (
    ACTIVATIONS,
    EXPERT_COUNT,
    GLOBAL,
    LOCAL,
    attention_bias,
    every,
    gqa,
    mlp,
    model,
    moe,
)
from archc.checkpoints.families.rotary import local_and_global, rotary
from archc.checkpoints.tensors.layouts import Layout, Rule, Run, Site, columns, names
from archc.checkpoints.tensors.names import SANDWICH_NORMS, experts, prediction_names
from archc.checkpoints.tensors.names import mlp as mlp_names


def _activation(c: Keys) -> Activation:
    activation = c.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    _repeats(c, "hidden_act", activation)
    return activation


def _repeats(c: Keys, key: str, activation: Activation) -> None:
    """A second name for the activation, which transformers ignores, must mean the same."""
    c.expect(key, None, *(name for name, known in ACTIVATIONS.items() if known == activation))


def _score_scale(c: Keys) -> float | None:
    scalar = c.number("query_pre_attn_scalar", default=256)
    return None if scalar == c.count("head_dim") else scalar**-0.5


def _attention(c: Keys, local: Keys, full: Keys, **options: Any) -> tuple[Gqa, Gqa]:
    """The local and global layers, given the rotary settings of each."""
    c.expect("attn_logit_softcapping", None)
    options |= {"qk_norm": True, **attention_bias(c)}
    local_rope = rotary(c, local, theta=c.number("rope_local_base_freq", default=10000.0)).full("local_rotary")
    global_rope = rotary(c, full, theta=c.number("rope_theta", default=1e6)).full("global_rotary")
    window = c.count("sliding_window")
    return gqa(c, "local", rope=local_rope, window=window, **options), gqa(c, rope=global_rope, **options)


def _model(c: Keys, mixers: list[Gqa], ffns: list[FeedForward], **options: Any) -> Model:
    cap = c.number_or_none("final_logit_softcapping")
    return model(c, mixers, ffns, residual=Additive(post_norm=True), scale_embedding=True, logit_cap=cap, **options)


def gemma(c: Keys) -> Model:
    c.expect("use_bidirectional_attention", False, None)
    # The released configs say "gelu", and mean its tanh form.
    activation = c.choice("hidden_act", ACTIVATIONS | {"gelu": GeGlu()}, "gelu")
    _repeats(c, "hidden_activation", activation)
    attention = gqa(c, rope=rotary(c).full(), **attention_bias(c))
    return model(c, [attention] * c.depth, [mlp(c, activation)] * c.depth, scale_embedding=True, norm_offset=True)


def gemma2(c: Keys) -> Model:
    c.expect("use_bidirectional_attention", False, None)
    cap, window = c.number_or_none("attn_logit_softcapping"), c.count("sliding_window")
    c.expect("sliding_window_size", window)
    full = gqa(c, rope=rotary(c).full(), scale=_score_scale(c), score_cap=cap, **attention_bias(c))
    local = replace(full, label="local", window=window)
    mixers = c.per_layer("layer_types", {LOCAL: local, GLOBAL: full}) or every(c, 2, full, local)
    return _model(c, mixers, [mlp(c, _activation(c))] * c.depth, norm_offset=True)


def gemma3(c: Keys) -> Model:
    c.expect("use_bidirectional_attention", False, None)
    local, full = _attention(c, *local_and_global(c), scale=_score_scale(c))
    usual = every(c, c.count("sliding_window_pattern", default=6), full, local)
    mixers = c.per_layer("layer_types", {LOCAL: local, GLOBAL: full}) or usual
    return _model(c, mixers, [mlp(c, _activation(c))] * c.depth, norm_offset=True)


def _gemma4_mixers(c: Keys) -> list[Gqa]:
    c.expect("use_bidirectional_attention", "vision", None)
    ropes = c.section("rope_parameters")
    for key, kind, usual in (("rope_theta", GLOBAL, 1e6), ("rope_local_base_freq", LOCAL, 1e4)):
        c.expect(key, ropes.section(kind).number("rope_theta", default=usual))  # transformers reads only the sections
    if not ropes.values:
        ropes.section(GLOBAL).defaults = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    local, full = _attention(c, ropes.section(LOCAL), ropes.section(GLOBAL), scale=1.0, v_norm=True)
    full = replace(full, k_eq_v=c.flag("attention_k_eq_v"))
    head_dim, kv_heads = c.count("global_head_dim", default=512), c.count_or_none("num_global_key_value_heads")
    if "per_layer_config" not in c.values:  # which transformers saves in place of those two keys
        full = replace(full, head_dim=head_dim, kv_heads=kv_heads if kv_heads and full.k_eq_v else full.kv_heads)

    mixers = c.per_layer("layer_types", {LOCAL: local, GLOBAL: full}) or [*every(c, 6, full, local)[:-1], full]
    if mixers[-1] != full:
        raise c.error("layer_types", f'must end with "{GLOBAL}"')
    return [_overridden(c, layer, mixer) for layer, mixer in enumerate(mixers)]


def _overridden(c: Keys, layer: int, mixer: Gqa) -> Gqa:
    """A layer's own sizes, which lie under its number, padded with zeros to any width."""
    overrides = c.section("per_layer_config")
    spellings = (str(layer).zfill(digits) for digits in range(1, 5))
    own = overrides.section(next((spelling for spelling in spellings if spelling in overrides), str(layer)))
    head_dim = own.count("head_dim", default=mixer.head_dim)
    return replace(mixer, head_dim=head_dim, kv_heads=own.count("num_key_value_heads", default=mixer.kv_heads))


def _gemma4_ffn(c: Keys, dense: Mlp) -> FeedForward:
    if not c.flag("enable_moe_block"):
        c.ignore(*EXPERT_COUNT, "top_k_experts", "moe_intermediate_size", "expert_intermediate_size")
        return dense
    routed = moe(c, c.count("moe_intermediate_size", "expert_intermediate_size"), dense.activation, expert_scales=True)
    return Dual(label=f"{dense.label}_and_experts", dense=dense, routed=routed)


def _sharing(mixer: Gqa, suffix: str) -> Gqa:
    return replace(mixer, label=f"{mixer.label}_{suffix}", shared_kv=True, k_eq_v=False, v_norm=False)


def gemma4(c: Keys) -> Model:
    c.aliases = {"num_experts_per_tok": "top_k_experts"}
    mixers, dense = _gemma4_mixers(c), mlp(c, _activation(c))
    wide = replace(dense, label="wide", width=2 * dense.width) if c.flag("use_double_wide_mlp") else dense
    own = c.depth - c.size("num_kv_shared_layers")
    if own < 1:
        raise c.error("num_kv_shared_layers", f"must be less than the {c.depth} layers")
    mixers[own:] = [_sharing(mixer, "shared") for mixer in mixers[own:]]
    ffns = [_gemma4_ffn(c, dense)] * own + [_gemma4_ffn(c, wide)] * (c.depth - own)

    inputs = c.size("hidden_size_per_layer_input", default=256)
    vocab = c.size("vocab_size_per_layer_input", default=262144)
    if inputs and vocab != c.count("vocab_size"):
        raise c.error("vocab_size_per_layer_input", "must equal `vocab_size`")
    if inputs and dense.activation != GeGlu():
        raise c.error("hidden_activation", 'must be "gelu_pytorch_tanh" in a model with per-layer inputs')
    return _model(
        c, mixers, ffns, layer_inputs=inputs or None, layer_inputs_share_norm=bool(inputs), layer_scalars=True
    )


def assistant(outer: Keys, main: Model) -> Assistant:
    outer.choice("model_type", dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant")))
    outer.expect("backbone_hidden_size", main.width)
    if outer.flag("use_ordered_embeddings"):
        outer.note("the assistant scores every token, and not only those of its likeliest clusters")
    outer.ignore("num_centroids", "centroid_intermediate_top_k")
    c = outer.section("text_config")
    c.defaults = GEMMA4
    c.ignore("model_type", "max_position_embeddings", "vocab_size_per_layer_input", "final_logit_softcapping")
    for keys in (outer, c):
        keys.expect("tie_word_embeddings", True)
    fixed = {"vocab_size": main.vocab, "rms_norm_eps": main.norm_eps, "num_kv_shared_layers": c.depth}
    for key, value in (fixed | {"hidden_size_per_layer_input": 0, "use_double_wide_mlp": False}).items():
        c.expect(key, value)
    *others, last = (_sharing(mixer, "assistant") for mixer in _gemma4_mixers(c))
    if len(set(others)) > 1:
        raise c.error("layer_types", "must be alike in all layers but the last")
    ffn = _gemma4_ffn(c, replace(mlp(c, _activation(c)), label="narrow"))
    return Assistant(width=c.count("hidden_size"), depth=c.depth, mixer=[*others, last][0], last_mixer=last, ffn=ffn)


def _layers_columns(name: str, site: Site) -> Layout:
    return columns(name, site, site.layer, site.depth)


def _layers_rows(name: str, site: Site) -> Layout:
    rows, width = site.shape
    return Layout((Run(name, (site.depth * rows, width), site.layer * rows, rows),))


NAMES = {
    **mlp_names("dual.dense.", "mlp."),
    **experts("dual.routed.", ""),
    **names(
        "",
        "",
        {
            **SANDWICH_NORMS,
            "scalar": "layer_scalar",
            "dual.dense.post_norm": "post_feedforward_layernorm_1.weight",
            "dual.routed.pre_norm": "pre_feedforward_layernorm_2.weight",
            "dual.routed.post_norm": "post_feedforward_layernorm_2.weight",
            "dual.routed.router": "router.proj.weight",
            "dual.routed.router_norm": "router.scale",
            "dual.routed.expert_scales": "router.per_expert_scale",
            "input.embedding": Rule("/embed_tokens_per_layer.weight", _layers_columns),
            "input.project": Rule("/per_layer_model_projection.weight", _layers_rows),
            "input.norm": "/per_layer_projection_norm.weight",
            "input.gate": "per_layer_input_gate.weight",
            "input.out": "per_layer_projection.weight",
            "input.post_norm": "post_per_layer_input_norm.weight",
        },
    ),
    **prediction_names(
        "assistant.model.layers.*.",
        {
            "join": "/assistant.pre_projection.weight",
            "final.norm": "/assistant.model.norm.weight",
            "final.widen": "/assistant.post_projection.weight",
            "final.head": "/assistant.model.embed_tokens.weight",
        },
    ),
}
GEMMA = defaults(256000, 3072, 28, 16, 16, 8192, head_dim=256, intermediate_size=24576, tie_word_embeddings=True)
GEMMA3 = defaults(262208, 2304, 26, 8, 4, 131072, head_dim=256, intermediate_size=9216, tie_word_embeddings=True) | {
    "sliding_window": 4096
}
GEMMA2 = GEMMA3 | {"vocab_size": 256000, "max_position_embeddings": 8192}
GEMMA2 |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
GEMMA4 = GEMMA3 | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
UNIFIED = GEMMA4 | {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}

FAMILIES = [
    Family(("gemma",), gemma, GEMMA, mlx_shifts_norms=False),
    Family(("gemma2",), gemma2, GEMMA2, NAMES, mlx_shifts_norms=False),
    Family(("gemma3_text",), gemma3, GEMMA3, NAMES, ("gemma3",), wrapper_has_head=True, mlx_shifts_norms=False),
    Family(("gemma4_text",), gemma4, GEMMA4, NAMES, ("gemma4",), wrapper_has_head=True, assistant=assistant),
    Family(
        ("gemma4_unified_text",),
        gemma4,
        UNIFIED,
        NAMES,
        ("gemma4_unified",),
        wrapper_has_head=True,
        assistant=assistant,
    ),
]
