"""Reading one of a model's weights from the stored tensors that its layout names."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from archc.checkpoints.quantized.coded import Coded
from archc.checkpoints.tensors.layouts import Layout
from archc.checkpoints.tensors.stored import Stored
from archc.ir.types import Weight
from archc.weights.quantize import Quantized, joined


class Placed:
    """One weight among the stored tensors."""

    def __init__(self, weight: Weight, layout: Layout, tensors: Mapping[str, Stored]) -> None:
        self.shape, self.layout = weight.shape, layout
        self.tensors = [tensors[run.tensor] for run in layout.runs]
        self._ends = list(accumulate(run.rows for run in layout.runs))
        self.coded = [tensor for tensor in self.tensors if isinstance(tensor, Coded)]

    @cached_property
    def format(self) -> str | None:
        """The quantised format that holds the whole weight as it is stored, if there is one."""
        if len(self.coded) < len(self.tensors) or (self.layout.columns and not self.layout.transposed):
            return None
        if self.layout.transposed:
            first, *rest = self.coded
            whole_stack = not rest and self.layout.runs[0].rows == self.shape[0] * self.shape[-1]
            return "fp8" if len(first.shape) == 3 and whole_stack and first.transposes else None
        format, *others = {tensor.format for tensor in self.coded}
        if others or format is None or (self.scattered and not self._has_one_order_a_matrix()):
            return None
        return format.name

    @property
    def scattered(self) -> bool:
        return any(tensor.scattered for tensor in self.coded)

    def order(self) -> Tensor:
        """[..., inputs]: for each matrix, the input that each column of `read_quantized` belongs to."""
        if len(self.shape) == 2:
            return self.coded[0].order()
        return torch.stack([tensor.order() for tensor in self.coded]).expand(self.shape[0], -1)

    def _has_one_order_a_matrix(self) -> bool:
        if len(self.shape) == 2:
            return all(torch.equal(tensor.order(), self.order()) for tensor in self.coded)
        return len(self.coded) == 1 or [run.rows for run in self.layout.runs] == [self.shape[1]] * self.shape[0]

    def read(self, start: int, stop: int) -> Tensor:
        if self.layout.digits:
            bits = 64 // self.shape[1]
            return (self._rows(start, stop).long().view(-1, 1) >> bits * torch.arange(self.shape[1])) % 2**bits
        if not self.layout.transposed:
            return self._rows(start, stop).reshape(-1, *self.shape[1:])
        if len(self.shape) == 2:
            return self._rows(0, self.shape[0]).T[start:stop].contiguous()
        stored = self._rows(start, stop).reshape(stop - start, self.shape[2], self.shape[1])
        out = stored.new_empty(stop - start, *self.shape[1:])
        for matrix, its_transpose in zip(out, stored, strict=True):  # torch tiles the copy only for a lone matrix
            matrix.copy_(its_transpose.T)
        return out

    def read_quantized(self, start: int, stop: int) -> Quantized:
        if self.layout.transposed:
            return joined([self.coded[0].transposed(matrix, self.layout.columns) for matrix in range(start, stop)])
        pieces = [self.coded[run].quantized(first, end) for run, first, end in self._runs(start, stop)]
        return joined(pieces).map_rows(lambda rows: rows[self.layout.kept].reshape(stop - start, *self.shape[1:-1], -1))

    def _rows(self, start: int, stop: int) -> Tensor:
        runs, columns = self.layout.runs, self.layout.columns
        pieces = [self.tensors[i].rows(runs[i].width, first, end, columns) for i, first, end in self._runs(start, stop)]
        return (pieces[0] if len(pieces) == 1 else torch.cat(pieces))[self.layout.kept]

    def _runs(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The number of each run that holds part of a range of the weight's first axis, and its tensor's rows."""
        start, stop = (index * self._ends[-1] // self.shape[0] for index in (start, stop))
        for index in range(bisect_right(self._ends, start), bisect_right(self._ends, stop - 1) + 1):
            run = self.layout.runs[index]
            before = self._ends[index] - run.rows
            first, end = max(start - before, 0), min(stop - before, run.rows)
            yield index, run.start + first, run.start + end
