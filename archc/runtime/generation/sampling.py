"""How the tokens of one answer are to be chosen: its settings, and what it has said so far."""

from collections import Counter
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np

from archc import arguments

COLDEST = 1e-6  # a lower temperature is greedy

Sparse = tuple[np.ndarray, np.ndarray]  # distinct token ids, and a number for each


@dataclass
class Sampling:
    """The defaults are greedy. The filters apply in this order, after the penalties, as in transformers."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # scales the logits of the tokens in the prompt or the answer
    presence_penalty: float = 0.0  # taken once from the logit of each token in the answer
    frequency_penalty: float = 0.0  # taken once for each time that it is there
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None  # report each token's log-probability, and this many of the likeliest tokens

    def __post_init__(self) -> None:
        self.temperature = arguments.real("temperature", self.temperature, 0, 1e6)
        self.top_k = max(arguments.integer("top_k", self.top_k, -1), 0)
        self.top_p = arguments.real("top_p", self.top_p, 0, 1)
        self.min_p = arguments.real("min_p", self.min_p, 0, 1)
        self.repetition_penalty = arguments.real("repetition_penalty", self.repetition_penalty, 0.01, 100)
        self.presence_penalty = arguments.real("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = arguments.real("frequency_penalty", self.frequency_penalty, -2, 2)
        if not isinstance(self.logit_bias, Mapping):
            raise arguments.wrong("logit_bias", "a dict from token ids to numbers", self.logit_bias)
        self.logit_bias = {
            arguments.integer("logit_bias", id, 0, 2**31 - 1): arguments.real("logit_bias", bias, -100, 100)
            for id, bias in self.logit_bias.items()
        }
        self.seed = None if self.seed is None else arguments.integer("seed", self.seed, 0)
        self.logprobs = None if self.logprobs is None else arguments.integer("logprobs", self.logprobs, 0)
        bias = self.logit_bias
        self.biases: Sparse | None = (np.fromiter(bias, int), np.fromiter(bias.values(), float)) if bias else None

    def with_seed(self, seed: int | None) -> Self:
        """The same settings for another answer. The two share `logit_bias`, which may span the vocabulary."""
        other = copy(self)
        other.seed = seed
        return other


@dataclass(frozen=True, slots=True)
class Token:
    """Log-probabilities are the model's own, before any penalty, temperature or filter."""

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # the likeliest ids with their log-probabilities, best first


class Constraint(Protocol):
    """Limits the answer, as a grammar does."""

    def allowed(self) -> np.ndarray:
        """For each token, whether it may come next."""

    def accept(self, id: int) -> None: ...

    def is_complete(self) -> bool:
        """Whether nothing more can follow."""


class Sampler:
    """What a `Chooser` needs to know of one answer.

    Each choice takes one random number, so a seed gives the same answer whatever was batched or speculated.
    """

    def __init__(self, settings: Sampling, prompt: Iterable[int], constraint: Constraint | None = None) -> None:
        self.settings, self.constraint = settings, constraint
        self._random = np.random.default_rng(settings.seed)
        self._seen = set(prompt) if settings.repetition_penalty != 1 else set()
        self._counts = Counter[int]()

    @property
    def is_greedy(self) -> bool:
        return self.settings.temperature < COLDEST

    def fraction(self) -> float:
        """The random number of the next draw."""
        return self._random.random()

    def biases(self) -> Sparse | None:
        """What is added to logits."""
        return self.settings.biases

    def repetitions(self) -> Sparse | None:
        """What then divides positive logits, and multiplies negative ones."""
        if (penalty := self.settings.repetition_penalty) == 1:
            return None
        return np.fromiter(self._seen, int), np.full(len(self._seen), penalty)

    def deductions(self) -> Sparse | None:
        """What is then taken from logits."""
        presence, frequency = self.settings.presence_penalty, self.settings.frequency_penalty
        if not (presence or frequency):
            return None
        return np.fromiter(self._counts, int), presence + frequency * np.fromiter(self._counts.values(), float)

    def accept(self, id: int) -> None:
        """Add a token to the answer."""
        self._seen.add(id)
        self._counts[id] += 1
        if self.constraint:
            self.constraint.accept(id)
