"""Reading rows of one stored tensor, plain or quantised."""

from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from archc.checkpoints.shards import Entry
from archc.errors import ArchcError
from archc.ir.types import Shape
from archc.weights.quantize import Quantized

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
INTEGERS = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16}
EXPONENTS = {"F8_E8M0": torch.float8_e8m0fnu, "U8": torch.float8_e8m0fnu}  # scales of 2^(byte - 127)
CODES = {"F8_E4M3": torch.int8, "I8": torch.int8, "U8": torch.int8}


def _read(entry: Entry, dtype: torch.dtype, width: int, start: int, stop: int, columns: range | None = None) -> Tensor:
    """A copy of these rows. Nothing stays open or mapped, so memory holds only what the caller keeps."""
    size, columns = dtype.itemsize, columns or range(width)
    offset, rows = entry.start + start * width * size, stop - start
    out = torch.empty(rows, len(columns) * size, dtype=torch.uint8)
    try:
        with entry.path.open("rb") as file:
            if len(columns) < width:
                mapped = np.memmap(file, np.uint8, "r", offset, (rows, width * size))
                out.numpy()[:] = mapped[:, columns.start * size : columns.stop * size]
            else:
                file.seek(offset)
                if file.readinto(out.numpy().data) < out.numel():
                    raise ValueError("the file has been truncated")
    except (OSError, ValueError) as error:
        raise ArchcError(f"cannot read `{entry.name}` from {entry.path}: {error}") from None
    return out.view(dtype)


@dataclass(frozen=True)
class Stored:
    """A tensor of floats or integers."""

    entry: Entry

    @property
    def shape(self) -> Shape:
        return self.entry.shape

    @property
    def format(self) -> str | None:
        """The format in which `quantized` gives it."""
        return None

    def rows(self, width: int, start: int, stop: int, columns: range | None = None) -> Tensor:
        """Rows of the tensor, seen as a matrix `width` wide."""
        return _read(self.entry, (FLOATS | INTEGERS)[self.entry.dtype], width, start, stop, columns)

    def flat(self) -> Tensor:
        return self.rows(prod(self.shape), 0, 1)[0]

    def quantized(self, start: int, stop: int) -> Quantized:
        raise NotImplementedError


@dataclass(frozen=True)
class Scaled(Stored):
    """Matrices of codes, with a scale for each block. The last blocks of each matrix may be partial."""

    scales: Entry
    block: tuple[int, int]

    @property
    def grid(self) -> Shape:
        """The shape that the scales must have."""
        *stack, rows, columns = self.shape
        return *stack, -(-rows // self.block[0]), -(-columns // self.block[1])

    def rows(self, width: int, start: int, stop: int, columns: range | None = None) -> Tensor:
        values = self._values(start, stop).view(-1, width)
        return values[:, columns.start : columns.stop] if columns else values

    def flat(self) -> Tensor:
        return self._values(0, prod(self.shape[:-1])).flatten()

    def _values(self, start: int, stop: int) -> Tensor:
        return self.quantized(start, stop).dequantize()

    def _scales(self, start: int, stop: int) -> Tensor:
        """One row of scales for each row of codes."""
        rows, height = torch.arange(start, stop), self.shape[-2]
        needed = rows // height * self.grid[-2] + rows % height // self.block[0]
        first, last = int(needed[0]), int(needed[-1])
        scales = _read(self.scales, (FLOATS | EXPONENTS)[self.scales.dtype], self.grid[-1], first, last + 1)
        return scales.float()[needed - first]

    def _bytes(self, start: int, stop: int) -> Tensor:
        return _read(self.entry, torch.int8, self.entry.shape[-1], start, stop)


class Fp8(Scaled):
    @property
    def format(self) -> str | None:
        return "fp8" if self.block[1] == 128 else None

    def quantized(self, start: int, stop: int) -> Quantized:
        return Quantized("fp8", self._bytes(start, stop), self._scales(start, stop))

    def _values(self, start: int, stop: int) -> Tensor:
        if self.format:
            return super()._values(start, stop)
        scales = self._scales(start, stop)[:, torch.arange(self.shape[-1]) // self.block[1]]
        return self._bytes(start, stop).view(torch.float8_e4m3fn).float() * scales


class Fp4(Scaled):
    """Two E2M1 codes to a byte, the low nibble first."""

    @property
    def shape(self) -> Shape:
        return *self.entry.shape[:-1], 2 * self.entry.shape[-1]

    @property
    def format(self) -> str | None:
        return "fp4" if self.scales.dtype in EXPONENTS else None

    def quantized(self, start: int, stop: int) -> Quantized:
        pairs = self._bytes(start, stop).short()
        codes = (pairs & 0x0F) | (pairs & 0xF0) << 4  # each nibble in a byte of its own, on a little-endian machine
        return Quantized("fp4", codes.view(torch.int8), self._scales(start, stop))
