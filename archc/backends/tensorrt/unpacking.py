"""Reading a matrix that is packed for the GPU kernels in standard ONNX, as a plugin's portable form must."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from archc.codegen.onnx.storage import Matrix
from archc.codegen.onnx.tensor import Tensor, where
from archc.ir.onnx_types import numpy_dtype
from archc.weights.formats import FORMATS
from archc.weights.packing import RowLayout


def unpacked(matrix: Matrix) -> Matrix:
    """The parts of a matrix whose values are uint8 rows, as `archc.weights.packing` lays them out."""
    assert matrix.format
    format, layout, rows = FORMATS[matrix.format], RowLayout(matrix.format, matrix.shape[-1]), matrix.values
    codes = rows[..., : layout.code_bytes]
    needed = layout.groups * format.group * format.bits // 8
    if needed != layout.code_bytes:  # whole groups, of which loading drops what lies past the last input
        codes = rows.take(np.minimum(np.arange(needed), layout.code_bytes - 1), -1)
    zeros = rows[..., layout.zeros_at : layout.zeros_at + layout.groups] if format.zero_point else None
    return replace(
        matrix,
        values=codes.to("int8") if format.code == "int8" else codes,
        scales=_floats(rows, layout.code_bytes, layout.groups, format.scale),
        zeros=zeros and zeros.to("int8"),
        global_scales=_floats(rows, layout.global_at, 1, "float32") if format.global_scale else None,
    )


def _floats(rows: Tensor, start: int, count: int, dtype: str) -> Tensor:
    """`count` little-endian numbers of each row, as float32. This opset has no cast of bits."""
    about = ml_dtypes.finfo(numpy_dtype(dtype))
    size, unit = about.bits // 8, 2**about.nmant
    bits = rows[..., start : start + count * size : size].to("int64")
    for byte in range(1, size):
        bits = bits + rows[..., start + byte : start + count * size : size].to("int64") * 256**byte
    exponent = bits // unit % 2**about.nexp
    significand = (bits % unit + (exponent > 0).to("int64") * unit).to("float32")
    steps = 2.0 ** (np.maximum(np.arange(2**about.nexp), 1) - 1 + about.minexp - about.nmant)
    size_of = significand * rows.scope.constant(steps).take(exponent)
    return where(bits >= 2 ** (about.bits - 1), -size_of, size_of)
