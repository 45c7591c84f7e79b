"""Qwen2 and Qwen2.5-VL, Qwen3 and Qwen3-VL, Qwen3-Next, Qwen3.5 and 3.6, and Mellum, which has Qwen3's layers."""

from dataclasses import replace
from functools import partial
from typing import Any

from archc.blocks import GatedDeltaNet, Gqa
from archc.blocks.base import FeedForward, Mixer
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.llama import optional_window, uniform, windowed
from archc.checkpoints.families.parts import activation, attention_bias, every, gqa, mlp, model, moe, mtp, silu
from archc.checkpoints.families.rotary import KINDS, parameters, rotary
from archc.checkpoints.tensors.layouts import Layout, Rule, Site, columns, depthwise, names, parts, transposed
from archc.checkpoints.tensors.names import COMMON, prediction_names


def _dense(c: Keys, kinds: dict[str, str] = KINDS, **options: Any) -> Model:
    full = gqa(c, rope=rotary(c, kinds=kinds).full(), **options)
    mixers = windowed(c, full, optional_window(c, 4096), c.size("max_window_layers", default=28))
    return model(c, mixers, [mlp(c, activation(c))] * c.depth)


def qwen2(c: Keys) -> Model:
    c.expect("use_mrope", False)
    c.expect("attention_bias", True)  # on the queries, keys and values alone
    return _dense(c, qkv_bias=True)


def qwen2_5_vl(c: Keys) -> Model:
    """Its released configs have no `text_config`. On text, multimodal RoPE is the ordinary one."""
    c.ignore("vision_config")
    c.expect("attention_bias", True)
    c.expect("head_dim", c.count("hidden_size") // c.count("num_attention_heads"))
    p = parameters(c)
    if "rope_type" in p and p.values.get("type") == "mrope":  # transformers saves both
        p.values = {key: value for key, value in p.values.items() if key != "type"}
    return _dense(c, KINDS | {"mrope": "default"}, qkv_bias=True)


def _qwen3_options(c: Keys) -> dict[str, Any]:
    c.expect("use_qk_norm", True)
    c.expect("qkv_bias", c.flag("attention_bias"))
    return {"qk_norm": True, **attention_bias(c)}


def qwen3(c: Keys) -> Model:
    return _dense(c, **_qwen3_options(c))


def qwen3_vl(c: Keys) -> Model:
    mixers = uniform(c, gqa(c, rope=rotary(c).full(), **_qwen3_options(c)), None)
    return model(c, mixers, [mlp(c, activation(c))] * c.depth)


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
    mixers = uniform(c, gqa(c, rope=rotary(c).full(), **_qwen3_options(c)), optional_window(c, 4096))
    return model(c, mixers, _routed(c, shared=False))


def qwen3_vl_moe(c: Keys) -> Model:
    c.expect("norm_topk_prob", True)
    c.expect("use_sliding_window", False)
    return qwen3_moe(c)


def mellum(c: Keys) -> Model:
    c.ignore("max_window_layers")  # `layer_types` alone says where the windows are
    ropes, options = c.section("rope_parameters"), _qwen3_options(c)
    full = gqa(c, rope=rotary(c, ropes.section("full_attention"), theta=5e5).full(), **options)
    local_rope = rotary(c, ropes.section("sliding_attention"), theta=1e4).full("local_rotary")
    local = gqa(c, "local", rope=local_rope, window=c.count_or_none("sliding_window", default=1024), **options)
    mixers = c.per_layer("layer_types", {"full_attention": full, "sliding_attention": local}) or [full] * c.depth
    c.expect("use_sliding_window", True, any(mixer.window for mixer in mixers))
    experts = moe(c, c.count("moe_intermediate_size"), activation(c), renormalize=c.flag("norm_topk_prob"))
    ffns = c.per_layer("mlp_layer_types", {"dense": mlp(c, activation(c)), "sparse": experts})
    return model(c, mixers, ffns or [experts] * c.depth)


def delta_net(c: Keys, **options: Any) -> GatedDeltaNet:
    silu(c)
    c.ignore("mamba_ssm_dtype")
    key_dim, value_dim = (c.count(f"linear_{part}_head_dim", default=128) for part in ("key", "value"))
    return GatedDeltaNet(
        label="linear",
        key_heads=c.count("linear_num_key_heads", default=16),
        value_heads=c.count("linear_num_value_heads", default=32),
        head_dim=key_dim,
        value_dim=None if value_dim == key_dim else value_dim,
        conv=c.count("linear_conv_kernel_dim", default=4),
        **options,
    )


def gated_attention(c: Keys) -> Gqa:
    c.expect("attn_output_gate", True)
    c.expect("use_sliding_window", False)
    return gqa(c, rope=rotary(c).partial(), qk_norm=True, gate="sigmoid", **attention_bias(c))


def _hybrid(c: Keys, ffns: list[FeedForward]) -> Model:
    c.expect("output_gate_type", "swish", "silu")
    linear, full = delta_net(c), gated_attention(c)
    usual: list[Mixer] = every(c, c.count("full_attention_interval", default=4), full, linear)
    mixers = c.per_layer("layer_types", {"linear_attention": linear, "full_attention": full}) or usual
    head = None if c.flag("mtp_use_dedicated_embeddings") else mtp(c, full, ffns[-1])
    return model(c, mixers, ffns, norm_offset=True, prediction_head=head)


def hybrid_moe(c: Keys) -> Model:
    return _hybrid(c, _routed(c, shared=True))


def qwen3_5_moe(c: Keys) -> Model:
    if not c.flag("norm_topk_prob"):
        c.departs("norm_topk_prob")
    return hybrid_moe(c)


def hybrid_dense(c: Keys) -> Model:
    c.ignore("mlp_only_layers")
    return _hybrid(c, [mlp(c, activation(c))] * c.depth)


def _of_head(part: int) -> Rule:
    """Each head's query is followed by its gate."""
    return Rule("q_proj.weight", parts(part, of=lambda mixer: [mixer.head_dim] * 2, groups=lambda mixer: mixer.heads))


def _of_qkvz(*taken: int) -> Rule:
    """Qwen3-Next keeps together each key head's q and k, and the v and z of the value heads that it serves."""

    def sizes(it: GatedDeltaNet) -> list[int]:
        return [it.head_dim] * 2 + [it.value_heads // it.key_heads * (it.value_dim or it.head_dim)] * 2

    return Rule("in_proj_qkvz.weight", parts(*taken, of=sizes, groups=lambda mixer: mixer.key_heads))


def _of_ba(part: int) -> Rule:
    arrange = parts(
        part, of=lambda mixer: [mixer.value_heads // mixer.key_heads] * 2, groups=lambda mixer: mixer.key_heads
    )
    return Rule("in_proj_ba.weight", arrange)


def _input_major(ours: str, stack: str, which: int, among: int) -> list[Rule]:
    """Qwen3-VL's stacked experts are [experts, inputs, outputs] as released, and may be saved the other way round.

    Only a stack that is not square tells which. Its two stacks are never both square.
    """

    def arrange(name: str, site: Site) -> Layout:
        experts, inner, width = site.block.experts, site.block.width, site.shape[1 if ours == "down" else 2]
        witness, *shape = ("gate_up_proj", width, 2 * inner) if width == inner else ("down_proj", inner, width)
        layout = transposed(partial(columns, which=which, among=among))(name, site)
        return replace(layout, only_if=(name.removesuffix(stack) + witness, (experts, *shape)))

    return [Rule(f"mlp.experts.{stack}", arrange), *COMMON[f"moe.experts.{ours}"]]


VL_NAMES = {
    "moe.experts.gate": _input_major("gate", "gate_up_proj", 0, 2),
    "moe.experts.up": _input_major("up", "gate_up_proj", 1, 2),
    "moe.experts.down": _input_major("down", "down_proj", 0, 1),
}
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
NAMES |= prediction_names(
    "mtp.layers.0.",
    {
        "embedding_norm": "/mtp.pre_fc_norm_embedding.weight",
        "hidden_norm": "/mtp.pre_fc_norm_hidden.weight",
        "join": "/mtp.fc.weight",
        "final.norm": "/mtp.norm.weight",
    },
)

QWEN2 = defaults(151936, 4096, 32, 32, 32, 32768, intermediate_size=22016)
QWEN3_MOE = defaults(151936, 2048, 24, 32, 4, 32768, intermediate_size=6144, moe_intermediate_size=768)
QWEN2_5_VL = defaults(152064, 8192, 80, 64, 8, 32768, intermediate_size=29568, rope_theta=1e6, rms_norm_eps=1e-5) | {
    "max_window_layers": 80
}
VL = QWEN2 | {"head_dim": 128, "max_position_embeddings": 128000, "rope_theta": 5e5}
ROUTED = {"norm_topk_prob": True, "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
VL_MOE = defaults(151936, 2048, 24, 16, 16, 128000, intermediate_size=5632, rope_theta=5e5, **ROUTED)
MELLUM = defaults(98304, 2304, 28, 32, 4, 131072, head_dim=128, intermediate_size=7168, **ROUTED) | {
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 896,
}
HYBRID = {"head_dim": 256, "partial_rotary_factor": 0.25, "moe_intermediate_size": 512, "norm_topk_prob": True}
NEXT = defaults(151936, 2048, 48, 16, 2, 32768, intermediate_size=5632, num_experts=512, num_experts_per_tok=10)
QWEN3_5 = defaults(248320, 4096, 32, 16, 4, 32768, intermediate_size=12288)
QWEN3_5_MOE = NEXT | defaults(248320, 2048, 40, 16, 2, 32768, num_experts=256, num_experts_per_tok=8)

FAMILIES = [
    Family(("qwen2", "mimo"), qwen2, QWEN2),  # MiMo-7B adds only prediction heads
    Family(("qwen2_5_vl_text", "qwen2_5_vl"), qwen2_5_vl, QWEN2_5_VL, wrappers=("qwen2_5_vl",)),
    Family(("qwen3",), qwen3, QWEN2 | {"head_dim": 128}),
    Family(("qwen3_moe",), qwen3_moe, QWEN3_MOE | {"num_experts": 128, "num_experts_per_tok": 8}),
    Family(("qwen3_vl_text",), qwen3_vl, VL, wrappers=("qwen3_vl",), wrapper_has_head=True),
    Family(
        ("qwen3_vl_moe_text",),
        qwen3_vl_moe,
        VL_MOE | {"tie_word_embeddings": True},
        VL_NAMES,
        ("qwen3_vl_moe",),
        wrapper_has_head=True,
    ),
    Family(("mellum",), mellum, MELLUM),
    Family(("qwen3_next",), hybrid_moe, HYBRID | NEXT, NAMES, undeclared_head=True),
    Family(("qwen3_5_text",), hybrid_dense, HYBRID | QWEN3_5, NAMES, ("qwen3_5",), wrapper_has_head=True),
    Family(("qwen3_5_moe_text",), qwen3_5_moe, HYBRID | QWEN3_5_MOE, NAMES, ("qwen3_5_moe",), wrapper_has_head=True),
]
