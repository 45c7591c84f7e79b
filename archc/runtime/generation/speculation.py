"""Guessing the next few tokens, so that one step of the model can check them all.

The sampler chooses every token from the model's own logits, and a guess is kept only where it equals that choice.
So guesses change the speed and never the answer. Costs are in plain decoding steps, as `StepCosts` estimates them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from archc.runtime.generation.step_costs import Cost
from archc.runtime.model import Model
from archc.runtime.state.journal import MOST_REWOUND

MOST_GUESSES = MOST_REWOUND - 1  # a step also feeds the answer's newest token
SHORTEST_MATCH, STRONG_MATCH, LONGEST_MATCH = 2, 4, 8  # tokens at the end of the text that also occur earlier
ALLOWED_LOSS = 0.01  # added to an answer's savings at each step, so that one that has stopped guessing tries again
MOST_SAVED = 8.0  # savings past this are forgotten, so that an answer soon stops when its guesses turn bad
MOST_LOST = 0.75  # the lowest that a step's guesses may bring the savings, even if all of them are wrong


@dataclass
class Savings:
    """The steps that guessing has saved one answer, less what it has cost.

    While that is negative, the answer does not guess from a short match. Looking up can thus lose it at most one step,
    and `ALLOWED_LOSS` of the others.
    """

    steps: float = 1 - MOST_LOST
    draft_length: int = 3  # of a draft model's next guess: it grows while all are right

    def affordable(self, count: int, loss: Cost) -> int:
        """How many of these guesses the answer can afford to have wrong, if they would pay when right."""
        while count and loss(count) > self.steps + MOST_LOST:
            count -= 1
        return count if count and loss(count) < count else 0

    def record(self, guessed: int, right: int, loss: Cost) -> None:
        """After each step."""
        self.steps = min(self.steps + right + ALLOWED_LOSS - (loss(guessed) if guessed else 0), MOST_SAVED)
        if guessed:
            self.draft_length = min(self.draft_length + 1, MOST_GUESSES) if right == guessed else right + 1


def look_up(tokens: np.ndarray) -> tuple[int, np.ndarray]:
    """The length of the longest ending that also occurs earlier, and all that followed its latest occurrence."""
    ends, length = np.arange(1, len(tokens)), 0  # each candidate occurrence stops before tokens[end]
    while length < min(LONGEST_MATCH, len(tokens)):
        longer = ends[ends > length]
        longer = longer[tokens[longer - length - 1] == tokens[-length - 1]]
        if not len(longer):
            break
        ends, length = longer, length + 1
    return length, tokens[ends[-1] :] if length else tokens[:0]


class Draft:
    """A smaller model with the same tokenizer. `cost` is that of its step. It follows up to `rows` answers."""

    def __init__(self, model: Model, cost: float, rows: int) -> None:
        self.model, self.cost = model, cost
        self._state = model.new_state(rows)

    def guess(self, row: int, tokens: np.ndarray, count: int, vocab: int) -> list[int]:
        """Its likeliest continuation. While it is still reading a long prompt, a chunk a step, it has none."""
        model, state = self.model, self._state
        if len(tokens) + count > model.max_context or tokens.max() >= model.vocab:
            return []
        if len(held := state.tokens(row)) >= len(tokens) or not np.array_equal(held, tokens[: len(held)]):
            state.reset(row)

        def likeliest_after(ids: Any) -> int:
            ((logits,),) = model.advance([ids], state, rows=[row])
            return int(logits[:vocab].argmax())

        guesses = [likeliest_after(tokens[state.length(row) :][: model.chunk])]
        if state.length(row) < len(tokens):
            return []
        snapshot = state.snapshot(row)
        while len(guesses) < count:
            guesses.append(likeliest_after(guesses[-1:]))
        state.restore(row, snapshot)
        return guesses


def guess(
    row: int, tokens: np.ndarray, room: int, savings: Savings, loss: Cost, draft: Draft | None, vocab: int
) -> list[int]:
    """Up to `room` tokens that may follow `tokens`. `loss` is what some guesses add to a step's cost."""
    if room < 1 or savings.steps <= -MOST_LOST:
        return []
    length, following = look_up(tokens)
    if length >= STRONG_MATCH or (length >= SHORTEST_MATCH and savings.steps > 0 and not draft):
        count = savings.affordable(min(2 * length if length >= STRONG_MATCH else length, room, MOST_GUESSES), loss)
        return np.resize(following, count).tolist()  # repeated, if it reaches the end
    if draft and (count := savings.affordable(min(savings.draft_length, room), loss)):
        guesses = draft.guess(row, tokens, count, vocab)
        savings.steps -= draft.cost * len(guesses)
        return guesses
    return []
