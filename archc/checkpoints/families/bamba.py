"""Bamba, which alternates attention and Mamba-2, and Falcon-H1, which runs them side by side."""

from dataclasses import replace

from archc.blocks import Mamba2, Parallel
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.mamba import expanded, hybrid_mamba2, mamba2_names
from archc.checkpoints.families.parts import attention_bias, gqa, head_dim, mlp, model, silu
from archc.checkpoints.families.rotary import FRACTION, parameters, rotary
from archc.checkpoints.tensors.layouts import names
from archc.checkpoints.tensors.names import mlp as mlp_names

SSM_GAINS = ("gate_gain", "u_gain", "b_gain", "c_gain", "step_gain")  # in the order of `ssm_multipliers`


def bamba(c: Keys) -> Model:
    c.ignore("z_loss_coefficient", "use_mamba_kernels")
    c.expect("sliding_window", None)
    c.expect(FRACTION, 0.5)
    parameters(c).defaults = {FRACTION: 0.5}
    rope = rotary(c)
    rotated = int(head_dim(c) * rope.fraction)
    if c.size("attn_rotary_emb") not in (0, rotated):
        c.note(f"`attn_rotary_emb` has no effect, as in transformers: {rotated} channels of each head rotate")
    attention, mamba = gqa(c, rope=rope.partial(), **attention_bias(c)), hybrid_mamba2(c, expanded(c))
    attending = c.indices("attn_layer_indices") or []
    mixers = [attention if layer in attending else mamba for layer in range(c.depth)]
    return model(c, mixers, [mlp(c, silu(c), bias=c.flag("mlp_bias"))] * c.depth)


def _multiplier(c: Keys, name: str) -> float:
    return c.number(f"{name}_multiplier", default=1.0)


def _multipliers(c: Keys, key: str, count: int) -> tuple[float, ...]:
    return (1.0,) * count if c.lookup(key)[1] is None else c.numbers(key, count)


def _falcon_mamba(c: Keys) -> Mamba2:
    usual = expanded(c)
    if c.flag("projectors_bias") != c.flag("mamba_proj_bias"):
        raise c.error("projectors_bias", "must equal `mamba_proj_bias`")
    norm = c.flag("mamba_rms_norm")
    return hybrid_mamba2(
        c,
        c.count_or_none("mamba_d_ssm") or usual,
        norm=norm,
        norm_before_gate=c.flag("mamba_norm_before_gate", default=True) and norm,
        branch_gain=_multiplier(c, "ssm_out"),
        **dict(zip(SSM_GAINS, _multipliers(c, "ssm_multipliers", len(SSM_GAINS)), strict=True)),
    )


def falcon_h1(c: Keys) -> Model:
    c.ignore("mlp_expansion_factor")  # `intermediate_size` is the width
    c.expect("mamba_use_mlp", True)
    c.expect("attn_layer_indices", None)
    c.expect("sliding_window", None)
    attention = gqa(c, rope=rotary(c).full(), branch_gain=_multiplier(c, "attention_out"), **attention_bias(c))
    if (key_gain := _multiplier(c, "key")) != 1:  # a factor on every key is one on every score
        attention = replace(attention, scale=key_gain * attention.head_dim**-0.5)
    both = Parallel(
        label="hybrid",
        first=attention,
        second=_falcon_mamba(c),
        first_input_gain=_multiplier(c, "attention_in"),
        second_input_gain=_multiplier(c, "ssm_in"),
    )
    gate_gain, down_gain = _multipliers(c, "mlp_multipliers", 2)
    dense = mlp(c, silu(c), bias=c.flag("mlp_bias"), gate_gain=gate_gain, branch_gain=down_gain)
    gains = {"embedding_gain": _multiplier(c, "embedding"), "logit_gain": _multiplier(c, "lm_head")}
    return model(c, [both] * c.depth, [dense] * c.depth, **gains)


NAMES = {
    **mamba2_names("mamba."),
    **mlp_names("mlp.", "feed_forward."),
    **names("", "", {"ffn.pre_norm": "pre_ff_layernorm.weight", "final.norm": "final_layernorm.weight"}),
}
BAMBA = defaults(128000, 4096, 32, 32, 8, 262144, intermediate_size=14336, rms_norm_eps=1e-5)
FALCON_H1 = BAMBA | {"max_position_embeddings": 8192, "mamba_d_ssm": 1024}

FAMILIES = [Family(("bamba",), bamba, BAMBA, NAMES), Family(("falcon_h1",), falcon_h1, FALCON_H1, NAMES)]
