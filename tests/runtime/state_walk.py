"""A seeded walk through everything that can be done to a state, held to fresh runs of the same tokens."""

from collections import Counter

import numpy as np
import pytest

from archc import ArchcError

ROWS = 4


class Walk:
    def __init__(self, model, folder, seed, reference=None, atol=2e-4):
        self.model, self.folder, self.reference, self.atol = model, folder, reference or model, atol
        self.random, self.done = np.random.default_rng(seed), Counter()
        self.state = model.new_state(ROWS)
        self.tokens = [[] for _ in range(ROWS)]
        self.rewindable = [0] * ROWS  # tokens that each row may give back
        self.snapshots = []

    def run(self, steps):
        moves = ["feed"] * 3 + ["speculate"] * 4 + ["rewind", "copy_row", "reset", "save", "copy", "restore"]
        while self.done.total() < steps:
            for move in self.random.permutation(moves):
                getattr(self, move)()
                self.done[move] += 1
                assert [self.state.tokens(row).tolist() for row in range(ROWS)] == self.tokens
                assert self.state.past.tolist() == list(map(len, self.tokens))
        self.call(range(ROWS), [1] * ROWS)

    def feed(self):
        rows = self._some_rows()
        self.call(rows, self.random.choice([0, 1, 1, 2, 7, 23, 45], len(rows)))

    def speculate(self):
        rows = self._some_rows()
        self.call(rows, self.random.choice([1, 2, 3, 5, 9, 16], len(rows)), rewindable=True)
        self.rewind()

    def rewind(self):
        counts = [int(self.random.integers(most + 1)) for most in self.rewindable]
        self.state.rewind(counts)
        for row, count in enumerate(counts):
            self.tokens[row] = self.tokens[row][: len(self.tokens[row]) - count]
            self.rewindable[row] -= count

    def copy_row(self):
        source, target = self.random.integers(ROWS, size=2)
        self.state.copy_row(source, target)
        self.tokens[target], self.rewindable[target] = self.tokens[source], self.rewindable[source]

    def reset(self):
        self.state.reset(row := self.random.integers(ROWS))
        self.tokens[row], self.rewindable[row] = [], 0

    def save(self):
        self.state.save(self.folder / "state.safetensors")
        if self.random.integers(3):
            self.state, self.rewindable = self.model.load_state(self.folder / "state.safetensors"), [0] * ROWS

    def copy(self):
        spoiled, self.state = self.state, self.state.copy()
        spoiled.reset(0)
        self.model([[1]], spoiled, rows=[0])

    def restore(self):
        """Go back to an earlier snapshot, in its own row or in another."""
        row, target = self.random.integers(ROWS, size=2)
        self.snapshots.append(self.state.snapshot(row))
        self.call([row], [self.random.choice([3, 30])])
        snapshot = self.snapshots[self.random.choice([-1, -1, 0])]
        if self.tokens[row][: snapshot.past] != (prefix := snapshot.tokens.tolist()):
            with pytest.raises(ArchcError, match="does not begin with the snapshot's"):
                self.state.copy_row(row, target, snapshot)
            return
        self.state.copy_row(row, target, snapshot)
        self.tokens[target], self.rewindable[target] = prefix, 0
        self.call([target], [2])

    def _some_rows(self):
        return self.random.permutation(ROWS)[: self.random.integers(1, ROWS + 1)].tolist()

    def call(self, rows, lengths, rewindable=False):
        room = [self.model.max_context - len(self.tokens[row]) for row in rows]
        new = [self.random.integers(self.model.vocab, size=size).tolist() for size in np.minimum(lengths, room)]
        got = self.model(new, self.state, rows=rows, all_logits=True, rewindable=rewindable)
        for row, ids, logits in zip(rows, new, got, strict=True):
            self.tokens[row], self.rewindable[row] = self.tokens[row] + ids, len(ids) * rewindable
            assert len(logits) == len(ids)
            if ids:
                (expected,) = self.reference([self.tokens[row]], last=len(ids))
                np.testing.assert_allclose(logits, expected, atol=self.atol, err_msg=f"row {row} after {self.done}")
