"""Turning measurements of tensors into results for layers and blocks, with their places in the source."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from torch import fx

from archc.graph.lower import results
from archc.ir.builder import Place
from archc.ir.op import Op
from archc.options import Options
from archc.plugins.attend import attend
from archc.plugins.cache import append
from archc.plugins.linear import linear
from archc.verification.judge.findings import (
    FLIPS,
    HEAD,
    LOGITS,
    REACH,
    REFERENCE,
    RESIDUAL,
    Findings,
    Measurement,
    errors_of,
    own_part,
)
from archc.verification.judge.tolerances import coarsest, product_precision
from archc.verification.report.report import Block, BlockResult, LayerResult, Mismatch

WHOLE_MODEL = (LOGITS, REFERENCE)


class Locator:
    """`graph` has the build's types, and `taps` are those that the graph under test has."""

    def __init__(self, graph: fx.Graph, options: Options, taps: Collection[str]) -> None:
        self.graph, self.options = graph, options
        self._nodes = results(graph) | dict.fromkeys((HEAD, REFERENCE), results(graph)[LOGITS])
        self._places = {name: [node.meta["place"]] for name, node in self._nodes.items()} | self._spans(taps)
        self._caches: dict[str, set[str]] = defaultdict(set)  # by block, the dtypes of the state that it reads
        self._lenders: dict[str, set[str]] = defaultdict(set)  # and the blocks that its attention's operands are from
        for node in graph.nodes:
            if isinstance(node.target, Op):
                block, operands = node.meta["place"].block, node.all_input_nodes
                self._caches[block] |= {operand.meta["type"].dtype for operand in operands} - {"int32"}
                if node.target is attend:
                    # A later stage has a cache of its own for keys that an earlier one made.
                    made: list[Any] = [
                        *operands,
                        *(operand.kwargs["new"] for operand in operands if operand.target is append),
                    ]
                    self._lenders[block] |= {
                        writer.meta["place"].block for writer in made if writer.meta["type"].dtype != "int32"
                    }

    def precisions(self) -> dict[str, str]:
        """The row of the tolerances for each tensor. A cache's dtype counts only for the blocks that read it."""
        scopes = {name: [place.block for place in places] for name, places in self._places.items()}
        scopes[LOGITS] = list(self._caches)
        del scopes[REFERENCE]
        return {
            name: coarsest(
                product_precision(self.options), *(dtype for block in blocks for dtype in self._caches[block])
            )
            for name, blocks in scopes.items()
        }

    def mismatches(self, findings: Findings) -> list[Mismatch]:
        """One for each check, tensor and track that failed, in order of execution and then of position."""
        order = {node: index for index, node in enumerate(self.graph.nodes)}

        def rank(it: Measurement) -> tuple[float, bool, int, int]:
            layer = self._layer(it)
            return (
                np.inf if layer is None else layer,
                it.check in ("state", FLIPS),
                order[self._nodes[it.tensor]],
                it.positions[0],
            )

        found: dict[object, Mismatch] = {}
        for measured in sorted(findings.reported(), key=rank):
            key = measured.check, measured.tensor, measured.track
            known = found.get(key) or self._first(measured, findings)
            worst = max(known.worst, float(measured.errors.max()))
            found[key] = replace(known, tokens=known.tokens + len(measured.errors), worst=worst)
        return list(found.values())

    def blocks(self, findings: Findings) -> list[BlockResult]:
        """In order of execution."""
        outputs = defaultdict(list)
        for measured in findings.measurements:
            if measured.check in (RESIDUAL, HEAD):
                outputs[measured.tensor].append(measured)
        failed = {
            place.block
            for failure in findings.failures()
            if self._layer(failure) is not None
            for place in self._of(failure)
        }
        shares = self._shares(
            outputs, errors_of(measured for measured in findings.measurements if measured.check == LOGITS)
        )
        return [
            BlockResult(
                scope=place.block,
                precision=findings.precision(name),
                typical=float(np.median(errors)),
                worst=float(errors.max()),
                share=shares[name] / len(self._places[name]),
                failed=place.block in failed,
                borrows=sorted(self._lenders[place.block] - {place.block}),
            )
            for name, errors in ((name, errors_of(alike)) for name, alike in outputs.items())
            for place in self._places[name]
        ]

    def _shares(self, outputs: dict[str, list[Measurement]], drifts: np.ndarray) -> dict[str, float]:
        """Errors add as squares. What a block did not add to the error after it came from the blocks before."""
        shares, left = {}, 1.0
        for name, alike in reversed(outputs.items()):
            parts = [measured.own_parts for measured in alike if measured.own_parts is not None]
            if name == HEAD and len(drifts):
                parts = [own_part(np.median(errors_of(alike), keepdims=True), np.median(drifts))]
            shares[name] = left * float(np.median(np.concatenate(parts))) ** 2 if parts else 0.0
            left -= shares[name]
        return shares

    def layers(self, findings: Findings, span: int, columns: int, jumps: list[int]) -> list[LayerResult]:
        """Each layer and the head, and last the whole model, as far as they were seen. Each jump adds a column."""
        plugins = defaultdict(set)
        for node in self.graph.nodes:
            if isinstance(node.target, Op):
                plugins[node.meta["place"].layer].add(node.target.plugin)
        errors: dict[int | None, np.ndarray] = defaultdict(lambda: np.zeros(columns + len(jumps)))
        limits: dict[int | None, float] = defaultdict(float)
        blocks: dict[int | None, dict[Block, None]] = defaultdict(dict)
        flips = Counter[int | None]()
        for measured in findings.counted():
            layer, limit = self._layer(measured), findings.limit(measured)
            if measured.flipped is not None:
                flips[layer] += int((measured.flipped & (measured.errors <= limit)).sum())
            elif measured.tensor != REFERENCE and measured.check != REACH:  # whose prompt may end past the last column
                jumped = measured.track.start and np.full_like(
                    measured.positions, columns + jumps.index(measured.track.start)
                )
                np.maximum.at(
                    errors[layer], jumped if measured.track.start else measured.positions // span, measured.errors
                )
                limits[layer] = max(limits[layer], limit)
                blocks[layer] |= dict.fromkeys(_named(self._of(measured)))
        return [
            LayerResult(
                layer=layer,
                blocks=list(blocks[layer]),
                plugins=[] if layer is None else sorted(plugins[layer]),
                flips=flips[layer],
                tolerance=limits[layer],
                errors=errors[layer].tolist(),
            )
            for layer in sorted(limits, key=lambda layer: np.inf if layer is None else layer)
        ]

    def ending_at(self, tap: str) -> tuple[int, list[Block]]:
        """The layer of a residual or of the head, and the blocks that run since the residual before it."""
        return self._nodes[tap].meta["place"].layer or 0, _named(self._places[tap])

    def _spans(self, taps: Collection[str]) -> dict[str, list[Place]]:
        """For each tapped residual and for the head, the blocks that run since the residual before it."""
        ends = {self._nodes[name]: name for name in (*taps, HEAD) if name.endswith((RESIDUAL, HEAD))}
        spans, since = {}, dict[str, Place]()
        for node in self.graph.nodes:
            if node.op == "call_function" and (node.meta["place"].kind != "layer" or node.target is linear):
                since[node.meta["place"].block] = node.meta["place"]
            if node in ends:
                spans[ends[node]], since = list(since.values()), {}
        return spans

    def _first(self, it: Measurement, findings: Findings) -> Mismatch:
        return Mismatch(
            check=it.check,
            case=it.track.case.name,
            row=it.track.row,
            position=int(it.positions[0]),
            layer=self._layer(it),
            blocks=_named(self._of(it)),
            error=float(it.errors[0]),
            tolerance=findings.limit(it),
            remedy=self._remedy(findings.precision(it.tensor)) if findings.is_rounding(it) else None,
        )

    def _remedy(self, precision: str) -> str | None:
        if precision != product_precision(self.options):
            return f"--cache-dtype {self.options.dtype}"
        if self.options.activations:
            return "--dtype float32 and --activations float32"
        return None if precision == "float32" else "--dtype float32"

    def _of(self, it: Measurement) -> list[Place]:
        return [] if it.tensor in WHOLE_MODEL else self._places[it.tensor]

    def _layer(self, it: Measurement) -> int | None:
        return None if it.tensor in WHOLE_MODEL else self._nodes[it.tensor].meta["place"].layer or 0


def _named(places: list[Place]) -> list[Block]:
    """A layer's own arithmetic, such as on its token embedding, has no name in the source."""
    return [Block(place.kind or place.block, place.origin) for place in places if place.kind != "layer"]
