"""Sizes that are known only at launch, written with Python's arithmetic."""

from __future__ import annotations

from dataclasses import dataclass

from archc.codegen.gpu.launch_plan import Formula


@dataclass(frozen=True)
class Size:
    formula: Formula

    def _with(self, operation: str, other: Size | int) -> Size:
        return Size([operation, self.formula, formula(other)])

    def __add__(self, other: Size | int) -> Size:
        return self._with("+", other)

    def __sub__(self, other: Size | int) -> Size:
        return self._with("-", other)

    def __mul__(self, other: Size | int) -> Size:
        return self._with("*", other)

    def __floordiv__(self, other: Size | int) -> Size:
        return self._with("//", other)

    def __rfloordiv__(self, other: int) -> Size:
        return Size(other) // self

    def __le__(self, other: int) -> Size:
        return self._with("<=", other)

    def __gt__(self, other: int) -> Size:
        return Size(other + 1)._with("<=", self)

    __and__ = __mul__

    def blocks(self, size: int) -> Size:
        """How many blocks of this size cover it."""
        return (self + (size - 1)) // size

    def at_most(self, other: Size | int) -> Size:
        return self._with("min", other)

    def at_least(self, other: Size | int) -> Size:
        return self._with("max", other)


BATCH, TOKENS, WANTED, TURN = map(Size, ("batch", "tokens", "wanted", "turn"))


def formula(size: Size | int) -> Formula:
    return size.formula if isinstance(size, Size) else size


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def padded(size: int, least: int = 1) -> int:
    """The side of a tile that holds `size`: a power of two. A side of a matrix product is at least 16."""
    return max(least, 1 << (size - 1).bit_length())
