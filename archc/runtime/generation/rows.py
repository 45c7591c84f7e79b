"""The rows of one state: which are free, and which prefixes they still hold.

A cache keeps every token, so it can be cut back to any prefix. Rings and recurrent state cannot. A model that has
them goes on only from the end of a row, or from a snapshot of them that was taken on the way.
"""

from collections import OrderedDict

import numpy as np

from archc.runtime.history import Snapshot
from archc.runtime.model import Model

RECENT_SNAPSHOTS = 11  # a row keeps these and its first, which others are the likeliest to share


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differ = np.flatnonzero(first[:length] != second[:length])
    return int(differ[0]) if len(differ) else length


class Rows:
    """`budget` is the bytes that snapshots and idle rows may keep. With 0, no prefix is reused."""

    def __init__(self, model: Model, count: int, budget: int) -> None:
        self.state, self.budget = model.new_state(count), budget
        self.idle = list(range(count))  # the next to be overwritten comes first
        self.takes_snapshots = budget > 0 and not self.state.can_truncate
        self._turn_ends = [0] * count
        self._snapshots: list[dict[int, Snapshot]] = [{} for _ in range(count)]  # of each row, by their lengths
        self._by_age = OrderedDict[int, Snapshot]()  # by identity, since rows share them; least recently used first

    def take(self, prefix: np.ndarray, turn_end: int) -> tuple[int, int]:
        """An idle row, which holds as much of `prefix` as it can. Also returns how much of it any row had."""
        rows = range(len(self._turn_ends))
        shared = [common_length(self.state.tokens(row), prefix) if self.budget else 0 for row in rows]
        # A prompt that continues a row's conversation takes that row. One that branches off leaves it whole.
        continues = [row in self.idle and 0 < self._turn_ends[row] <= shared[row] for row in rows]
        source = max(rows, key=lambda row: (self._resumable(row, shared[row]), continues[row]))
        row = source if continues[source] else self.idle[0]
        self._resume(source, row, self._resumable(source, shared[source]))
        self.idle.remove(row)
        self._turn_ends[row] = turn_end
        return row, max(shared)

    def release(self, row: int) -> None:
        self.idle.append(row)
        if not self.budget:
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
        if self.takes_snapshots and (past := int(self.state.past[row])) and past not in self._snapshots[row]:
            snapshot = self._snapshots[row][past] = self.state.snapshot(row)
            self._by_age[id(snapshot)] = snapshot
            first, *later = sorted(self._snapshots[row])
            self._keep(row, {it: self._snapshots[row][it] for it in (first, *later[-RECENT_SNAPSHOTS:])})
            self._trim()

    def _resumable(self, row: int, shared: int) -> int:
        """The longest prefix of at most `shared` tokens that this row can go on from."""
        if self.state.can_truncate or shared == self.state.past[row]:
            return shared
        return max((length for length in self._snapshots[row] if length <= shared), default=0)

    def _resume(self, source: int, row: int, length: int) -> None:
        state, snapshot = self.state, self._snapshots[source].get(length)
        if not length:
            state.reset(row)
        elif length == state.past[source]:
            if row != source:
                state.copy_row(source, row)
        elif snapshot is None:
            state.truncate(row, length) if row == source else state.copy_row(source, row, length=length)
        else:
            state.restore(row, snapshot) if row == source else state.copy_row(source, row, snapshot=snapshot)
        if snapshot is not None:
            self._by_age.move_to_end(id(snapshot))
        self._keep(row, {past: it for past, it in self._snapshots[source].items() if past <= length})

    def _empty(self, row: int) -> None:
        self.state.reset(row)
        self._turn_ends[row] = 0
        self._keep(row, {})
        self.idle.remove(row)
        self.idle.insert(0, row)

    def _keep(self, row: int, snapshots: dict[int, Snapshot]) -> None:
        """Set a row's snapshots, and forget those that no row has now."""
        before, self._snapshots[row] = self._snapshots[row], snapshots
        for past, snapshot in before.items():
            if not any(held.get(past) is snapshot for held in self._snapshots):
                del self._by_age[id(snapshot)]

    def _trim(self) -> None:
        """Drop the oldest snapshots or idle rows, whichever take more. The row that was released last stays."""
        while True:
            rows = [row for row in self.idle[:-1] if self.state.past[row]]
            in_rows, in_snapshots = sum(map(self.state.nbytes, rows)), sum(it.nbytes for it in self._by_age.values())
            if in_rows + in_snapshots <= self.budget:
                return
            if in_rows > in_snapshots:
                self._empty(rows[0])
            else:
                _, oldest = self._by_age.popitem(last=False)
                for held in self._snapshots:
                    if held.get(oldest.past) is oldest:
                        del held[oldest.past]
