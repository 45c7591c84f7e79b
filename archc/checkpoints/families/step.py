"""Step 3.5 and the text model of Step 3.7."""

import re
from dataclasses import replace

from archc.blocks import Gqa, Moe, Rope, SwiGlu
from archc.blocks.base import FeedForward
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import EXPERT_COUNT, activated, mlp, model, silu
from archc.checkpoints.families.rotary import FRACTION, global_scaling, rotary
from archc.checkpoints.tensors.layouts import Rule, names, verbatim
from archc.checkpoints.tensors.names import COMMON
from archc.checkpoints.tensors.names import mlp as mlp_names

LOCAL, GLOBAL = "sliding_attention", "full_attention"

# Keys that name a part of the architecture, with the one value that every release has.
FIXED = {
    "att_impl_type": "GQA",
    "attention_bias": False,
    "mlp_bias": False,
    "sink": False,
    "use_qk_norm": True,
    "use_head_wise_attn_gate": True,
    "zero_centered": True,
    "use_rope_layers": [],
    "yarn_only_types": [GLOBAL],
    "use_moe": True,
    "use_moe_router_bias": True,
    "moe_router_activation": "sigmoid",
    "scoring_func": "sigmoid",
    "norm_expert_weight": True,
    "n_shared_experts": 1,
    "moe_every_n_layer": 1,
    "moe_layer_offset": 0,
}


def _by_layer(c: Keys, key: str, usual: object) -> Keys:
    """A list as a section whose keys are the layers' numbers. It may go on to the prediction heads."""
    values = c.lookup(key)[1]
    if values is None:
        values = [usual] * c.depth
    lengths = c.depth, c.depth + c.size("num_nextn_predict_layers")
    if not isinstance(values, list) or len(values) not in lengths:
        raise c.error(key, f"must be a list with an entry for each of the {c.depth} layers")
    return Keys({str(layer): value for layer, value in enumerate(values)}, f"{c.prefix}{key}.")


def _alike(c: Keys, key: str, usual: float, layers: list[str]) -> float:
    """The number that a list gives all these layers."""
    listed = _by_layer(c, key, usual)
    first, *others = (listed.number(layer) for layer in layers)
    if any(other != first for other in others):
        raise c.error(key, "must be the same in all layers of one type")
    return first


def _rope(c: Keys, kind: str, layers: list[str]) -> Rope:
    label = "local_rotary" if kind == LOCAL else "global_rotary"
    if (saved := c.section("rope_parameters")).values:
        return replace(rotary(c, saved.section(kind)).partial(), label=label)
    listed = isinstance(c.lookup("rope_theta")[1], list)
    theta = _alike(c, "rope_theta", 1e4, layers) if listed else c.number("rope_theta", default=1e4)
    scaling = global_scaling(c) if kind == GLOBAL else Keys({})
    scaling.defaults = {FRACTION: _alike(c, "partial_rotary_factors", 1.0, layers)}
    return replace(rotary(c, scaling, theta=theta).partial(), label=label)


def _windowed_heads(c: Keys, full: Gqa) -> int:
    other = c.section("attention_other_setting")
    other.expect("attention_type", LOCAL)
    other.expect("num_attention_groups", full.kv_heads)
    for key in ("head_dim", "true_head_dim"):
        other.expect(key, full.head_dim)
    heads = c.count_or_none("num_sliding_attention_heads") or other.count("num_attention_heads", default=full.heads)
    other.expect("num_attention_heads", heads)
    return heads


def _mixers(c: Keys) -> list[Gqa]:
    head_dim = c.count("head_dim")
    scalar = c.number_or_none("query_pre_attn_scalar") or head_dim
    full = Gqa(
        label="global",
        heads=c.count("num_attention_heads"),
        kv_heads=c.count("num_key_value_heads", "num_attention_groups"),
        head_dim=head_dim,
        scale=None if scalar == head_dim else scalar**-0.5,
        qk_norm=True,
        gate="sigmoid",
        gate_per_head=True,
    )
    local = replace(full, label="local", heads=_windowed_heads(c, full), window=c.count_or_none("sliding_window"))
    listed, kinds = _by_layer(c, "layer_types", GLOBAL), {GLOBAL: GLOBAL} | ({LOCAL: LOCAL} if local.window else {})
    types = {str(layer): listed.choice(str(layer), kinds) for layer in range(c.depth)}
    mixers = {}
    for kind, mixer in ((GLOBAL, full), (LOCAL, local)):
        if layers := [layer for layer in types if types[layer] == kind]:
            mixers[kind] = replace(mixer, rope=_rope(c, kind, layers))
    # transformers saves the windowed layers' heads once more, under their numbers padded with zeros.
    overrides = c.section("per_layer_config")
    for number in overrides.values:
        if kind := types.get(number.lstrip("0") or "0", ""):
            overrides.section(number).expect("num_attention_heads", mixers[kind].heads)
    return [mixers[kind] for kind in types.values()]


def _routed_layers(c: Keys) -> list[bool]:
    if "mlp_layer_types" in c:
        c.ignore("moe_layers_enum", "first_k_dense_replace")
        listed = _by_layer(c, "mlp_layer_types", None)
        return [listed.choice(str(layer), {"dense": False, "sparse": True}) for layer in range(c.depth)]
    c.ignore("mlp_layer_types")
    numbers = c.lookup("moe_layers_enum")[1]
    if numbers is None:
        c.expect("first_k_dense_replace", 3)
        return [layer >= 3 for layer in range(c.depth)]
    if not isinstance(numbers, str):
        routed = set(c.indices("moe_layers_enum") or ())
    elif re.fullmatch(r"(\s*\d{1,9}\s*(,|$))*\s*", numbers):
        routed = set(map(int, re.findall(r"\d+", numbers)))
    else:
        raise c.error("moe_layers_enum", "must be layer numbers, separated by commas")
    return [layer in routed for layer in range(c.depth)]


def _clipped(limits: Keys, layer: int) -> SwiGlu:
    """A limit of 0 or null means none."""
    return SwiGlu(limit=limit, clip_after=True) if (limit := limits.amount(str(layer))) else SwiGlu()


def _ffns(c: Keys) -> list[FeedForward]:
    dense = mlp(c, silu(c))
    experts = Moe(
        label="experts",
        experts=c.count(*EXPERT_COUNT, "moe_num_experts"),
        active=c.count("num_experts_per_tok", "moe_top_k"),
        width=c.count("moe_intermediate_size"),
        score="sigmoid",
        router_bias=True,
        scale=c.number("moe_router_scaling_factor", default=1.0),
        shared_width=c.count("share_expert_dim", "share_expert_dims"),
    )
    limits, shared_limits = _by_layer(c, "swiglu_limits", 0), _by_layer(c, "swiglu_limits_shared", 0)
    ffns: list[FeedForward] = []
    for layer, routed in enumerate(_routed_layers(c)):
        own, shared = _clipped(limits, layer), _clipped(shared_limits, layer)
        if routed:
            ffns.append(activated(experts, own, shared))
        else:
            ffns.append(replace(dense, activation=shared))
    return ffns


def step(c: Keys) -> Model:
    c.ignore("need_fp32_gate", "max_seq_len")
    for key, value in FIXED.items():
        c.expect(key, value)
    if "rope_theta" not in c and "rope_parameters" not in c:
        c.note(
            "this config has no rotary settings, so they take transformers' defaults, which are not the released "
            "model's; if it is an abridged copy, use the checkpoint's own config.json"
        )
    return model(c, _mixers(c), _ffns(c), norm_offset=True)


_RELEASED = {
    **names("moe.", "moe.", {"router": "gate.weight", "router_bias": "router_bias"}),
    **names("moe.experts.", "moe.", {part: Rule(f"{part}_proj.weight", verbatim) for part in ("gate", "up", "down")}),
    **mlp_names("moe.shared.", "share_expert."),
}
NAMES = {key: rules + COMMON[key] for key, rules in _RELEASED.items()} | names(
    "attention.", "self_attn.", {"gate": "g_proj.weight"}
)
DEFAULTS = defaults(128815, 4096, 45, 64, 8, 128000, head_dim=128, intermediate_size=11264, rms_norm_eps=1e-5) | {
    "moe_intermediate_size": 1280,
    "share_expert_dim": 1280,
    "num_experts": 288,
    "num_experts_per_tok": 8,
}

FAMILIES = [Family(("step3p5", "step3p7"), step, DEFAULTS, NAMES, ("step3p7",), wrapper_has_head=True)]
