"""Guessing with a model's own prediction head.

The head reads pairs: the model's hidden state at a position, and the token at the next. It has a state of its own, with
a row for each of the model's. That row holds some of the sequence's pairs in order, and not always all of them: a pair
that is left out can make a guess worse, but never an answer.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from archc.bundle import Bundle
from archc.ir.signature import HIDDEN, LOGITS, PREVIOUS
from archc.runtime.generation.step_costs import Reads, StepCosts
from archc.runtime.model import Model
from archc.runtime.runners.base import Runner
from archc.runtime.state.history import Snapshot

MOST_UNREAD = 256  # hidden states that a row keeps for the head to read at its next guess
FEWEST_READ = 16  # of a prompt's last tokens, whatever they cost
PROMPT_LOSS = 0.008  # the share of a request's time that reading more of its prompt may take
PROMPT_TOKENS_A_STEP = 20  # that take as long as one step of decoding
USUAL_ANSWER = 128  # tokens; a request that allows more is not counted on to use them


class Head(Model):
    """A loaded prediction head."""

    def __init__(self, runner: Runner, bundle: Bundle) -> None:
        super().__init__(runner, bundle.options.max_context)
        self.reads = Reads(**bundle.details["reads"])
        self.borrows: bool = bundle.details["borrows"]  # the model's keys and values, and so reads no prompt

    def affordable(self, model: Model, prompt_tokens: int, max_tokens: int) -> int:
        """How many of a prompt's last tokens it should read, if this many are computed.

        For each, the model computes logits and finishes its last layer, and the head fills its cache. That is about
        one and a half times the arithmetic of a guess.
        """
        cost = 1.5 * self.reads.arithmetic / model.reads.arithmetic
        work = prompt_tokens + PROMPT_TOKENS_A_STEP * min(max_tokens, USUAL_ANSWER)
        return max(int(PROMPT_LOSS * work / cost), FEWEST_READ)


@dataclass
class Trail:
    """Where in one sequence the head has been."""

    read: list[int] = field(default_factory=list)  # the model's position of each pair in the head's row
    unread: dict[int, np.ndarray] = field(default_factory=dict)  # later hidden states by position, in order


class HeadGuesser:
    """Follows the rows of a model's state."""

    def __init__(self, head: Head, rows: int) -> None:
        self.head, self.state = head, head.new_state(rows)
        self.costs = StepCosts(head.reads, self.state.memory)
        self.trails: defaultdict[int, Trail] = defaultdict(Trail)

    def resume(self, row: int, source: int, prompt: np.ndarray, reused: int) -> None:
        """The model's `row` now holds the first `reused` tokens of this prompt, which it took from `source`."""
        old, state = self.trails.get(source, Trail()), self.state
        kept = bisect_left(old.read, reused)
        if kept and state.tokens(source)[kept - 1] != prompt[old.read[kept - 1] + 1]:
            kept -= 1  # that pair's token is the first in which the two prompts differ
        if kept and kept == len(old.read):
            state.copy_row(source, row)
        elif kept and state.can_truncate:
            state.copy_row(source, row, length=kept)
        else:
            kept = 0
            state.reset(row)
        self.trails[row] = Trail(old.read[:kept], {at: hidden for at, hidden in old.unread.items() if at < reused})

    def forget(self, row: int) -> None:
        self.state.reset(row)
        self.trails.pop(row, None)

    def note(self, row: int, end: int, hidden: np.ndarray, prompt: np.ndarray) -> None:
        """Keep the hidden states of the positions before `end`. A long prompt is read on the way."""
        unread = self.trails[row].unread
        unread.update(enumerate(hidden, end - len(hidden)))
        if len(unread) > MOST_UNREAD and end < len(prompt):
            self._read({row: prompt}, last=0)
        while len(unread) > MOST_UNREAD and end > len(prompt):
            del unread[next(iter(unread))]

    def guess(self, tokens: Mapping[int, np.ndarray], counts: Mapping[int, int]) -> dict[int, list[int]]:
        """So many tokens to follow each row's `tokens`, of which the model has seen all but the last."""
        if not (rows := list(counts)):
            return {}
        outputs = self._read({row: tokens[row] for row in rows}, last=1)
        snapshots = self._snapshots([row for row in rows if counts[row] > 1])
        guesses: dict[int, list[int]] = {row: [] for row in rows}
        while True:
            for row, (logits,) in zip(rows, outputs[LOGITS], strict=True):
                guesses[row].append(int(logits.argmax()))
            going = {
                row: own for row, own in zip(rows, outputs[HIDDEN], strict=True) if len(guesses[row]) < counts[row]
            }
            if not (rows := list(going)):
                break
            ids = [guesses[row][-1:] for row in rows]
            outputs = self._go_on(ids, going)
        for row, snapshot in snapshots.items():  # accepted guesses are read again, with the model's true states
            self.state.restore(row, snapshot)
        return guesses

    def _snapshots(self, rows: list[int]) -> dict[int, Snapshot]:
        """What takes these rows back from reading their own guesses."""
        return {row: self.state.snapshot(row) for row in rows}

    def _go_on(self, ids: list[list[int]], hidden: Mapping[int, np.ndarray]) -> Mapping[str, Any]:
        """Feed each row one token, with one hidden state."""
        return self.head.outputs(ids, self.state, given={PREVIOUS: list(hidden.values())}, rows=list(hidden))

    def _read(self, tokens: Mapping[int, np.ndarray], last: int) -> Mapping[str, Any]:
        """Feed the head each row's unread pairs."""
        trails = [self.trails[row] for row in tokens]
        ids = [known[np.array(list(trail.unread)) + 1] for known, trail in zip(tokens.values(), trails, strict=True)]
        given = {PREVIOUS: [np.stack(list(trail.unread.values())) for trail in trails]}
        outputs = self.head.outputs(ids, self.state, given=given, rows=list(tokens), last=last)
        for trail in trails:
            trail.read += trail.unread
            trail.unread.clear()
        return outputs
