"""Positions within a token's value, as sums of a kernel's variables.

Keeping them as sums lets (row * width + column) // width come out as `row`. So reshapes cost nothing, loads stay
contiguous, and a norm is computed once for a row and not once for each element.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Variable:
    """A Triton expression that is in range(extent) on every lane that matters."""

    code: str
    extent: int
    wide: bool = False  # whether it differs along a tile's columns


@dataclass(frozen=True)
class Index:
    terms: tuple[tuple[Variable, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, code: str, extent: int, wide: bool = False) -> Index:
        return cls(((Variable(code, extent, wide), 1),) if extent > 1 else ())

    @property
    def wide(self) -> bool:
        return any(variable.wide for variable, _ in self.terms)

    @property
    def greatest(self) -> int:
        return self.offset + sum((variable.extent - 1) * factor for variable, factor in self.terms)

    def __add__(self, other: Index | int) -> Index:
        other = Index((), other) if isinstance(other, int) else other
        return Index(self.terms + other.terms, self.offset + other.offset)

    def __mul__(self, factor: int) -> Index:
        return Index(tuple((variable, own * factor) for variable, own in self.terms), self.offset * factor)

    def __divmod__(self, size: int) -> tuple[Index, Index]:
        whole = Index(
            tuple((term, factor // size) for term, factor in self.terms if factor % size == 0), self.offset // size
        )
        rest = Index(tuple((term, factor) for term, factor in self.terms if factor % size), self.offset % size)
        if rest.greatest < size:
            return whole, rest
        carried = Index.of(f"({rest} // {size})", rest.greatest // size + 1, rest.wide)
        return whole + carried, Index.of(f"({rest} % {size})", size, rest.wide)

    def within(self, start: int, size: int) -> Index:
        """This index less `start`, where only the lanes from `start` to `start` + `size` matter."""
        if self.offset >= start and self.greatest < start + size:
            return self + -start
        return Index.of(f"({self} - {start})", size, self.wide)

    def __str__(self) -> str:
        terms = [variable.code if factor == 1 else f"{variable.code} * {factor}" for variable, factor in self.terms]
        return f"({' + '.join([*terms, str(self.offset)] if self.offset or not terms else terms)})"
