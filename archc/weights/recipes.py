"""Lazy descriptions of the tensors that a graph needs. Nothing is read until a piece is asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor

from archc.errors import ArchcError
from archc.ir.types import Role, Shape, Weight
from archc.weights.formats import FORMATS, quantized_as
from archc.weights.quantize import Quantized, joined, quantize
from archc.weights.source import Source

PIECE = 2**22  # elements read at once, unless one index of the first axis holds more


@dataclass(frozen=True, eq=False)
class Recipe:
    name: str
    shape: Shape
    role: Role

    def read(self, source: Source, start: int, stop: int) -> Tensor:
        """A range of the first axis, before any rounding."""
        raise NotImplementedError

    def rounded_to(self, source: Source, requested: str | None) -> str | None:
        """The format that `--quantize` rounds it to where it is multiplied, if any."""
        return quantized_as(self.role, requested)

    def dequantized(self, source: Source, format: str, start: int, stop: int) -> Tensor:
        """A range of the first axis as a bundle computes with it, if `--quantize` rounds it to this format."""
        return self.rounded(source, format, start, stop).dequantize()

    def rounded(self, source: Source, format: str, start: int, stop: int) -> Quantized:
        """A range of the first axis in the format that `--quantize` rounds it to."""
        if calibrated := source.calibrated.get(self.name):
            return calibrated(start, stop)
        return quantize(self.read(source, start, stop), format, source.importance.get(self.name))

    def whole(self, source: Source) -> Tensor:
        tensor = self.read(source, 0, self.shape[0])
        return tensor if self.role == "ids" else tensor.float()

    def stored(self, source: Source, storage: str, start: int, stop: int) -> Tensor | Quantized:
        """A range of the first axis as a bundle holds it. `storage` is a dtype's name or a quantised format."""
        if storage in FORMATS:
            return self.rounded(source, storage, start, stop)
        rows = self.read(source, start, stop)
        if storage == "float16" and rows.dtype != torch.float16 and rows.abs().max() > torch.finfo(torch.float16).max:
            raise ArchcError(f"`{self.name}` has values beyond the range of float16; use bfloat16 or float32")
        return rows.to(getattr(torch, storage))

    def pieces(self, source: Source, storage: str, multiple: int = 1) -> Iterator[Tensor | Quantized]:
        """The whole tensor in order. Every piece but the last has a multiple of `multiple` rows."""
        rows = self.piece_rows(multiple)
        for start in range(0, self.shape[0], rows):
            yield self.stored(source, storage, start, min(start + rows, self.shape[0]))

    def piece_rows(self, multiple: int = 1) -> int:
        """How much of the first axis to read at once."""
        return max(1, PIECE // prod(self.shape[1:]) // multiple) * multiple


@dataclass(frozen=True, eq=False)
class Original(Recipe):
    """One of the model's weights."""

    weight: Weight

    @staticmethod
    def of(weight: Weight) -> "Original":
        return Original(weight.name, weight.shape, weight.role, weight)

    def read(self, source: Source, start: int, stop: int) -> Tensor:
        return source.read(self.weight, start, stop)

    def rounded_to(self, source: Source, requested: str | None) -> str | None:
        """None too if the source has it in 4 bits or in int8 already, as is asked: rounding again would only lose.

        Nothing of an adapter's is rounded, so of a weight with a branch this speaks of the base.
        """
        if not (format := super().rounded_to(source, requested)):
            return None
        base = branch.base if (branch := source.branch(self.weight)) else self.weight
        own, kept = source.format(base), (format, requested) if self.role == "sensitive" else (format,)
        as_asked = own and FORMATS[own].code.replace("fp4", "int4") in kept
        return None if as_asked or source.is_replaced(base) else format

    def dequantized(self, source: Source, format: str, start: int, stop: int) -> Tensor:
        if branch := source.branch(self.weight):
            return branch.added_to(Original.of(branch.base).dequantized(source, format, start, stop), start, stop)
        return super().dequantized(source, format, start, stop)


@dataclass(frozen=True, eq=False)
class AsStored(Original):
    """One that keeps its source's quantised format. Scattered groups must be sorted before it is stored."""

    by_group: bool = False  # its columns are in the source's `order`

    def read(self, source: Source, start: int, stop: int) -> Tensor:
        if self.by_group:
            return source.read_quantized(self.weight, start, stop).dequantize()
        return super().read(source, start, stop)

    def stored(self, source: Source, storage: str, start: int, stop: int) -> Tensor | Quantized:
        if storage in FORMATS:
            return source.read_quantized(self.weight, start, stop)
        return super().stored(source, storage, start, stop)


@dataclass(frozen=True, eq=False)
class Computed(Recipe):
    """`compute(source, start, stop)`."""

    compute: Callable[[Source, int, int], Tensor]

    def read(self, source: Source, start: int, stop: int) -> Tensor:
        return self.compute(source, start, stop)


@dataclass(frozen=True, eq=False)
class Stacked(Recipe):
    """Matrices joined along their first axis."""

    parts: tuple[Recipe, ...]

    @staticmethod
    def of(parts: tuple[Recipe, ...]) -> "Stacked":
        name = "+".join([parts[0].name, *(part.name.rpartition(".")[2] for part in parts[1:])])
        return Stacked(name, (sum(part.shape[0] for part in parts), parts[0].shape[1]), parts[0].role, parts)

    def read(self, source: Source, start: int, stop: int) -> Tensor:
        return self.stored(source, "float32", start, stop)  # type: ignore[return-value]

    def stored(self, source: Source, storage: str, start: int, stop: int) -> Tensor | Quantized:
        pieces, offset = [], 0
        for part in self.parts:
            first, end = max(start - offset, 0), min(stop - offset, part.shape[0])
            if first < end:
                pieces.append(part.stored(source, storage, first, end))
            offset += part.shape[0]
        return _concatenated(pieces)


@dataclass(frozen=True, eq=False)
class Part(Recipe):
    """Some indices of one axis of a weight. Each group of a row is rounded alone, so it has the whole's codes."""

    of_whole: Recipe
    axis: int
    indices: np.ndarray  # ascending; of a quantised matrix's inputs, whole groups

    @staticmethod
    def of(whole: Recipe, axis: int, indices: np.ndarray) -> "Part":
        shape = list(whole.shape)
        shape[axis] = len(indices)
        return Part(whole.name, tuple(shape), whole.role, whole, axis % len(shape), indices)

    def read(self, source: Source, start: int, stop: int) -> Tensor:
        return self._cut(partial(self.of_whole.read, source), start, stop)  # type: ignore[return-value]

    def stored(self, source: Source, storage: str, start: int, stop: int) -> Tensor | Quantized:
        if storage in FORMATS and not isinstance(self.of_whole, AsStored) and self.name not in source.calibrated:
            return self.rounded(source, storage, start, stop)
        return self._cut(partial(self.of_whole.stored, source, storage), start, stop)

    def rounded(self, source: Source, format: str, start: int, stop: int) -> Quantized:
        importance = source.importance.get(self.name)
        if importance is not None and self.axis == len(self.shape) - 1:
            importance = importance[torch.tensor(self.indices)]
        return quantize(self.read(source, start, stop), format, importance)

    def _cut(self, read: Callable[[int, int], Tensor | Quantized], start: int, stop: int) -> Tensor | Quantized:
        rows, step = np.arange(start, stop) if self.axis else self.indices[start:stop], self.of_whole.piece_rows()
        pieces = []
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
            end = int(run[-1]) + 1
            pieces += [self._kept(read(first, min(first + step, end))) for first in range(run[0], end, step)]
        return _concatenated(pieces)

    def _kept(self, piece: Tensor | Quantized) -> Tensor | Quantized:
        if not self.axis:
            return piece
        indices = torch.tensor(self.indices)
        if isinstance(piece, Tensor):
            return piece.index_select(self.axis, indices)
        if self.axis < len(self.shape) - 1:
            return piece.map_rows(lambda part: part.index_select(self.axis, indices))
        group = FORMATS[piece.format].group
        groups = indices[::group] // group
        zeros = None if piece.zeros is None else piece.zeros[..., groups]
        return replace(piece, codes=piece.codes[..., indices], scales=piece.scales[..., groups], zeros=zeros)


def underlying(recipe: Recipe) -> Recipe:
    """What a merged or split matrix was made from, or the first of those."""
    if isinstance(recipe, Stacked | Part):
        return underlying(recipe.parts[0] if isinstance(recipe, Stacked) else recipe.of_whole)
    return recipe


def _concatenated(pieces: list[Tensor | Quantized]) -> Tensor | Quantized:
    if quantized := [piece for piece in pieces if isinstance(piece, Quantized)]:
        return joined(quantized)
    return torch.cat([piece for piece in pieces if isinstance(piece, Tensor)])
