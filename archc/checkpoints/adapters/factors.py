"""The low-rank factors of a weight's change, in the weight's own layout."""

from functools import cached_property

import torch
from torch import Tensor

from archc.checkpoints.adapters.tensors import Delta
from archc.checkpoints.tensors.placed import Placed
from archc.checkpoints.tensors.stored import some_columns


class PlacedDelta(Placed):
    """The change to a matrix or a stack of them. Those of its tensors that are not a `Delta` stand for no change.

    Where one matrix is made of several adapted tensors, each has its own part of the rank.
    """

    @cached_property
    def rank(self) -> int:
        """In a stack, that of the matrix with the highest. The others' factors are padded with zeros."""
        return max(sum(delta.rank for delta in self._deltas(*matrix)) for matrix in self._matrices(0, self.shape[0]))

    def factors(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """As `Branch.factors`."""
        if len(self.shape) == 3:
            lefts, rights = zip(*(self._of(matrix, matrix) for matrix in self._matrices(start, stop)), strict=True)
            return torch.stack(lefts), torch.stack(rights)
        whole = 0, self.shape[0]
        if not self.layout.transposed:
            return self._of(whole, (start, stop))
        left, right = self._of(whole, whole)
        return left[start:stop], right

    def _matrices(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Each matrix's range of the first axis."""
        return [(index, index + 1) for index in range(start, stop)] if len(self.shape) == 3 else [(start, stop)]

    def _deltas(self, start: int, stop: int) -> dict[Delta, int]:
        """Those in a range, each with the first of its rows there."""
        found: dict[Delta, int] = {}
        for run, first, _ in self._runs(start, stop):
            if isinstance(tensor := self.tensors[run], Delta):
                found.setdefault(tensor, first)
        return found

    def _of(self, matrix: tuple[int, int], rows: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """The factors of some rows of one matrix."""
        right, offset = torch.zeros(self.rank, self.layout.runs[0].width), 0
        parts: dict[object, slice] = {}
        for delta, first in self._deltas(*matrix).items():
            parts[delta] = slice(offset, offset := offset + delta.rank)
            right[parts[delta]] = delta.right(first)
        pieces = []
        for run, first, end in self._runs(*rows):
            pieces.append(piece := torch.zeros(end - first, self.rank))
            if isinstance(tensor := self.tensors[run], Delta):
                piece[:, parts[tensor]] = tensor.left(first, end)
        left, right = torch.cat(pieces)[self.layout.kept], some_columns(right, self.layout.columns)
        return (right.T, left.T) if self.layout.transposed else (left, right)
