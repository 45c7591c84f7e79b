"""What every block of a model has: typed options, checks, a miniature and boundaries."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from math import isfinite
from typing import Annotated, Any, ClassVar, NamedTuple, Self, get_type_hints

from archc.ir.builder import Builder
from archc.ir.faults import BlockError, blaming
from archc.ir.types import ROWS, Type
from archc.ir.value import Value

LARGEST = 2**24  # for any count or size


class Problem(NamedTuple):
    option: str
    message: str  # follows the option's name: "`kv_heads` must divide ..."


class Boundary(NamedTuple):
    """A number of tokens at which a block starts to behave differently."""

    name: str
    tokens: int
    abrupt: bool = True  # tokens have to be fed across it; otherwise, a few past it show as much


@dataclass(frozen=True)
class Mini:
    """Marks an option with its greatest value in a miniature, or with its only value if `fixed`."""

    size: int
    fixed: bool = False


Heads = Annotated[int, Mini(4)]
HeadDim = Annotated[int, Mini(32, fixed=True)]  # fixed, so that every miniature rotary embedding fits it
Rank = Annotated[int, Mini(48)]
Hidden = Annotated[int, Mini(96)]


@dataclass(frozen=True, kw_only=True)
class Block:
    """A frozen set of options. Numbers must be positive, except that an option whose default is 0 may be 0."""

    category: ClassVar[str]  # the word that declares one in a source file
    keyword: ClassVar[str]  # the word that constructs one
    may_be_zero: ClassVar[tuple[str, ...]] = ()
    may_be_large: ClassVar[tuple[str, ...]] = ()  # past LARGEST, up to a limit of the block's own

    label: str = field(default="", compare=False, repr=False)  # its name in the source
    origin: str = field(default="", compare=False, repr=False)  # "file:line"

    def options(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self) if option.compare}

    def blamed(self) -> AbstractContextManager[None]:
        """Within it, an exception is reported at its line in this block's Python."""
        return blaming(self.label or self.keyword, self.origin)

    def problems(self) -> list[Problem]:
        """What is wrong with this block's own options. Blocks among them answer for themselves."""
        with self.blamed():
            return list(self.out_of_range()) or list(self.conflicts())

    def conflicts(self) -> Iterator[Problem]:
        """Faults between options that are each in range."""
        yield from ()

    def boundaries(self) -> Iterator[Boundary]:
        for value in self.options().values():
            if isinstance(value, Block):
                yield from value.boundaries()

    def unchanged_up_to(self) -> int:
        """The longest `max_context` that leaves the logits of a short prompt as they are in the model."""
        parts = (value for value in self.options().values() if isinstance(value, Block))
        return min((part.unchanged_up_to() for part in parts), default=LARGEST)

    def notes(self, max_context: int) -> Iterator[str]:
        """What a build should say of how this block is set up for its context."""
        for value in self.options().values():
            if isinstance(value, Block):
                yield from value.notes(max_context)

    def miniature(self) -> Self:
        """The same mechanisms at a size that a few hundred tokens exercise."""
        small: dict[str, Any] = {}
        minis = _minis(type(self))
        for name, value in self.options().items():
            if isinstance(value, Block):
                small[name] = value.miniature()
            elif value is not None and (mini := minis.get(name)):
                small[name] = mini.size if mini.fixed else min(value, mini.size)
        return replace(self, **small)

    def out_of_range(self) -> Iterator[Problem]:
        for option in fields(self):
            value = getattr(self, option.name)
            if isinstance(value, bool) or not isinstance(value, int | float):
                continue
            zero = option.default == 0 or option.name in self.may_be_zero
            if isinstance(value, int) and value > LARGEST and option.name not in self.may_be_large:
                yield Problem(option.name, f"must be at most {LARGEST:,}")
            elif not isfinite(value) or abs(value) > 1e30:
                yield Problem(option.name, "must be at most 1e30")
            elif value < 0 or (value == 0 and not zero):
                yield Problem(option.name, "must not be negative" if zero else "must be positive")
            elif 0 < value < 1e-30:  # blocks divide by their options, in float32
                yield Problem(option.name, "must be at least 1e-30")


def _minis(block: type[Block]) -> dict[str, Mini]:
    hints = get_type_hints(block, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}


def must_divide(block: Block, part: str, whole: str) -> Iterator[Problem]:
    if getattr(block, whole) % getattr(block, part):
        yield Problem(part, f"must divide `{whole}` ({getattr(block, whole)})")


def shrink_groups(groups: int, members: int) -> tuple[int, int]:
    """A miniature of `members` in `groups`: at most 2 groups of at most 3."""
    return min(groups, 2), min(groups, 2) * min(members // groups, 3)


@dataclass(frozen=True, kw_only=True)
class Sublayer(Block):
    """A map from the normed residual stream to what is added to it: [width] -> [width]."""

    skip_gain: float = 1.0  # multiplies the stream that an additive residual adds to
    branch_gain: float = 1.0  # multiplies this block's result
    norm_after: bool = False  # its norm is on its result, and not on its input

    def lower(self, g: Builder, x: Value) -> Value:
        raise NotImplementedError

    def branch(self, g: Builder, x: Value, unweighted: Value) -> Value:
        """What a residual scheme calls. `unweighted` is the normed stream before its gain, which few blocks read."""
        declared = len(g.states)
        y = self.lower(g, x)
        if not isinstance(y, Value) or y.type != x.type:
            given = y.type if isinstance(y, Value) else f"a Python {type(y).__name__}"
            raise BlockError.of(self.lower, f"`lower` must return {x.type}, like its input, and returned {given}")
        for state in islice(reversed(g.states), len(g.states) - declared):
            after = getattr(g.updates.get(state.name), "type", "nothing")
            if after != (before := Type(state.shape, ROWS, state.dtype)):
                message = f"`lower` must leave {before} in `g.updates` for the state `{state.name}`, and left {after}"
                raise BlockError.of(self.lower, message)
        return y

    def unmet(self, earlier: list["Mixer"]) -> Iterator[Problem]:
        """What this block borrows from the mixers before it and does not find there."""
        yield from ()


@dataclass(frozen=True, kw_only=True)
class Lookup(Block):
    """What a layer adds to the residual stream, whatever its shape, before its mixer reads it."""

    category = "lookup"

    def lower(self, g: Builder, stream: Value) -> Value:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Mixer(Sublayer):
    category = "mixer"

    lookup: Lookup | None = None

    def parts(self) -> tuple["Mixer", ...]:
        """The mixers that it is made of, from which later ones may borrow."""
        return (self,)


@dataclass(frozen=True, kw_only=True)
class FeedForward(Sublayer):
    category = "ffn"
