"""Stored tensors that the model computes for itself or never reads. Those that could disagree are checked."""

from dataclasses import replace
from itertools import accumulate
from math import isqrt, prod

import torch
from torch import Tensor

from archc.blocks import Lightning, Mla, Ngrams
from archc.blocks.mixers.attention import Attention
from archc.blocks.model import MOST_LAYERS, Model
from archc.checkpoints.config.importer import ASSISTANT, PREDICTION_HEADS
from archc.checkpoints.quantized.agreement import remarks, shifted_zero_points
from archc.checkpoints.quantized.coded import Coded
from archc.checkpoints.tensors.inventory import Inventory, bare

ROUNDING = 2**-7, 1e-6  # the relative and absolute error of a table that has been stored in 16 bits
TOWERS = {
    "the vision tower": (
        r"(vision(_\w+)?|visual|embed_vision|aligner|\w+_projector|patch_merge\w+|\w+_projector_norm)\."
        r"|image_(start|end|newline)$|.*\.gate\.bias_vl$"
    ),
    "the audio tower": r"(audio|audio_tower|embed_audio)\.",
}
UNUSED_SCALES = {
    "unused activation scales": r".*[._](input_(global_)?scale(_ub)?|input_zero_point|activation_scale)$",
    "unused cache scales": r".*\.((q|k|v|kv|prob)_(scale|zero_point)|[kv]_proj\.output_scale)$",
}


def account_for_the_rest(inventory: Inventory, model: Model, prediction_layers: range) -> None:
    """Call once every weight is claimed."""
    for tower, pattern in TOWERS.items():
        inventory.skip(pattern, tower)
    inventory.skip(rf"{ASSISTANT}\.masked_embedding\.", "the assistant's clusters of tokens")
    heads = "|".join(
        [
            "mtp",
            "mtp_layers",
            "mtp_dspark",
            ASSISTANT,
            *(rf"layers\.{layer}" for layer in prediction_layers[:MOST_LAYERS]),
        ]
    )
    inventory.skip(rf"({heads})\.", "the rest of the prediction heads" if model.prediction_head else PREDICTION_HEADS)
    inventory.skip(r"h\.\d+\.attn\.(masked_)?bias$", "the stored causal masks")
    _account_for_quantization(inventory)
    for index, layer in enumerate(model.layers):
        scope, mixer = f"layers.{index}.self_attn.", layer.mixer
        if isinstance(mixer, Lightning):
            _check_decays(inventory, scope, torch.tensor(mixer.slopes(index, len(model.layers))))
        if mixer and isinstance(mixer.lookup, Ngrams):
            _check_ngram_rows(inventory, f"layers.{index}.ple.ple_embedding.ngram_heads_", mixer.lookup.sizes())
        if isinstance(mixer, Attention | Mla):
            for name in (f"{scope}rotary_emb.inv_freq", "rotary_emb.inv_freq"):
                _check_frequencies(inventory, name, mixer)
        if isinstance(mixer, Attention) and mixer.shared_kv:
            inventory.skip(rf"{scope}[kv]_(proj|norm)\.", "the keys and values of layers that share another's")


def _account_for_quantization(inventory: Inventory) -> None:
    coded = {name: stored for name, stored in inventory.claimed.items() if isinstance(stored, Coded)}
    if problem := shifted_zero_points(list(coded.values())):
        inventory.report(problem)
    inventory.notes += remarks(coded, inventory.quantization, set(map(bare, inventory.quantization.excluded)))
    if coded or inventory.quantization.cache:
        for reason, pattern in UNUSED_SCALES.items():
            inventory.skip(pattern, reason)
    for bias in (name.removesuffix("weight") + "bias" for name in coded):  # AutoGPTQ gave every projection one
        unused = bias in inventory and bias not in inventory.claimed
        if unused and (stored := inventory.claim(bias, None)) and (not prod(stored.shape) or stored.flat().any()):
            inventory.report(f"`{stored.entry.name}` is not part of the model, and is not all zeros")


def _agrees(stored: Tensor, expected: Tensor) -> bool:
    return stored.numel() == expected.numel() and torch.allclose(stored.float(), expected.flatten(), *ROUNDING)


def _check_frequencies(inventory: Inventory, name: str, mixer: Attention | Mla) -> None:
    """Old checkpoints store the frequencies, before or after scaling."""
    if mixer.rope and name in inventory and (stored := inventory.claim(name, None)):
        width = mixer.rope_dim if isinstance(mixer, Mla) else mixer.head_dim
        tables = (torch.tensor(rope.frequencies(width, 1)) for rope in (replace(mixer.rope, scaling=None), mixer.rope))
        if not prod(stored.shape) or not any(_agrees(stored.flat(), table) for table in tables):
            inventory.report(f"`{stored.entry.name}` disagrees with the model's rotary frequencies")


def _check_ngram_rows(inventory: Inventory, prefix: str, sizes: tuple[int, ...]) -> None:
    """How many of the table's rows each head has, and where they begin."""
    for name, expected in {"vocab_sizes": [*sizes], "offsets": [0, *accumulate(sizes[:-1])]}.items():
        stored = inventory.claim(prefix + name, (len(sizes),), ids=True) if prefix + name in inventory else None
        if stored and stored.flat().tolist() != expected:
            inventory.report(f"`{stored.entry.name}` disagrees with the primes that size the model's n-gram table")


def _check_decays(inventory: Inventory, scope: str, slopes: Tensor) -> None:
    """Lightning attention's tables, for blocks of whatever length they have."""
    for name in ("slope_rate", "query_decay", "key_decay", "diagonal_decay"):
        if scope + name in inventory and (stored := inventory.claim(scope + name, None)):
            length = prod(stored.shape) // len(slopes)
            if not length or not _agrees(stored.flat(), _decay_table(name, slopes.view(-1, 1), length)):
                inventory.report(f"`{stored.entry.name}` disagrees with Lightning attention's fixed decays")


def _decay_table(name: str, slopes: Tensor, length: int) -> Tensor:
    if name == "slope_rate":
        return slopes
    if name == "diagonal_decay":
        steps = torch.arange(isqrt(length))
        ages = (steps[:, None] - steps).flatten()
        return (-slopes * ages).exp().where(ages >= 0, 0.0)
    steps = torch.arange(1, length + 1)
    return (-slopes * (steps if name == "query_decay" else length - steps)).exp()
