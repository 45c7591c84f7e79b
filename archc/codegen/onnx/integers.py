"""Products with integer matrices, in the one pattern that ONNX Runtime turns into its `MatMulNBits`.

That pattern is a `DequantizeLinear` of an initializer [inputs, outputs], read by a single `MatMul`. By default the
fused operator rounds each group of its activations to 8 bits. Where that is too coarse, the activations are written
as a sum of *terms*: the rounded activations, then what the rounding left, and so on. Each term is a row of the product
and adds about 8 bits. A runtime that does not round gets the same sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from archc.codegen.onnx.tensor import Tensor, concat, maximum, op, split
from archc.ir.types import Shape
from archc.weights.formats import LEAST_PEAK


@dataclass(frozen=True)
class IntegerMatrices:
    """A weight [outputs, inputs], or a stack of them."""

    matrices: Sequence[Tensor]  # each dequantised and transposed, with its inputs padded to whole groups
    shape: Shape
    group: int
    terms: int

    def times(self, x: Tensor, counts: Tensor | Sequence[int] = ()) -> Tensor:
        """x [..., inputs] gives [..., outputs]. Of a stack, each matrix takes its count of the first axis in turn."""
        if padding := -self.shape[-1] % self.group:
            x = op("Pad", x, [0, padding], 0, [-1])
        x = self._in_terms(x) if self.terms > 1 else x
        parts = split(x, counts, 0, len(self.matrices))
        y = concat([part @ matrix for part, matrix in zip(parts, self.matrices, strict=True)], 0)
        return op("ReduceSum", y, [-2], keepdims=0) if self.terms > 1 else y

    def _in_terms(self, x: Tensor) -> Tensor:
        """[..., terms, inputs]."""
        terms = [x[..., None, :]]
        for _ in range(self.terms - 1):
            groups = terms[-1].reshape(-1, self.group)
            step = maximum(op("Abs", groups).reduce("Max", -1), LEAST_PEAK) / 127
            rounded = op("Reshape", op("Round", groups / step) * step, op("Shape", terms[0], dtype="int64"))
            terms[-1:] = rounded, terms[-1] - rounded
        return concat(terms, -2)
