"""The rows of one state: which are free, and which prefixes they still hold.

A cache keeps every token, so it can be cut back to any prefix. Rings and recurrent state cannot. A model that has
them goes on only from the end of a row, or from a snapshot of them that was taken on the way.
"""

from collections import Counter, OrderedDict

import numpy as np

from archc.runtime.model import Model
from archc.runtime.state.history import Snapshot

RECENT_SNAPSHOTS = 11  # a row keeps this many, and also its first, which other prompts are the likeliest to share


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differ = np.flatnonzero(first[:length] != second[:length])
    return int(differ[0]) if len(differ) else length


class PrefixCache:
    """`budget` is the bytes that snapshots and idle rows may keep. With 0, no prefix is reused."""

    def __init__(self, model: Model, count: int, budget: int) -> None:
        self.state, self.budget = model.new_state(count), budget
        self.idle = list(range(count))  # the next to be overwritten comes first
        self.takes_snapshots = budget > 0 and not self.state.can_truncate
        self._turn_ends = [0] * count
        self._snapshots: list[dict[int, Snapshot]] = [{} for _ in range(count)]  # of each row, by their lengths
        self._by_age = OrderedDict[int, Snapshot]()  # by identity, since rows share them; least recently used first
        self._holders = Counter[int]()  # the number of rows that have each of those
        self._snapshot_bytes = 0
        self._idle_bytes: dict[int, int] = {}  # of each idle row that holds tokens, in the order of `idle`

    def take(self, prefix: np.ndarray, turn_end: int) -> tuple[int, int, int]:
        """An idle row, which holds as much of `prefix` as it can.

        Also returns the row that it got that from, and how much of the prefix any row had.
        """
        first_idle, state = self.idle[0], self.state
        held = [row for row in range(state.batch) if self.budget and state.length(row)] or [first_idle]
        shared = {row: common_length(state.tokens(row), prefix) for row in held}
        # A prompt that continues a row's conversation takes that row. One that branches off copies the shared prefix.
        continues = {row: row in self._idle_bytes and 0 < self._turn_ends[row] <= shared[row] for row in held}
        resumable = {row: self._resumable(row, shared[row], len(prefix)) for row in held}
        source = max(held, key=lambda row: (resumable[row], continues[row]))
        row = source if continues[source] else first_idle
        self._resume(source, row, resumable[source])
        self.idle.remove(row)
        self._idle_bytes.pop(row, None)
        self._turn_ends[row] = turn_end
        return row, source, max(shared.values())

    def release(self, row: int) -> None:
        self.idle.append(row)
        if self.budget and self.state.length(row):
            self._idle_bytes[row] = self.state.nbytes(row)
        else:
            self._empty(row)
        self._trim()

    def discard(self, row: int) -> None:
        """Release a row whose content cannot be trusted."""
        self.idle.append(row)
        self._empty(row)

    def discard_all(self) -> None:
        self.idle = []
        for row in reversed(range(len(self._turn_ends))):
            self.discard(row)

    def snapshot(self, row: int) -> None:
        past = self.state.length(row)
        if self.takes_snapshots and past >= max(self.state.whole_from(row), 1) and past not in self._snapshots[row]:
            snapshot = self._snapshots[row][past] = self.state.snapshot(row)
            self._by_age[id(snapshot)] = snapshot
            self._holders[id(snapshot)] = 1
            self._snapshot_bytes += snapshot.nbytes
            first, *later = sorted(self._snapshots[row])
            self._keep(row, {length: self._snapshots[row][length] for length in (first, *later[-RECENT_SNAPSHOTS:])})
            self._trim()

    def _resumable(self, row: int, shared: int, total: int) -> int:
        """The longest prefix of at most `shared` tokens that this row can go on from, to `total` tokens."""
        if self.state.can_truncate or (shared == self.state.length(row) and total >= self.state.whole_from(row)):
            return shared
        return max((length for length in self._snapshots[row] if length <= shared), default=0)

    def _resume(self, source: int, row: int, length: int) -> None:
        state, snapshot = self.state, self._snapshots[source].get(length)
        if not length:
            state.reset(row)
        elif length == state.length(source):
            if row != source:
                state.copy_row(source, row)
        elif snapshot is None:
            state.truncate(row, length) if row == source else state.copy_row(source, row, length=length)
        else:
            state.restore(row, snapshot) if row == source else state.copy_row(source, row, snapshot=snapshot)
        if snapshot is not None:
            self._by_age.move_to_end(id(snapshot))
        self._keep(row, {past: kept for past, kept in self._snapshots[source].items() if past <= length})

    def _empty(self, row: int) -> None:
        self.state.reset(row)
        self._idle_bytes.pop(row, None)
        self._turn_ends[row] = 0
        self._keep(row, {})
        self.idle.remove(row)
        self.idle.insert(0, row)

    def _keep(self, row: int, snapshots: dict[int, Snapshot]) -> None:
        """Set a row's snapshots, and forget those that no row has now."""
        before, self._snapshots[row] = self._snapshots[row], snapshots
        self._holders.update(map(id, snapshots.values()))
        for snapshot in before.values():
            self._holders[id(snapshot)] -= 1
            if not self._holders[id(snapshot)]:
                self._forget(snapshot)

    def _forget(self, snapshot: Snapshot) -> None:
        del self._by_age[id(snapshot)], self._holders[id(snapshot)]
        self._snapshot_bytes -= snapshot.nbytes

    def _trim(self) -> None:
        """Drop the oldest snapshots or idle rows, whichever take more. The row that was released last stays."""
        while True:
            in_rows = sum(self._idle_bytes.values()) - (self._idle_bytes.get(self.idle[-1], 0) if self.idle else 0)
            if in_rows + self._snapshot_bytes <= self.budget:
                return
            if in_rows > self._snapshot_bytes:
                self._empty(next(iter(self._idle_bytes)))
            else:
                self._forget(oldest := next(iter(self._by_age.values())))
                for held in self._snapshots:
                    if held.get(oldest.past) is oldest:
                        del held[oldest.past]
