"""Choosing a token from logits. Nothing else in generation reads a logit."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from math import isfinite
from typing import Any, Protocol, Self

import numpy as np

from archc import arguments
from archc.errors import ArchcError

COLDEST = 1e-6  # a lower temperature is greedy
BLOCK = 512  # a draw first picks a block of this many tokens, since a running sum of them all is slow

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
    """Chooses the tokens of one answer.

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

    def choose(self, logits: np.ndarray) -> Token:
        """The next token, from its logits [vocab]."""
        scores = self._adjusted(logits)
        id = _likeliest(scores)
        if not self.is_greedy:
            id = self._draw(scores, scores[id])
        self.accept(id)
        return self.score(logits, id)

    def score(self, logits: np.ndarray, id: int) -> Token:
        """A given token, with the log-probabilities that the settings ask for."""
        if (count := self.settings.logprobs) is None:
            return Token(id)
        best = logits[_likeliest(logits)]
        top = _largest(logits, count) if count else np.empty(0, int)
        top = top[np.argsort(-logits[top], kind="stable")][:count]
        shifted = logits - best
        logprobs = shifted[[id, *top]]
        own, *others = (logprobs - np.log(_exp_in_place(shifted).sum())).tolist()
        return Token(id, own, tuple(zip(top.tolist(), others, strict=True)))

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        scores = logits.copy()
        if biases := self.biases():
            scores[biases[0]] += biases[1]
        if repetitions := self.repetitions():
            seen, penalty = repetitions
            scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        if deductions := self.deductions():
            scores[deductions[0]] -= deductions[1]
        if self.constraint:
            np.putmask(scores, ~self.constraint.allowed(), -np.inf)
        return scores

    def _draw(self, scores: np.ndarray, best: float) -> int:
        """Overwrites the scores: a new array of a vocabulary's size costs more than the arithmetic on it."""
        settings = self.settings
        ids = _largest(scores, settings.top_k) if settings.top_k else None
        weights = scores if ids is None else scores[ids]
        weights -= best
        weights /= settings.temperature
        _exp_in_place(weights)  # probabilities, but for a common factor: the likeliest is 1
        if least := max(settings.min_p, _least_in_nucleus(weights, settings.top_p)):
            weights *= weights >= least
        block, rest = _locate(np.add.reduceat(weights, range(0, len(weights), BLOCK)), self.fraction())
        index = block * BLOCK + _locate(weights[block * BLOCK :][:BLOCK], rest)[0]
        return index if ids is None else int(ids[index])


class Chooser:
    """Chooses for all the answers of a step. This one reads logits on the host; a runner may have its own."""

    def choose(self, samplers: Sequence[Sampler], logits: Sequence[Any]) -> list[Token | Exception]:
        """Each sampler's next token from its logits [vocab], or the error that its own logits or grammar caused."""
        chosen: list[Token | Exception] = []
        for sampler, row in zip(samplers, logits, strict=True):
            try:
                chosen.append(sampler.choose(row))
            except Exception as error:
                chosen.append(error)
        return chosen

    def on_host(self, array: Any) -> np.ndarray:
        return array

    def score(self, sampler: Sampler, logits: Sequence[Any], ids: Sequence[int]) -> list[Token]:
        """Given tokens, each from its logits [vocab], with the log-probabilities that the settings ask for."""
        return list(map(sampler.score, logits, ids))


def not_finite() -> ArchcError:
    return ArchcError("the model's logits are not finite; check the bundle with `archc verify`")


def _likeliest(scores: np.ndarray) -> int:
    id = int(scores.argmax())  # a NaN counts as the greatest
    if not isfinite(scores[id]):
        raise not_finite()
    return id


def _exp_in_place(x: np.ndarray) -> np.ndarray:
    """Results below exp(-80) are zero, which keeps slow denormal numbers out."""
    kept = x > -80
    np.exp(np.maximum(x, -80, out=x), out=x)
    return np.multiply(x, kept, out=x)


def _largest(scores: np.ndarray, count: int) -> np.ndarray:
    """The ids of the `count` largest scores, and of any that tie with the last of them."""
    count = min(count, len(scores))
    return np.flatnonzero(scores >= np.partition(scores, -count)[-count])


def _least_in_nucleus(weights: np.ndarray, top_p: float) -> float:
    """The smallest weight among the fewest tokens that hold `top_p` of the total."""
    if top_p == 1:
        return 0.0
    total = float(weights.sum())
    # The tokens under this bound cannot add up to the share that is cut, so they need no sorting.
    heavy = np.sort(weights.compress(weights >= min((1 - top_p) * total / len(weights), 1)))[::-1]
    return float(heavy[min(int(heavy.cumsum(dtype=np.float64).searchsorted(top_p * total)), len(heavy) - 1)])


def _locate(weights: np.ndarray, fraction: float) -> tuple[int, float]:
    """With the weights laid end to end: the one that holds this fraction of the way, and how far into it that is."""
    ends = weights.cumsum(dtype=np.float64)
    point = min(fraction * ends[-1], np.nextafter(ends[-1], 0))
    index = int(np.searchsorted(ends, point, side="right"))
    start = ends[index - 1] if index else 0.0
    return index, (point - start) / (ends[index] - start)
