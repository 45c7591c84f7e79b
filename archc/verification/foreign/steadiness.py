"""Judging logits that cannot be held to a tolerance at every token: a quantised graph's, or those of two 16-bit runs.

Rounding adds about as much error at one position as at the next, however the row is cut into calls. A fault in a
mask, a position or a cache does not.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from archc.runtime.model import Model
from archc.runtime.runners.base import Runner
from archc.verification.foreign.pairing import mismatch_of
from archc.verification.judge.findings import LOGITS, Measurement, errors_of, relative_error
from archc.verification.judge.tolerances import TOLERANCES
from archc.verification.report.report import Mismatch, Report
from archc.verification.tracks import Logits, Track, run
from archc.verification.trial import Trial

JUMP = 2  # how many times the median error before a boundary that after it may be
EXCESS = 1.5  # how many times its median error in one unpadded call a row may have
FEWEST = 5  # tokens whose median counts
RUN = 9  # compared tokens in a row, whose median is held to the tolerance in 16 bits
PREFIXES = 8  # of a row, each run alone, if only a call's last logits are known


def judged_for_steadiness(trial: Trial, runners: Sequence[Runner], max_kl: float | None, *, all_logits: bool) -> Report:
    """`runners` are those under test: one, or two against each other. `max_kl` is given if one is quantised."""
    report, measurements = trial.report(), trial.findings.measurements
    tolerance, mismatches = TOLERANCES[report.precision].logits, []
    crossed = {boundary.tokens for boundary in report.boundaries if not boundary.missed}
    for measured in measurements:
        trial.status(f"verifying {measured.case} in one call")
        if (broken := np.isinf(measured.errors)).any():
            mismatches.append(mismatch_of(LOGITS, measured.where(broken), tolerance))
            continue
        found = _runs(measured, tolerance) if max_kl is None else _jumps(measured, crossed, tolerance)
        first = next(found, None) or next(_excesses(measured, trial, runners, tolerance, all_logits), None)
        mismatches += [first] if first else []
    rule = f"logits {tolerance:g} at the median of any {RUN} in a row"
    if max_kl is not None:
        rule = f"KL {max_kl:g}; the logits' error may grow {JUMP} times at a boundary"
        tolerance = max(tolerance, JUMP * float(np.median(errors_of(measurements))))
    return replace(
        report,
        mismatches=[
            *sorted(mismatches, key=lambda found: found.position),
            *(found for found in report.mismatches if found.check == "quality"),
        ],
        rule=f"{rule}, and may be {EXCESS} times that in one unpadded call",
        layers=[replace(layer, tolerance=tolerance) for layer in report.layers],
        widened={},
        excused=0,
    )


def _runs(measured: Measurement, tolerance: float) -> Iterator[Mismatch]:
    windows = sliding_window_view(measured.errors, min(RUN, len(measured.errors)))
    for first in np.flatnonzero(np.median(windows, -1) > tolerance):
        yield mismatch_of(
            LOGITS,
            measured.where((measured.errors > tolerance) & (measured.positions >= measured.positions[first])),
            tolerance,
        )


def _jumps(measured: Measurement, boundaries: set[int], tolerance: float) -> Iterator[Mismatch]:
    """A row's first token attends to no other, so its error is no measure. Nor is that of one repeated token."""
    track, positions = measured.track, measured.positions
    skipped = {track.case.calls[0].lengths[0]} if track.case.skip else set()
    for boundary, end in pairwise([*sorted(boundaries | skipped), track.end]):
        before, after = (positions > 0) & (positions < boundary), (positions >= boundary) & (positions < end)
        if min(before.sum(), after.sum()) >= FEWEST and not track.case.repeated:
            yield from _over("boundary", measured.where(after), JUMP * np.median(measured.errors[before]), tolerance)


def _excesses(
    measured: Measurement, trial: Trial, runners: Sequence[Runner], tolerance: float, all_logits: bool
) -> Iterator[Mismatch]:
    track = measured.track
    if track.case.skip or track.case.repeated or track.alone(len(track.tokens)).case.calls == track.case.calls:
        return
    if not all_logits:
        measured = measured.where(np.arange(len(measured.positions)) < PREFIXES)
    if len(positions := measured.positions) < FEWEST:
        return
    ours, *theirs = (_alone(Model(runner, trial.context), track, positions, all_logits) for runner in runners)
    expected = theirs[0] if theirs else track.expected
    alone = np.array([relative_error(ours[at], expected[at]) for at in positions])
    in_first_call = positions < track.start + track.case.calls[0].lengths[track.row]
    for part in (in_first_call, ~in_first_call):
        if part.sum() >= FEWEST:
            yield from _over("calls", measured.where(part), EXCESS * np.median(alone[part]), tolerance)


def _alone(model: Model, track: Track, positions: np.ndarray, all_logits: bool) -> Logits:
    logits: Logits = {}
    for last in positions[-1:] if all_logits else positions:
        run(model, [alone := track.alone(int(last) - track.start + 1)], 1 if all_logits else None)
        logits |= {at: alone.logits[at] for at in positions.tolist() if at in alone.logits}
    return logits


def _over(check: str, measured: Measurement, limit: float, tolerance: float) -> Iterator[Mismatch]:
    if np.median(measured.errors) > (limit := max(float(limit), tolerance)):
        yield mismatch_of(check, measured.where(measured.errors > limit), limit)
