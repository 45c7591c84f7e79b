"""Measured errors, and holding them to the tolerances."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from archc.verification.judge.tolerances import (
    CEILINGS,
    FEWEST_CHOICES,
    FLIP_RATES,
    HEADROOM,
    SHIPPED,
    TOLERANCES,
    Tolerance,
)
from archc.verification.tracks import Logits, Track

# Tensors besides the taps and the state: the head's own result, the whole model's, and the reference's.
HEAD, LOGITS, REFERENCE = "head", "logits", "reference"
RESIDUAL = "residual"  # a check, and the end of its taps' names
REACH = "reach"  # the check of a prompt whose early calls leave layers out
RERUNS = "shipped", "genai", REACH  # the checks that compare two runs of the same arithmetic
FLIPS = "flips"  # the check of how many of a row's choices differ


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
    replaced: np.ndarray | None = None  # and the share of its entries that differ, ties aside
    unreplayed: bool = False  # the two runs each made their own choices
    typical: float = field(default=-1.0, kw_only=True)  # the median error, which stays when some are picked out
    # Of a block's output in a track that also goes end to end: each token's error over its error in that run.
    own_parts: np.ndarray | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.typical < 0:
            object.__setattr__(self, "typical", float(np.median(self.errors)))

    def where(self, kept: np.ndarray) -> "Measurement":
        arrays = {name: getattr(self, name) for name in ("positions", "errors", "flipped", "replaced")}
        return replace(self, **{name: array[kept] for name, array in arrays.items() if array is not None})

    @property
    def case(self) -> str:
        return self.track.case.name

    @property
    def key(self) -> tuple[str, str, str]:
        """Measurements with the same key are judged together."""
        return self.check, self.tensor, self.case

    @property
    def quantity(self) -> tuple[str, bool]:
        """Errors of the same quantity can be compared. A choice has two: its regrets, and its rate of flips."""
        return self.tensor, self.check == FLIPS

    @property
    def drift(self) -> bool:
        """Whether it is of the whole model, whose every token has also been checked block by block."""
        return self.tensor == LOGITS and (self.check == "transformers" or not self.unreplayed)


class Rounding(NamedTuple):
    """The greatest errors that rounding alone was seen to cause in a tensor."""

    typical: float = 0.0
    worst: float = 0.0


def errors_of(measurements: Iterable[Measurement]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(measurement.errors for measurement in measurements)])


class Findings:
    """`precisions` names the row of the tolerances for each tensor that is not held to that of `dtype`.

    Each case is judged by its own measurements alone, so its verdict is the same whichever others run.
    """

    def __init__(self, dtype: str = "float32", precisions: Mapping[str, str] | None = None) -> None:
        self.dtype, self.precisions = dtype, {REFERENCE: "float32", **(precisions or {})}
        self.measurements: list[Measurement] = []
        self._rounding: dict[tuple[str, bool], dict[str, Rounding]] = defaultdict(dict)  # by quantity, then by case

    def logits(self, check: str, track: Track, actual: Logits, expected: Logits, *, unreplayed: bool = False) -> None:
        positions = sorted(actual)
        errors = np.array([relative_error(actual[at], expected[at]) for at in positions])
        tensor = check if check in (HEAD, REFERENCE) else LOGITS
        self.measurements.append(Measurement(check, tensor, track, np.array(positions), errors, unreplayed=unreplayed))

    def learn_rounding(self, probe: list[Measurement]) -> None:
        """`probe` measured a runner that has no fault but rounding. It counts only for the cases that it ran."""
        for measured in (*probe, *flip_rates(probe)):
            cases = self._rounding[measured.quantity]
            typical, worst = cases.get(measured.case, Rounding())
            cases[measured.case] = Rounding(max(typical, measured.typical), float(measured.errors.max(initial=worst)))

    def precision(self, tensor: str) -> str:
        return self.precisions.get(tensor, self.dtype)

    def tabled(self, measured: Measurement) -> float:
        return self._entry(TOLERANCES, measured)

    def ceiling(self, measured: Measurement) -> float:
        return self._entry(CEILINGS, measured)

    def limit(self, measured: Measurement) -> float:
        rounding = self._rounding[measured.quantity].get(measured.case, Rounding())
        return min(max(self.tabled(measured), self._explained(measured, rounding)), self.ceiling(measured))

    def is_rounding(self, failure: Measurement) -> bool:
        """Whether rounding alone was seen to cause errors like these, in any case. They fail all the same."""
        seen = self._rounding[failure.quantity].values()
        return failure.check not in RERUNS and any(failure.errors.max() <= self._explained(failure, x) for x in seen)

    def counted(self) -> list[Measurement]:
        """The measurements, less what a flipped choice may explain in runs that could not replay one.

        Where such a row first parts at a near-tie, the rest of it proves nothing. Two runs that agree closely
        elsewhere can only have parted at a tie as close. Nothing excuses logits that are not finite, nor most of a
        case's being off, unless it repeats one token and with it the tie.
        """
        margins = {}
        for key, alike in _grouped(measured for measured in self.measurements if measured.unreplayed).items():
            typical = float(np.median(errors_of(alike)))
            if typical <= self.limit(alike[0]) or alike[0].track.case.repeated:
                widest = TOLERANCES[self.precision(alike[0].tensor)].margin
                margins[key] = min(max(HEADROOM * typical, 1e-6), widest)
        return [
            self._excusing(measured, margins[measured.key]) if measured.key in margins else measured
            for measured in self.measurements
        ]

    def failures(self) -> list[Measurement]:
        """What is over its limit. A drift has to be so at most of a case's tokens, since deep models amplify a few."""
        failures = []
        for alike in _grouped([*self.counted(), *flip_rates(self.measurements)]).values():
            if alike[0].drift:
                errors = errors_of(alike)
                if np.isfinite(errors).all() and np.median(errors) <= self.limit(alike[0]):
                    continue
            over = ((measured, measured.errors > self.limit(measured)) for measured in alike)
            failures += [measured.where(off) for measured, off in over if off.any()]
        return failures

    def reported(self) -> list[Measurement]:
        """The failures that say where a case went wrong. Every case that fails keeps at least one.

        After a fault, later blocks get inputs that the case's own probe of rounding never saw. So in a case that fails
        anyway, an error under the ceiling that rounding was seen to cause in another case is not blamed on its block.
        """
        failures = self.failures()
        plain = [failure.errors.max() > self.ceiling(failure) or not self.is_rounding(failure) for failure in failures]
        failed = {failure.case for failure in compress(failures, plain)}
        return [failure for failure, kept in zip(failures, plain, strict=True) if kept or failure.case not in failed]

    def doubts(self, *, explained: bool) -> dict[Track, int]:
        """The tracks on which to measure rounding, each with the last position that matters.

        Each case needs its own for a failure under the ceiling. One over the ceiling fails whatever its cause, so
        only each tensor's worst counts, and only if it is to be `explained`.
        """
        worst: dict[tuple[object, str | None], Measurement] = {}
        for failure in self.failures():
            may_pass = failure.errors.max() <= self.ceiling(failure)
            if failure.check not in (REFERENCE, *RERUNS) and (
                may_pass or (explained and not self.is_rounding(failure))
            ):
                key = failure.quantity, failure.case if may_pass else None
                worst[key] = max(worst.get(key, failure), failure, key=lambda measured: measured.errors.max())
        ends: dict[Track, int] = {}
        for (_, case), failure in worst.items():
            last = failure.positions[-1 if case or failure.check == FLIPS else failure.errors.argmax()]
            ends[failure.track] = max(ends.get(failure.track, 0), int(last))
        return ends

    def _explained(self, measured: Measurement, rounding: Rounding) -> float:
        """A few ill-conditioned tokens do not explain an error at most of a row's."""
        typical, worst = (HEADROOM * error for error in rounding)
        return worst if measured.typical <= max(self.tabled(measured), typical) else typical

    def _entry(self, table: dict[str, Tolerance], measured: Measurement) -> float:
        if measured.check in RERUNS:
            return SHIPPED[self.dtype]
        if measured.check == FLIPS:
            return FLIP_RATES[self.precision(measured.tensor)]
        row = table[self.precision(measured.tensor)]
        if measured.tensor in (LOGITS, REFERENCE):
            return row.logits
        return row.layer if measured.flipped is None else row.margin

    def _excusing(self, measured: Measurement, margin: float) -> Measurement:
        off, positions = measured.errors > self.limit(measured), measured.positions
        first = int(off.argmax())
        since = range(positions[first - 1] + 1 if first else measured.track.start, positions[first] + 1)
        tied = any(measured.track.gaps.get(at, np.inf) <= margin for at in since)
        return measured.where(~off | np.isinf(measured.errors)) if tied else measured


def flip_rates(measurements: Iterable[Measurement]) -> list[Measurement]:
    """For each choice in each row, the share of its entries that were not the reference's, at the tokens that had any.

    A row that repeats one token repeats its near-ties too, so it is left out.
    """
    rows = defaultdict(list)
    for measured in measurements:
        if measured.replaced is not None and not measured.track.case.repeated:
            rows[measured.tensor, measured.track].append((measured.positions, measured.replaced))
    rates = []
    for (tensor, track), calls in rows.items():
        positions, replaced = map(np.concatenate, zip(*calls, strict=True))
        if len(flips := positions[replaced > 0]):
            rate = replaced.sum() / max(len(replaced), FEWEST_CHOICES)
            rates.append(Measurement(FLIPS, tensor, track, flips, np.full(len(flips), rate)))
    return rates


def _grouped(measurements: Iterable[Measurement]) -> dict[tuple[str, str, str], list[Measurement]]:
    groups = defaultdict(list)
    for measured in measurements:
        groups[measured.key].append(measured)
    return groups
