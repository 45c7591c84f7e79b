"""Reading rows of a quantised matrix from the tensors that hold its codes, scales and zero points."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from archc.checkpoints.quantized.schemes import Scheme
from archc.checkpoints.tensors.shards import Entry
from archc.checkpoints.tensors.stored import FLOATS, Stored, read_rows, some_columns
from archc.errors import ArchcError
from archc.ir.types import Shape
from archc.options import BITS
from archc.weights.formats import CODES, FORMATS, GROUPS, Format
from archc.weights.packing import as_bytes, unpack_nibbles
from archc.weights.quantize import Quantized, levels

# Bytes are exponents (E8M0): a scale of 2^(byte - 127).
SCALES = FLOATS | {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu, "U8": torch.float8_e8m0fnu}
HELD_AS = {"F32": "float32", "F16": "float16", "F8_E4M3": "float8"}  # the others are exact in bfloat16


def grid(shape: Shape, block: tuple[int, int]) -> Shape:
    """How many blocks lie along each axis. The last blocks of each matrix may be partial."""
    *stack, rows, inputs = shape
    return *stack, -(-rows // block[0]), -(-inputs // block[1])


@dataclass(frozen=True)
class Coded(Stored):
    """Matrices [..., outputs, inputs] whose `entry` holds each row's codes in order, the first in the lowest bits.

    Integers that are packed in 32-bit words have half their range added.
    """

    matrices: Shape
    scheme: Scheme
    scales: Entry
    zeros: Entry | None = None  # int8, or words that are packed along the outputs
    group_index: Entry | None = None  # the group of each input, where they are not consecutive
    global_scale: Entry | None = None  # one, or one for each matrix
    global_divides: bool = False

    @property
    def shape(self) -> Shape:
        return self.matrices

    @cached_property
    def format(self) -> Format | None:
        """The format in which `quantized` gives it, if one holds it exactly."""
        (_, width), code, inputs = self.scheme.block, self.scheme.code, self.shape[-1]
        group = next((size for size in GROUPS if width % size == 0 or width >= inputs), None)
        uneven = self.group_index and not torch.equal(self.groups().sort().values, torch.arange(inputs) // width)
        if group is None or uneven:
            return None
        usual = code == "fp8" and group == CODES[code][1]  # its float32 scales are few, and hold any other type's
        scale = "float32" if usual else HELD_AS.get(self.scales.dtype, "bfloat16")
        if max(self.zero_range) > torch.iinfo(torch.int8).max:
            return None
        return Format(code, scale, group, any(self.zero_range), self.global_scale is not None)

    @cached_property
    def zero_range(self) -> tuple[int, int]:
        """The least and the greatest zero point, counted from the middle of the codes' range."""
        zeros = self._zeros(0, prod(self.shape[:-1]))
        return (0, 0) if zeros is None else (int(zeros.min()), int(zeros.max()))

    def order(self) -> Tensor:
        """The inputs, sorted by group."""
        return self.groups().argsort(stable=True)

    @cached_property
    def scattered(self) -> bool:
        return self.group_index is not None and bool((self.groups().diff() < 0).any())

    def steps(self, start: int, stop: int) -> Tensor:
        """Rows before they are scaled."""
        values = levels(self._codes(start, stop), self.scheme.code)
        if (zeros := self._zeros(start, stop)) is not None:
            values -= zeros.index_select(1, self.groups())
        return values

    def rows(self, width: int, start: int, stop: int, columns: range | None = None) -> Tensor:
        values = self.steps(start, stop)
        values *= self._scales(start, stop).index_select(1, self.groups())
        if (shared := self._global_scales(start, stop)) is not None:
            values *= shared
        return some_columns(values, columns)

    def flat(self) -> Tensor:
        return self.rows(self.shape[-1], 0, prod(self.shape[:-1])).flatten()

    def quantized(self, start: int, stop: int) -> Quantized:
        """Rows in `format`, with their inputs in `order`."""
        assert self.format
        blocks = torch.arange(0, self.shape[-1], self.format.group) // self.scheme.block[1]
        codes, zeros = self._codes(start, stop), self._zeros(start, stop) if self.format.zero_point else None
        return Quantized(
            self.format.name,
            codes.index_select(1, self.order()) if self.scattered else codes,
            self._scales(start, stop).index_select(1, blocks),
            None if zeros is None else zeros.index_select(1, blocks).to(torch.int8),
            self._global_scales(start, stop),
        )

    @property
    def transposes(self) -> bool:
        """Whether `transposed` can give it: whether it is FP8 whose scales also hold for runs of its rows."""
        height, rows = self.scheme.block[0], self.shape[-2]
        simple = self.scheme.code == "fp8" and not (self.group_index or self.global_scale)
        return simple and (height % FORMATS["fp8"].group == 0 or height >= rows)

    def transposed(self, matrix: int, columns: range | None) -> Quantized:
        """Some columns of one matrix of a stack, as the rows [1, columns, rows] of a matrix in the format `fp8`."""
        span = matrix * self.shape[-2], (matrix + 1) * self.shape[-2]
        scales = self._scales(*span)[:: FORMATS["fp8"].group].index_select(1, self.groups())
        return Quantized("fp8", self._codes(*span), scales).map_rows(lambda part: some_columns(part, columns).T[None])

    @property
    def _bits(self) -> int:
        return BITS[self.scheme.code]

    def _centred(self, words: Tensor) -> Tensor:
        """The signed integers in each row of words."""
        return unpack_nibbles(words) - 8 if self._bits == 4 else (as_bytes(words) ^ 0x80).view(torch.int8)

    def groups(self) -> Tensor:
        """The group of each input."""
        if self.group_index is None:
            return torch.arange(self.shape[-1]) // self.scheme.block[1]
        groups, count = Stored(self.group_index).flat().long(), grid(self.shape, self.scheme.block)[-1]
        if groups.min() < 0 or groups.max() >= count:
            raise ArchcError(f"`{self.group_index.name}` has groups outside 0 to {count - 1}")
        return groups

    def _codes(self, start: int, stop: int) -> Tensor:
        codes = read_rows(self.entry, torch.int8, self.entry.size // prod(self.shape[:-1]), start, stop)
        if self.entry.dtype == "I32":
            codes = self._centred(codes)
        elif self._bits == 4:
            codes = unpack_nibbles(codes)
        return codes[:, : self.shape[-1]]

    def _scales(self, start: int, stop: int) -> Tensor:
        return self._of_blocks(self.scales, SCALES[self.scales.dtype], start, stop)

    def _zeros(self, start: int, stop: int) -> Tensor | None:
        if self.zeros is None or self.zeros.dtype == "I8":
            return self.zeros and self._of_blocks(self.zeros, torch.int8, start, stop)
        words, skip = self._words(start, stop)
        packed = read_rows(self.zeros, torch.int32, self.zeros.shape[-1], words.start, words.stop)
        return self._centred(packed.T)[:, skip : skip + stop - start].T

    def _words(self, start: int, stop: int) -> tuple[range, int]:
        """The words that hold a range of packed integers, and how many others come first in them."""
        count = 32 // self._bits
        return range(start // count, -(-stop // count)), start % count

    def _global_scales(self, start: int, stop: int) -> Tensor | None:
        if self.global_scale is None:
            return None
        shared = self._of_blocks(self.global_scale, FLOATS[self.global_scale.dtype], start, stop, self.shape[-2:])
        return 1 / shared if self.global_divides else shared

    def _of_blocks(self, entry: Entry, dtype: torch.dtype, start: int, stop: int, block: Shape = ()) -> Tensor:
        """For each of these rows, the numbers of the blocks that it crosses. One number may serve a whole stack."""
        block_rows, block_inputs = block or self.scheme.block
        *_, down, across = grid(self.shape, (block_rows, block_inputs))
        rows, height = torch.arange(start, stop), self.shape[-2]
        needed = (rows // height * down + rows % height // block_rows) * (prod(entry.shape) > 1)
        first, last = int(needed[0]), int(needed[-1])
        return read_rows(entry, dtype, across, first, last + 1).float()[needed - first]


class GptqV2(Coded):
    """Stored transposed: codes [inputs / n, outputs], scales [groups, outputs], zero points [groups, outputs / n]."""

    def _codes(self, start: int, stop: int) -> Tensor:
        return self._centred(self._columns(self.entry, torch.int32, range(start, stop)).T)[:, : self.shape[-1]]

    def _scales(self, start: int, stop: int) -> Tensor:
        return self._columns(self.scales, SCALES[self.scales.dtype], range(start, stop)).T.float()

    def _zeros(self, start: int, stop: int) -> Tensor:
        assert self.zeros
        return self._packed_outputs(self.zeros, start, stop)

    def _packed_outputs(self, entry: Entry, start: int, stop: int) -> Tensor:
        words, skip = self._words(start, stop)
        integers = self._in_order(self._centred(self._columns(entry, torch.int32, words)))
        return integers[:, skip : skip + stop - start].T.contiguous()

    def _in_order(self, outputs: Tensor) -> Tensor:
        return outputs

    @staticmethod
    def _columns(entry: Entry, dtype: torch.dtype, columns: range) -> Tensor:
        return read_rows(entry, dtype, entry.shape[1], 0, entry.shape[0], columns)


class Gptq(GptqV2):
    """The first version stores each zero point less one."""

    def _zeros(self, start: int, stop: int) -> Tensor:
        return super()._zeros(start, stop).short() + 1


class Awq(GptqV2):
    """Codes are [inputs, outputs / 8] too. A word holds its outputs in the order 0, 2, 4, 6, 1, 3, 5, 7."""

    def _codes(self, start: int, stop: int) -> Tensor:
        return self._packed_outputs(self.entry, start, stop)

    def _in_order(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(1, (-1, 2, 4)).mT.flatten(1)
