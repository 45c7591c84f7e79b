"""The primitives in standard ONNX. Activations are float32 or int32 [batch, length, *shape]."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from torch import fx, nn

from archc.codegen.onnx import tensor
from archc.codegen.onnx.control import loop
from archc.codegen.onnx.storage import Matrix
from archc.codegen.onnx.tensor import Tensor, ceil_div, op, require, top_k, where
from archc.ir.types import Shape

UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: partial(op, name.capitalize()) for name in ("exp", "log", "sqrt", "tanh", "softplus", "gelu")},
    **{name: partial(op, name.capitalize()) for name in ("sin", "cos", "abs", "floor", "reciprocal")},
    "gelu_tanh": partial(op, "Gelu", approximate="tanh"),
    "sigmoid": lambda x: 1 / ((-x).exp() + 1),  # ONNX Runtime's Sigmoid has few right digits in its lower tail
    "silu": lambda x: x * op("Sigmoid", x),
    "float": lambda x: x.to("float32"),
}
BINARY: dict[str, Callable[..., Tensor]] = {
    **{name: partial(op, name.capitalize()) for name in ("add", "sub", "mul", "div", "min", "max")},
    "less": lambda x, y: (x < y).to("float32"),
    "less_equal": lambda x, y: (x <= y).to("float32"),
    "greater": lambda x, y: (x > y).to("float32"),
    "greater_equal": lambda x, y: (x >= y).to("float32"),
    "equal": lambda x, y: x.equals(y).to("float32"),
    "then": lambda x, y: where(x.equals(0), 0.0, y),
    "otherwise": lambda x, y: where(x.equals(0), y, 0.0),
}


def unary(x: Tensor, fn: str) -> Tensor:
    return UNARY[fn](x)


def binary(x: Tensor, y: Tensor | float, fn: str) -> Tensor:
    return BINARY[fn](x, y)


def reshape(x: Tensor, shape: Shape, rank: int) -> Tensor:
    return x.reshape(0, 0, *shape)


def narrow(x: Tensor, axis: int, start: int, size: int) -> Tensor:
    return op("Slice", x, [start], [start + size], [axis])


def concat(parts: tuple[Tensor, ...], axis: int) -> Tensor:
    return tensor.concat(parts, axis)


def total(x: Tensor) -> Tensor:
    return x.reduce("Sum", -1)


def rms(x: Tensor, eps: float, gain: Tensor | None = None) -> Tensor:
    return op("RMSNormalization", x, gain or np.ones(x.shape[-1]), epsilon=float(eps))


def softmax(x: Tensor) -> Tensor:
    return op("Softmax", x, axis=-1)


def mix(weights: Tensor, rows: Tensor) -> Tensor:
    return weights.transpose(0, 1, 3, 2) @ rows


def sinkhorn(x: Tensor, rounds: int, eps: float) -> Tensor:
    def balanced(x: Tensor, axis: int) -> Tensor:
        return x / (x.reduce("Sum", axis) + eps)

    x = balanced(x, -2)
    return loop(x.scope, rounds - 1, lambda _, x: [balanced(balanced(x, -1), -2)], x)[0] if rounds > 1 else x


def rotate(x: Tensor, phases: Tensor, start: int, stride: int, gap: int, inverse: bool) -> Tensor:
    pairs, width = phases.shape[-1], x.shape[-1]
    cos, sin = phases.take(0, 2), phases.take(1, 2)
    sin = -sin if inverse else sin
    if not x.scope.dialect.fixed_shapes and start == 0 and (stride, gap) in ((1, pairs), (2, 1)):
        layout: dict[str, Any] = {"num_heads": prod(x.shape[:-1]), "interleaved": stride - 1}
        rotated = op("RotaryEmbedding", x.reshape(0, 0, -1), cos, sin, rotary_embedding_dim=2 * pairs, **layout)
        return rotated.reshape(0, 0, *x.shape)
    cos, sin = (part.reshape(0, 0, *[1] * (len(x.shape) - 1), pairs) for part in (cos, sin))
    first, second = (x[..., at : at + stride * pairs : stride] for at in (start, start + gap))
    first, second = first * cos - second * sin, second * cos + first * sin

    def untouched(begin: int, end: int) -> list[Tensor]:
        return [x[..., begin:end]] if begin < end else []

    if stride == 1:
        turned, end = [first, *untouched(start + pairs, start + gap), second], start + gap + pairs
    else:
        assert (stride, gap) == (2, 1)
        woven = tensor.concat([first[..., None], second[..., None]], -1)
        turned, end = [woven.reshape(0, 0, *x.shape[:-1], 2 * pairs)], start + 2 * pairs
    return tensor.concat([*untouched(0, start), *turned, *untouched(end, width)], -1)


def choose(scores: Tensor, top: int, among: Tensor | None, groups: int) -> Tensor:
    if among is not None:
        group = np.arange(scores.shape[-1]) // (scores.shape[-1] // groups)
        listed = among[..., None].equals(group).to("float32")
        scores = where(op("ReduceMax", listed, [-2], keepdims=0) > 0, scores, -np.inf)
    return top_k(scores, top)[1].to("int32")


def take(x: Tensor, ids: Tensor) -> Tensor:
    return x.take(ids) if x.is_weight else op("GatherElements", x, ids, axis=-1)


class _Body(fx.Interpreter):
    def run_node(self, node: Any) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        return node.target.form("portable")(**self.fetch_args_kwargs_from_env(node)[1]).typed(node.meta["type"])


def tokenwise(operands: tuple[Tensor, ...], body: fx.Graph) -> tuple[Tensor, ...]:
    return _Body(nn.Module(), graph=body).run(*operands)


def embed(ids: Tensor, table: Matrix) -> Tensor:
    rows = table.shape[0]
    values = table.load() if table.format else table.values
    found = values.take(require(ids, (ids >= 0) & (ids < rows), f"token ids must be from 0 to {rows - 1}"))
    return found if found.dtype == "int32" else found.to("float32")


def positions(ids: Tensor, past: Tensor, rate: int, offset: int, step: int, modulus: int) -> Tensor:
    entries = ids.scope.arange(ceil_div(ids.dim(1), rate))
    return (((past[:, None] // rate + entries) * rate + offset) // step % modulus).to("int32")


def pick(x: Tensor, wanted: Tensor) -> Tensor:
    wide = x.to("int64") if x.dtype == "int32" else x  # on CUDA, GatherND cannot read int32
    return wide.take_each(wanted, 1).to(x.dtype)
