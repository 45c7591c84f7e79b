"""A graph value, with the arithmetic that lets a block read like its formula."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate
from math import log, prod
from typing import TYPE_CHECKING, Any, Self

from archc.ir import ops
from archc.ir.faults import UsageError
from archc.ir.types import Shape, Type

if TYPE_CHECKING:
    from archc.ir.builder import Recorder


@dataclass(frozen=True, eq=False)
class Value:
    builder: Recorder
    node: Any
    type: Type
    role: str | None = None  # of a weight, or the kind of a state, as a block declared it

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def __add__(self, other: Value | float) -> Value:
        return self._with(other, "add", neutral=0)

    def __sub__(self, other: Value | float) -> Value:
        return self._with(other, "sub")

    def __mul__(self, other: Value | float) -> Value:
        return self._with(other, "mul", neutral=1)

    def __truediv__(self, other: Value | float) -> Value:
        return self._with(other, "div")

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Value:
        return -self + other

    def __rtruediv__(self, other: float) -> Value:
        return self.apply("reciprocal") * other

    def __neg__(self) -> Value:
        return self * -1.0

    def __abs__(self) -> Value:
        return self.apply("abs")

    def __pow__(self, power: Value | float) -> Value:
        """A whole power is products, so it takes a negative base too."""
        if isinstance(power, Value) or power % 0.5:
            return (self.apply("log") * power).apply("exp")
        if power <= 0:
            return 1 / self**-power if power else where(self, 1.0, 1.0)
        if power % 1:
            return self.apply("sqrt") ** (2 * power)
        if power == 1:
            return self.apply("float")
        return (self * self) ** (power // 2) * (self if power % 2 else 1)

    def __rpow__(self, base: float) -> Value:
        return (self * log(base)).apply("exp")

    def __lt__(self, other: Value | float) -> Mask:
        return Mask.of(self._with(other, "less"))

    def __le__(self, other: Value | float) -> Mask:
        return Mask.of(self._with(other, "less_equal"))

    def __gt__(self, other: Value | float) -> Mask:
        return Mask.of(self._with(other, "greater"))

    def __ge__(self, other: Value | float) -> Mask:
        return Mask.of(self._with(other, "greater_equal"))

    def equals(self, other: Value | float) -> Mask:
        """`==` tells only whether two values are the same node."""
        return Mask.of(self._with(other, "equal"))

    def apply(self, fn: ops.Unary) -> Value:
        """Integers, such as positions, are converted first."""
        x = ops.unary(self, "float") if self.type.dtype == "int32" else self
        return x if fn == "float" else ops.unary(x, fn)

    def _with(self, other: Value | float, fn: ops.Binary, neutral: float | None = None) -> Value:
        if isinstance(other, bool):
            raise UsageError(f"an operand is {other}, and not a value or a number; for `x == y`, write `x.equals(y)`")
        x, y = self.apply("float"), other.apply("float") if isinstance(other, Value) else other
        return x if _is(y, neutral) else ops.binary(x, y, fn)

    def clip(self, low: Value | float | None = None, high: Value | float | None = None) -> Value:
        x = self if low is None else self._with(low, "max")
        return x if high is None else x._with(high, "min")

    def soft_cap(self, cap: float | None) -> Value:
        """cap * tanh(x / cap)."""
        return self if cap is None else (self * (1 / cap)).apply("tanh") * cap

    def reshape(self, *shape: int) -> Value:
        """One size may be -1."""
        if not all(isinstance(size, int) and (size > 0 or size == -1) for size in shape) or shape.count(-1) > 1:
            raise UsageError(f"a shape is positive whole numbers, of which one may be -1, and not {list(shape)}")
        shape = tuple(self.type.size // -prod(shape) if size < 0 else size for size in shape)
        return self if shape == self.shape else replace(ops.reshape(self, shape, len(self.shape)), role=self.role)

    def flatten(self) -> Value:
        return self.reshape(-1)

    def split(self, *sizes: int, axis: int = -1) -> list[Value]:
        if not -len(self.shape) <= axis < 0 or sum(sizes) != self.shape[axis]:
            raise UsageError(f"axis {axis} of {self.type} cannot be split into {list(sizes)}; the last axis is -1")
        return [ops.narrow(self, axis, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]


class Number(Value):
    """A value that Python's `if` and `==` refuse, since they would choose once for every element."""

    @classmethod
    def of(cls, value: Value) -> Self:
        return cls(value.builder, value.node, value.type)

    def __bool__(self) -> bool:
        raise UsageError("a value has no truth value until the model runs; use `where`, `&`, `|` and `~`")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float):
            raise UsageError("`==` cannot compare a value's elements; for `x == y`, write `x.equals(y)`")
        return self is other

    __hash__ = Value.__hash__


class Mask(Number):
    """What a comparison gives: 1 where it holds and 0 elsewhere."""

    def __and__(self, other: Mask) -> Mask:
        return Mask.of(self * other)

    def __or__(self, other: Mask) -> Mask:
        return Mask.of(self.clip(low=other))

    def __invert__(self) -> Mask:
        return self.equals(0)


def where(condition: Value, yes: Value | float, no: Value | float) -> Value:
    """`yes` where the condition is not 0, and `no` elsewhere. The side that is not taken may be NaN or infinite."""
    if not isinstance(condition, Value):
        raise UsageError(f"the condition is {condition!r}, and not a value; for `x == y`, write `x.equals(y)`")
    if _is(yes, 0):
        return condition._with(no, "otherwise")
    return condition._with(yes, "then") + (0 if _is(no, 0) else condition._with(no, "otherwise"))


def _is(operand: Value | float, number: float | None) -> bool:
    return not isinstance(operand, Value) and operand == number
