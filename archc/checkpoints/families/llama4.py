"""Llama 4 Scout and Maverick."""

from dataclasses import replace
from functools import partial

from archc.blocks import Gqa, Temperature
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import activation, attention_bias, every, gqa, mlp, model, moe
from archc.checkpoints.families.rotary import rotary
from archc.checkpoints.tensors.layouts import Rule, columns, each_expert, names, transposed
from archc.checkpoints.tensors.names import feed_forward


def _attention(c: Keys) -> list[Gqa]:
    rope, normed = rotary(c).full(pairs="adjacent"), c.flag("use_qk_norm", default=True)
    if normed and rope.scaling and rope.scaling.table_gain() != 1:
        raise c.error("use_qk_norm", "cannot be combined with a rotary scaling that changes amplitudes")
    rotated = gqa(c, "local", rope=rope, qk_norm=normed, qk_norm_weights=not normed, **attention_bias(c))
    temperature = Temperature(every=c.count("floor_scale", default=8192), gain=c.amount("attn_scale", default=0.1))
    tuned = c.choice("attn_temperature_tuning", {False: False, True: True, 4: True}, True)  # early configs have 4
    plain = gqa(c, temperature=temperature if tuned and temperature.gain else None, **attention_bias(c))

    interval = c.count("no_rope_layer_interval", default=4)
    c.expect("nope_layer_interval", interval)  # Meta's spelling, which transformers ignores
    usual = every(c, interval, plain, rotated)
    layers = c.per_layer("no_rope_layers", {0: plain, 1: rotated}) or usual  # despite its name, 1 means RoPE is on
    chunk = c.count_or_none("attention_chunk_size", default=8192)
    chunks = c.per_layer("layer_types", {"full_attention": None, "chunked_attention": chunk})
    chunks = chunks or [chunk if layer.rope else None for layer in layers]
    return [replace(layer, chunk=chunk) for layer, chunk in zip(layers, chunks, strict=True)]


def llama4(c: Keys) -> Model:
    c.ignore("for_llm_compressor")  # says how experts are stored
    width, dense = c.count("intermediate_size"), mlp(c, activation(c), "intermediate_size_mlp")
    routing = {"score": "sigmoid", "renormalize": False, "weigh_input": True}
    experts = moe(c, width, activation(c), shared_width=width, **routing)
    ffns = every(c, c.count("interleave_moe_layer_step", default=1), experts, dense)
    if (routed := c.indices("moe_layers")) is not None:
        ffns = [experts if layer in routed else dense for layer in range(c.depth)]
    return model(c, _attention(c), ffns)


def _expert(name: str, stack: str, which: int, among: int) -> list[Rule]:
    """Stacked experts are [experts, inputs, outputs]."""
    stacked = Rule(stack, transposed(partial(columns, which=which, among=among)))
    return [stacked, Rule(f"#.{name}.weight", each_expert)]


NAMES = feed_forward("feed_forward.") | names(
    "moe.experts.",
    "feed_forward.experts.",
    {
        "gate": _expert("gate_proj", "gate_up_proj", 0, 2),
        "up": _expert("up_proj", "gate_up_proj", 1, 2),
        "down": _expert("down_proj", "down_proj", 0, 1),
    },
)
DEFAULTS = defaults(202048, 5120, 48, 40, 8, 131072, head_dim=128, rms_norm_eps=1e-5, rope_theta=5e5) | {
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "num_experts": 16,
    "num_experts_per_tok": 1,
}

FAMILIES = [Family(("llama4_text",), llama4, DEFAULTS, NAMES, wrappers=("llama4",))]
