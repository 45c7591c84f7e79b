"""Triton source for the primitives. Each is asked for its elements at an index, and asks its operands in turn.

Every value is a scalar or a tile [rows or 1, columns or 1]. Lanes that pad a tile hold anything: loads keep to
their operand, and only reductions and stores mask them.
"""

from collections.abc import Callable
from itertools import accumulate
from math import prod
from typing import Any

from torch import fx

from archc.codegen.gpu.indices import Index
from archc.codegen.gpu.sizes import padded
from archc.codegen.gpu.source import FORMULAS, literal
from archc.ir.types import Shape

LOWEST = "float('-inf')"


def shape(node: fx.Node) -> Shape:
    return node.meta["type"].shape


def width(node: fx.Node) -> int:
    return (1, *shape(node))[-1]


def height(node: fx.Node) -> int:
    return prod(shape(node)[:-1])


def along(size: int) -> Index:
    """Every column of a tile."""
    return Index.of(f"tl.arange(0, {padded(size)})[None, :]", size, wide=True)


def down(size: int) -> Index:
    """Every row of a tile."""
    return Index.of(f"tl.arange(0, {padded(size)})[:, None]", size)


class Body:
    """The lines of one branch of a kernel. A method for each primitive gives the code of its value at `at`."""

    def __init__(self, pointers: dict[fx.Node, str], prefix: str) -> None:
        self.pointers = pointers  # of each operand, at this token
        self.prefix = prefix  # of its variables, which Triton wants to differ between branches
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._values: dict[tuple[fx.Node, Index], str] = {}

    def let(self, code: str) -> str:
        if code not in self._names:
            self._names[code] = f"{self.prefix}{len(self._names)}"
            self.lines.append(f"{self._names[code]} = {code}")
        return self._names[code]

    def value(self, node: Any, at: Index) -> str:
        """The node's elements at a position among its static axes, flattened."""
        if (node, at) not in self._values:
            code = self._load(node, at) if node in self.pointers else getattr(self, node.target.name)(at, **node.kwargs)
            self._values[node, at] = self.let(code)
        return self._values[node, at]

    def _load(self, node: fx.Node, at: Index) -> str:
        if not at.terms:
            loaded = f"tl.load({self.pointers[node]} + {at})"
        else:
            place = self.let(str(at))
            loaded = f"tl.load({self.pointers[node]} + {place}, ({place} >= 0) & ({place} < {prod(shape(node))}), 0)"
        return f"{loaded}.to(tl.{node.meta['type'].dtype})"

    def unary(self, at: Index, x: fx.Node, fn: str) -> str:
        return FORMULAS[fn].format(self.value(x, at))

    def binary(self, at: Index, x: fx.Node, y: fx.Node | float, fn: str) -> str:
        if not isinstance(y, fx.Node):
            return FORMULAS[fn].format(self.value(x, at), literal(y))
        rank = max(len(shape(x)), len(shape(y)))
        shapes = [(1,) * (rank - len(shape(operand))) + shape(operand) for operand in (x, y)]
        full = tuple(map(max, *shapes))
        return FORMULAS[fn].format(
            *(self.value(operand, _broadcast(at, full, own)) for operand, own in zip((x, y), shapes, strict=True))
        )

    def reshape(self, at: Index, x: fx.Node, **_: Any) -> str:
        return self.value(x, at)

    def narrow(self, at: Index, x: fx.Node, axis: int, start: int, size: int) -> str:
        inner = prod(shape(x)[axis:][1:])
        outer, rest = _split(at, prod(shape(x)[:axis]), size * inner)
        return self.value(x, outer * (shape(x)[axis] * inner) + rest + start * inner)

    def concat(self, at: Index, parts: tuple[fx.Node, ...], axis: int) -> str:
        sizes, inner = [shape(part)[axis] for part in parts], prod(shape(parts[0])[axis:][1:])
        rest, inside = divmod(at, inner)
        outer, place = _split(rest, prod(shape(parts[0])[:axis]), sum(sizes))
        result = ""
        for part, size, end in zip(parts, sizes, accumulate(sizes), strict=True):
            if place.offset < end and place.greatest >= end - size:
                value = self.value(part, (outer * size + place.within(end - size, size)) * inner + inside)
                result = self.let(f"tl.where({place} < {end - size}, {result}, {value})") if result else value
        return result

    def total(self, at: Index, x: fx.Node) -> str:
        return self._each_row(x, at, lambda rows: f"tl.sum({self._rows(x, rows, '0.0')}, 1)[:, None]")

    def rms(self, at: Index, x: fx.Node, eps: float) -> str:
        def factor(rows: Index) -> str:
            tile = self._rows(x, rows, "0.0")
            return f"tl.rsqrt(tl.sum({tile} * {tile}, 1)[:, None] / {width(x)} + {literal(eps)})"

        return f"{self.value(x, at)} * {self._each_row(x, _split(at, height(x), width(x))[0], factor)}"

    def softmax(self, at: Index, x: fx.Node) -> str:
        def peak(rows: Index) -> str:
            return f"tl.max({self._rows(x, rows, LOWEST)}, 1)[:, None]"

        def mass(rows: Index) -> str:
            return f"tl.sum(tl.exp({self._rows(x, rows, LOWEST)} - {self.let(peak(rows))}), 1)[:, None]"

        row = _split(at, height(x), width(x))[0]
        return f"tl.exp({self.value(x, at)} - {self._each_row(x, row, peak)}) / {self._each_row(x, row, mass)}"

    def mix(self, at: Index, weights: fx.Node, rows: fx.Node) -> str:
        (count, results), size = shape(weights), width(rows)
        result, column = _split(at, results, size)
        terms = (
            f"{self.value(weights, result + n * results)} * {self.value(rows, column + n * size)}" for n in range(count)
        )
        return " + ".join(terms)

    def sinkhorn(self, at: Index, x: fx.Node, rounds: int, eps: float) -> str:
        size = width(x)
        tile = self.let(f"tl.where({down(size)} < {size}, {self._rows(x, down(size), '0.0')}, 0.0)")
        row, column = _split(at, size, size)
        balanced = self.let(f"numerics.sinkhorn({tile}, {rounds}, {literal(eps)})")
        return self._gathered(balanced, row * padded(size) + column)

    def rotate(self, at: Index, x: fx.Node, phases: fx.Node, start: int, stride: int, gap: int, inverse: bool) -> str:
        pairs = width(phases)
        row, column = _split(at, height(x), width(x))
        place = self.let(f"{column} - {start}")
        first, second = (
            self.let(f"({offset} >= 0) & ({offset} < {stride * pairs}) & ({offset} % {stride} == 0)")
            for offset in (place, f"({place} - {gap})")
        )
        pair = Index.of(self.let(f"tl.where({first}, {place}, {place} - {gap}) // {stride}"), pairs, column.wide)
        partner = Index.of(self.let(f"{column} + tl.where({first}, {gap}, {-gap})"), width(x), column.wide)
        cos, sin = self.value(phases, pair), self.value(phases, pair + pairs)
        own, other = self.value(x, at), self.value(x, row * width(x) + partner)
        turn = f"{other} * tl.where({second if inverse else first}, -{sin}, {sin})"
        return f"tl.where({first} | {second}, {own} * {cos} + {turn}, {own})"

    def choose(self, at: Index, scores: fx.Node, top: int, among: fx.Node | None, groups: int) -> str:
        rows, size = down(height(scores)), width(scores)
        tile = self._rows(scores, rows, LOWEST)
        if among is not None:
            group = self.let(f"{along(size)} // {size // groups}")
            listed = (f"({group} == {self.value(among, rows * width(among) + n)})" for n in range(width(among)))
            tile = self.let(f"tl.where({' | '.join(listed)}, {tile}, {LOWEST})")
        row, rank = _split(at, height(scores), top)
        return self._gathered(
            self.let(f"numerics.best({tile}, {size}, {top}, {padded(top)})"), row * padded(top) + rank
        )

    def take(self, at: Index, x: fx.Node, ids: fx.Node) -> str:
        row = _split(at, height(ids), width(ids))[0] if height(x) > 1 else Index()
        return self.value(x, row * width(x) + Index.of(self.value(ids, at), width(x), at.wide))

    def _rows(self, x: fx.Node, rows: Index, padding: str) -> str:
        """Whole rows of x as a tile."""
        size = width(x)
        column = f"tl.arange(0, {padded(size)})[None, :]"
        return self.let(f"tl.where({column} < {size}, {self.value(x, rows * size + along(size))}, {padding})")

    def _each_row(self, x: fx.Node, row: Index, reduce: Callable[[Index], str]) -> str:
        """One number for a row of x. If columns of the tile need different rows, all rows are reduced."""
        if not row.wide:
            return self.let(reduce(row))
        rows = height(x)
        return self.let(
            self._gathered(self.let(f"{reduce(down(rows))} + tl.zeros([{padded(rows)}, 1], tl.float32)"), row)
        )

    def _gathered(self, tile: str, at: Index) -> str:
        return f"numerics.gathered({tile}, {at} + tl.zeros([1, 1], tl.int32))"


def _split(at: Index, rows: int, size: int) -> tuple[Index, Index]:
    """A position in [rows, size] as its row and column."""
    return (Index(), at) if rows == 1 else divmod(at, size)


def _broadcast(at: Index, full: Shape, own: Shape) -> Index:
    """Where an operand of shape `own` is read for a position in `full`."""
    if own == full:
        return at
    result = Index()
    for axis in reversed(range(len(full))):
        at, place = _split(at, prod(full[:axis]), full[axis])
        if own[axis] > 1:
            result += place * prod(own[axis + 1 :])
    return result
