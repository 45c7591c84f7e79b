"""`linear` in standard ONNX. Plain weights keep their layout, so that a runtime has no reason to copy them."""

from math import prod

import numpy as np

from archc.codegen.onnx.integers import IntegerMatrices
from archc.codegen.onnx.storage import Matrix
from archc.codegen.onnx.tensor import Tensor, op


def times(rows: Tensor, weight: Matrix) -> Tensor:
    """rows [n, inputs] by weight [outputs, inputs]."""
    matrix = weight.load()
    return op("Gemm", rows.to(matrix.dtype), matrix, transB=1).to("float32")


def linear(x: Tensor, weight: Matrix | IntegerMatrices) -> Tensor:
    if isinstance(weight, IntegerMatrices):
        if len(weight.shape) == 2:
            return weight.times(x)
        return weight.times(x.transpose(2, 0, 1, 3), [1] * weight.shape[0]).transpose(1, 2, 0, 3)
    rows = x.reshape(-1, *x.shape)
    if len(weight.shape) == 2:
        y = times(rows, weight)
    else:
        matrices = weight.load()
        y = (matrices @ rows.to(matrices.dtype).transpose(1, 2, 0)).transpose(2, 0, 1).to("float32")
    return y.reshape(x.dim(0), -1, *weight.shape[:-1])


def reorder(x: Tensor, order: Tensor) -> Tensor:
    *groups, inputs = x.shape
    starts = x.scope.constant(np.arange(prod(groups)).reshape(*groups, 1) * inputs, "int32")
    return x.reshape(x.dim(0), -1, prod(x.shape)).take(order + starts, axis=2)
