"""The origin of a model's weights."""

from collections.abc import Callable, Mapping
from copy import copy
from hashlib import blake2b
from typing import Self

import torch
from torch import Tensor

from archc.ir.types import Weight
from archc.weights.branches import Branch
from archc.weights.quantize import Quantized

QuantizedRows = Callable[[int, int], Quantized]  # gives a range of a weight's first axis


class Source:
    """Gives any range of a weight's first axis, holding no more than that in memory."""

    calibrated: Mapping[str, QuantizedRows] = {}  # by name, the matrices that `--calibrate` has rounded
    importance: Mapping[str, Tensor] = {}  # by name, what `quantize` takes for the inputs of a matrix

    def with_importance(self, importance: Mapping[str, Tensor]) -> Self:
        source = copy(self)
        source.importance = importance
        return source

    def with_calibrated(self, matrices: Mapping[str, QuantizedRows]) -> Self:
        """The same source, with these in place of what `--quantize` would make. `read` still gives the originals."""
        source = copy(self)
        source.calibrated = matrices
        return source

    def read(self, weight: Weight, start: int, stop: int) -> Tensor:
        """Rows start..stop, exactly: in the floating-point type they are stored in, or float32, or int32 for ids."""
        raise NotImplementedError

    def format(self, weight: Weight) -> str | None:
        """The quantised format that the whole weight is stored in, if `read_quantized` can give it."""
        return None

    def order(self, weight: Weight) -> Tensor | None:
        """For a weight whose groups are scattered over its inputs, each matrix's inputs [..., inputs] by group."""
        return None

    def read_quantized(self, weight: Weight, start: int, stop: int) -> Quantized:
        """Rows start..stop in the weight's `format`, with their columns in its `order`."""
        raise NotImplementedError

    def branch(self, weight: Weight) -> Branch | None:
        """The weight as a base and an adapter's low-rank change to it, if it is one. `read` gives their sum."""
        return None

    def is_replaced(self, weight: Weight) -> bool:
        """Whether its values are an adapter's own. They may differ from the base's by less than rounding would move."""
        return False


class Seeded(Source):
    """Random weights that depend only on the seed and the name. They are exact in bfloat16."""

    RUN = 2**18  # elements drawn from one generator

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def read(self, weight: Weight, start: int, stop: int) -> Tensor:
        rows = max(1, self.RUN // torch.Size(weight.shape[1:]).numel())
        first = start // rows * rows
        runs = [self._run(weight, at, min(rows, weight.shape[0] - at)) for at in range(first, stop, rows)]
        return torch.cat(runs)[start - first : stop - first]

    def _run(self, weight: Weight, start: int, rows: int) -> Tensor:
        key = blake2b(f"{self.seed} {weight.name} {start}".encode(), digest_size=7).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(key))
        if weight.role == "ids" and len(weight.shape) != 2:
            return torch.randint(int(weight.spread), (rows, *weight.shape[1:]), generator=generator).int()
        if weight.role == "ids":  # the ids in a row of a matrix all differ
            order = torch.rand(rows, int(weight.spread), generator=generator).argsort(-1)
            return order[:, : weight.shape[1]].int()
        return (torch.randn(rows, *weight.shape[1:], generator=generator) * weight.spread + weight.mean).bfloat16()
