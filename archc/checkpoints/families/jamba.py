"""Jamba."""

from typing import TypeVar

from archc.blocks import Mamba1
from archc.blocks.base import FeedForward, Mixer
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.mamba import mamba1_names, step_rank
from archc.checkpoints.families.parts import gqa, mlp, model, moe, silu
from archc.checkpoints.tensors.layouts import names
from archc.checkpoints.tensors.names import feed_forward

T = TypeVar("T")


def _periodic(c: Keys, kind: str, special: T, usual: T) -> list[T]:
    period, offset = c.count(f"{kind}_layer_period"), c.size(f"{kind}_layer_offset")
    return [special if layer % period == offset else usual for layer in range(c.depth)]


def jamba(c: Keys) -> Model:
    c.ignore("use_mamba_kernels", "use_mambapy", "use_associative_scan")
    c.expect("sliding_window", None)
    mamba = Mamba1(
        label="mamba",
        state=c.count("mamba_d_state", default=16),
        conv=c.count("mamba_d_conv", default=4),
        expand=c.count("mamba_expand", default=2),
        step_rank=step_rank(c, "mamba_dt_rank"),
        conv_bias=c.flag("mamba_conv_bias", default=True),
        bias=c.flag("mamba_proj_bias"),
        norms=True,
    )
    dense, experts = mlp(c, silu(c)), moe(c, c.count("intermediate_size"), silu(c), renormalize=False)
    mixers: list[Mixer] = _periodic(c, "attn", gqa(c), mamba)
    ffns: list[FeedForward] = _periodic(c, "expert", experts if experts.experts > 1 else dense, dense)
    return model(c, mixers, ffns)


NAMES = {
    **feed_forward("feed_forward."),
    **names("", "", {"ffn.pre_norm": "pre_ff_layernorm.weight", "final.norm": "final_layernorm.weight"}),
    **mamba1_names("mamba."),
}
DEFAULTS = defaults(65536, 4096, 32, 32, 8, 262144, intermediate_size=14336, num_experts=16, num_experts_per_tok=2) | {
    "attn_layer_period": 8,
    "attn_layer_offset": 4,
    "expert_layer_period": 2,
    "expert_layer_offset": 1,
}

FAMILIES = [Family(("jamba",), jamba, DEFAULTS, NAMES)]
