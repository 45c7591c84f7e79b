"""Measured errors, and holding them to the tolerances."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from archc.verification.judge.tolerances import CEILINGS, HEADROOM, SHIPPED, TOLERANCES, Tolerance
from archc.verification.tracks import Logits, Track

# Tensors besides the taps and the state: the head's own result, the whole model's, and the reference's.
HEAD, LOGITS, REFERENCE = "head", "logits", "reference"
RESIDUAL = "residual"  # a check, and the end of its taps' names


def relative_error(actual: np.ndarray, expected: np.ndarray, size: np.ndarray | None = None) -> np.ndarray:
    """The distance on the last axis over `size`, by default the norm of `expected`. inf unless all is finite."""
    with np.errstate(all="ignore"):
        size = np.linalg.norm(expected, axis=-1) if size is None else size
        error = np.linalg.norm(actual - expected, axis=-1) / np.maximum(size, 1e-30)
    return np.where(np.isfinite(error), error, np.inf)


def own_part(own: np.ndarray, accumulated: np.ndarray) -> np.ndarray:
    """How much of an error a block made itself, from 0 to 1."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(own / accumulated).clip(0, 1)


@dataclass(frozen=True)
class Measurement:
    """One check of one tensor, at some positions of a track."""

    check: str
    tensor: str
    track: Track
    positions: np.ndarray
    errors: np.ndarray
    flipped: np.ndarray | None = None  # for a choice, whose errors are regrets
    unreplayed: bool = False  # the two runs each made their own choices
    typical: float = field(default=-1.0, kw_only=True)  # the median error, which stays when some are picked out
    # Of a block's output in a track that also goes end to end: each token's error over its error in that run.
    own_parts: np.ndarray | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.typical < 0:
            object.__setattr__(self, "typical", float(np.median(self.errors)))

    def where(self, kept: np.ndarray) -> "Measurement":
        flipped = None if self.flipped is None else self.flipped[kept]
        return replace(self, positions=self.positions[kept], errors=self.errors[kept], flipped=flipped)

    @property
    def drift(self) -> bool:
        """Whether it is of the whole model, whose every token has also been checked block by block."""
        return self.tensor == LOGITS and (self.check == "transformers" or not self.unreplayed)


class Rounding(NamedTuple):
    """The greatest errors that rounding alone was seen to cause in a tensor."""

    typical: float = 0.0
    worst: float = 0.0


def errors_of(measurements: Iterable[Measurement]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(it.errors for it in measurements)])


class Findings:
    """`precisions` names the row of the tolerances for each tensor that is not held to that of `dtype`."""

    def __init__(self, dtype: str = "float32", precisions: Mapping[str, str] | None = None) -> None:
        self.dtype, self.precisions = dtype, {REFERENCE: "float32", **(precisions or {})}
        self.measurements: list[Measurement] = []
        self._rounding: dict[str, Rounding] = defaultdict(Rounding)  # by tensor

    def logits(self, check: str, track: Track, actual: Logits, expected: Logits, *, unreplayed: bool = False) -> None:
        positions = sorted(actual)
        errors = np.array([relative_error(actual[at], expected[at]) for at in positions])
        tensor = check if check in (HEAD, REFERENCE) else LOGITS
        self.measurements.append(Measurement(check, tensor, track, np.array(positions), errors, None, unreplayed))

    def learn_rounding(self, probe: list[Measurement]) -> None:
        """`probe` measured a runner that has no fault but rounding."""
        for it in probe:
            typical, worst = self._rounding[it.tensor]
            self._rounding[it.tensor] = Rounding(max(typical, it.typical), float(it.errors.max(initial=worst)))

    def precision(self, tensor: str) -> str:
        return self.precisions.get(tensor, self.dtype)

    def tabled(self, it: Measurement) -> float:
        return self._entry(TOLERANCES, it)

    def ceiling(self, it: Measurement) -> float:
        return self._entry(CEILINGS, it)

    def limit(self, it: Measurement) -> float:
        return min(max(self.tabled(it), self._explained(it)), self.ceiling(it))

    def is_rounding(self, it: Measurement) -> bool:
        """Whether rounding alone was seen to cause errors like these. They fail all the same."""
        return it.check != "shipped" and it.errors.max() <= self._explained(it)

    def counted(self) -> list[Measurement]:
        """The measurements, less what a flipped choice may explain in runs that could not replay one.

        Where such a row first parts at a near-tie, the rest of it proves nothing. Two runs that agree closely
        elsewhere can only have parted at a tie as close. Nothing excuses most of a check's logits being off, nor
        any that is not finite.
        """
        margins = {}
        for (check, tensor), alike in _by_check(it for it in self.measurements if it.unreplayed).items():
            typical = float(np.median(errors_of(alike)))
            if typical <= self.limit(alike[0]):
                margins[check] = min(max(HEADROOM * typical, 1e-6), TOLERANCES[self.precision(tensor)].margin)
        return [self._excusing(it, margins[it.check]) if it.check in margins else it for it in self.measurements]

    def failures(self) -> list[Measurement]:
        """What is over its limit. A drift has to be so at most tokens, since deep models amplify a few."""
        failures = []
        for alike in _by_check(self.counted()).values():
            errors, limit = errors_of(alike), self.limit(alike[0])
            if not (alike[0].drift and np.isfinite(errors).all() and np.median(errors) <= limit):
                failures += [it.where(it.errors > limit) for it in alike if (it.errors > limit).any()]
        return failures

    def doubts(self, *, explained: bool) -> dict[Track, int]:
        """The tracks with each tensor's worst failure that rounding has yet to explain, and the last such position.

        Those over the ceiling fail whatever their cause, and count only if they are to be `explained`.
        """
        worst: dict[str, tuple[float, Track, int]] = {}
        for it in self.failures():
            error, position = it.errors.max(), it.positions[it.errors.argmax()]
            open_question = not self.is_rounding(it) and (explained or error <= self.ceiling(it))
            if open_question and it.check not in (REFERENCE, "shipped") and worst.get(it.tensor, (0.0,))[0] < error:
                worst[it.tensor] = error, it.track, int(position)
        return {track: position for _, track, position in sorted(worst.values(), key=lambda it: it[2])}

    def _explained(self, it: Measurement) -> float:
        """A few ill-conditioned tokens do not explain an error at most of a row's."""
        typical, worst = (HEADROOM * error for error in self._rounding[it.tensor])
        return worst if it.typical <= max(self.tabled(it), typical) else typical

    def _entry(self, table: dict[str, Tolerance], it: Measurement) -> float:
        if it.check == "shipped":
            return SHIPPED[self.dtype]
        row = table[self.precision(it.tensor)]
        if it.tensor in (LOGITS, REFERENCE):
            return row.logits
        return row.layer if it.flipped is None else row.margin

    def _excusing(self, it: Measurement, margin: float) -> Measurement:
        off = it.errors > self.limit(it)
        first = int(off.argmax())
        since = range(it.positions[first - 1] + 1 if first else it.track.start, it.positions[first] + 1)
        tied = any(it.track.gaps.get(at, np.inf) <= margin for at in since)
        return it.where(~off | np.isinf(it.errors)) if tied else it


def _by_check(measurements: Iterable[Measurement]) -> dict[tuple[str, str], list[Measurement]]:
    checks = defaultdict(list)
    for it in measurements:
        checks[it.check, it.tensor].append(it)
    return checks
