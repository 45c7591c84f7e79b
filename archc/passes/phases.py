"""Accurate rotary phases without float64 and without a table as long as the context."""

from math import isqrt
from typing import Any

import torch
from torch import fx

from archc.graph.lower import GraphRecorder
from archc.ir import ops
from archc.passes.context import Context
from archc.plugins.tokenwise import definition, embed, positions
from archc.weights.recipes import Computed, Recipe
from archc.weights.source import Source


def tabulate_phases(graph: fx.Graph, context: Context) -> None:
    """phases(p) -> rotate(fine[p % n], coarse[p // n]), with n about the square root of the context.

    A float32 product of position and frequency is off by 0.06 radians at position 1M. Both tables are computed
    in float64, so their product is right to float32's last digits.
    """
    recorder = GraphRecorder(graph)
    rows = isqrt(context.options.max_context) + 1
    for node in graph.find_nodes(op="call_function", target=ops.phases):
        pairs = node.meta["type"].shape[1]
        where = recorder.arguments(node.kwargs["positions"])
        with recorder.before(node):
            fine, coarse = (
                embed(
                    positions(**where | {"step": step, "modulus": rows}),
                    recorder.recipe(_table(node, rows, step, amplitude)),
                )
                for step, amplitude in ((1, node.kwargs["amplitude"]), (rows, 1.0))
            )
            turned = ops.rotate(fine, coarse.reshape(2, pairs), 0, 1, pairs)
            node.replace_all_uses_with(turned.reshape(2, pairs).node)


def _table(node: Any, rows: int, step: int, amplitude: float) -> Recipe:
    frequencies, learned = node.kwargs["frequencies"], node.kwargs["log_factors"]

    def compute(source: Source, start: int, stop: int) -> torch.Tensor:
        log_factors = learned and learned.meta["recipe"].whole(source)
        return definition.phases(torch.arange(start, stop) * step, frequencies, amplitude, log_factors).flatten(1)

    return Computed("phases", (rows, 2 * len(frequencies)), "exact", compute)
