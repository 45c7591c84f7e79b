"""Rounding each matrix in turn, for the inputs that the text gives it through the rounded ones before it."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor, fx

from archc.calibration.feedback import Feedback
from archc.calibration.walk import Values, Walk
from archc.errors import ArchcError
from archc.graph.eager import OnDemand
from archc.plugins.tokenwise.definition import tokenwise
from archc.weights.calibrated import FORMAT, digest
from archc.weights.packing import RowLayout, pack, unpack
from archc.weights.quantize import Quantized, quantize
from archc.weights.recipes import Original
from archc.weights.source import Source


class Calibration(Walk):
    """Its `source` gains each matrix that it rounds. They wait in the file `spool` until the bundle is written."""

    def __init__(self, graph: fx.Graph, source: Source, spool: IO[bytes]) -> None:
        super().__init__(graph, source.with_calibrated({}), quantize=FORMAT)
        self.digests: dict[str, str] = {}
        self._spool = spool
        self._latest: tuple[fx.Node, list[Feedback]] | None = None  # q, k and v have the same inputs, for one

    def visit_linear(self, operands: Any, values: Values) -> None:
        weight = operands["weight"]
        base, x = self._base(weight), values[operands["x"]].flatten(0, 1)
        if not (self._latest and self._latest[0] is operands["x"]):
            groups = x.unbind(1) if len(base.shape) == 3 else [x]
            self._latest = operands["x"], [_feedback(inputs, base) for inputs in groups]
        feedbacks = self._latest[1]
        if len(base.shape) == 3:
            self._keep(weight, (self._one_of_stack(base, *numbered) for numbered in enumerate(feedbacks)))
        else:
            pieces: Any = base.pieces(self.source, "float32")
            self._keep(weight, map(feedbacks[0].rounded, pieces))

    def visit_experts(self, operands: Any, values: Values) -> None:
        """Each expert is rounded for the tokens that chose it, and a token counts by its share."""
        x, ids, shares = (values[operands[name]].flatten(0, 1) for name in ("x", "ids", "shares"))
        expanding = [name for name in ("gate", "up") if operands[name]]

        def inputs(name: str, expert: int) -> Tensor:
            tokens, places = (ids == expert).nonzero(as_tuple=True)
            vectors, share = x[tokens], shares[tokens, places, None]
            if name != "down":
                return vectors * share
            vectors = vectors * share if operands["weigh_input"] else vectors
            (hidden,) = tokenwise(tuple(product(vectors, part, expert) for part in expanding), operands["activation"])
            return hidden if operands["weigh_input"] else hidden * share

        def product(vectors: Tensor, name: str, expert: int) -> Tensor:
            result, bias = vectors @ self._on_demand(operands[name])[expert].T, operands[f"{name}_bias"]
            return result + self._on_demand(bias)[expert] if bias else result

        def rounded(name: str) -> Iterator[Quantized]:
            base, chosen = self._base(operands[name]), set(ids.unique().tolist())
            for expert in range(base.shape[0]):
                if expert in chosen:
                    yield self._one_of_stack(base, expert, _feedback(inputs(name, expert), base))
                else:
                    yield quantize(base.read(self.source, expert, expert + 1), FORMAT)

        for name in (*expanding, "down"):
            if operands[name] in self.pending:
                self._keep(operands[name], rounded(name))

    def _on_demand(self, weight: fx.Node) -> OnDemand:
        recipe = weight.meta["recipe"]
        return OnDemand(recipe, self.source, recipe.rounded_to(self.source, FORMAT))

    def _base(self, weight: fx.Node) -> Original:
        """What is rounded of a weight: all but an adapter's change to it."""
        recipe = weight.meta["recipe"]
        return Original.of(branch.base) if (branch := self.source.branch(recipe.weight)) else recipe

    def _one_of_stack(self, base: Original, index: int, feedback: Feedback) -> Quantized:
        return feedback.rounded(base.read(self.source, index, index + 1)[0]).map_rows(lambda part: part[None])

    def _keep(self, weight: fx.Node, pieces: Iterable[Quantized]) -> None:
        def written(piece: Quantized) -> Quantized:
            self._spool.write(pack(piece).numpy().tobytes())
            return piece

        base, offset = self._base(weight), self._spool.tell()
        self.digests[base.name] = digest(map(written, pieces))
        self._spool.flush()
        rows = partial(_spooled, self._spool, offset, base.shape)
        self.source = self.source.with_calibrated({**self.source.calibrated, base.name: rows})


def _feedback(inputs: Tensor, matrix: Original) -> Feedback:
    if not inputs.square().sum().isfinite():
        raise ArchcError(f"cannot calibrate `{matrix.name}`: on this text, its inputs are not finite")
    return Feedback(inputs)


def _spooled(spool: IO[bytes], offset: int, shape: tuple[int, ...], start: int, stop: int) -> Quantized:
    layout = RowLayout(FORMAT, shape[-1])
    rows = torch.empty(stop - start, *shape[1:-1], layout.bytes, dtype=torch.uint8)
    os.preadv(spool.fileno(), [rows.numpy().data], offset + start * rows[0].numel())
    return unpack(rows, layout)
