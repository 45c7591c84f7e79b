"""Narrow storage: caches of 8 or 16 bits, and quantised matrices.

ONNX cannot gather or slice float8 or 4-bit tensors. What has to be indexed is held as bytes and read through a table.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from archc.codegen.onnx.tensor import Size, Tensor, minimum, op, where
from archc.ir.onnx_types import numpy_dtype
from archc.ir.types import Shape
from archc.weights.formats import FORMATS

_BYTES = np.arange(256, dtype=np.uint8)
_NIBBLES = np.stack([_BYTES % 16, _BYTES // 16], -1)
LEVELS = {  # what each byte stands for
    "fp8": np.nan_to_num(_BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32)),
    **{code: np.array(FORMATS[code].nibble_levels)[_NIBBLES] for code in ("fp4", "int4")},
}


def narrowed(x: Tensor, dtype: str) -> Tensor:
    """float32 rounded to a cache's type, saturating. A cache of "uint8" holds the bits of float8."""
    if dtype == "uint8":
        size = minimum(op("Abs", x), 448)
        octave = op("ReduceSum", (size[..., None] >= 2.0 ** np.arange(-5, 9)).to("int32"), [-1], keepdims=0)
        steps = op("Round", size / x.scope.constant(2.0 ** np.arange(-9, 6)).take(octave))
        return (octave * 8 + (steps + where(x < 0, 128, 0)).to("int32")).to(dtype)
    limit = float(ml_dtypes.finfo(numpy_dtype(dtype)).max)
    return x if dtype == "float32" else op("Clip", x, -limit, limit).to(dtype)


def widened(x: Tensor, dtype: str = "float32") -> Tensor:
    """A cache's entries as numbers of a type that has arithmetic."""
    return (_looked_up(x, "fp8") if x.dtype == "uint8" else x).to(dtype)


@dataclass(frozen=True)
class Matrix:
    """A weight [..., outputs, inputs] as it is stored. Quantised rows are padded to whole groups."""

    values: Tensor
    shape: Shape
    format: str | None = None
    scales: Tensor | None = None  # bytes are the bits of float8
    zeros: Tensor | None = None
    global_scales: Tensor | None = None
    gathered: bool = False  # from a stack, at run time

    def take(self, index: Size) -> "Matrix":
        """One index of the first axis."""
        scales, zeros, shared = (part and part.take(index) for part in (self.scales, self.zeros, self.global_scales))
        return Matrix(self.values.take(index), self.shape[1:], self.format, scales, zeros, shared, gathered=True)

    def load(self) -> Tensor:
        """As an operand of products: in the dialect's type, unless it is stored in float32."""
        narrow = self.values.scope.dialect.products
        if self.format is None or self.scales is None:
            return self.values if self.values.dtype == "float32" else self.values.to(narrow)
        *rows, inputs = self.shape
        group, scales = FORMATS[self.format].group, widened(self.scales)
        if self.global_scales:
            scales = scales * self.global_scales
        if self.values.dtype == "uint8" or self.zeros:
            levels = self._levels(FORMATS[self.format].code).reshape(*rows, -1, group)
            if self.zeros:
                levels = levels - self.zeros.to("float32")[..., None]
            padded = (levels * scales[..., None]).reshape(*rows, -1)
        else:
            padded = op("DequantizeLinear", self.values, scales, dtype="float32", axis=len(rows), block_size=group)
        return (padded[..., :inputs] if inputs % group else padded).to(narrow)

    def _levels(self, code: str) -> Tensor:
        codes, scope = self.values, self.values.scope
        if codes.dtype == "uint8" and (self.gathered or scope.dialect.fixed_shapes):
            return _looked_up(codes, code)
        # ONNX Runtime would fold a Cast of a constant, and hold the whole matrix in float32. It leaves this alone.
        numbers = op("DequantizeLinear", codes, scope.constant(1.0), dtype="float32")
        return _looked_up(numbers, code) if codes.dtype == "uint8" else numbers


def _looked_up(codes: Tensor, code: str) -> Tensor:
    return codes.scope.constant(LEVELS[code]).take(codes.to("int32"))
