"""What a build says of its tensor-parallel ranks, and what it refuses to combine them with."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from archc.blocks.model import Model
from archc.bundle import Bundle
from archc.errors import ArchcError
from archc.graph.lower import signature
from archc.ir.signature import Signature
from archc.options import Options
from archc.plugins.collective import COLLECTIVE_OPS


def joined_ranks(graphs: Sequence[fx.Graph]) -> Signature:
    """Each state is the different parts that the ranks hold of it, joined along the first axis."""
    own = signature(graphs[0])
    parts = {node.target: node.meta.get("parts", 1) for node in graphs[0].find_nodes(op="placeholder")}
    state = {
        name: replace(part, shape=(parts[name] * part.shape[0], *part.shape[1:])) for name, part in own.state.items()
    }
    return replace(own, state=state)


def rank_details(graph: fx.Graph, rank: int | None) -> dict[str, int]:
    collectives = sum(node.target in COLLECTIVE_OPS for node in graph.nodes)
    return {} if rank is None else {"rank": rank, "collectives": collectives}


def shared_details(rank: Bundle) -> dict[str, Any]:
    """Those of a rank's details that the folder of all the ranks has too."""
    return {name: rank.details[name] for name in ("plugins", "reads", "borrows") if name in rank.details}


def check_ranks(options: Options, *, calibrates: bool) -> None:
    refused = {
        "--genai": (options.genai, "ONNX Runtime GenAI runs one graph"),
        "--triton-server": (options.triton_server, "that server gives an engine no communicator"),
        "--calibrate": (calibrates, "the verifier must read each calibrated matrix back whole"),
    }
    for flag, (given, reason) in refused.items():
        if given and options.tensor_parallel > 1:
            raise ArchcError(f"--tensor-parallel does not go with {flag}, since {reason}")


def require_same_borrowed_state(model: Signature, head: Signature, spec: Model) -> None:
    """A host fills a head's borrowed keys and values from its model's, so ranks must hold the same heads of both."""
    borrows = spec.prediction_head and spec.prediction_head.borrowers()
    for name, state in head.state.items() if borrows else ():
        if state.shape[0] != model.state[name].shape[0]:
            raise ArchcError(
                f"--tensor-parallel would split `{name}` differently in the model and in its prediction head; "
                "choose a number of ranks that divides the heads of both"
            )
