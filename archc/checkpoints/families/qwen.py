"""Qwen2, Qwen3, Qwen3-Next, and Qwen3.5 and 3.6."""

from typing import Any

from archc.blocks import GatedDeltaNet
from archc.blocks.base import FeedForward, Mixer
from archc.blocks.model import Model
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.llama import windowed
from archc.checkpoints.families.parts import activation, attention_bias, every, gqa, mlp, model, moe, silu
from archc.checkpoints.families.rotary import rotary
from archc.checkpoints.keys import Keys
from archc.checkpoints.layouts import Rule, depthwise, names, parts


def _window(c: Keys) -> int:
    return c.size("sliding_window", default=4096) * c.flag("use_sliding_window")


def _dense(c: Keys, **options: Any) -> Model:
    mixers = windowed(c, gqa(c, rope=rotary(c).full(), **options), _window(c), c.size("max_window_layers", default=28))
    return model(c, mixers, [mlp(c, activation(c))] * c.depth)


def qwen2(c: Keys) -> Model:
    c.expect("use_mrope", False)
    return _dense(c, qkv_bias=True)


def qwen3(c: Keys) -> Model:
    return _dense(c, qk_norm=True, **attention_bias(c))


def _routed(c: Keys, *, shared: bool) -> list[FeedForward]:
    width = c.size("shared_expert_intermediate_size", default=512) if shared else 0
    routing = {"shared_width": width, "shared_gate": bool(width), "renormalize": c.flag("norm_topk_prob")}
    experts, dense = moe(c, c.count("moe_intermediate_size"), activation(c), **routing), mlp(c, activation(c))
    ffns: list[FeedForward] = every(c, c.count("decoder_sparse_step", default=1), experts, dense)
    exceptions = set(c.indices("mlp_only_layers") or ())
    return [dense if layer in exceptions else ffn for layer, ffn in enumerate(ffns)]


def qwen3_moe(c: Keys) -> Model:
    c.ignore("max_window_layers")  # this family's window covers every layer
    c.expect("shared_expert_intermediate_size", 0, None)
    mixers = windowed(c, gqa(c, rope=rotary(c).full(), qk_norm=True, **attention_bias(c)), _window(c))
    return model(c, mixers, _routed(c, shared=False))


def _hybrid(c: Keys, ffns: list[FeedForward]) -> Model:
    silu(c)
    c.ignore("mamba_ssm_dtype")
    c.expect("attn_output_gate", True)
    c.expect("output_gate_type", "swish", "silu")
    c.expect("use_sliding_window", False)
    key_dim, value_dim = (c.count(f"linear_{it}_head_dim", default=128) for it in ("key", "value"))
    linear = GatedDeltaNet(
        label="linear",
        key_heads=c.count("linear_num_key_heads", default=16),
        value_heads=c.count("linear_num_value_heads", default=32),
        head_dim=key_dim,
        value_dim=None if value_dim == key_dim else value_dim,
        conv=c.count("linear_conv_kernel_dim", default=4),
    )
    full = gqa(c, rope=rotary(c).partial(), qk_norm=True, gate="sigmoid", **attention_bias(c))
    usual: list[Mixer] = every(c, c.count("full_attention_interval", default=4), full, linear)
    mixers = c.per_layer("layer_types", {"linear_attention": linear, "full_attention": full}) or usual
    return model(c, mixers, ffns, norm_offset=True)


def hybrid_moe(c: Keys) -> Model:
    return _hybrid(c, _routed(c, shared=True))


def hybrid_dense(c: Keys) -> Model:
    c.ignore("mlp_only_layers")
    return _hybrid(c, [mlp(c, activation(c))] * c.depth)


def _of_head(part: int) -> Rule:
    """Each head's query is followed by its gate."""
    return Rule("q_proj.weight", parts(part, of=lambda it: [it.head_dim] * 2, groups=lambda it: it.heads))


def _of_qkvz(*taken: int) -> Rule:
    """Qwen3-Next keeps together each key head's q and k, and the v and z of the value heads that it serves."""

    def sizes(it: GatedDeltaNet) -> list[int]:
        return [it.head_dim] * 2 + [it.value_heads // it.key_heads * (it.value_dim or it.head_dim)] * 2

    return Rule("in_proj_qkvz.weight", parts(*taken, of=sizes, groups=lambda it: it.key_heads))


def _of_ba(part: int) -> Rule:
    arrange = parts(part, of=lambda it: [it.value_heads // it.key_heads] * 2, groups=lambda it: it.key_heads)
    return Rule("in_proj_ba.weight", arrange)


NAMES = names("attention.", "self_attn.", {"q": _of_head(0), "gate": _of_head(1)}) | names(
    "gdn.",
    "linear_attn.",
    {
        "qkv": [Rule("in_proj_qkv.weight"), _of_qkvz(0, 1, 2)],
        "gate": [Rule("in_proj_z.weight"), _of_qkvz(3)],
        "beta": [Rule("in_proj_b.weight"), _of_ba(0)],
        "step": [Rule("in_proj_a.weight"), _of_ba(1)],
        "step_bias": "dt_bias",
        "a_log": "A_log",
        "conv": Rule("conv1d.weight", depthwise()),
        "norm": "norm.weight",
        "out": "out_proj.weight",
    },
)

QWEN2 = defaults(151936, 4096, 32, 32, 32, 32768, intermediate_size=22016)
QWEN3_MOE = defaults(151936, 2048, 24, 32, 4, 32768, intermediate_size=6144, moe_intermediate_size=768)
HYBRID = {"head_dim": 256, "partial_rotary_factor": 0.25, "moe_intermediate_size": 512, "norm_topk_prob": True}
NEXT = defaults(151936, 2048, 48, 16, 2, 32768, intermediate_size=5632, num_experts=512, num_experts_per_tok=10)
QWEN3_5 = defaults(248320, 4096, 32, 16, 4, 32768, intermediate_size=12288)
QWEN3_5_MOE = NEXT | defaults(248320, 2048, 40, 16, 2, 32768, num_experts=256, num_experts_per_tok=8)

FAMILIES = [
    Family(("qwen2",), qwen2, QWEN2),
    Family(("qwen3",), qwen3, QWEN2 | {"head_dim": 128}),
    Family(("qwen3_moe",), qwen3_moe, QWEN3_MOE | {"num_experts": 128, "num_experts_per_tok": 8}),
    Family(("qwen3_next",), hybrid_moe, HYBRID | NEXT, NAMES),
    Family(("qwen3_5_text",), hybrid_dense, HYBRID | QWEN3_5, NAMES, ("qwen3_5",), wrapper_has_head=True),
    Family(("qwen3_5_moe_text",), hybrid_moe, HYBRID | QWEN3_5_MOE, NAMES, ("qwen3_5_moe",), wrapper_has_head=True),
]
