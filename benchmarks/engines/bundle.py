"""An archc bundle, through the public Python interface."""

import numpy as np

import archc
from benchmarks.engines.base import CHUNK, Engine, Logits, Tokens, Workload


class Runtime(Engine):
    def __init__(self, workload: Workload, path: str, threads: int) -> None:
        super().__init__(workload)
        self.model = archc.load(path, threads=threads)
        # Weights are mapped, so this reads in the last layer's experts, which a prefill leaves alone.
        self.model(workload.tokens(CHUNK, seed=0)[:1], all_logits=True)
        self.state = self.model.new_state(workload.batch)

    def feed(self, tokens: Tokens) -> Logits:
        return np.asarray(self.model(tokens, self.state, rows=None if len(tokens) == self.state.batch else [0]))

    def feed_all(self, tokens: Tokens) -> Logits:
        return np.asarray(self.model(tokens, self.state, all_logits=True)[0])

    def mark(self) -> None:
        for row in range(1, self.state.batch):
            self.state.copy_row(0, row)
        self.marked = self.state.copy()

    def rewind(self) -> None:
        self.state = self.marked.copy()
