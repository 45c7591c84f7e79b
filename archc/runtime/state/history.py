"""What the host remembers of each row of a state: its tokens, and how to take the last of them back."""

from array import array
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from archc.errors import ArchcError
from archc.runtime.runners.base import Arrays, Runner
from archc.runtime.runners.batching import Feed


@dataclass(frozen=True)
class Undo:
    """A rewindable call. Without a journal, the backup has the recurrent state and ring entries that it overwrote."""

    base: int  # tokens that the tensors held before it
    floor: int  # the row's tokens before it, pending ones included
    end: int  # and after it


@dataclass
class History:
    """One row. Its tensors hold the first `settled` tokens; the others are pending, and lead its next call."""

    tokens: array = field(default_factory=lambda: array("i"))
    settled: int = 0
    journaled: int = 0  # the last of the settled tokens, which its journal holds and its rings and recurrent state lack
    whole_from: int = 0  # its rings are wrong until it has this many tokens, since calls left out what none would read
    undo: Undo | None = None
    given: Arrays = field(default_factory=dict)  # `Feed.given` of the last rewindable call, for its pending tokens

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.settled

    @classmethod
    def of(cls, tokens: np.ndarray, journaled: int = 0) -> "History":
        return cls(array("i", tokens.astype(np.int32).tobytes()), len(tokens), journaled)

    def copy(self) -> "History":
        return replace(self, tokens=self.tokens[:])

    def ids(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        return np.frombuffer(self.tokens[start:stop], np.int32)

    def replay(self, row: int) -> Feed:
        """The pending tokens, as they were fed before the rewind."""
        given = {name: values[: self.pending] for name, values in self.given.items()}
        return Feed(row, self.settled, self.ids(self.settled), 0, given)

    def next_observed(self, new: int, wanted: int, following: int, reach: int) -> int:
        """`Feed.observed` for `new` tokens that are about to be added. `reach` is the runner's."""
        end = len(self.tokens) + new
        if wanted:
            return end - wanted
        if new and following and reach:
            self.whole_from = max(self.whole_from, end + min(following, reach))
        return end + following - 1

    def extend(self, new: Feed, *, rewindable: bool) -> Feed:
        """Add new tokens, and return what the graph must be fed for them: any pending tokens, and then these."""
        self.undo, floor, fed = None, len(self.tokens), new
        if not len(new.ids):
            return new
        if self.journaled:
            fed = new._replace(replayed=self.journaled)
        if self.pending:
            old = self.replay(new.row)
            given = {name: np.concatenate([old.given[name], values]) for name, values in new.given.items()}
            fed = new._replace(ids=np.concatenate([old.ids, new.ids]), given=given)
        self.tokens.extend(new.ids.tolist())
        if rewindable:
            self.undo = Undo(self.settled, floor, len(self.tokens))
            self.given = {name: values.copy() for name, values in fed.given.items()}
        return fed


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """A row's rings, recurrent state and journal at one moment. Its caches only grow, so they need no copy."""

    runner: Runner
    tokens: np.ndarray
    tensors: Arrays
    journaled: int = 0  # see `History`

    @property
    def past(self) -> int:
        return len(self.tokens)

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + sum(values.nbytes for values in self.tensors.values())

    def __repr__(self) -> str:
        return f"Snapshot(past={self.past}, nbytes={self.nbytes})"


def refuse_assignment(*_: Any) -> NoReturn:
    raise ArchcError(
        "`state.past` cannot be assigned to, since a row's rings and recurrent state would not follow; "
        "use `rewind`, `truncate`, `restore` or `reset`"
    )


class Counts(np.ndarray):
    """`State.past`: a read-only array that says why. What is computed from it is a plain array."""

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self.flags.writeable:
            refuse_assignment()
        super().__setitem__(index, value)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if targets := options.get("out"):
            if any(isinstance(target, Counts) and not target.flags.writeable for target in targets):
                refuse_assignment()
            options["out"] = tuple(map(np.asarray, targets))
        plain = (np.asarray(operand) if isinstance(operand, Counts) else operand for operand in inputs)
        return getattr(ufunc, method)(*plain, **options)

    def __repr__(self) -> str:
        return repr(np.asarray(self))
