"""Granite: dense, with experts, and Granite 4's hybrid with Mamba-2."""

from collections.abc import Sequence
from dataclasses import replace

from archc.blocks import Gqa, Moe, Rope
from archc.blocks.base import FeedForward, Mixer
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.mamba import expanded, hybrid_mamba2, mamba2_names
from archc.checkpoints.families.parts import activation, attention_bias, gqa, mlp, model, moe
from archc.checkpoints.families.rotary import rotary
from archc.checkpoints.tensors.layouts import Names, Rule, half, names, verbatim
from archc.checkpoints.tensors.names import COMMON


def _attention(c: Keys, rope: Rope | None) -> Gqa:
    return gqa(c, rope=rope, scale=c.number("attention_multiplier", default=1.0), **attention_bias(c))


def _experts(c: Keys, shared_width: int = 0) -> Moe:
    return moe(c, c.count("intermediate_size"), activation(c), shared_width=shared_width)


def _model(c: Keys, mixers: Sequence[Mixer], ffn: FeedForward) -> Model:
    c.ignore("init_method")
    c.expect("normalization_function", "rmsnorm")
    gain = c.number("residual_multiplier", default=1.0)
    return model(
        c,
        [replace(mixer, branch_gain=gain) for mixer in mixers],
        [replace(ffn, branch_gain=gain)] * c.depth,
        embedding_gain=c.number("embedding_multiplier", default=1.0),
        logit_gain=1 / c.number("logits_scaling", default=1.0),
    )


def _rotating(c: Keys, ffn: FeedForward) -> Model:
    c.expect("position_embedding_type", "rope")
    return _model(c, [_attention(c, rotary(c).full())] * c.depth, ffn)


def dense(c: Keys) -> Model:
    return _rotating(c, mlp(c, activation(c), bias=c.flag("mlp_bias")))


def routed(c: Keys) -> Model:
    return _rotating(c, _experts(c))


def routed_and_shared(c: Keys) -> Model:
    return _rotating(c, _experts(c, c.size("shared_intermediate_size")))


def hybrid(c: Keys) -> Model:
    if c.choice("position_embedding_type", {"rope": True, "nope": False, None: False}):
        attention = _attention(c, rotary(c).full())
    else:
        c.ignore("rope_theta", "rope_scaling", "rope_parameters")
        attention = _attention(c, None)
    mamba = hybrid_mamba2(c, expanded(c))
    kinds = {"mamba": mamba, "linear_attention": mamba, "attention": attention, "full_attention": attention}
    mixers = c.per_layer("layer_types", kinds) or [mamba] * c.depth
    if c.size("num_experts", "num_local_experts"):
        return _model(c, mixers, _experts(c, c.count("shared_intermediate_size")))
    c.ignore("intermediate_size", "num_experts_per_tok")  # only the shared expert is left
    return _model(c, mixers, mlp(c, activation(c), "shared_intermediate_size"))


def _fused(ours: str, theirs: str) -> Names:
    """The released names of a feed-forward block or a stack of experts, before those that other families use."""
    rules = {
        "gate": Rule("input_linear.weight", half(0)),
        "up": Rule("input_linear.weight", half(1)),
        "down": Rule("output_linear.weight", verbatim),
    }
    return {key: own + COMMON[key] for key, own in names(ours, theirs, rules).items()}


NAMES = {
    **mamba2_names("mamba."),
    **_fused("moe.experts.", "block_sparse_moe."),
    **_fused("moe.shared.", "shared_mlp."),
    **_fused("mlp.", "shared_mlp."),
    **names("moe.", "block_sparse_moe.", {"router": "router.{layer.,}weight"}),
}
DENSE = defaults(32000, 4096, 32, 32, None, 2048, intermediate_size=11008)
ROUTED = DENSE | {"num_experts": 8, "num_experts_per_tok": 2}

FAMILIES = [
    Family(("granite",), dense, DENSE),
    Family(("granitemoe",), routed, ROUTED, NAMES),
    Family(("granitemoeshared",), routed_and_shared, ROUTED, NAMES),
    Family(("granitemoehybrid",), hybrid, ROUTED | {"shared_intermediate_size": 1024}, NAMES),
]
