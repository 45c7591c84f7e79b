"""gpt-oss."""

from dataclasses import replace

from archc.blocks import SwiGlu, Yarn
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import attention_bias, every, gqa, model, moe, silu
from archc.checkpoints.families.rotary import parameters, rotary
from archc.checkpoints.tensors.layouts import Arrange, Layout, Rule, Site, alternate, names, transposed, verbatim

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(c: Keys) -> Model:
    silu(c)
    if not (section := parameters(c)).values:
        section.defaults = YARN
    rope = rotary(c).full()
    if isinstance(rope.scaling, Yarn):
        c.expect("initial_context_length", rope.scaling.original)
    else:
        c.ignore("initial_context_length")  # the authors' name for YaRN's original context
    full = gqa(c, rope=rope, sinks=True, **attention_bias(c))
    local = replace(full, label="local", window=c.count("sliding_window"))
    mixers = c.per_layer("layer_types", {"sliding_attention": local, "full_attention": full}) or every(
        c, 2, full, local
    )
    activation = SwiGlu(limit=c.number("swiglu_limit"), alpha=c.number("swiglu_alpha"), shift=1.0)
    experts = moe(c, c.count("intermediate_size"), activation, bias=True, logit_bias=True)
    c.expect("experts_per_token", experts.active)
    return model(c, mixers, [experts] * c.depth)


def _every_other_column(first: int) -> Arrange:
    """The gate and up projections alternate along the last axis."""

    def arrange(name: str, site: Site) -> Layout:
        *rows, width = site.shape
        (run,) = verbatim(name, replace(site, shape=(*rows, 2 * width))).runs
        return Layout((run,), range(first, 2 * width, 2))

    return arrange


# Plain experts are stored input-major, and MXFP4's `_blocks` output-major.
NAMES = {
    **names("attention.", "self_attn.", {"sinks": "sinks"}),
    **names("moe.", "mlp.", {"logit_bias": "router.bias"}),
    **names(
        "moe.experts.",
        "mlp.experts.",
        {
            "gate": [
                Rule("gate_up_proj", transposed(_every_other_column(0))),
                Rule("gate_up_proj_blocks", alternate(0)),
            ],
            "up": [Rule("gate_up_proj", transposed(_every_other_column(1))), Rule("gate_up_proj_blocks", alternate(1))],
            "down": [Rule("down_proj", transposed()), Rule("down_proj_blocks", verbatim)],
            "gate_bias": Rule("gate_up_proj_bias", _every_other_column(0)),
            "up_bias": Rule("gate_up_proj_bias", _every_other_column(1)),
            "down_bias": "down_proj_bias",
        },
    ),
}
DEFAULTS = defaults(201088, 2880, 36, 64, 8, 131072, head_dim=64, intermediate_size=2880, rms_norm_eps=1e-5) | {
    "attention_bias": True,
    "sliding_window": 128,
    "rope_theta": 150000.0,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
}

FAMILIES = [Family(("gpt_oss",), gpt_oss, DEFAULTS, NAMES)]
