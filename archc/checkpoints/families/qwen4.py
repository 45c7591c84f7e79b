"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's layers, with indexed attention, gated streams and hashed n-grams."""

from dataclasses import replace

from archc.blocks import GatedStreams, Gqa, Qsa
from archc.blocks.base import FeedForward, Mixer
from archc.blocks.model import Model
from archc.checkpoints.families import qwen
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import every, mlp, model, silu, whole_groups
from archc.checkpoints.families.rotary import rotary
from archc.checkpoints.keys import Keys
from archc.checkpoints.layouts import Names, Rule, names, parts


def _indexed(c: Keys) -> Gqa:
    """The indexer rotates as many channels as attention does."""
    c.expect("indexer_kv_heads", 1)
    attention, width = qwen.gated_attention(c), c.count("indexer_head_dim")
    assert attention.rope
    rope = rotary(c).channels(attention.rope.layout(attention.head_dim)[1], width, "index_rotary")
    groups = whole_groups(c, "indexer_budget", "indexer_compress_ratio")
    index = Qsa(label="indexer", heads=c.count("indexer_n_heads"), head_dim=width, rope=rope, **groups)
    return replace(attention, label="sparse", index=index)


def _mixers(c: Keys) -> list[Mixer]:
    gate = c.choice("output_gate_type", {"sigmoid": "sigmoid", "silu": "silu", None: "silu"})
    linear, sparse = qwen.delta_net(c, gate=gate), _indexed(c)
    usual: list[Mixer] = every(c, c.count("full_attention_interval", default=4), sparse, linear)
    kinds = {"linear_attention": linear, "indexed_attention": sparse, "full_attention": sparse}
    return c.per_layer("layer_types", kinds) or usual


def _model(c: Keys, mixers: list[Mixer], ffn: FeedForward) -> Model:
    c.ignore("mtp")
    residual = GatedStreams(streams=c.count("hc_count", default=4), rank=c.count("hc_lowrank", default=320))
    return model(c, mixers, [ffn] * c.depth, residual=residual, norm_offset=True)


def dense(c: Keys) -> Model:
    return _model(c, _mixers(c), mlp(c, silu(c)))


def _gated(ours: str, theirs: str) -> Names:
    tensors = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    tensors["write"] = "block_inject_weight"
    return names(f"{ours}.gated.", f"{theirs}.", {key: f"{tensor}.weight" for key, tensor in tensors.items()})


def _of_qk(part: int) -> Rule:
    arrange = parts(part, of=lambda it: [it.index.heads * it.index.head_dim, it.index.head_dim])
    return Rule("index_qk_proj.weight", arrange)


NAMES = {
    **qwen.NAMES,
    **_gated("mixer", "attn_hyper_connection"),
    **_gated("ffn", "mlp_hyper_connection"),
    **_gated("final", "hyper_connection_mixer"),
    **names(
        "attention.index.",
        "self_attn.indexer.",
        {"q": _of_qk(0), "k": _of_qk(1), "q_norm": "q_layernorm.weight", "k_norm": "k_layernorm.weight"},
    ),
}

COMMON = defaults(248320, 2048, 40, 16, 2, 32768, head_dim=256)
INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
DENSE = COMMON | INDEXER | {"indexer_n_heads": 16, "intermediate_size": 12288}

FAMILIES = [
    Family(("qwen4_text",), dense, DENSE, NAMES, ("qwen4",), wrapper_has_head=True),
]
