"""How a value is shared among tensor-parallel ranks, and how an operator says that it can work on such shares.

An operator's rule is the function of its name in its plugin's `split.py`. It is told which part of the result each rank
needs, and answers with the parts of the operands that this takes. With no rule, every rank computes the whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from archc.ir.op import Op
from archc.ir.types import Shape

if TYPE_CHECKING:
    from archc.ir.value import Value


@dataclass(frozen=True, eq=False)
class Split:
    """The indices that each rank has of one axis. All have equally many, and ranks may have some in common.

    Wherever a split is expected, None means that every rank has the whole.
    """

    axis: int  # negative
    size: int  # of the whole axis
    indices: np.ndarray  # [ranks, count], ascending in each row

    @staticmethod
    def evenly(axis: int, size: int, ranks: int, unit: int = 1) -> Split | None:
        """One run of whole units for each rank. If the ranks do not divide the units, some runs overlap."""
        units, spare = divmod(size, unit)
        count = -(-units // ranks)
        if spare or count == units:
            return None
        return Split(axis, size, (np.arange(ranks) * units // ranks * unit)[:, None] + np.arange(count * unit))

    @staticmethod
    def covering(axis: int, size: int, needed: Iterable[np.ndarray]) -> Split | None:
        """The least split that has these indices for each rank. A rank that needs fewer than another gets more."""
        rows = [np.bincount(indices.ravel(), minlength=size) > 0 for indices in needed]
        if (count := max(row.sum() for row in rows)) == size:
            return None
        for row in rows:
            row[np.flatnonzero(~row)[: count - row.sum()]] = True
        return Split(axis, size, np.stack([np.flatnonzero(row) for row in rows]))

    @staticmethod
    def union(splits: Sequence[Split | None]) -> Split | None:
        """The least split that contains all of these."""
        first = splits[0]
        if all(split == first for split in splits):
            return first
        if first is None or any(split is None or split.axis != first.axis for split in splits):
            return None
        return Split.covering(first.axis, first.size, np.hstack([split.indices for split in splits if split]))

    @property
    def ranks(self) -> int:
        return self.indices.shape[0]

    @property
    def count(self) -> int:
        """Of a rank's indices."""
        return self.indices.shape[1]

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Split)
            and (self.axis, self.size) == (other.axis, other.size)
            and np.array_equal(self.indices, other.indices)
        )

    def __hash__(self) -> int:
        return hash((self.axis, self.size, self.count))

    def on(self, axis: int) -> Split:
        """The same indices of another axis."""
        return Split(axis, self.size, self.indices)

    def of(self, operand: Value | None, axis: int | None = None) -> Split | None:
        """The same indices of an operand's axis, unless the operand is absent or is broadcast along it."""
        axis = self.axis if axis is None else axis
        shape = getattr(operand, "shape", ())
        return self.on(axis) if len(shape) >= -axis and shape[axis] == self.size else None

    def shape(self, whole: Shape) -> Shape:
        """Of a rank's part."""
        sizes = list(whole)
        sizes[self.axis] = self.count
        return tuple(sizes)

    def groups(self, group: int) -> Split | None:
        """The runs of `group` indices that each rank has any of, such as the key heads of its query heads."""
        return Split.covering(self.axis, self.size // group, self.indices // group)

    def expanded(self, group: int) -> Split:
        """With a run of `group` indices in place of each."""
        indices = self.indices[..., None] * group + np.arange(group)
        return Split(self.axis, self.size * group, indices.reshape(self.ranks, -1))

    def tiled(self, copies: int) -> Split:
        """The same indices in each of so many copies of the axis, one after another."""
        return Split(self.axis, self.size * copies, np.hstack([self.indices + self.size * n for n in range(copies)]))

    def is_aligned(self, unit: int) -> bool:
        """Whether each rank has only whole runs of `unit` indices."""
        return unit == 1 or (
            self.size % unit == 0 and (runs := self.groups(unit)) is not None and runs.expanded(unit) == self
        )

    def contains(self, other: Split | None) -> bool:
        return other is not None and Split.union([self, other]) == self

    @property
    def is_complete(self) -> bool:
        """Whether every index is on some rank."""
        return bool((self.owners() >= 0).all())

    def owned_by(self, rank: int) -> Split:
        """With only the indices that this rank is the first to have, in every row."""
        return Split(self.axis, self.size, np.tile(np.flatnonzero(self.owners() == rank), (self.ranks, 1)))

    def owners(self) -> np.ndarray:
        """For each index of the axis, the first rank that has it, or -1."""
        owners = np.full(self.size, -1)
        for rank in reversed(range(self.ranks)):
            owners[self.indices[rank]] = rank
        return owners


def runs(rows: np.ndarray) -> list[tuple[int, int]]:
    """Ranges of the columns of `rows` within which every row counts up by one."""
    breaks = np.flatnonzero((np.diff(rows, axis=1) != 1).any(0)) + 1
    return list(pairwise([0, *breaks.tolist(), rows.shape[1]]))


def by_key_heads(heads: Split, key_heads: int) -> tuple[Split | None, Split | None]:
    """Heads that include `heads`, and the key heads that serve them, each for equally many consecutive heads."""
    group = heads.size // key_heads
    if (keys := heads.groups(group)) is None:
        keys_held = np.broadcast_to(np.arange(key_heads), (heads.ranks, key_heads))
    else:
        keys_held = keys.indices
    served = np.repeat(keys_held, heads.count // keys_held.shape[1], 1)
    if np.array_equal(served, heads.indices // group):
        return heads, keys
    return keys and keys.expanded(group), keys


@dataclass(frozen=True)
class Plan:
    """How the ranks compute one node."""

    result: Split | None = None  # may have more than was wanted; if it has less, the ranks gather the rest
    operands: Mapping[str, Split | tuple[Split | None, ...] | None] = field(default_factory=dict)  # others are whole
    partial: bool = False  # the result is the sum of what the ranks compute
    uneven: bool = False  # where the ranks' parts of an operand overlap, only the first of them takes the overlap
    # Records a rank's node, given the rank and then every argument by name. By default that is the operator itself.
    record: Callable[..., Any] | None = None
    # Operands that are best computed in these parts, although the node takes them whole.
    gathered: Mapping[str, Split] = field(default_factory=dict)


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Plan | None]
    handled: tuple[str, ...]
    repeated: tuple[str, ...]

    def __call__(self, op: Op, ranks: int, wanted: Split | None, arguments: Mapping[str, Any]) -> Plan | None:
        """None too if the node has an argument that the rule does not know, which it might split wrongly."""
        defaults = op.named()
        for name in arguments.keys() - {*self.handled, *self.repeated}:
            if arguments[name] is not defaults[name] and arguments[name] != defaults[name]:
                return None
        given = {"ranks": ranks, **arguments}
        return self.function(wanted, **{name: given[name] for name in self.handled})


def rule(*repeated: str) -> Callable[[Callable[..., Plan | None]], Rule]:
    """Declare a rule. It takes the wanted split, and then by name the arguments that it needs, and `ranks` if it likes.

    `repeated` are the other arguments that it has considered, and which every rank takes as they are.
    """
    return lambda function: Rule(function, tuple(signature(function).parameters)[1:], repeated)


@cache
def rule_of(op: Op, suffix: str = "") -> Rule | None:
    """A product's rule with the suffix `_summed` is told how its `x` is split along the axis that it sums over."""
    module = f"{op.package}.split"
    try:
        found = find_spec(module)
    except ModuleNotFoundError:  # the operator was declared in a plain module
        return None
    declared = getattr(import_module(module), op.name + suffix, None) if found else None
    return declared if isinstance(declared, Rule) else None
