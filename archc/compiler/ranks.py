"""What a build says of its tensor-parallel ranks, and what it refuses to combine them with."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from archc.bundle import Bundle
from archc.errors import ArchcError
from archc.graph.lower import signature
from archc.ir.signature import Signature, SplitState
from archc.ir.split import Split, runs
from archc.ir.types import State
from archc.options import Options
from archc.plugins.collective import COLLECTIVE_OPS


def joined_ranks(graphs: Sequence[fx.Graph]) -> Signature:
    """That of the graph before it was split, with the parts of each state that the ranks hold."""
    own = signature(graphs[0])
    splits = {node.target: node.meta.get("split") for node in graphs[0].find_nodes(op="placeholder")}
    return replace(own, state={name: _whole(part, splits[name]) for name, part in own.state.items()})


def _whole(part: State, split: Split | None) -> State:
    if not split:
        return part
    shape = list(part.shape)
    shape[split.axis] = split.size
    held = (tuple((int(row[first]), int(row[end - 1]) + 1) for first, end in runs(row[None])) for row in split.indices)
    return SplitState(**vars(replace(part, shape=tuple(shape))), axis=split.axis % len(shape), runs=tuple(held))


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
