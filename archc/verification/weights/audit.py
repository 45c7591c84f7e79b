"""Holding every row of every stored weight to the source's, rounded as the build was asked to round it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, fx

from archc.blocks.model import Model
from archc.bundle import Bundle
from archc.graph.lower import lower
from archc.passes import run_passes
from archc.targets import backend_of
from archc.verification.judge.tolerances import WEIGHTS
from archc.verification.report.report import Audit, Block, Mismatch
from archc.verification.weights.layouts import Layout, Rows, layouts, weight_name
from archc.verification.weights.stored import Stored, stored_tensors
from archc.weights.quantize import Quantized
from archc.weights.recipes import Original, Part, Recipe, Stacked
from archc.weights.source import Source


@dataclass(frozen=True)
class Expected:
    """A weight that a build of this model stores."""

    node: fx.Node
    recipe: Recipe

    @property
    def storage(self) -> str:
        return self.node.meta["storage"]

    @property
    def tolerance(self) -> float:
        return WEIGHTS.get(self.storage, WEIGHTS["bfloat16"])  # which is the type of a quantised matrix's scales


def audit(
    bundle: Bundle, spec: Model, source: Source, cuts: Sequence[int], status: Callable[[str], None]
) -> tuple[Audit, list[Mismatch]]:
    """What was read back, and a mismatch for each weight that differs. One piece of a weight is in memory at a time."""
    rows, tensors, read, mismatches = 0, list[Stored](), set[Stored](), []
    for tensor, candidates in readings(bundle, spec, source, cuts):
        tensors.append(tensor)
        if not candidates:
            continue
        status(f"reading back {tensor.name}")
        weight, layout, errors = _best_reading(candidates, source)
        rows += errors.size
        read.update(layout.tensors)
        if (errors > weight.tolerance).any():
            mismatches.append(_mismatch(weight, errors))
    return Audit(rows, [tensor.name for tensor in tensors if tensor not in read]), mismatches


def readings(
    bundle: Bundle, spec: Model, source: Source, cuts: Sequence[int]
) -> Iterator[tuple[Stored, list[tuple[Expected, Layout]]]]:
    """Each stored tensor, with each weight that it may be and each way in which it may hold that."""
    for part, expected in zip(_parts(bundle), _expected(bundle, spec, source, cuts), strict=True):
        tensors = stored_tensors(part) if part else []
        named = {tensor.name: tensor for tensor in tensors}
        for tensor in tensors:
            candidates = [
                (weight, layout)
                for weight in expected[weight_name(tensor)]
                for layout in layouts(tensor, named, weight.recipe.shape, weight.storage)
            ]
            yield tensor, candidates


def _parts(bundle: Bundle) -> list[Bundle | None]:
    """The bundle itself, or each rank of each of its stages, with None for one that is on another machine."""
    parts: list[Bundle | None] = []
    for name in bundle.parts:
        absent = [None] * (bundle.options.tensor_parallel if bundle.stages else 1)
        parts += _parts(bundle.part(name)) if bundle.folder_of(name).exists() else absent
    return parts or [bundle]


def _expected(bundle: Bundle, spec: Model, source: Source, cuts: Sequence[int]) -> Iterator[dict[str, list[Expected]]]:
    """For each of `_parts`, its weights by name. The passes say which there are, and how they are cut and stored."""
    options, graph = bundle.options, lower(spec, bundle.options, cuts)
    originals = {node.meta["recipe"].name: node.meta["recipe"] for node in graph.find_nodes(op="get_attr")}
    context = backend_of(options.target).for_options(options).context(options, source, cuts)
    for stage in run_passes(graph, replace(context, fuses_tokenwise=False, narrows_activations=False)):
        weights = defaultdict(list)
        for node in stage.find_nodes(op="get_attr"):
            weights[node.meta["recipe"].name].append(Expected(node, _from_source(node.meta["recipe"], originals)))
        yield weights


def _from_source(recipe: Recipe, originals: Mapping[str, Recipe]) -> Recipe:
    """The values of the model's own weights come straight from the source, whatever a pass has made of them."""
    if isinstance(recipe, Stacked):
        return replace(recipe, parts=tuple(_from_source(part, originals) for part in recipe.parts))
    if isinstance(recipe, Part):
        return replace(recipe, of_whole=_from_source(recipe.of_whole, originals))
    return recipe if isinstance(recipe, Original) else originals.get(recipe.name, recipe)


def _best_reading(candidates: list[tuple[Expected, Layout]], source: Source) -> tuple[Expected, Layout, np.ndarray]:
    """Of the ways to read a tensor, one that has no wrong row, or else the one that has the fewest."""
    if len(candidates) > 1:
        candidates = sorted(candidates, key=lambda candidate: _misfit(source, *candidate))
    readings = []
    for weight, layout in candidates:
        errors = _errors(weight, layout, source)
        readings.append((wrong := (errors > weight.tolerance).sum(), (weight, layout, errors)))
        if not wrong:
            break
    return min(readings, key=lambda reading: reading[0])[1]


def _misfit(source: Source, weight: Expected, layout: Layout) -> float:
    """How far off the first row or expert is, which nearly always tells the right reading from the others."""
    return float(_row_errors(layout.read(0, 1), weight.recipe.stored(source, weight.storage, 0, 1)).mean())


def _errors(weight: Expected, layout: Layout, source: Source) -> np.ndarray:
    """Of each row, over its norm, in the weight's shape without its last axis. A vector is one row."""
    errors, start = [], 0
    for piece in weight.recipe.pieces(source, weight.storage):
        stop = start + len(piece.codes if isinstance(piece, Quantized) else piece)
        errors.append(_row_errors(layout.read(start, stop), piece))
        start = stop
    joined = torch.cat(errors) if len(weight.recipe.shape) > 1 else torch.stack(errors).amax(0, keepdim=True)
    return joined.numpy()


def _row_errors(actual: Rows, expected: Rows) -> Tensor:
    if _identical(actual, expected):
        return torch.zeros(_tensors(expected)[0].shape[:-1])
    ours, theirs = (rows.dequantize() if isinstance(rows, Quantized) else rows.double() for rows in (actual, expected))
    difference = (ours - theirs).masked_fill(ours.isclose(theirs, rtol=0, atol=0, equal_nan=True), 0)
    errors = difference.norm(dim=-1) / theirs.nan_to_num(0.0, 0.0, 0.0).norm(dim=-1).clamp_min(1e-30)
    return errors.float().nan_to_num(torch.inf, torch.inf)


def _identical(actual: Rows, expected: Rows) -> bool:
    """The usual case. NumPy compares bits several times faster than torch compares numbers."""
    pairs = zip(_tensors(actual), _tensors(expected), strict=True)
    return all(np.array_equal(_bits(ours), _bits(theirs)) for ours, theirs in pairs)


def _bits(x: Tensor) -> np.ndarray:
    return x.view(getattr(torch, f"int{8 * x.itemsize}")).numpy()


def _tensors(rows: Rows) -> list[Tensor]:
    if isinstance(rows, Tensor):
        return [rows]
    return [part for part in (rows.codes, rows.scales, rows.zeros, rows.global_scales) if part is not None]


def _mismatch(weight: Expected, errors: np.ndarray) -> Mismatch:
    wrong, place = np.flatnonzero(errors > weight.tolerance), weight.node.meta["place"]
    index = np.unravel_index(wrong[0], errors.shape) if len(weight.recipe.shape) > 1 else ()
    return Mismatch(
        check="weights",
        case="weights",
        row=int(wrong[0]),
        position=0,
        layer=place.layer or 0,
        blocks=[Block(place.kind or place.block, place.origin)] if place.kind != "layer" else [],
        error=float(errors.flat[wrong[0]]),
        tolerance=weight.tolerance,
        tokens=len(wrong),
        worst=float(errors.max()),
        weight=weight.recipe.name + "".join(f"[{at}]" for at in index),
    )
