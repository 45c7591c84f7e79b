"""The work of a step of decoding, by which the runtime judges whether a guess can pay."""

from collections import Counter
from collections.abc import Iterable
from math import prod

from torch import fx

from archc.options import QUANTIZATIONS, Options
from archc.plugins.attend import attend_latent
from archc.plugins.experts import expert_linear, experts
from archc.plugins.select import select
from archc.plugins.tokenwise import embed
from archc.runtime.generation.step_costs import Reads
from archc.weights.formats import stored_bits


def reads(graphs: Iterable[fx.Graph], options: Options) -> Reads:
    """Of a model's stages, after the passes."""
    shared = arithmetic = 0.0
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
        arithmetic += prod(shape) * share * _product_bytes(storage, options) * (len(shape) > 1)
    # Latents serve many heads, and selected tokens differ from query to query, so tokens share little of that work.
    apart = any(node.target in (attend_latent, select) for node in nodes)
    return Reads(
        round(shared), round(arithmetic), [[size, share] for share, size in routed.items()], 1.0 if apart else 0.5
    )


def _product_bytes(storage: str, options: Options) -> float:
    """The bytes that can be read in the time of one multiplication by a weight.

    On a CPU that is about the speed of decoding over that of prefill, times the bytes of a weight.
    """
    if options.target in ("tensorrt", "torch") or options.device == "cuda":
        return 0.02
    if options.target == "onnx" or "float32" in (storage, options.dtype):
        return 0.2
    return 0.05 if options.activations and storage in QUANTIZATIONS else 0.085
