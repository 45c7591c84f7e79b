"""The rounding of a calibrated bundle, which the verifier cannot repeat, and so has to read back and judge.

Which codes calibration picks depends on the user's text, which a bundle does not hold, and on the last bits of long
sums. So the reference takes a stored row only if it is near the source's, and only if the matrix has the digest that
calibration recorded before any backend saw it. In place of any other row it has the source's, rounded plainly, and the
audit then reports the difference.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from archc.blocks.model import Model
from archc.bundle import Bundle
from archc.verification.weights.audit import readings
from archc.verification.weights.layouts import Layout
from archc.weights.calibrated import FARTHEST, FORMAT, digest, distances
from archc.weights.quantize import Quantized, quantize
from archc.weights.recipes import Recipe, Stacked
from archc.weights.source import Source


@dataclass(frozen=True)
class _ReadBack:
    """One way to read a weight from the bundle, where it begins at row `offset` of a stored tensor."""

    recipe: Recipe
    source: Source
    layout: Layout
    offset: int
    near: Tensor | None = None  # for each row, whether it is near enough to the source's

    def __call__(self, start: int, stop: int) -> Quantized:
        assert self.near is not None
        rows, near = self._stored(start, stop), self.near[start:stop]
        return rows if near.all() else rows.where(near, self.recipe.rounded(self.source, FORMAT, start, stop))

    def digest(self) -> str:
        return digest(self._stored(*span) for span in self._spans())

    def judged(self) -> "_ReadBack":
        near = []
        for span in self._spans():
            rows, original = self._stored(*span), self.recipe.read(self.source, *span)
            near.append(distances(rows, quantize(original, FORMAT), original) <= FARTHEST)
        return replace(self, near=torch.cat(near))

    def _stored(self, start: int, stop: int) -> Quantized:
        rows = self.layout.read(self.offset + start, self.offset + stop)
        assert isinstance(rows, Quantized)
        return rows

    def _spans(self) -> Iterator[tuple[int, int]]:
        step, rows = self.recipe.piece_rows(), self.recipe.shape[0]
        return ((start, min(start + step, rows)) for start in range(0, rows, step))


def with_accepted_rows(
    bundle: Bundle, spec: Model, source: Source, cuts: Sequence[int], status: Callable[[str], None]
) -> Source:
    """The source, whose rounded matrices are the calibrated bundle's wherever those pass."""
    accepted: dict[str, _ReadBack] = {}
    for stored in _calibrated_weights(bundle, spec, source, cuts):
        if (name := stored.recipe.name) not in accepted:
            status(f"holding {name} to the source")
            if stored.digest() == bundle.options.calibrated[name]:
                accepted[name] = stored.judged()
    return source.with_calibrated(accepted)


def _calibrated_weights(bundle: Bundle, spec: Model, source: Source, cuts: Sequence[int]) -> Iterator[_ReadBack]:
    for _, candidates in readings(bundle, spec, source, cuts):
        for weight, layout in candidates:
            offset = 0
            for recipe in weight.recipe.parts if isinstance(weight.recipe, Stacked) else (weight.recipe,):
                if recipe.name in bundle.options.calibrated and weight.storage == FORMAT:
                    yield _ReadBack(recipe, source, layout, offset)
                offset += recipe.shape[0]
