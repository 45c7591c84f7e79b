"""Quantised matrices as bytes: 4-bit codes in pairs, and the layout in rows that the GPU kernels read.

A row is its codes, padded with zeros to a multiple of 16 bytes; then its scales, its zero points and, at a multiple of
4 bytes, its global scale; and zeros up to a multiple of 16 bytes again.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from archc.weights.formats import FORMATS
from archc.weights.quantize import Quantized

SCALE_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float8": torch.float8_e4m3fn,
}


def pack_nibbles(codes: Tensor) -> Tensor:
    """Bytes [..., n] of the low four bits of codes [..., 2n], the earlier of each pair in the low half."""
    codes = codes.view(torch.uint8)
    return codes[..., ::2] & 15 | codes[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    """The nibbles of bytes or little-endian words, lowest first, as int8 from 0 to 15."""
    pairs = as_bytes(packed).short()
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.int8)


def as_bytes(x: Tensor) -> Tensor:
    return x.contiguous().flatten().view(torch.uint8).view(*x.shape[:-1], -1)


def packed_codes(matrix: Quantized, inputs: int) -> Tensor:
    """The bytes of the codes, with each row padded to `inputs`."""
    codes = functional.pad(matrix.codes, (0, inputs - matrix.codes.shape[-1]))
    return pack_nibbles(codes) if FORMATS[matrix.format].bits == 4 else codes.view(torch.uint8)


def narrow_scales(matrix: Quantized) -> Tensor:
    """The scales in their format's type, which holds them exactly."""
    return matrix.scales.to(SCALE_DTYPES[FORMATS[matrix.format].scale])


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


@dataclass(frozen=True)
class RowLayout:
    """Offsets into a row, in bytes."""

    format: str
    inputs: int

    @property
    def groups(self) -> int:
        return FORMATS[self.format].groups(self.inputs)

    @property
    def code_bytes(self) -> int:
        """Where the scales begin."""
        return _round_up(self.inputs * FORMATS[self.format].bits, 128) // 8

    @property
    def zeros_at(self) -> int:
        return self.code_bytes + self.groups * FORMATS[self.format].scale_bytes

    @property
    def global_at(self) -> int:
        return _round_up(self.zeros_at + self.groups * FORMATS[self.format].zero_point, 4)

    @property
    def bytes(self) -> int:
        return _round_up(self.global_at + 4 * FORMATS[self.format].global_scale, 16)


def pack(matrix: Quantized) -> Tensor:
    layout = RowLayout(matrix.format, matrix.codes.shape[-1])
    rows = torch.zeros(*matrix.codes.shape[:-1], layout.bytes, dtype=torch.uint8)
    for offset, part in (
        (0, packed_codes(matrix, layout.code_bytes * 8 // FORMATS[matrix.format].bits)),
        (layout.code_bytes, narrow_scales(matrix)),
        (layout.zeros_at, matrix.zeros),
        (layout.global_at, matrix.global_scales),
    ):
        if part is not None:
            rows[..., offset : offset + part.shape[-1] * part.itemsize] = as_bytes(part)
    return rows


def unpack(rows: Tensor, layout: RowLayout) -> Quantized:
    def part(offset: int, dtype: torch.dtype, count: int) -> Tensor:
        return rows[..., offset:].view(dtype)[..., :count]

    format, codes = FORMATS[layout.format], part(0, torch.int8, layout.code_bytes)
    if format.bits == 4:
        codes = unpack_nibbles(codes)
    return Quantized(
        layout.format,
        ((codes ^ 8) - 8 if format.code == "int4" else codes)[..., : layout.inputs],
        part(layout.code_bytes, SCALE_DTYPES[format.scale], layout.groups).float(),
        part(layout.zeros_at, torch.int8, layout.groups) if format.zero_point else None,
        part(layout.global_at, torch.float32, 1) if format.global_scale else None,
    )
