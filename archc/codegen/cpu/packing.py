"""How a build lays out weight matrices for `matrices.py` to read.

A matrix [outputs, inputs] is a run of panels, padded with zeros. A quantised panel is a run of groups, and then any
global scales [columns]. A group is its scales [columns], any zero points [columns], and its codes: bytes
[group][columns], or for 4 bits words [group / 8][columns] of eight codes, the even inputs' in the low half and the odd
ones' in the high.

For integer products the codes are unsigned bytes [group / 4][columns][4]. A 4-bit code is the high half of such a byte,
with a sixteenth of its scale, and each 64 bytes share their places with the next 64.
"""

import torch
from torch import Tensor
from torch.nn import functional

from archc.codegen.cpu.processors import DEPTH, LANES, OFFSET, QUAD
from archc.weights.formats import FORMATS, stored_bits
from archc.weights.packing import SCALE_DTYPES, as_bytes, pack_nibbles
from archc.weights.quantize import Quantized


def panel_bytes(inputs: int, storage: str, columns: int) -> int:
    format = FORMATS.get(storage)
    inputs += -inputs % (format.group if format else DEPTH)
    return columns * (int(inputs * stored_bits(storage)) // 8 + 4 * bool(format and format.global_scale))


def pack(matrices: Tensor | Quantized, columns: int, operand: str) -> Tensor:
    """The bytes of matrices [..., outputs, inputs], in panels of `columns`, for products with this type."""
    if isinstance(matrices, Tensor):
        panels = _panels(matrices, columns, DEPTH)
        pairs = operand == "bfloat16" and panels.dtype == torch.bfloat16
        return as_bytes((panels.view(torch.int32) if pairs else panels).mT)
    format = FORMATS[matrices.format]
    codes = _panels(matrices.codes, columns, format.group)
    scales = matrices.scales
    if operand.startswith("int"):
        codes, scales = _in_quads(codes, format.bits)[:, None], scales / 2 ** (8 - format.bits)
    elif format.bits == 4:
        codes = pack_nibbles(codes.unflatten(-1, (-1, 4, 2)).mT.flatten(-3)).view(torch.int32)
    parts = [as_bytes(_panels(scales, columns, 1).to(SCALE_DTYPES[format.scale]).mT)]
    if matrices.zeros is not None:
        parts.append(as_bytes(_panels(matrices.zeros, columns, 1).mT))
    groups = torch.cat([*parts, as_bytes(codes.mT).view(*parts[0].shape[:2], -1)], -1).flatten(1)
    if matrices.global_scales is None:
        return groups
    return torch.cat([groups, as_bytes(_panels(matrices.global_scales, columns, 1).flatten(1))], -1)


def _in_quads(codes: Tensor, bits: int) -> Tensor:
    """From [panels, columns, inputs] to [panels, bytes]."""
    unsigned = (codes.view(torch.uint8) << (8 - bits)) + OFFSET
    vectors = unsigned.view(torch.int32).mT.contiguous().view(torch.uint8).view(len(codes), -1, 2, QUAD * LANES)
    return (vectors if bits == 8 else vectors[:, :, 0] | vectors[:, :, 1] >> 4).flatten(1)


def _panels(matrices: Tensor, columns: int, multiple: int) -> Tensor:
    """[panels, columns, inputs]."""
    outputs, inputs = matrices.shape[-2:]
    if outputs % columns or inputs % multiple:
        matrices = functional.pad(matrices, (0, -inputs % multiple, 0, -outputs % columns))
    return matrices.contiguous().view(-1, columns, matrices.shape[-1])
