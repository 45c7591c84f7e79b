"""Guessing with a head that attends to its model's keys and values, and makes none of its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from archc.ir.onnx_types import numpy_dtype
from archc.runtime.generation.head import Head, HeadGuesser, Trail
from archc.runtime.model import State
from archc.runtime.state.history import Snapshot
from archc.runtime.state.journal import MOST_REWOUND


class AssistantGuesser(HeadGuesser):
    """Every guess of a step is made at the model's last position.

    The head's rows hold copies of the model's entries, so nothing that it does can change an answer. A hidden state
    brings its token's entries along. Those of a prompt are copied from the model's row.
    """

    def __init__(self, head: Head, lender: State) -> None:
        super().__init__(head, lender.batch)
        self.lender = lender

    def resume(self, row: int, source: int, prompt: np.ndarray, reused: int) -> None:
        self.forget(row)

    def _read(self, tokens: Mapping[int, np.ndarray], last: int) -> Mapping[str, Any]:
        for row in tokens:
            unread, held = self.trails[row].unread, self.state.length(row)
            if next(iter(unread)) > held:
                newest = dict(list(unread.items())[-MOST_REWOUND:])  # the model's rings lack what its journal holds
                self._copy(row, held, next(iter(newest)))
                self.trails[row] = Trail(unread=newest)
        return super()._read(tokens, last)

    def _snapshots(self, rows: list[int]) -> dict[int, Snapshot]:
        return {}

    def _go_on(self, ids: list[list[int]], hidden: Mapping[int, np.ndarray]) -> Mapping[str, Any]:
        for row in hidden:  # each call writes the same entries at this position again
            self.state.assume(row, self.lender.length(row) - 1)
        return super()._go_on(ids, hidden)

    def _copy(self, row: int, start: int, stop: int) -> None:
        """Bring a row from `start` tokens to `stop`. A ring holds only the last of them, and may wrap around."""
        self.lender.settle([row])
        self.state.assume(row, stop)
        ours, theirs = self.state.memory, self.lender.memory
        for name, tensor in self.head.signature.state.items():
            capacity = tensor.shape[1]
            position = max(start, stop - capacity)
            while position < stop:
                first = position % capacity
                entries = theirs.read(name, row, slice(first, first + stop - position))
                values = entries.astype(np.float32) * np.float32(theirs.tensors[name].scale)
                ours.write(name, row, first, values.astype(numpy_dtype(tensor.dtype)))
                position += entries.shape[1]
