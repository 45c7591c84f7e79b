"""MiMo-V2-Flash.

Its released config spells the layers' pattern and the windowed layers' settings in keys that transformers ignores,
because its defaults are their released values. They are followed here.
"""

from dataclasses import replace
from typing import TypeVar

from archc.blocks import Gqa, Rope
from archc.blocks.base import FeedForward
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import activation, after, gqa, grouped_routing, mlp, model, moe
from archc.checkpoints.families.rotary import FRACTION, rotary
from archc.checkpoints.tensors.layouts import names

T = TypeVar("T")

LOCAL, GLOBAL = "sliding_attention", "full_attention"
THETAS = {GLOBAL: ("rope_theta", 5e6), LOCAL: ("swa_rope_theta", 1e4)}
ROTATED = 0.334  # of each head


def _settled(c: Keys, released_key: str, released: T | None, saved_key: str, saved: T | None, usual: T) -> T:
    """A setting that the released config, or one that transformers saved, may give under its own key."""
    if released is not None and saved is not None and released != saved:
        raise c.error(released_key, f"disagrees with `{saved_key}`")
    if saved is None and released not in (None, usual):
        c.departs(released_key)
    return next(value for value in (saved, released, usual) if value is not None)


def _number(c: Keys, released_key: str, section: Keys, saved_key: str, usual: float) -> float:
    released, saved = (
        keys.number(key) if key in keys.values else None for keys, key in ((c, released_key), (section, saved_key))
    )
    return _settled(c, released_key, released, section.prefix + saved_key, saved, usual)


def _layers(c: Keys, released_key: str, saved_key: str, kinds: dict[str, T], usual: list[T]) -> list[T]:
    """The released list numbers the `kinds` from 0."""
    released = c.per_layer(released_key, dict(enumerate(kinds.values())))
    return _settled(c, released_key, released, saved_key, c.per_layer(saved_key, kinds), usual)


def _rope(c: Keys, kind: str, label: str) -> Rope:
    section, (key, theta) = c.section("rope_parameters").section(kind), THETAS[kind]
    theta, fraction = _number(c, key, section, "rope_theta", theta), _number(c, FRACTION, section, FRACTION, ROTATED)
    if FRACTION not in section:
        section.expect("rope_type", "default")  # transformers' scalings would then rotate whole heads
    return replace(replace(rotary(c, section, theta=theta), fraction=fraction).partial(), label=label)


def _window(c: Keys) -> int:
    """`sliding_window_size` counts the earlier tokens only."""
    c.ignore("attention_chunk_size")  # the same number, for a server's cache
    if not (earlier := c.count_or_none("sliding_window_size")):
        return c.count("sliding_window", default=129)
    c.expect("sliding_window", earlier, earlier + 1)
    return earlier + 1


def _mixers(c: Keys) -> list[Gqa]:
    c.expect("rope_scaling", None)
    c.expect("add_full_attention_sink_bias", False)
    c.expect("add_swa_attention_sink_bias", True)
    full = gqa(
        c,
        value_dim=c.count("v_head_dim", default=128),
        rope=_rope(c, GLOBAL, "global_rotary"),
        qkv_bias=c.flag("attention_bias"),
        branch_gain=c.number_or_none("attention_value_scale") or 1.0,  # the result is linear in the values
    )
    rope = _rope(c, LOCAL, "local_rotary")
    local = replace(full, label="local", kv_heads=2 * full.kv_heads, window=_window(c), sinks=True, rope=rope)
    c.expect("swa_num_attention_heads", local.heads)
    c.expect("swa_num_key_value_heads", local.kv_heads)
    c.expect("swa_head_dim", local.head_dim)
    c.expect("swa_v_head_dim", local.value_dim)
    usual = [local if layer and (layer + 1) % 6 else full for layer in range(c.depth)]
    return _layers(c, "hybrid_layer_pattern", "layer_types", {GLOBAL: full, LOCAL: local}, usual)


def mimo(c: Keys) -> Model:
    c.expect("n_shared_experts", None, 0)
    dense, experts = (
        mlp(c, activation(c)),
        moe(c, c.count("moe_intermediate_size"), activation(c), **grouped_routing(c)),
    )
    kinds: dict[str, FeedForward] = {"dense": dense, "sparse": experts}
    usual: list[FeedForward] = after(c, 1, dense, experts)
    ffns = _layers(c, "moe_layer_freq", "mlp_layer_types", kinds, usual)
    return model(c, _mixers(c), ffns, norm_eps=_number(c, "layernorm_epsilon", c, "rms_norm_eps", 1e-5))


NAMES = names("attention.", "self_attn.", {"sinks": "{attention_sink_bias,sinks}"})
DEFAULTS = defaults(152576, 4096, 48, 64, 4, 131072, head_dim=192, intermediate_size=16384) | {
    "attention_value_scale": 0.707,
    "moe_intermediate_size": 2048,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}

FAMILIES = [Family(("mimo_v2_flash",), mimo, DEFAULTS, NAMES)]
