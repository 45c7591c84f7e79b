"""Mamba and Mamba-2, and the keys and tensor names of their mixers, which the hybrids share."""

from math import inf
from typing import Any

from archc.blocks import Mamba1, Mamba2
from archc.blocks.base import Mixer
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family
from archc.checkpoints.families.parts import model, silu
from archc.checkpoints.tensors.layouts import Names, Rule, depthwise, half, names, parts, transposed

CONTEXT = 2**20  # these models have no positions, so their configs give no limit

# For initialising or running the model, or its sizes again as the authors' own code spells them.
UNUSED = """
    time_step_min time_step_max time_step_floor time_step_scale time_step_init_scheme rescale_prenorm_residual
    residual_in_fp32 fused_add_norm use_mambapy use_associative_scan chunk_size d_model d_inner n_layer
    pad_vocab_size_multiple
"""


def step_rank(c: Keys, key: str) -> int:
    return -(-c.count("hidden_size") // 16) if c.lookup(key, default="auto")[1] == "auto" else c.count(key)


def expect_unlimited_steps(c: Keys, key: str = "time_step_limit") -> None:
    c.expect(key, [0, inf], [0, {"__float__": "Infinity"}], [0, 1e308], None)


def hybrid_mamba2(c: Keys, channels: int, **options: Any) -> Mamba2:
    """From the `mamba_*` keys of Bamba, Granite 4 and Falcon-H1."""
    c.ignore("mamba_chunk_size")
    expect_unlimited_steps(c)
    silu(c)
    heads, bias = c.count("mamba_n_heads", default=128), c.flag("mamba_proj_bias")
    if channels % heads:
        raise c.error("mamba_n_heads", f"must divide the mixer's {channels:,} channels")
    c.expect("mamba_d_head", "auto", channels // heads)
    return Mamba2(
        label="mamba",
        heads=heads,
        head_dim=channels // heads,
        state=c.count("mamba_d_state", default=256),
        groups=c.count("mamba_n_groups", default=1),
        conv=c.count("mamba_d_conv", default=4),
        conv_bias=c.flag("mamba_conv_bias", default=True),
        bias=bias,
        step_bias=bias,
        **options,
    )


def expanded(c: Keys, key: str = "mamba_expand") -> int:
    return c.count(key, default=2) * c.count("hidden_size")


def _shared_options(c: Keys) -> dict[str, Any]:
    return {
        "label": "mamba",
        "state": c.count("state_size"),
        "conv": c.count("conv_kernel", default=4),
        "conv_bias": c.flag("use_conv_bias", default=True),
        "bias": c.flag("use_bias"),
    }


def _model(c: Keys, mixer: Mixer) -> Model:
    c.ignore(*UNUSED.split())
    silu(c)
    c.expect("rms_norm", True)
    c.expect("ssm_cfg", {})
    c.expect("intermediate_size", expanded(c, "expand"))
    context, eps = c.count("max_position_embeddings", default=CONTEXT), c.number("layer_norm_epsilon", default=1e-5)
    return model(c, [mixer] * c.depth, [None] * c.depth, context=context, norm_eps=eps)


def mamba(c: Keys) -> Model:
    rank, expand = step_rank(c, "time_step_rank"), c.count("expand", default=2)
    return _model(c, Mamba1(step_rank=rank, expand=expand, **_shared_options(c)))


def mamba2(c: Keys) -> Model:
    c.ignore("time_step_rank")  # Mamba-2 projects its steps directly
    expect_unlimited_steps(c)
    if c.flag("norm_before_gate"):
        c.note("`norm_before_gate` has no effect, as in transformers: the gate comes before the norm")
    heads, head_dim = c.count("num_heads", default=128), c.count("head_dim", default=64)
    if heads * head_dim != expanded(c, "expand"):
        raise c.error("num_heads", "times `head_dim` must equal `expand` times `hidden_size`")
    groups, bias = c.count("n_groups", default=8), c.flag("use_bias")
    return _model(c, Mamba2(heads=heads, head_dim=head_dim, groups=groups, step_bias=bias, **_shared_options(c)))


_BOTH: dict[str, str | Rule] = {
    "conv": Rule("conv1d.weight", depthwise()),
    "conv_bias": "conv1d.bias",
    "skip": "D",
    "out": "out_proj.weight",
}


def mamba1_names(theirs: str) -> Names:
    own: dict[str, str | Rule] = {
        "in": Rule("in_proj.weight", half(0)),
        "gate": Rule("in_proj.weight", half(1)),
        "select": "x_proj.weight",
        "step": "dt_proj.weight",
        "a_log": Rule("A_log", transposed()),
        "step_norm": "dt_layernorm.weight",
        "b_norm": "b_layernorm.weight",
        "c_norm": "c_layernorm.weight",
    }
    return names("mamba1.", theirs, _BOTH | own)


def mamba2_names(theirs: str) -> Names:
    def sizes(it: Mamba2) -> list[int]:
        """Of the gate, what is convolved, and the step."""
        return [it.heads * it.head_dim, it.heads * it.head_dim + 2 * it.groups * it.state, it.heads]

    own: dict[str, str | Rule] = {
        "gate": Rule("in_proj.weight", parts(0, of=sizes)),
        "in": Rule("in_proj.weight", parts(1, of=sizes)),
        "step": Rule("in_proj.weight", parts(2, of=sizes)),
        "step_input_bias": Rule("in_proj.bias", parts(2, of=sizes)),
        "step_bias": "dt_bias",
        "a_log": "A_log",
        "norm": "norm.weight",
    }
    return names("mamba2.", theirs, _BOTH | own)


BACKBONE = names(
    "",
    "",
    {"embedding": "{embeddings,embedding}.weight", "mixer.pre_norm": "norm.weight", "final.norm": "norm_f.weight"},
)
NAMES = BACKBONE | mamba1_names("mixer.") | mamba2_names("mixer.")
MAMBA = {
    "vocab_size": 50280,
    "hidden_size": 768,
    "num_hidden_layers": 32,
    "state_size": 16,
    "tie_word_embeddings": True,
}
MAMBA2 = {"vocab_size": 32768, "hidden_size": 4096, "num_hidden_layers": 64, "state_size": 128}

FAMILIES = [Family(("mamba",), mamba, MAMBA, NAMES), Family(("mamba2",), mamba2, MAMBA2, NAMES)]
