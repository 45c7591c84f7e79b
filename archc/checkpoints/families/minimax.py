"""MiniMax-Text-01, MiniMax-M2 and MiniMax-M3."""

from dataclasses import replace
from typing import Any

from archc.blocks import Additive, Gqa, Lightning, Msa, Rope, SwiGlu
from archc.blocks.base import FeedForward, Mixer
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.mistral import MIXTRAL
from archc.checkpoints.families.parts import activation, every, gqa, head_dim, mlp, model, moe, silu
from archc.checkpoints.families.rotary import FRACTION, rotary
from archc.checkpoints.tensors.layouts import names


def _rope(c: Keys, width: int, label: str = "rotary") -> Rope:
    """For heads of this width. The released configs give `rotary_dim`, `partial_rotary_factor` or both."""
    settings, given = rotary(c), c.count_or_none("rotary_dim")
    channels = int(settings.fraction * head_dim(c))
    if given and given != channels and FRACTION in settings.keys:
        raise c.error("rotary_dim", f"disagrees with `{FRACTION}`")
    if given and given != channels:
        c.departs("rotary_dim")
    if width == head_dim(c) and given in (None, channels):
        return settings.partial()
    return settings.channels(given or channels, width, label)


def _gains(c: Keys, saved: str, released: str) -> dict[str, Any]:
    gains = {}
    for option, letter in (("skip_gain", "alpha"), ("branch_gain", "beta")):
        keys = f"{saved}_{letter}_factor", f"layernorm_{released}_{letter}"
        gains[option] = c.number(*keys, default=1.0)
        if gains[option] != 1 and keys[0] not in c:
            c.departs(keys[1])
    return gains


def text_01(c: Keys) -> Model:
    c.ignore("block_size", "shared_moe_mode")  # a tile of the computation; the gate of an absent shared expert
    c.expect("shared_intermediate_size", 0, [0])
    window = c.count_or_none("sliding_window")
    full = gqa(c, rope=_rope(c, head_dim(c)), window=window, **_gains(c, "full_attn", "full_attention"))
    gains = _gains(c, "linear_attn", "linear_attention")
    linear = Lightning(label="linear", heads=full.heads, head_dim=full.head_dim, **gains)
    released: list[Mixer] = c.per_layer("attn_type_list", {0: linear, 1: full}) or every(c, 2, linear, full)
    mixers = c.per_layer("layer_types", {"linear_attention": linear, "full_attention": full}) or released
    experts = moe(c, c.count("intermediate_size"), silu(c), **_gains(c, "mlp", "mlp"))
    if "layer_types" not in c and released != every(c, 2, linear, full):
        c.departs("attn_type_list")
    if rotary(c).fraction != 1:
        c.departs(FRACTION)
    if not (postnorm := c.flag("postnorm", default=True)):
        c.departs("postnorm")
    return model(c, mixers, [experts] * c.depth, residual=Additive(normed_skip=postnorm))


def m2(c: Keys) -> Model:
    c.ignore("mlp_intermediate_size", "shared_moe_mode")  # of dense layers and a shared expert, which it lacks
    c.per_layer("attn_type_list", {1: None})
    fixed = {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_routing_bias": True, "scoring_func": "sigmoid"}
    fixed |= {f"layernorm_{part}_beta": 1 for part in ("full_attention", "linear_attention", "mlp")}
    for key, value in (fixed | {"shared_intermediate_size": 0, "sliding_window": None}).items():
        c.expect(key, value)
    if given := c.count_or_none("rotary_dim"):
        c.defaults = {**c.defaults, FRACTION: given / head_dim(c)}
    attention = gqa(c, rope=_rope(c, head_dim(c)), qk_norm=True, qk_norm_across_heads=True)
    experts = moe(c, c.count("intermediate_size"), activation(c), score="sigmoid", router_bias=True)
    return model(c, [attention] * c.depth, [experts] * c.depth)


def _m3_mixers(c: Keys) -> list[Gqa]:
    own = c.section("sparse_attention_config")
    own.depth = c.depth

    def setting(released: str, saved: str, default: int) -> int:
        return own.size(f"sparse_{released}", default=c.size(f"index_{saved}", default=default))

    for key, value in {"use_qk_norm": True, "qk_norm_type": "per_head", "attention_output_gate": False}.items():
        c.expect(key, value)
    own.expect("sparse_init_block", 0)
    own.expect("sparse_score_type", "max")
    full, width = gqa(c, rope=_rope(c, head_dim(c)), qk_norm=True), setting("index_dim", "head_dim", 128)
    index = Msa(
        label="indexer",
        head_dim=width,
        block=setting("block_size", "block_size", 128),
        top=setting("topk_blocks", "topk_blocks", 16),
        local=setting("local_block", "local_blocks", 1),
        rope=_rope(c, width, "index_rotary"),
    )
    sparse = replace(full, label="sparse", index=index)
    released = own.per_layer("sparse_attention_freq", {0: full, 1: sparse})
    kinds = {"full_attention": full, "indexed_attention": sparse, "minimax_m3_sparse": sparse}
    mixers = c.per_layer("layer_types", kinds) or released or [full] * c.depth

    index_heads = setting("num_index_heads", "n_heads", 4)
    valueless = own.per_layer("sparse_disable_index_value", {0: False, 1: True})
    own.expect("use_sparse_attention", True, sparse in mixers)
    if sparse in mixers and index_heads != full.kv_heads:
        key = "sparse_num_index_heads" if "sparse_num_index_heads" in own else "index_n_heads"
        raise (own if key in own else c).error(key, f"must equal `num_key_value_heads` ({full.kv_heads})")
    if valueless and any(mixer.index and not flag for mixer, flag in zip(mixers, valueless, strict=True)):
        raise own.error("sparse_disable_index_value", "must be 1 in every sparse layer")
    return mixers


def m3(c: Keys) -> Model:
    c.expect("hidden_act", "swigluoai", "silu")  # transformers saves the second for the first
    c.expect("use_gemma_norm", True)
    c.expect("use_routing_bias", True)
    c.expect("scoring_func", "sigmoid")
    c.expect("n_shared_experts", 1)
    limit, alpha = c.number("swiglu_limit", default=7.0), c.number("swiglu_alpha", default=1.702)
    activation = SwiGlu(label="clamped", limit=limit, alpha=alpha, shift=1.0)
    dense = mlp(c, activation, "dense_intermediate_size")
    experts = moe(
        c,
        c.count("intermediate_size"),
        activation,
        shared_width=c.count("shared_intermediate_size", default=3072),
        score="sigmoid",
        router_bias=True,
        scale=c.number("routed_scaling_factor", default=2.0),
    )
    released: list[FeedForward] = c.per_layer("moe_layer_freq", {0: dense, 1: experts}) or [experts] * c.depth
    ffns = c.per_layer("mlp_layer_types", {"dense": dense, "sparse": experts}) or released
    return model(c, _m3_mixers(c), ffns, norm_offset=True)


TEXT_01_NAMES = names(
    "lightning.",
    "self_attn.",
    {"qkv": "qkv_proj.weight", "gate": "output_gate.weight", "norm": "norm.weight", "out": "out_proj.weight"},
)
M3_NAMES = names(
    "attention.index.",
    "self_attn.{index_,indexer.}",
    {"q": "q_proj.weight", "k": "k_proj.weight", "q_norm": "q_norm.weight", "k_norm": "k_norm.weight"},
)
M2 = defaults(200064, 3072, 62, 48, 8, 196608, head_dim=128, rope_theta=5e6, intermediate_size=1536) | {
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
M3 = defaults(200064, 6144, 60, 64, 4, 524288, head_dim=128, rope_theta=5e6) | {
    "intermediate_size": 3072,
    "dense_intermediate_size": 12288,
    "num_experts": 128,
    "num_experts_per_tok": 4,
}

FAMILIES = [
    Family(("minimax", "minimax_text_01"), text_01, MIXTRAL, TEXT_01_NAMES),
    Family(("minimax_m2",), m2, M2),
    Family(("minimax_m3_vl_text",), m3, M3, M3_NAMES, wrappers=("minimax_m3_vl",)),
]
