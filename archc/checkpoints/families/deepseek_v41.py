"""DeepSeek-V4.1: V4's layers with shared entries, selections among candidates, lagged streams and Engram."""

from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from archc.blocks import Compressed, Ngrams, Reuse
from archc.blocks.model import Model
from archc.blocks.ngrams import MOST_ROWS
from archc.bundle.manifest import TOKENIZER
from archc.checkpoints.config.keys import Keys
from archc.checkpoints.families import deepseek_v4
from archc.checkpoints.families.family import Family, defaults
from archc.checkpoints.families.parts import model
from archc.checkpoints.tensors.layouts import Layout, Rule, Run, Site, derived, names
from archc.checkpoints.text.classes import token_classes
from archc.errors import ArchcError
from archc.plugins.ngrams import DIGIT_BITS, DIGITS
from archc.runtime.text.tokenizer import open_tokenizer

RATES, SOURCES, INDEXERS = "compress_ratios", "kv_source_layer_ids", "index_source_layer_ids"
CANDIDATE_SOURCE = "candidate_source_layer_id"
SEED_STEP = 10007  # times a layer's number, it seeds the multipliers of that layer's hashes


def _layers(c: Keys, key: str) -> list[int]:
    layers = c.indices(key) or []
    if layers != sorted(set(layers)) or any(layer >= c.depth for layer in layers):
        raise c.error(key, f"must list layers from 0 to {c.depth - 1} in ascending order")
    return layers


def _candidates(c: Keys, top: int) -> tuple[int, dict[str, int]]:
    """The layer that keeps candidates, which is past the last one if none does, and its options."""
    if c.lookup(CANDIDATE_SOURCE)[1] in (None, -1):
        c.ignore("candidate_*")
        return c.depth, {}
    blocks, size = c.count("candidate_topk_blocks"), c.count("candidate_block_size")
    if (blocks - 1) * size + 1 < top:  # the newest block may hold one entry
        raise c.error("candidate_topk_blocks", "can leave fewer entries than `index_topk`, where runtimes disagree")
    if (source := c.size(CANDIDATE_SOURCE)) not in _layers(c, INDEXERS):
        raise c.error(CANDIDATE_SOURCE, f"must be one of `{INDEXERS}`")
    return source, {"candidates": blocks, "candidate_block": size}


def _mixers(c: Keys) -> list[Compressed]:
    local, compressing, index = deepseek_v4.usual_mixers(c)
    local = replace(local, head_norm=False)
    compressing = replace(compressing, head_norm=False, position_bias=False, index_keys="entries", index=index)
    rates, sources, indexers = c.indices(RATES) or [], _layers(c, SOURCES), _layers(c, INDEXERS)
    if len(rates) < c.depth:  # any further entries are the draft layers'
        raise c.error(RATES, f"has fewer entries than the {c.depth} layers")
    if not set(sources) <= set(indexers):
        raise c.error(INDEXERS, f"must list every layer of `{SOURCES}`")
    if not all(rates[layer] for layer in indexers):
        raise c.error(INDEXERS, f"lists a layer whose entry in `{RATES}` is 0")
    nominating, candidates = _candidates(c, index.top)
    mixers, source_rate = [], None
    for layer, rate in enumerate(rates[: c.depth]):
        source_rate = rate if layer in sources else source_rate
        if rate not in (0, source_rate):
            raise c.error(RATES, f"gives layer {layer} the rate {rate}, which the latest of `{SOURCES}` does not have")
        if layer > nominating and layer in indexers and rate != rates[nominating]:
            raise c.error(RATES, f"gives layer {layer} another rate than the layer that keeps its candidates")
        mixer = replace(compressing, rate=rate, shared_kv=layer not in sources)
        if layer not in indexers:
            mixer = replace(mixer, label="reusing", index=Reuse()) if rate else local
        elif layer == nominating:
            mixer = replace(mixer, label="nominating", **candidates)  # type: ignore[arg-type]
        else:
            mixer = replace(mixer, label="source" if layer in sources else "indexing", confined=layer > nominating)
        mixers.append(mixer)
    return mixers


def _with_engram(c: Keys, mixers: list[Compressed]) -> list[Compressed]:
    if not (layers := _layers(c, "engram_layer_ids")):
        c.ignore("engram_*")
        return mixers
    ngrams = Ngrams(
        label="engram",
        order=c.count("engram_max_ngram_size"),
        heads=c.count("engram_n_heads"),
        head_dim=c.count("engram_head_dim"),
        buckets=c.count("engram_vocab_size", most=MOST_ROWS),
        classes=c.count("engram_compressed_vocab_size"),
        pad=c.size("engram_pad_token_id", "engram_pad_id", default=2),
        conv=None,
    )
    rows = []
    for layer in layers:
        mixers[layer] = replace(mixers[layer], label="recalling", lookup=ngrams)
        if ngrams.problems():  # which are reported with the model's
            c.ignore("engram_num_embeddings")
            return mixers
        rows.append(sum(sizes := ngrams.sizes()))
        ngrams = replace(ngrams, buckets=sizes[-1] + 1)  # no two tables share a prime
    c.expect("engram_num_embeddings", rows, None)
    return mixers


def deepseek_v41(c: Keys) -> Model:
    c.ignore("dspark_*")  # the draft layers
    *ffns, _ = deepseek_v4.feed_forwards(c)
    return model(c, _with_engram(c, _mixers(c)), ffns, residual=replace(deepseek_v4.hyper_connections(c), lagged=True))


def _classes(folder: Path, site: Site) -> np.ndarray:
    """Ids past the tokenizer's last, which only pad the vocabulary, have the class of the padding token."""
    if not (path := folder / TOKENIZER).is_file():
        raise ArchcError(f"{path} is missing, and the model needs it: Engram hashes classes of tokens that it defines")
    classes, ngrams, vocab = token_classes(open_tokenizer(path)), site.block.lookup, site.shape[0]
    if (count := len(set(classes))) != ngrams.classes or not ngrams.pad < len(classes) <= vocab:
        raise ArchcError(
            f"{path} is not this model's: it has {len(classes):,} tokens in {count:,} classes, "
            f"and the model has {vocab:,} in {ngrams.classes:,}"
        )
    return np.pad(classes, (0, vocab - len(classes)), constant_values=classes[ngrams.pad])


def _multipliers(_: Path, site: Site) -> np.ndarray:
    """Odd numbers whose product with any class stays below 2^63, as digits."""
    ngrams = site.block.lookup
    draws = np.random.default_rng(SEED_STEP * site.layer).integers(
        (2**63 - 1) // (2 * ngrams.classes), size=ngrams.order
    )
    return (((2 * draws + 1)[:, None] >> DIGIT_BITS * np.arange(DIGITS)) % 2**DIGIT_BITS).astype(np.int32)


def _keys(name: str, site: Site) -> Layout:
    """The first rows of a projection to a key for each stream and then one value."""
    rows, inputs = site.shape
    return Layout((Run(name, (rows + site.width, inputs), 0, rows),))


def _value(name: str, site: Site) -> Layout:
    width, inputs = site.shape
    return Layout((Run(name, ((site.streams + 1) * width, inputs), site.streams * width, width),))


def _each_stream(name: str, site: Site) -> Layout:
    """A vector that is stored with a row for each stream."""
    return Layout((Run(name, (site.streams, site.width), 0, prod(site.shape), flat=True),))


NAMES = {
    **deepseek_v4.NAMES,
    **names("compressed.index.", "attn.indexer.", {"k": "wk.weight", "k_norm": "k_norm.weight"}),
    **names(
        "mixer.lookup.",
        "engram.",
        {
            "classes": Rule("classes", derived(_classes)),
            "multipliers": Rule("multipliers", derived(_multipliers)),
            "table": "embed.weight",
            "k": Rule("wkv.weight", _keys),
            "v": Rule("wkv.weight", _value),
            "q_norm": Rule("q_weight", _each_stream),
            "k_norm": Rule("k_weight", _each_stream),
        },
    ),
}
EXPERTS = {"num_experts": 384, "num_experts_per_tok": 6, "moe_intermediate_size": 2304, "num_hash_layers": 0}
DEFAULTS = defaults(129280, 5120, 40, 64, 1, 1048576, q_lora_rank=1280, index_n_heads=32, rms_norm_eps=1e-20) | EXPERTS

FAMILIES = [Family(("deepseek_v41_text", "deepseek_v41"), deepseek_v41, DEFAULTS, NAMES, ("deepseek_v41",))]
