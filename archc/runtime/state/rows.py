"""The rows of a state, and everything that can be done to one between calls."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from archc import arguments
from archc.errors import ArchcError
from archc.runtime.runners.base import Arrays
from archc.runtime.runners.batching import Feed
from archc.runtime.state.file import save_state
from archc.runtime.state.history import Counts, History, Snapshot, refuse_assignment
from archc.runtime.state.journal import MOST_REWOUND
from archc.runtime.state.memory import OVERWRITTEN, Memory, Span, entries_held

if TYPE_CHECKING:
    from archc.runtime.model import Model

MOST_ROWS = 2**20
_unknown_ids = count(-1, -1)  # for tokens that nobody named: each differs, so that no two rows seem to share a prefix


class State:
    """What some sequences have seen, a row for each. One thread uses it at a time."""

    def __init__(self, model: "Model", memory: Memory, batch: int) -> None:
        self.model, self.memory, self.batch = model, memory, batch
        self._rows: defaultdict[int, History] = defaultdict(History)
        self._unsure: set[int] = set()  # rows that may be half advanced: a change to them has begun and not ended
        self._backup: Memory | None = None  # see `Undo`

    @property
    def past(self) -> np.ndarray:
        """The number of tokens in each row."""
        past = np.zeros(self.batch, np.int32)
        past[list(self._rows)] = [len(history.tokens) for history in self._rows.values()]
        past.flags.writeable = False
        return past.view(Counts)

    @past.setter
    def past(self, _: Any) -> None:
        refuse_assignment()

    @cached_property
    def can_truncate(self) -> bool:
        """Whether the model has only caches, so that a row can be cut to any length without a snapshot."""
        return all(tensor.kind == "cache" for tensor in self.memory.tensors.values())

    def length(self, row: int) -> int:
        """`past[row]`, in time that does not grow with the number of rows."""
        return len(self._rows[self._row(row)].tokens)

    def whole_from(self, row: int) -> int:
        """The length below which a row has no logits and cannot be kept. See `following` of `Model.outputs`."""
        return self._rows[self._row(row)].whole_from

    def tokens(self, row: int) -> np.ndarray:
        """The ids that a row holds."""
        return self._rows[self._row(row)].ids()

    def nbytes(self, row: int) -> int:
        """The size of what a row holds."""
        return self.memory.bytes_of(self.memory.held(self.length(row)))

    def copy(self) -> "State":
        """An independent state with the same rows."""
        settled = [self._rows[row].settled if row in self._rows else 0 for row in range(self.batch)]
        other = State(self.model, self.memory.copy(settled), self.batch)
        other._unsure = set(self._unsure)
        for row in self._rows:
            other._copy_history(self, row, row)
        return other

    __copy__ = copy  # two states that shared their memory would corrupt each other

    def __deepcopy__(self, memo: dict[int, Any]) -> "State":
        return self.copy()

    def reset(self, row: int) -> None:
        """Empty one row, and give its memory back."""
        with self._changing(row := self._row(row)):
            self._clear(row)

    def copy_row(self, source: int, target: int, snapshot: Snapshot | None = None, length: int | None = None) -> None:
        """Make `target` a copy of `source`, or of its prefix: as at a `snapshot`, or `length` tokens long."""
        source, target = self._sure(self._row(source, "source")), self._row(target, "target")
        if snapshot is not None and length is not None:
            raise ArchcError("give `snapshot` or `length`, not both")
        if snapshot is not None or length is not None:
            prefix = self._prefix(source, length) if snapshot is None else snapshot
            self._restore(source, target, prefix)
        elif source != target:
            with self._changing(target):
                self._clear(target)
                self.memory.copy_from(self.memory, source, target, self.memory.held(self._rows[source].settled))
                self._copy_history(self, source, target)

    def snapshot(self, row: int) -> Snapshot:
        """What `restore` needs to bring a row back to this length later."""
        self._require_whole(row := self._sure(self._row(row)), self.length(row))
        self.settle([row])
        tokens, journaled = self._rows[row].ids(), self._rows[row].journaled
        tokens.flags.writeable = False
        spans = self.memory.held(len(tokens), OVERWRITTEN) + self._entries(journaled)
        return Snapshot(self.model.runner, tokens, self.memory.read_spans(row, spans), journaled)

    def restore(self, row: int, snapshot: Snapshot) -> None:
        """Go back to a snapshot. The row's tokens must begin with the snapshot's, since its caches are kept."""
        self._restore(row := self._sure(self._row(row)), row, snapshot)

    def truncate(self, row: int, length: int) -> None:
        """Keep a row's first `length` tokens. See `can_truncate`."""
        self._restore(row := self._sure(self._row(row)), row, self._prefix(row, length))

    def rewind(self, counts: Sequence[int], rows: Sequence[int] | None = None) -> None:
        """Take back the last `counts` tokens of each row, or of each of `rows`, from its last call.

        That call must have been rewindable.
        """
        numbers = [arguments.integer("counts", number, 0) for number in arguments.several(counts)]
        taken = [(row, number) for row, number in zip(self._chosen(rows, len(numbers)), numbers, strict=True) if number]
        for row, number in taken:
            if (undo := self._rows[row].undo) is None:
                raise ArchcError(f"row {row} cannot be rewound: its last call was not made with rewindable=True")
            if number > (most := len(self._rows[row].tokens) - undo.floor):
                raise ArchcError(f"cannot rewind row {row} by {number}: it holds {most} tokens of its last call")
        for row, number in taken:
            with self._changing(row):
                self._rewind(self._rows[row], row, number)

    def save(self, path: str | PathLike[str]) -> None:
        """Write every row to a file, for `Model.load_state`."""
        name = arguments.path("path", path)
        self._chosen(None, self.batch)  # refuses rows that are half advanced
        for row, history in self._rows.items():
            self._require_whole(row, len(history.tokens))
        self.settle()
        with self._journals_applied():
            save_state(self, name)

    def assume(self, row: int, past: int, tokens: np.ndarray | None = None) -> None:
        """Declare that a row holds `past` tokens, for one whose memory was written directly."""
        row, past = self._row(row), arguments.integer("past", past, 0, self.model.max_context)
        self._rows[row] = History.of(np.full(past, next(_unknown_ids)) if tokens is None else tokens)

    def settle(self, rows: Sequence[int] | None = None) -> None:
        """Run the tokens that rewinds left pending, so that the memory holds all of each row."""
        histories = ((row, self._rows[row]) for row in (list(self._rows) if rows is None else rows))
        feeds = [history.replay(row) for row, history in histories if history.pending]
        if feeds:
            self._unsure.update([self._sure(feed.row) for feed in feeds])
            self.model.run(feeds, self.memory, {})
            self.finish(feeds)

    def begin(
        self,
        new: list[np.ndarray],
        rows: Any,
        wanted: list[int],
        given: list[Arrays],
        *,
        rewindable: bool = False,
        following: Sequence[int] = (),
    ) -> list[Feed]:
        """Check a call, and return what the graph must be fed. Its rows count as half advanced until `finish`."""
        chosen = self._chosen(rows, len(new))
        for row, ids, number in zip(chosen, new, wanted, strict=True):
            if (past := len(self._rows[row].tokens)) + len(ids) > self.model.max_context:
                raise ArchcError(
                    f"the context is full: row {row} has {past:,} tokens and got {len(ids):,} more, "
                    f"but the limit is {self.model.max_context:,}; build with a larger --max-context"
                )
            if number:
                self._require_whole(row, past + len(ids) - number + 1)
            if rewindable and len(ids) > MOST_REWOUND:
                raise ArchcError(
                    f"a rewindable call takes at most {MOST_REWOUND} tokens a row, and row {row} got {len(ids):,}"
                )
        recorded = rewindable and bool(self.memory.journals)
        backed_up = rewindable and not recorded and not self.can_truncate
        if backed_up:  # each partial rewind adds to what is pending, which must not grow without end
            self.settle([row for row in chosen if self._rows[row].pending > MOST_REWOUND])
            self._backup = self._backup or self.memory.empty()
        self._unsure.update(chosen)
        feeds = []
        reach = None if rewindable else self.model.runner.reach  # a rewind may keep the state after any token
        for row, ids, number, values, more in zip(chosen, new, wanted, given, following or [0] * len(new), strict=True):
            history = self._rows[row]
            observed = 0 if reach is None else history.next_observed(len(ids), number, more, reach)
            feed = Feed(row, history.settled, ids, number, values, recorded=recorded, observed=observed)
            feeds.append(history.extend(feed, rewindable=rewindable))
            if backed_up and (undo := history.undo):
                assert self._backup
                self._backup.copy_from(self.memory, row, row, self._overwritten(undo.base, undo.end))
        return feeds

    def finish(self, feeds: list[Feed]) -> None:
        for feed in feeds:
            history = self._rows[feed.row]
            history.settled = feed.past + len(feed.ids)
            if len(feed.ids):
                history.journaled = len(feed.ids) * feed.recorded
            self._unsure.remove(feed.row)

    def doubt(self, feeds: list[Feed]) -> None:
        """For a call that failed in a later stage, after `finish`."""
        self._unsure.update(feed.row for feed in feeds)

    def _require_whole(self, row: int, length: int) -> None:
        if length < (needed := self._rows[row].whole_from):
            raise ArchcError(
                f"row {row} was fed with `following`, so it has no logits and cannot be kept "
                f"until it holds {needed:,} tokens"
            )

    def _rewind(self, history: History, row: int, number: int) -> None:
        """Take back a row's last tokens."""
        del history.tokens[-number:]
        kept = self._from_backup(history, row) if self._backup else len(history.tokens)
        if history.journaled:
            history.journaled -= number
        self.memory.erase(row, self._between(kept, history.settled, ("cache",)))
        history.settled = kept

    def _from_backup(self, history: History, row: int) -> int:
        """Restore the rings and recurrent state of a row that has no journal, and return the tokens that they hold.

        After a call longer than `Memory.longest_undone`, the row returns to where it was before the call, and the
        tokens that it keeps are pending until its next.
        """
        assert history.undo and self._backup
        base, end = history.undo.base, history.undo.end
        kept = len(history.tokens) if end - base <= self.memory.longest_undone else base
        self.memory.copy_from(self._backup, row, row, self._overwritten(kept, end))
        return kept

    def _entries(self, number: int) -> list[Span]:
        """The first entries of a row's journal, which has a part in each stage."""
        return [Span(name, 0, number) for name in self.memory.journals if number]

    @contextmanager
    def _journals_applied(self) -> Iterator[None]:
        """For a while, rings and recurrent state hold every token. Afterwards each row can be rewound as before."""
        before = {row: self.snapshot(row) for row, history in self._rows.items() if history.journaled}
        self._unsure.update(before)
        feeds = [Feed(row, old.past, old.tokens[:0], 0, replayed=old.journaled) for row, old in sorted(before.items())]
        self.model.apply_journals(feeds, self.memory)
        try:
            yield
        finally:
            for row, snapshot in before.items():
                for name, values in snapshot.tensors.items():
                    self.memory.write(name, row, 0, values)
                self._unsure.remove(row)

    def _overwritten(self, start: int, end: int) -> list[Span]:
        """The recurrent state, and the ring entries of these positions."""
        spans = []
        for name, tensor in self.memory.tensors.items():
            if tensor.kind in OVERWRITTEN:
                capacity = self.memory.layouts[name].capacity
                first, stop = start % capacity, start % capacity + min(end - start, capacity)
                spans.append(Span(name, first, min(stop, capacity)))
                if stop > capacity:
                    spans.append(Span(name, 0, stop - capacity))
        return spans

    def _between(self, fewer: int, more: int, kinds: Sequence[str]) -> list[Span]:
        """The entries that a row of `more` tokens has written and one of `fewer` has not."""
        tensors = ((name, tensor) for name, tensor in self.memory.tensors.items() if tensor.kind in kinds)
        spans = (Span(name, entries_held(tensor, fewer), entries_held(tensor, more)) for name, tensor in tensors)
        return [span for span in spans if span.start < span.stop]

    def _prefix(self, row: int, length: Any) -> Snapshot:
        """A snapshot of a row's first tokens, where they can be had without one."""
        past = len(self._rows[row].tokens)
        if (length := arguments.integer("length", length, 0, past)) == past:
            return self.snapshot(row)
        if length and not self.can_truncate:
            raise ArchcError(
                f"row {row} cannot be cut to {length:,} tokens, since this model has rings or recurrent state; "
                "take a `snapshot` at that length and `restore` it"
            )
        return Snapshot(self.model.runner, self._rows[row].ids(0, length), {})

    def _restore(self, source: int, target: int, snapshot: Snapshot) -> None:
        if not isinstance(snapshot, Snapshot) or snapshot.runner is not self.model.runner:
            raise ArchcError("the snapshot is not this model's; make one with `state.snapshot`")
        history, memory = self._rows[source], self.memory
        if caches := memory.held(snapshot.past, ("cache",)):
            if not np.array_equal(history.ids(0, snapshot.past), snapshot.tokens):
                raise ArchcError(
                    f"row {source} does not begin with the snapshot's {snapshot.past:,} tokens, "
                    "so its caches do not hold them"
                )
            if history.settled < snapshot.past:
                self.settle([source])
        with self._changing(target):
            if source == target:
                memory.erase(target, self._between(snapshot.past, history.settled, ("cache", *OVERWRITTEN)))
            else:
                self._clear(target)
                memory.copy_from(memory, source, target, caches)
            for name, values in snapshot.tensors.items():
                memory.write(name, target, 0, values)
            self._rows[target] = History.of(snapshot.tokens, snapshot.journaled)

    def _copy_history(self, state: "State", source: int, target: int) -> None:
        history = self._rows[target] = state._rows[source].copy()
        if history.journaled:
            self.memory.copy_from(state.memory, source, target, self._entries(history.journaled))
        if state._backup and (undo := history.undo):
            self._backup = self._backup or self.memory.empty()
            self._backup.copy_from(state._backup, source, target, self._overwritten(undo.base, undo.end))

    def _clear(self, row: int) -> None:
        self.memory.clear(row)
        if self._backup:
            self._backup.clear(row)
        self._rows.pop(row, None)

    @contextmanager
    def _changing(self, row: int) -> Iterator[None]:
        self._unsure.add(row)
        yield
        self._unsure.remove(row)

    def _row(self, row: Any, name: str = "row") -> int:
        if not 0 <= (row := arguments.integer(name, row)) < self.batch:
            raise ArchcError(f"there is no row {row} in a batch of {self.batch}")
        return row

    def _chosen(self, rows: Any, number: int) -> Sequence[int]:
        """`rows`, or every row, if there are `number` of them and all are sound."""
        chosen = range(self.batch) if rows is None else [self._row(row, "rows") for row in arguments.several(rows)]
        if len(chosen) != number:
            raise ArchcError(
                f"got {number} rows for a state of {self.batch}; `rows` names a subset"
                if rows is None
                else f"got {number} rows, but `rows` names {len(chosen)}"
            )
        if rows is not None and len(set(chosen)) < number:
            raise ArchcError(f"`rows` names a row twice: {chosen}")
        if self._unsure:
            self._sure(*chosen)
        return chosen

    def _sure(self, *rows: int) -> int:
        """The first of the rows, if none is half advanced."""
        if unsure := sorted(self._unsure.intersection(rows)):
            raise ArchcError(
                f"a call on this state failed or is still running, so rows {unsure} may be half advanced; "
                "reset them, or go on from a copy"
            )
        return rows[0]
