"""Choosing tokens from logits, wherever those are. Nothing else in generation reads a logit.

`Chooser` has the rules, in operations that NumPy and PyTorch share. Each device adds the few searches that need a
method of their own to be fast there.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import inf, isfinite
from typing import Any

import numpy as np

from archc.errors import ArchcError
from archc.runtime.generation.sampling import Sampler, Sparse, Token

BLOCK = 512  # a draw on the host first picks a block of this many tokens, since a running sum of them all is slow

Array = Any  # NumPy's or PyTorch's. Unless a docstring says otherwise, it is float32 [rows, vocab].


class Chooser(ABC):
    """Chooses for all the answers of a step. Each of `logits` is [vocab]."""

    library: Any  # numpy or torch
    most_rows: int  # that are worked on together

    def choose(self, samplers: Sequence[Sampler], logits: Sequence[Array]) -> list[Token | Exception]:
        """Each sampler's next token, or the error that its own logits or grammar caused."""
        return [token for rows in self._groups(logits) for token in self._choose(samplers[rows], logits[rows])]

    def score(self, sampler: Sampler, logits: Sequence[Array], ids: Sequence[int]) -> list[Token]:
        """Given tokens, with the log-probabilities that the settings ask for."""
        if (count := sampler.settings.logprobs) is None:
            return list(map(Token, ids))
        tokens = []
        for rows in self._groups(logits):
            for token in self._scored(logits[rows], ids[rows], [count] * len(ids[rows])):
                if isinstance(token, Exception):
                    raise token
                tokens.append(token)
        return tokens

    def _groups(self, logits: Sequence[Array]) -> list[slice]:
        return [slice(start, start + self.most_rows) for start in range(0, len(logits), self.most_rows)]

    def _choose(self, samplers: Sequence[Sampler], logits: Sequence[Array]) -> list[Token | Exception]:
        scores = self._stack(logits)
        self._adjust(scores, samplers)
        errors = self._constrain(scores, samplers)
        ids, peaks = self._likeliest(scores)
        errors = {row: _not_finite() for row, peak in enumerate(peaks) if not isfinite(peak)} | errors
        sound = {row: sampler for row, sampler in enumerate(samplers) if row not in errors}

        if rows := [row for row, sampler in sound.items() if not sampler.is_greedy]:
            drawing = scores if len(rows) == len(samplers) else scores[rows]
            drawn = self._draw(drawing, [peaks[row] for row in rows], [samplers[row] for row in rows])
            for row, id in zip(rows, drawn, strict=True):
                ids[row] = id

        results: list[Token | Exception] = [errors.get(row) or Token(id) for row, id in enumerate(ids)]
        if counts := {row: count for row in sound if (count := samplers[row].settings.logprobs) is not None}:
            scored = self._scored([logits[row] for row in counts], [ids[row] for row in counts], [*counts.values()])
            for row, result in zip(counts, scored, strict=True):
                results[row] = result
        for row, sampler in sound.items():
            try:
                sampler.accept(ids[row])
            except Exception as error:  # its own grammar
                results[row] = error
        return results

    def _adjust(self, scores: Array, samplers: Sequence[Sampler]) -> None:
        """Apply each row's bias and penalties, in place."""
        flat, vocab = scores.reshape(-1), scores.shape[1]

        def gathered(part_of: Callable[[Sampler], Sparse | None]) -> tuple[Array, Array] | None:
            """The indices in `flat` of all the rows' parts, and their numbers."""
            if not (parts := {row: part for row, sampler in enumerate(samplers) if (part := part_of(sampler))}):
                return None
            indices = np.concatenate([ids + row * vocab for row, (ids, _) in parts.items()])
            numbers = np.concatenate([numbers for _, numbers in parts.values()], dtype=np.float32)
            return self._beside(scores, indices), self._beside(scores, numbers)

        if biases := gathered(Sampler.biases):
            flat[biases[0]] += biases[1]
        if repetitions := gathered(Sampler.repetitions):
            seen, penalty = repetitions
            flat[seen] *= self.library.where(flat[seen] < 0, penalty, 1 / penalty)
        if deductions := gathered(Sampler.deductions):
            flat[deductions[0]] -= deductions[1]

    def _constrain(self, scores: Array, samplers: Sequence[Sampler]) -> dict[int, Exception]:
        """Rule out, in place, the tokens that a row's constraint forbids. Returns the errors of those that failed."""
        errors = {}
        for row, sampler in enumerate(samplers):
            try:
                if sampler.constraint:
                    scores[row][self._beside(scores, ~sampler.constraint.allowed())] = -inf
            except Exception as error:
                errors[row] = error
        return errors

    def _draw(self, scores: Array, peaks: list[float], samplers: Sequence[Sampler]) -> list[int]:
        """An id for each row. It overwrites the scores, since a new array costs more than the arithmetic on it."""
        settings = [sampler.settings for sampler in samplers]
        numbers = [(peak, row.temperature, row.min_p) for peak, row in zip(peaks, settings, strict=True)]
        peak, temperature, least = self._beside(scores, np.array(numbers, np.float32).T[:, :, None])
        candidates = None
        if any(row.top_k for row in settings):
            scores, candidates = self._keep_top(scores, [min(row.top_k, scores.shape[1]) for row in settings])
        scores -= peak
        scores /= temperature
        weights = self._exp(scores)  # probabilities, but for a common factor: the likeliest is 1
        if cut := any(row.top_p < 1 for row in settings):
            least = self.library.maximum(least, self._least_in_nucleus(weights, [row.top_p for row in settings]))
        if cut or any(row.min_p for row in settings):
            weights *= weights >= least
        places = self._locate(weights, [sampler.fraction() for sampler in samplers])
        return places if candidates is None else candidates[places].tolist()

    def _scored(self, logits: Sequence[Array], ids: Sequence[int], counts: Sequence[int]) -> list[Token | Exception]:
        """Each id with its log-probability, and with its count of the likeliest tokens."""
        scores = self._stack(logits)
        peaks, places = self._likeliest(scores)[1], self._beside(scores, np.array(ids)[:, None])
        if most := min(max(counts), scores.shape[1]):
            places = self.library.concatenate([places, self._ranked(scores, most)], 1)
        shifts = np.array([[peak if isfinite(peak) else np.nan] for peak in peaks], np.float32)
        scores -= self._beside(scores, shifts)
        picked = scores[self._beside(scores, np.arange(len(ids))[:, None]), places]
        logprobs = picked - self.library.log(self._exp(scores).sum(1))[:, None]
        return [
            Token(id, own, tuple(zip(top_ids, top, strict=True))[:count]) if isfinite(peak) else _not_finite()
            for (id, *top_ids), (own, *top), peak, count in zip(
                places.tolist(), logprobs.tolist(), peaks, counts, strict=True
            )
        ]

    @abstractmethod
    def on_host(self, array: Array) -> np.ndarray: ...

    @abstractmethod
    def _beside(self, other: Array, values: np.ndarray) -> Array:
        """The values, on the device of the other array."""

    @abstractmethod
    def _stack(self, logits: Sequence[Array]) -> Array:
        """A copy of them, as one array."""

    @abstractmethod
    def _likeliest(self, scores: Array) -> tuple[list[int], list[float]]:
        """The first id of each row's greatest score, and that score. A NaN counts as the greatest."""

    @abstractmethod
    def _ranked(self, scores: Array, count: int) -> Array:
        """The ids [rows, count] of the greatest scores, best first, and equals in order of id."""

    @abstractmethod
    def _keep_top(self, scores: Array, counts: list[int]) -> tuple[Array, Array | None]:
        """Keep each row's count of greatest scores and any that tie with the last; a count of 0 keeps all.

        The others become -inf, or are left out, and then the id of each remaining column is returned too.
        """

    @abstractmethod
    def _exp(self, scores: Array) -> Array:
        """In place."""

    @abstractmethod
    def _least_in_nucleus(self, weights: Array, top_p: list[float]) -> Array:
        """The smallest weight [rows, 1] among the fewest tokens that hold `top_p` of their row's total."""

    @abstractmethod
    def _locate(self, weights: Array, fractions: list[float]) -> list[int]:
        """With each row's weights laid end to end, the column that lies at this fraction of the way."""


class HostChooser(Chooser):
    """Takes one row at a time, which then stays in the processor's cache."""

    library, most_rows = np, 1

    def on_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def _beside(self, other: np.ndarray, values: np.ndarray) -> np.ndarray:
        return values

    def _stack(self, logits: Sequence[np.ndarray]) -> np.ndarray:
        return logits[0][None].copy()

    def _likeliest(self, scores: np.ndarray) -> tuple[list[int], list[float]]:
        return [id := int(scores.argmax())], [scores.item(id)]

    def _ranked(self, scores: np.ndarray, count: int) -> np.ndarray:
        top = _largest(scores[0], count)
        return top[np.argsort(-scores[0, top], kind="stable")][None, :count]

    def _keep_top(self, scores: np.ndarray, counts: list[int]) -> tuple[np.ndarray, np.ndarray]:
        top = _largest(scores[0], counts[0])
        return scores[:, top], top

    def _exp(self, scores: np.ndarray) -> np.ndarray:
        """Results below exp(-80) are zero, which keeps slow denormal numbers out."""
        kept = scores > -80
        np.exp(np.maximum(scores, -80, out=scores), out=scores)
        return np.multiply(scores, kept, out=scores)

    def _least_in_nucleus(self, weights: np.ndarray, top_p: list[float]) -> np.ndarray:
        (row,), (share,), total = weights, top_p, float(weights.sum())
        # The tokens under this bound cannot add up to the share that is cut, so they need no sorting.
        heavy = np.sort(row.compress(row >= min((1 - share) * total / len(row), 1)))[::-1]
        return heavy[None, None, min(int(heavy.cumsum(dtype=np.float64).searchsorted(share * total)), len(heavy) - 1)]

    def _locate(self, weights: np.ndarray, fractions: list[float]) -> list[int]:
        (row,), (fraction,) = weights, fractions
        block, rest = _point_among(np.add.reduceat(row, range(0, len(row), BLOCK)), fraction)
        return [block * BLOCK + _point_among(row[block * BLOCK :][:BLOCK], rest)[0]]


def _not_finite() -> ArchcError:
    return ArchcError("the model's logits are not finite; check the bundle with `archc verify`")


def _largest(scores: np.ndarray, count: int) -> np.ndarray:
    """The ids of the `count` largest scores, and of any that tie with the last of them."""
    return np.flatnonzero(scores >= np.partition(scores, -count)[-count])


def _point_among(weights: np.ndarray, fraction: float) -> tuple[int, float]:
    """With the weights laid end to end: the one that holds this fraction of the way, and how far into it that is."""
    ends = weights.cumsum(dtype=np.float64)
    point = min(fraction * ends[-1], np.nextafter(ends[-1], 0))
    index = int(np.searchsorted(ends, point, side="right"))
    start = ends[index - 1] if index else 0.0
    return index, (point - start) / (ends[index] - start)
