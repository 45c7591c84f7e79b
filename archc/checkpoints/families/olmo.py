"""OLMo 2, OLMo 3 and OLMo Hybrid. Their attention layers norm each sublayer's result, and not its input."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from archc.blocks import GatedDeltaNet, Gqa, Rope
from archc.blocks.base import Mixer
from archc.blocks.model import Model
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import activation, attention_bias, every, gqa, mlp, model, silu
from archc.checkpoints.families.rotary import local_and_global, parameters, rotary
from archc.checkpoints.tensors.layouts import Arrange, Layout, Rule, Site, depthwise, names, verbatim

LOCAL, GLOBAL = "sliding_attention", "full_attention"
THETA = 500000.0  # OLMo 3's default


def _attention(c: Keys, rope: Rope | None) -> Gqa:
    return gqa(c, rope=rope, qk_norm=True, qk_norm_across_heads=True, norm_after=True, **attention_bias(c))


def _model(c: Keys, mixers: Sequence[Mixer]) -> Model:
    """A feed-forward block has its norm where its layer's mixer does."""
    after = mlp(c, activation(c), norm_after=True)
    before = replace(after, label="dense_pre_norm", norm_after=False)
    return model(c, mixers, [after if mixer.norm_after else before for mixer in mixers])


def olmo2(c: Keys) -> Model:
    return _model(c, [_attention(c, rotary(c).full())] * c.depth)


def olmo3(c: Keys) -> Model:
    windowed, unwindowed = local_and_global(c)
    theta = c.number("rope_theta", default=THETA)
    if theta != THETA and "rope_theta" not in windowed:
        c.note(f"as in transformers, `rope_theta` reaches only the full layers; the windowed ones use {THETA:,.0f}")
    full = _attention(c, rotary(c, unwindowed, theta=theta).full("global_rotary"))
    local_rope = rotary(c, windowed, theta=THETA).full("local_rotary")
    local = replace(full, label="local", rope=local_rope, window=c.count("sliding_window", default=4096))
    return _model(c, c.per_layer("layer_types", {LOCAL: local, GLOBAL: full}) or every(c, 4, full, local))


def _delta_net(c: Keys) -> GatedDeltaNet:
    c.ignore("linear_a_log_m*", "linear_dt_*")  # for initialising
    silu(c)
    heads = c.count("num_attention_heads")
    key_heads = c.count_or_none("linear_num_key_heads") or heads
    head_dim = c.count_or_none("linear_key_head_dim") or int(0.75 * c.count("hidden_size") / key_heads)
    return GatedDeltaNet(
        label="linear",
        key_heads=key_heads,
        value_heads=c.count_or_none("linear_num_value_heads") or heads,
        head_dim=head_dim,
        value_dim=c.count_or_none("linear_value_head_dim") or 2 * head_dim,
        conv=c.count("linear_conv_kernel_dim", default=4),
        beta_scale=2.0 if c.flag("linear_allow_neg_eigval", default=True) else 1.0,
        norm_eps=1e-5,
    )


def hybrid(c: Keys) -> Model:
    section = parameters(c)
    if section.lookup("rope_theta", default=c.lookup("rope_theta", default=10000.0)[1])[1] is None:
        section.ignore("*")  # a null theta turns rotation off
        full = _attention(c, None)
    else:
        full = _attention(c, rotary(c).full())
    linear = _delta_net(c)
    usual: list[Mixer] = every(c, min(4, c.depth), full, linear)
    return _model(c, c.per_layer("layer_types", {"linear_attention": linear, GLOBAL: full}) or usual)


def _true_widths(it: GatedDeltaNet) -> list[int]:
    return [it.key_heads * it.head_dim] * 2 + [it.value_heads * (it.value_dim or it.head_dim)]


def _thirds(it: GatedDeltaNet) -> list[int]:
    """transformers saves its one convolution in three equal pieces, whatever the widths of q, k and v."""
    total = sum(_true_widths(it))
    third = -(-total // 3)
    return [third, third, total - 2 * third]


def _joined(widths: Callable[[GatedDeltaNet], list[int]]) -> Arrange:
    """A tensor for each of q, k and v, whose letter takes the place of `#`."""

    def arrange(name: str, site: Site) -> Layout:
        pieces = zip("qkv", widths(site.block), strict=True)
        layouts = (
            verbatim(name.replace("#", letter), replace(site, shape=(rows, *site.shape[1:]))) for letter, rows in pieces
        )
        runs = tuple(layout.runs[0] for layout in layouts)
        return Layout(runs, only_if=(runs[0].tensor, runs[0].shape) if widths is _thirds else None)

    return arrange


NAMES = {
    **names(
        "",
        "",
        {
            "mixer.pre_norm": "{attention_layer_norm,input_layernorm}.weight",
            "mixer.post_norm": "{post_attention_layernorm,feedforward_layer_norm}.weight",
            "ffn.pre_norm": "{feedforward_layer_norm,post_attention_layernorm}.weight",
            "ffn.post_norm": "post_feedforward_layernorm.weight",
        },
    ),
    **names(
        "gdn.",
        "linear_attn.",
        {
            "qkv": Rule("#_proj.weight", _joined(_true_widths)),
            "conv": [
                Rule("#_conv1d.weight", depthwise(_joined(_thirds))),
                Rule("#_conv1d.weight", depthwise(_joined(_true_widths))),
                Rule("conv1d.weight", depthwise()),
            ],
            "beta": "b_proj.weight",
            "step": "a_proj.weight",
            "step_bias": "dt_bias",
            "a_log": "A_log",
            "gate": "g_proj.weight",
            "norm": "o_norm.weight",
            "out": "o_proj.weight",
        },
    ),
}
OLMO = defaults(50304, 4096, 32, 32, None, 2048, intermediate_size=11008, rms_norm_eps=1e-5)
HYBRID = defaults(100352, 3840, 32, 30, None, 65536, intermediate_size=11008)

FAMILIES = [
    Family(("olmo2",), olmo2, OLMO, NAMES),
    Family(("olmo3",), olmo3, OLMO, NAMES),
    Family(("olmo_hybrid",), hybrid, HYBRID, NAMES),
]
