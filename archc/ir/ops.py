"""The token-wise primitives: each token's result depends on that token's operands alone.

Shapes and axes here are the static ones, after the leading [batch, length]. Axes are negative.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Literal

from archc.ir.op import Traits
from archc.ir.types import Shape, Type

if TYPE_CHECKING:
    from archc.ir.value import Value

Nonlinearity = Literal["tanh", "sigmoid", "silu", "softplus", "gelu", "gelu_tanh"]
Unary = Literal["exp", "log", "sqrt", "sin", "cos", "abs", "floor", "reciprocal", Nonlinearity, "float"]
Comparison = Literal["less", "less_equal", "greater", "greater_equal", "equal"]
Binary = Literal["add", "sub", "mul", "div", "min", "max", Comparison, "then", "otherwise"]

PRIMITIVE = Traits(primitive=True, per_token=True, traced=True)


def _resized(x: Value, axis: int, size: int) -> Type:
    shape = list(x.shape)
    shape[axis] = size
    return x.type.shaped(*shape)


@PRIMITIVE
def unary(x: Value, fn: Unary) -> Type:
    """A function of each element. `float` converts integers."""
    return replace(x.type, dtype="float32")


@PRIMITIVE
def binary(x: Value, y: Value | float, fn: Binary) -> Type:
    """Arithmetic, broadcast as in NumPy. Two activations have equal rank; a weight or a number may have less.

    A comparison gives 1 or 0. `then` gives y where x is not 0, `otherwise` gives y where x is 0, and both give 0
    elsewhere, even if y is not finite there. Their sum is `where`.
    """
    types = [operand.type for operand in (x, y) if not isinstance(operand, int | float)]
    rank = max(len(type.shape) for type in types)
    assert all(len(type.shape) == rank for type in types if type.lead), types
    padded = [(1,) * (rank - len(type.shape)) + type.shape for type in types]
    assert all(len(set(sizes) - {1}) <= 1 for sizes in zip(*padded, strict=True)), types
    shape = tuple(max(sizes) for sizes in zip(*padded, strict=True))
    return replace(max(types, key=lambda type: len(type.lead)), shape=shape, dtype="float32")


@replace(PRIMITIVE, view=True)
def reshape(x: Value, shape: Shape, rank: int) -> Type:
    """Give x's `rank` static axes a new shape."""
    assert prod(shape) == x.type.size, (x.type, shape)
    return x.type.shaped(*shape)


@replace(PRIMITIVE, view=True)
def narrow(x: Value, axis: int, start: int, size: int) -> Type:
    """`size` consecutive elements of an axis."""
    assert 0 <= start < start + size <= x.shape[axis]
    return _resized(x, axis, size)


@PRIMITIVE
def concat(parts: tuple[Value, ...], axis: int) -> Type:
    return _resized(parts[0], axis, sum(part.shape[axis] for part in parts))


@replace(PRIMITIVE, reduces=True)
def total(x: Value) -> Type:
    """The sum over the last axis, which stays with size 1."""
    return _resized(x, -1, 1)


@replace(PRIMITIVE, reduces=True)
def rms(x: Value, eps: float) -> Type:
    """x / sqrt(mean(x^2) + eps) over the last axis."""
    return x.type


@replace(PRIMITIVE, reduces=True)
def softmax(x: Value) -> Type:
    """Over the last axis."""
    return x.type


@PRIMITIVE
def mix(weights: Value, rows: Value) -> Type:
    """Weighted sums of a token's rows: weights [n, m] and rows [n, width] give [m, width]."""
    assert weights.shape[0] == rows.shape[0]
    return rows.type.shaped(weights.shape[1], rows.shape[1])


# Traced, its rounds would be most of a model's graph and of the time to compile it.
@replace(PRIMITIVE, traced=False)
def sinkhorn(x: Value, rounds: int, eps: float) -> Type:
    """Divide the columns of x [n, n] by (sum + eps); then rows and columns in turn, `rounds` - 1 times."""
    return x.type


@PRIMITIVE
def rotate(x: Value, phases: Value, start: int, stride: int, gap: int, inverse: bool = False) -> Type:
    """Turn pairs of channels of x [..., width] by phases [2, pairs], which holds cosines and then sines.

    Pair i is the channels (start + i * stride, start + i * stride + gap). The others pass through.
    """
    return x.type


# Traced, its frequencies would be a constant tensor, which torch.export loses when it decomposes a program.
@replace(PRIMITIVE, traced=False)
def phases(
    positions: Value, frequencies: tuple[float, ...], amplitude: float, log_factors: Value | None = None
) -> Type:
    """amplitude * (cos, sin) of position * frequency, in float64. A pass replaces it with table look-ups.

    With `log_factors`, a weight [pairs], each frequency is first multiplied by the exponential of its own.
    """
    return replace(positions.type, shape=(2, len(frequencies)), dtype="float32")


@PRIMITIVE
def choose(scores: Value, top: int, among: Value | None = None, groups: int = 1) -> Type:
    """The indices of the `top` greatest scores on the last axis, in any order. Ties go to the lower index.

    With `among`, the axis is `groups` equal runs and only those that `among` lists take part.
    """
    return replace(_resized(scores, -1, top), dtype="int32")


@PRIMITIVE
def take(x: Value, ids: Value) -> Type:
    """Elements of x's last axis: [..., n] and ids [..., k] give [..., k]. x may be a weight."""
    return replace(ids.type, dtype="float32")
