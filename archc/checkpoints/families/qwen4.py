"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's layers, with indexed attention, gated streams and hashed n-grams."""

from dataclasses import replace

from archc.blocks import GatedStreams, Gqa, Ngrams, Qsa
from archc.blocks.base import FeedForward, Mixer
from archc.blocks.model import Model
from archc.blocks.ngrams import MOST_ROWS
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families import qwen
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import every, mlp, model, moe, silu, whole_groups
from archc.checkpoints.families.rotary import rotary
from archc.checkpoints.tensors.layouts import Names, Rule, depthwise, digits, names, parts, sharded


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


def _stop_token(c: Keys) -> int:
    key, given = c.lookup("eos_token_id")
    if not (listed := c.indices(key) if isinstance(given, list) else given is not None and [c.size(key)]):
        raise c.error(key, "must be given, since n-grams start afresh after it")
    return listed[0]


def _ngrams(c: Keys) -> Ngrams:
    """The first of the model's tables."""
    order, heads = c.count("ngram_size", default=3), c.count("heads_per_ngram", default=8)
    width = c.count_or_none("ple_embed_dim") or c.count("hidden_size")
    if order < 2 or width % ((order - 1) * heads):
        raise c.error(
            "ple_embed_dim", "must divide among `heads_per_ngram` heads for each length from 2 to `ngram_size`"
        )
    return Ngrams(
        label="phrases",
        order=order,
        heads=heads,
        head_dim=width // ((order - 1) * heads),
        buckets=c.count("ngram_vocab_size_base", default=20_000_000, most=MOST_ROWS),
        multiple=c.count("make_ngram_vocab_size_divisible_by", default=128),
        stop=_stop_token(c),
        conv=c.count("ple_conv_kernel_size", default=4),
    )


def _with_ngrams(c: Keys, mixers: list[Mixer]) -> list[Mixer]:
    """The checkpoint holds the multipliers that `seed` gave, and shows how many shards a table has."""
    c.ignore("seed", "split_ngram_parts", "number_of_conv_states")
    if not (layers := sorted(set(c.indices("ple_layer_ids") or ()))):
        c.ignore("ple_*", "*ngram*")
        return mixers
    if layers[0] < 1 or layers[-1] > c.depth:
        raise c.error("ple_layer_ids", f"must list layers from 1 to {c.depth}")
    ngrams = _ngrams(c)
    for layer in layers:
        mixers[layer - 1] = replace(mixers[layer - 1], label="recalling", lookup=ngrams)
        if not ngrams.problems():  # which are reported with the model's
            ngrams = replace(ngrams, buckets=ngrams.sizes()[-1] + 1)  # no two tables share a prime
    return mixers


def _model(c: Keys, mixers: list[Mixer], ffn: FeedForward) -> Model:
    c.ignore("mtp")
    residual = GatedStreams(streams=c.count("hc_count", default=4), rank=c.count("hc_lowrank", default=320))
    return model(c, mixers, [ffn] * c.depth, residual=residual, norm_offset=True)


def dense(c: Keys) -> Model:
    return _model(c, _mixers(c), mlp(c, silu(c)))


def routed(c: Keys) -> Model:
    shared, renormalize = (
        c.count("shared_expert_intermediate_size", default=512),
        c.flag("norm_topk_prob", default=True),
    )
    experts = moe(
        c, c.count("moe_intermediate_size"), silu(c), shared_width=shared, shared_gate=True, renormalize=renormalize
    )
    return _model(c, _with_ngrams(c, _mixers(c)), experts)


def _gated(ours: str, theirs: str) -> Names:
    tensors = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    tensors["write"] = "block_inject_weight"
    return names(f"{ours}.gated.", f"{theirs}.", {key: f"{tensor}.weight" for key, tensor in tensors.items()})


def _of_qk(part: int) -> Rule:
    arrange = parts(part, of=lambda mixer: [mixer.index.heads * mixer.index.head_dim, mixer.index.head_dim])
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
    **names(
        "mixer.lookup.",
        "ple.",
        {
            "table": [
                Rule("ple_embedding.ngram_embedding.shard_#.weight", sharded),
                Rule("ple_embedding.ngram_embedding.weight"),
            ],
            "multipliers": Rule("ple_embedding.layer_multipliers", digits),
            "k": "key_proj.weight",
            "v": "value_proj.weight",
            "k_norm": "norm_key.weight",
            "q_norm": "norm_query.weight",
            "conv_norm": "norm_conv.weight",
            "conv": Rule("conv1d.weight", depthwise()),
        },
    ),
}

COMMON = defaults(248320, 2048, 40, 16, 2, 32768, head_dim=256)
INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
DENSE = COMMON | INDEXER | {"indexer_n_heads": 16, "intermediate_size": 12288}
ROUTED = COMMON | {"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512}
MOE = ROUTED | INDEXER | {"indexer_n_heads": 4}

FAMILIES = [
    Family(("qwen4_text",), dense, DENSE, NAMES, ("qwen4",), wrapper_has_head=True),
    Family(("qwen4_moe_text",), routed, MOE, NAMES, ("qwen4_moe",), wrapper_has_head=True),
    Family(("qwen4_exp_text",), routed, ROUTED, NAMES, ("qwen4_exp",), wrapper_has_head=True),
]
