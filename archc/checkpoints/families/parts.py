"""Blocks from the keys that many families spell alike."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from archc.blocks import GeGlu, Gelu, Gqa, Mlp, Moe, Mtp, SquaredRelu, SwiGlu
from archc.blocks.activation import Activation
from archc.blocks.base import FeedForward, Mixer
from archc.blocks.model import Layer, Model
from archc.checkpoints.config.keys import Keys

T = TypeVar("T")

ACTIVATIONS: dict[str, Activation] = {
    "silu": SwiGlu(),
    "swish": SwiGlu(),
    "gelu_pytorch_tanh": GeGlu(),
    "gelu_new": GeGlu(),
    "gelu": GeGlu(exact=True),
}
UNGATED: dict[str, Activation] = {"relu2": SquaredRelu()}
UNGATED_GELU: dict[str, Activation] = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), Gelu()),
    "gelu": Gelu(exact=True),
}
LOCAL, GLOBAL = "sliding_attention", "full_attention"  # in `layer_types`
EXPERT_COUNT = ("num_experts", "num_local_experts", "n_routed_experts")
PREDICTION_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def context(c: Keys) -> int:
    return c.count("max_position_embeddings")


def model(c: Keys, mixers: Iterable[Mixer | None], ffns: Iterable[FeedForward | None], **options: Any) -> Model:
    return Model(
        vocab=options.pop("vocab", None) or c.count("vocab_size"),
        width=c.count("hidden_size"),
        context=options.pop("context", None) or context(c),
        norm_eps=options.pop("norm_eps", None) or c.number("rms_norm_eps", default=1e-6),
        layers=tuple(Layer(mixer, ffn) for mixer, ffn in zip(mixers, ffns, strict=True)),
        **options,
    )


def prediction_layers(c: Keys) -> int:
    """A count that the config gives, under any of its names, comes before the family's default."""
    return max(c.size(key) for key in [key for key in PREDICTION_COUNTS if key in c] or PREDICTION_COUNTS)


def mtp(c: Keys, mixer: Mixer, ffn: FeedForward, **options: Any) -> Mtp | None:
    """The prediction head, if the config declares any. Of several, this is the first."""
    return Mtp(mixer=mixer, ffn=ffn, **options) if prediction_layers(c) else None


def every(c: Keys, period: int, special: T, usual: T) -> list[T]:
    """`special` in the last of every `period` layers."""
    return [usual if (layer + 1) % period else special for layer in range(c.depth)]


def after(c: Keys, count: int, first: T, rest: T) -> list[T]:
    return [first if layer < count else rest for layer in range(c.depth)]


def dense_or_routed(c: Keys, dense: Mlp, experts: Moe, first_dense: int) -> list[FeedForward]:
    """As `mlp_layer_types` says. Without it, so many dense layers come first."""
    usual: list[FeedForward] = after(c, first_dense, dense, experts)
    return c.per_layer("mlp_layer_types", {"dense": dense, "sparse": experts}) or usual


def one_dense_layer(c: Keys) -> None:
    """For families in which transformers ignores `first_k_dense_replace`, and makes only the first layer dense."""
    if "mlp_layer_types" not in c:
        c.expect("first_k_dense_replace", 1)
    c.ignore("first_k_dense_replace")


def head_dim(c: Keys) -> int:
    return c.count_or_none("head_dim") or c.count("hidden_size") // c.count("num_attention_heads")


def gqa(c: Keys, label: str = "global", **options: Any) -> Gqa:
    heads = c.count("num_attention_heads")
    shape: dict[str, Any] = {
        "heads": heads,
        "kv_heads": c.count_or_none("num_key_value_heads") or heads,
        "head_dim": head_dim(c),
    }
    return Gqa(label=label, **(shape | options))


def attention_bias(c: Keys) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), c.flag("attention_bias"))


def activation(c: Keys) -> Activation:
    return c.choice("hidden_act", ACTIVATIONS, "silu")


def silu(c: Keys) -> Activation:
    """For families whose recurrent mixers take `hidden_act` too."""
    c.expect("hidden_act", "silu", "swish")
    return SwiGlu()


def mlp(c: Keys, activation: Activation, key: str = "intermediate_size", **options: Any) -> Mlp:
    return Mlp(label="dense", width=c.count(key), activation=activation, **options)


def moe(c: Keys, width: int, activation: Activation, *, shared_width: int = 0, **options: Any) -> Moe:
    count, remainder = divmod(shared_width, width)
    shared: dict[str, Any] = {"shared_width": shared_width} if remainder else {"shared": count}
    return Moe(
        label="experts",
        experts=c.count(*EXPERT_COUNT),
        active=c.count("num_experts_per_tok"),
        width=width,
        activation=activation,
        **(shared | options),
    )


def activated(experts: Moe, routed: Activation, shared: Activation) -> Moe:
    """The same experts with these activations."""
    differs = shared != routed and (experts.shared or experts.shared_width)
    return replace(experts, activation=routed, shared_activation=shared if differs else None)


def whole_groups(c: Keys, budget: str, group: str) -> dict[str, Any]:
    """The options of an indexer that keeps a budget of tokens, in whole groups."""
    top, remainder = divmod(c.count(budget), pool := c.count(group))
    if remainder:
        raise c.error(budget, f"must be a multiple of `{group}` ({pool})")
    return {"top": top, "pool": pool}


def expert_groups(c: Keys) -> dict[str, Any]:
    groups, top = c.count_or_none("n_group") or 1, c.count_or_none("topk_group") or 1
    return {} if top == groups else {"groups": groups, "top_groups": top}


def grouped_routing(c: Keys) -> dict[str, Any]:
    """DeepSeek-V3's router: biased sigmoid scores, chosen within the best groups."""
    c.choice("scoring_func", {"sigmoid": None}, "sigmoid")
    c.expect("topk_method", "noaux_tc")
    return {
        "score": "sigmoid",
        "router_bias": True,
        "renormalize": c.flag("norm_topk_prob", default=True),
        "scale": c.number_or_none("routed_scaling_factor") or 1.0,
        **expert_groups(c),
    }
