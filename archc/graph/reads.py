"""The work of a step of decoding, by which the runtime judges whether a guess can pay."""

from collections import Counter
from collections.abc import Iterable
from math import prod

import numpy as np
from torch import fx

from archc.options import QUANTIZATIONS, Options
from archc.plugins.attend import attend_latent
from archc.plugins.experts import expert_linear, experts
from archc.plugins.select import select
from archc.plugins.tokenwise import embed
from archc.runtime.generation.step_costs import Reads
from archc.weights.formats import FORMATS, stored_bits


def reads(graphs: Iterable[fx.Graph], options: Options) -> Reads:
    """Of a model's stages, after the passes."""
    shared = arithmetic = 0.0
    repacking = np.zeros(2)
    routed, nodes = Counter[float](), [node for graph in graphs for node in graph.nodes]
    for weight in (node for node in nodes if node.op == "get_attr"):
        if not (user := next((user for user in weight.users if user.target is not embed), None)):
            continue  # a token reads one row of a table
        shape, storage = weight.meta["recipe"].shape, weight.meta["storage"]
        size, share = prod(shape) * stored_bits(storage) / 8, 1.0
        if user.target in (experts, expert_linear):
            share = min(user.kwargs["ids"].meta["type"].size / shape[0], 1.0)
            routed[share] += round(size)
        else:
            shared += size
            repacking += _repacking(prod(shape), storage, options) if len(shape) > 1 else 0
        arithmetic += prod(shape) * share * _product_bytes(storage, options) * (len(shape) > 1)
    # Latents serve many heads, and selected tokens differ from query to query, so tokens share little of that work.
    apart = any(node.target in (attend_latent, select) for node in nodes)
    experts_read = [[size, share] for share, size in routed.items()]
    return Reads(round(shared), round(arithmetic), experts_read, 1.0 if apart else 0.5, repacking.round().tolist())


def _product_bytes(storage: str, options: Options) -> float:
    """The bytes that can be read in the time of one multiplication by a weight.

    On a CPU that is about the speed of decoding over that of prefill, times the bytes of a weight.
    """
    if _on_gpu(options):
        return 0.02
    if options.target == "onnx" or "float32" in (storage, options.dtype):
        return 0.2
    return 0.05 if options.activations and storage in QUANTIZATIONS else 0.085


def _repacking(weights: int, storage: str, options: Options) -> tuple[float, float]:
    """What it takes to rearrange a matrix for two tokens and for more, which one token does not need.

    ONNX Runtime's own products pack it anew. The CPU kernels decode a quantised one in registers for each of a few
    tokens, and into the cache for more, unless their products are of integers.
    """
    if _on_gpu(options):
        return 0, 0
    if options.target == "onnx":
        return (packing := 0.6 * weights * stored_bits(storage) / 8), packing
    return (0.2 * weights, 0.9 * weights) if storage in FORMATS and not options.activations else (0, 0)


def _on_gpu(options: Options) -> bool:
    return options.target in ("tensorrt", "torch") or options.device == "cuda"
