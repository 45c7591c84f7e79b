"""Finding which inputs of each matrix are large, with no text: they are much the same ones for any tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from archc.calibration.walk import Values, Walk
from archc.ir.types import Weight
from archc.weights.source import Source

ROWS, LENGTH = 4, 64  # of random tokens
OCTAVES = 12  # by which an input's importance may differ from the median's; more would drown the others in float32


def measure_importance(
    graph: fx.Graph, source: Source, vocab: int, context: int, status: Callable[[str], None]
) -> dict[str, Tensor]:
    """For each matrix that will have 4 bits, the logarithm to base 2 of each input's mean square, as int8."""
    probe = _Probe(graph, source)
    probe.read_through(np.random.default_rng(0).integers(vocab, size=(ROWS, min(LENGTH, context))), status)
    return probe.importance


class _WithoutBranches(Source):
    """A base is rounded the same with an adapter as without, so that rounding does not hide the adapter's effect."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def read(self, weight: Weight, start: int, stop: int) -> Tensor:
        branch = self.source.branch(weight)
        return self.source.read(branch.base if branch else weight, start, stop)


class _Probe(Walk):
    def __init__(self, graph: fx.Graph, source: Source) -> None:
        super().__init__(graph, source)
        self.source, self.importance = _WithoutBranches(source), dict[str, Tensor]()

    def visit_linear(self, operands: Any, values: Values) -> None:
        if (x := values[operands["x"]]).ndim == 3:  # the groups of a grouped matrix have different inputs
            self._measure(operands["weight"], x)

    def visit_experts(self, operands: Any, values: Values) -> None:
        """So few tokens reach each expert that only the inputs which they all share are measured."""
        for weight in (operands["gate"], operands["up"]):
            if weight in self.pending:
                self._measure(weight, values[operands["x"]])

    def _measure(self, weight: fx.Node, x: Tensor) -> None:
        squares = x.square().mean((0, 1))
        if squares.isfinite().all() and squares.any():
            octaves = (squares / squares[squares > 0].median()).log2().round()
            self.importance[weight.meta["recipe"].name] = octaves.clamp(-OCTAVES, OCTAVES).to(torch.int8)
