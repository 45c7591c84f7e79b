"""Phi-3, Phi-3.5-mini and Phi-4."""

from archc.blocks import Gqa
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.llama import uniform
from archc.checkpoints.families.parts import activation, gqa, mlp, model
from archc.checkpoints.families.rotary import rotary
from archc.checkpoints.tensors.layouts import Rule, names, parts

KINDS = {"default": "default", **dict.fromkeys(("longrope", "su", "yarn"), "longrope")}  # its earlier names


def phi3(c: Keys) -> Model:
    for key in ("attention_bias", "mlp_bias", "lm_head_bias"):
        c.expect(key, False)
    c.expect("full_attn_mod", 1)
    c.expect("interpolate_factor", 1)
    c.ignore("original_max_position_embeddings")  # unless the rotary embedding is scaled
    mixers = uniform(c, gqa(c, rope=rotary(c, kinds=KINDS).partial()), c.count_or_none("sliding_window"))
    return model(c, mixers, [mlp(c, activation(c))] * c.depth)


def _sizes(it: Gqa) -> list[int]:
    return [heads * it.head_dim for heads in (it.heads, it.kv_heads, it.kv_heads)]


QKV = {name: Rule("qkv_proj.weight", parts(part, of=_sizes)) for part, name in enumerate("qkv")}
DEFAULTS = defaults(32064, 3072, 32, 32, None, 4096, intermediate_size=8192, rms_norm_eps=1e-5) | {
    "original_max_position_embeddings": 4096
}

FAMILIES = [Family(("phi3",), phi3, DEFAULTS, names("attention.", "self_attn.", QKV))]
