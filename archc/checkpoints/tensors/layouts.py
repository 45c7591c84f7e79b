"""How a weight is laid out in a checkpoint's tensors: as runs of their rows, perhaps transposed."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from archc.ir.types import Shape


class Run(NamedTuple):
    """Consecutive rows of a stored tensor. All its axes but the last count as rows, as do a vector's elements."""

    tensor: str
    shape: Shape  # that the tensor must have
    start: int
    rows: int
    flat: bool = False  # every element counts as a row

    @property
    def width(self) -> int:
        return 1 if self.flat else prod(_row(self.shape))


@dataclass(frozen=True)
class Layout:
    runs: tuple[Run, ...]
    columns: range | None = None  # of each row, if not all
    transposed: bool = False  # the weight's last two axes are stored the other way round
    padded: bool = False  # zeros may follow a vector
    sharded: bool = False  # its one run is cut into as many tensors as there are, numbered from 0 in place of `#`
    digits: bool = False  # each row is stored as one integer of 64 bits, whose digits it holds from the lowest up
    derive: Callable[[Path], np.ndarray] | None = None  # no tensor holds it; this computes it from the model's folder
    only_if: tuple[str, Shape] | None = None  # this tensor has this shape, where names alone do not tell layouts apart
    kept: slice = field(default_factory=lambda: slice(None))  # of the rows that each index of the first axis has


@dataclass(frozen=True)
class Site:
    """What a rule knows of the weight that it places."""

    shape: Shape
    block: Any  # the sublayer that has it
    layer: int
    depth: int
    width: int = 0  # of the model
    streams: int = 1  # of its residual


Arrange = Callable[[str, Site], Layout]


def _row_count(shape: Shape) -> int:
    return prod(shape[:-1]) if len(shape) > 1 else shape[0]


def _row(shape: Shape) -> Shape:
    """The shape of one row."""
    return shape[-1:] if len(shape) > 1 else ()


def _all(name: str, shape: Shape) -> Run:
    return Run(name, shape, 0, _row_count(shape))


def verbatim(name: str, site: Site) -> Layout:
    return Layout((_all(name, site.shape),))


def whole(name: str, site: Site) -> Layout:
    """One tensor. A matrix for each head or group is stored as one tall matrix."""
    return Layout((_all(name, (_row_count(site.shape), *_row(site.shape))),))


def padded(name: str, site: Site) -> Layout:
    return replace(whole(name, site), padded=True)


def first_rows(stored: int) -> Arrange:
    """The first of a matrix's `stored` rows."""

    def arrange(name: str, site: Site) -> Layout:
        return Layout((Run(name, (stored, *site.shape[1:]), 0, site.shape[0]),))

    return arrange


def sharded(name: str, site: Site) -> Layout:
    return replace(verbatim(name, site), sharded=True)


def digits(name: str, site: Site) -> Layout:
    return Layout((_all(name, site.shape[:1]),), digits=True)


def derived(compute: Callable[[Path, Site], np.ndarray]) -> Arrange:
    """A weight that the model's own code computes when it loads."""
    return lambda name, site: replace(verbatim(name, site), derive=lambda folder: compute(folder, site))


def each_expert(name: str, site: Site) -> Layout:
    """A tensor for each expert, whose number takes the place of `#`."""
    return Layout(tuple(_all(name.replace("#", str(expert)), site.shape[1:]) for expert in range(site.shape[0])))


def each_of_qkv(name: str, site: Site) -> Layout:
    return Layout(tuple(_all(name.replace("#", letter), (site.shape[0] // 3, *site.shape[1:])) for letter in "qkv"))


def parts(*taken: int, of: Callable[[Any], Sequence[int]], groups: Callable[[Any], int] = lambda block: 1) -> Arrange:
    """Some parts of a fused projection. Its rows come in `groups`, each with parts `of` these sizes for the block."""

    def arrange(name: str, site: Site) -> Layout:
        sizes, count = of(site.block), groups(site.block)
        shape = (count * sum(sizes), *site.shape[1:])
        starts = ((group * sum(sizes) + sum(sizes[:part]), sizes[part]) for part in taken for group in range(count))
        return Layout(tuple(Run(name, shape, start, rows) for start, rows in starts))

    return arrange


def half(which: int) -> Arrange:
    """The first or second half of the rows of a matrix, or of each expert's."""

    def arrange(name: str, site: Site) -> Layout:
        stack, rows = (site.shape[:1], site.shape[1]) if len(site.shape) == 3 else ((), site.shape[0])
        shape = (*stack, 2 * rows, *_row(site.shape))
        return Layout(tuple(Run(name, shape, (2 * expert + which) * rows, rows) for expert in range(prod(stack))))

    return arrange


def alternate(which: int) -> Arrange:
    """The even or the odd rows of a matrix, or of each expert's."""

    def arrange(name: str, site: Site) -> Layout:
        *stack, rows, inputs = site.shape
        return Layout((_all(name, (*stack, 2 * rows, inputs)),), kept=slice(which, None, 2))

    return arrange


def columns(name: str, site: Site, which: int, among: int) -> Layout:
    """One of several equal weights that lie side by side."""
    *rows, width = site.shape
    return Layout((_all(name, (*rows, among * width)),), range(which * width, (which + 1) * width))


def transposed(arrange: Arrange = verbatim) -> Arrange:
    def swapped(name: str, site: Site) -> Layout:
        shape = (*site.shape[:-2], site.shape[-1], site.shape[-2])
        return replace(arrange(name, replace(site, shape=shape)), transposed=True)

    return swapped


def depthwise(arrange: Arrange = verbatim) -> Arrange:
    """A convolution [taps, channels], which PyTorch stores as [channels, 1, taps]."""

    def stored(name: str, site: Site) -> Layout:
        taps, channels = site.shape
        return replace(arrange(name, replace(site, shape=(channels, 1, taps))), transposed=True)

    return stored


def one_row(name: str, site: Site) -> Layout:
    """A vector that is stored as a projection to one output."""
    return Layout((Run(name, (1, *site.shape), 0, prod(site.shape), flat=True),))


class Rule(NamedTuple):
    """Where a weight may be. In the pattern, `{a,b}` is either spelling, and a leading `/` leaves the layer."""

    pattern: str
    arrange: Arrange = whole


def spellings(pattern: str) -> Iterator[str]:
    if not (match := re.search(r"\{([^{}]*)\}", pattern)):
        yield pattern
        return
    for choice in match[1].split(","):
        yield from spellings(pattern[: match.start()] + choice + pattern[match.end() :])


# From a weight's name within its layer, with its block's keyword or category in front, to the rules to try.
Names = dict[str, list[Rule]]


def names(ours: str, theirs: str, entries: Mapping[str, str | Rule | list[Rule]]) -> Names:
    """A table whose keys all start with `ours` and whose patterns all start with `theirs`."""
    table = {}
    for key, entry in entries.items():
        rules = [Rule(entry)] if isinstance(entry, str) else entry if isinstance(entry, list) else [entry]
        table[ours + key] = [Rule(theirs + rule.pattern, rule.arrange) for rule in rules]
    return table
