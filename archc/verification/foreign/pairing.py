"""A verification whose reference is transformers or another bundle or graph, of which only the logits are known."""

from collections.abc import Sequence

import numpy as np

from archc.errors import ArchcError
from archc.runtime.model import Model
from archc.runtime.runners.base import Runner
from archc.verification.foreign.fallback import Fallback
from archc.verification.foreign.host import ForeignRunner
from archc.verification.judge.findings import LOGITS, Findings, Measurement
from archc.verification.report.report import LayerResult, Mismatch, Report
from archc.verification.tracks import Track, run
from archc.verification.trial import Trial


class Pairing(Trial):
    def check_logits(self, ours: Runner, theirs: Runner, precision: str, *, all_logits: bool) -> None:
        self.findings, self._theirs = Findings(precision), theirs
        stride = self.plan.stride if all_logits else None
        graphs = [runner for runner in (ours, theirs) if isinstance(runner, ForeignRunner)]
        for name, tracks in self.cases.items():
            self.status(f"verifying {name}")
            run(Model(ours, self.context), tracks, stride)
            if isinstance(theirs, Fallback):
                for track in filter(lambda track: track.logits, tracks):
                    theirs.expect(track)
            else:
                run(Model(theirs, self.context), others := [track.again() for track in tracks], stride)
                self._pair(tracks, others, both_refused=len(graphs) > 1 and all(graph.failures for graph in graphs))
            for track in filter(lambda track: track.logits, tracks):
                self.findings.logits(LOGITS, track, track.logits, track.expected, unreplayed=True)
                if graphs:
                    self._allow_for_angles(track)
        if not self.findings.measurements:
            raise ArchcError(f"neither graph runs any case: {graphs[0].failures[0]}")

    def report(self) -> Report:
        findings, errors = self.findings, np.zeros(self.columns + len(self.jumps))
        for measured in findings.counted():
            start = measured.track.start
            columns = np.full_like(measured.positions, self.columns + self.jumps.index(start)) if start else None
            np.maximum.at(errors, measured.positions // self.span if columns is None else columns, measured.errors)
        limit = max(map(findings.limit, findings.measurements))
        failures = sorted(findings.failures(), key=lambda failure: failure.positions[0])
        mismatches = [mismatch_of(LOGITS, failure, findings.limit(failure)) for failure in failures]
        return self._report("", mismatches, [LayerResult(None, [], [], 0, limit, errors.tolist())], [])

    @property
    def _unquantized(self) -> Runner:
        return self._theirs

    def _pair(self, tracks: Sequence[Track], others: Sequence[Track], *, both_refused: bool) -> None:
        """Where both graphs refuse a call there is nothing to compare. A NaN on one side counts wherever it is."""
        for track, other in zip(tracks, others, strict=True):
            for at in track.logits.keys() | other.logits.keys():
                recorded = [side.logits[at] for side in (track, other) if at in side.logits]
                if both_refused and len(recorded) > 1 and np.isnan(recorded).all():
                    track.logits.pop(at)
                else:
                    track.expected[at] = recorded[-1]
                    track.logits[at] = recorded[0]


def mismatch_of(check: str, failure: Measurement, limit: float) -> Mismatch:
    errors, position = failure.errors, int(failure.positions[0])
    return Mismatch(
        check,
        failure.case,
        failure.track.row,
        position,
        None,
        [],
        float(errors[0]),
        limit,
        len(errors),
        float(errors.max()),
    )
