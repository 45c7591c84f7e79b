"""Compression in standard ONNX."""

import numpy as np

from archc.codegen.onnx.control import branch
from archc.codegen.onnx.tensor import Tensor, ceil_div, concat, op, where
from archc.plugins.cache.portable import recent


def compress(
    new: Tensor, ring: Tensor, bias: Tensor | None, past: Tensor, lengths: Tensor, *, rate: int, overlap: bool
) -> Tensor:
    scope, wide = new.scope, (bias or new).shape[1]
    width, count = wide // (1 + overlap), ceil_div(new.dim(1), rate)
    completed = (past + lengths) // rate - past // rate

    def pooled(first: Tensor) -> Tensor:
        positions = first[:, None] + scope.arange((count + overlap) * rate)
        tokens = recent(ring, new, past, positions).reshape(0, -1, rate, new.shape[1])
        entries = gated(tokens, bias, positions) if bias else op("ReduceMean", tokens, [2], keepdims=0)
        return entries * (scope.arange(count) < completed[:, None]).to("float32")[..., None]

    def gated(tokens: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
        values, gates = tokens[..., :wide], tokens[..., wide:] + bias
        if overlap:
            gates = gates + where(positions < 0, -np.inf, 0).reshape(0, -1, rate, 1)
            values, gates = (concat([x[:, :-1, :, :width], x[:, 1:, :, width:]], 2) for x in (values, gates))
        return op("ReduceSum", values * op("Softmax", gates, axis=2), [2], keepdims=0)

    shape = new.dim(0), count, width
    nothing = scope.full(0, *shape)
    return branch(completed.reduce("Max", None) > 0, (past // rate - overlap) * rate, pooled, lambda _: nothing, *shape)
