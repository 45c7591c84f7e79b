"""The token-wise primitives: each token's result depends on that token's operands alone.

Shapes and axes here are the static ones, after the leading [batch, length]. Axes are negative.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Literal

from archc.ir.op import Traits
from archc.ir.types import ROWS, Shape, Type

if TYPE_CHECKING:
    from archc.ir.value import Value

Nonlinearity = Literal["tanh", "sigmoid", "silu", "softplus", "gelu", "gelu_tanh"]
Unary = Literal["exp", "log", "sqrt", "sin", "cos", "abs", "floor", "reciprocal", Nonlinearity, "float"]
Comparison = Literal["less", "less_equal", "greater", "greater_equal", "equal"]
Binary = Literal["add", "sub", "mul", "div", "min", "max", Comparison, "then", "otherwise"]

PRIMITIVE = Traits(primitive=True, per_token=True, traced=True)


def _check_floats(*operands: Value) -> None:
    for x in operands:
        assert x.type.lead != ROWS, "state, `past` and `lengths` have no value for each token; pass them to an operator"
        assert x.type.dtype == "float32", 'integers must be converted first, with `apply("float")`'


def _along_rows(x: Value) -> Type:
    _check_floats(x)
    assert x.shape, "it needs an axis to work along"
    return x.type


def _resized(x: Value, axis: int, size: int) -> Type:
    assert -len(x.shape) <= axis < 0, f"it has no axis {axis}; the last is -1, and the one before it is -2"
    shape = list(x.shape)
    shape[axis] = size
    return x.type.shaped(*shape)


@PRIMITIVE
def unary(x: Value, fn: Unary) -> Type:
    """A function of each element. `float` converts integers."""
    assert fn != "float" or x.type.dtype == "int32", "only integers can be converted"
    _check_floats(replace(x, type=replace(x.type, dtype="float32")) if fn == "float" else x)
    return replace(x.type, dtype="float32")


@PRIMITIVE
def binary(x: Value, y: Value | float, fn: Binary) -> Type:
    """Arithmetic, broadcast as in NumPy. Two activations have equal rank; a weight or a number may have less.

    A comparison gives 1 or 0. `then` gives y where x is not 0, `otherwise` gives y where x is 0, and both give 0
    elsewhere, even if y is not finite there. Their sum is `where`.
    """
    operands = [operand for operand in (x, y) if not isinstance(operand, int | float)]
    _check_floats(*operands)
    types = [operand.type for operand in operands]
    rank = max(len(type.shape) for type in types)
    assert all(len(type.shape) == rank for type in types if type.lead), f"an activation needs all {rank} axes here"
    padded = [(1,) * (rank - len(type.shape)) + type.shape for type in types]
    assert all(len(set(sizes) - {1}) <= 1 for sizes in zip(*padded, strict=True)), "each axis must be equal, or 1"
    shape = tuple(max(sizes) for sizes in zip(*padded, strict=True))
    return replace(max(types, key=lambda type: len(type.lead)), shape=shape, dtype="float32")


@replace(PRIMITIVE, view=True)
def reshape(x: Value, shape: Shape, rank: int) -> Type:
    """Give x's `rank` static axes a new shape."""
    assert prod(shape) == x.type.size, f"its {x.type.size} elements do not make {list(shape)}"
    assert x.type.lead != ROWS, "state cannot be reshaped"
    return x.type.shaped(*shape)


@replace(PRIMITIVE, view=True)
def narrow(x: Value, axis: int, start: int, size: int) -> Type:
    """`size` consecutive elements of an axis."""
    result = _resized(x, axis, size)
    assert 0 <= start < start + size <= x.shape[axis], f"axis {axis} has no {size} elements from {start} on"
    return result


@PRIMITIVE
def concat(parts: tuple[Value, ...], axis: int) -> Type:
    assert len({_resized(part, axis, 1) for part in parts}) == 1, f"the parts may differ only along axis {axis}"
    return _resized(parts[0], axis, sum(part.shape[axis] for part in parts))


@replace(PRIMITIVE, reduces=True)
def total(x: Value) -> Type:
    """The sum over the last axis, which stays with size 1."""
    return _along_rows(x).shaped(*x.shape[:-1], 1)


@replace(PRIMITIVE, reduces=True)
def rms(x: Value, eps: float) -> Type:
    """x / sqrt(mean(x^2) + eps) over the last axis."""
    return _along_rows(x)


@replace(PRIMITIVE, reduces=True)
def softmax(x: Value) -> Type:
    """Over the last axis."""
    return _along_rows(x)


@PRIMITIVE
def mix(weights: Value, rows: Value) -> Type:
    """Weighted sums of a token's rows: weights [n, m] and rows [n, width] give [m, width]."""
    _check_floats(weights, rows)
    assert len(weights.shape) == len(rows.shape) == 2 and weights.shape[0] == rows.shape[0], (
        "it takes [n, m] and [n, width]"
    )
    return rows.type.shaped(weights.shape[1], rows.shape[1])


# Traced, its rounds would be most of a model's graph and of the time to compile it.
@replace(PRIMITIVE, traced=False)
def sinkhorn(x: Value, rounds: int, eps: float) -> Type:
    """Divide the columns of x [n, n] by (sum + eps); then rows and columns in turn, `rounds` - 1 times."""
    assert len(x.shape) == 2 and x.shape[0] == x.shape[1], "`x` must be square"
    return x.type


@PRIMITIVE
def rotate(x: Value, phases: Value, start: int, stride: int, gap: int, inverse: bool = False) -> Type:
    """Turn pairs of channels of x [..., width] by phases [2, pairs], which holds cosines and then sines.

    Pair i is the channels (start + i * stride, start + i * stride + gap). The others pass through.
    """
    assert len(phases.shape) == 2 and phases.shape[0] == 2, "`phases` must be [2, pairs]"
    assert stride == 1 or (stride, gap) == (2, 1), "pairs are either `gap` apart with a stride of 1, or adjacent"
    assert start >= 0 and start + (phases.shape[1] - 1) * stride + gap < x.shape[-1], (
        "the pairs reach past its channels"
    )
    return _along_rows(x)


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
    assert 0 < top <= _along_rows(scores).shape[-1], f"there are no {top} scores to choose"
    return replace(_resized(scores, -1, top), dtype="int32")


@PRIMITIVE
def take(x: Value, ids: Value) -> Type:
    """Elements of x's last axis: [..., n] and ids [..., k] give [..., k]. x may be a weight."""
    assert ids.type.dtype == "int32", "`ids` must be integers"
    assert _along_rows(x).shape[:-1] in ((), ids.shape[:-1]), "`x` and `ids` may differ only along the last axis"
    return replace(ids.type, dtype="float32")
