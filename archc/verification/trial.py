"""What every verification has: a plan, the tracks that it feeds, and the errors found on them."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from archc.runtime.model import Model
from archc.runtime.runners.base import Runner
from archc.verification.foreign.repeats import Repeats
from archc.verification.judge.findings import LOGITS, Findings, Measurement, errors_of, flip_rates
from archc.verification.judge.quality import PIECE, Text, divergence
from archc.verification.judge.tolerances import TOLERANCES
from archc.verification.plan.budget import Coverage, Plan
from archc.verification.report.report import BlockResult, Divergence, LayerResult, Mismatch, Report
from archc.verification.tracks import Track, tracks_of

COLUMNS = 128  # in the report's map of errors by position
# What a rotary angle in float32 may be off by, for each position. After a jump, the error of its frequency counts too.
ANGLE, ANGLE_AFTER_JUMP = 2.0**-24, 2.0**-22

Status = Callable[[str], None]


class Trial(ABC):
    """`sample` is some real text. A graph that gets far into its context by `repeats` has one for each such row."""

    findings: Findings

    def __init__(
        self,
        plan: Plan,
        asked: Coverage,
        vocab: int,
        context: int,
        sample: Text | None,
        repeats: Sequence[Repeats],
        status: Status,
    ) -> None:
        self.plan, self.asked, self.context, self.sample, self.status = plan, asked, context, sample, status
        self.cases = {case.name: tracks_of(case, vocab, asked.seed) for case in plan.cases}
        self.tracks = [track for tracks in self.cases.values() for track in tracks]
        for track, made_up in zip(self.cases.get("far", ()), repeats, strict=False):
            track.made_up = made_up
        self.jumps = [track.start for track in self.cases.get("far", ())]
        longest = max(len(track.tokens) for track in self.tracks)
        self.span = -(-longest // COLUMNS)  # positions in each column of the map
        self.columns = -(-longest // self.span)
        self.divergence: Divergence | None = None
        self._over_max_kl: list[Mismatch] = []
        self._notes: list[str] = []

    @property
    @abstractmethod
    def _unquantized(self) -> Runner:
        """What quality is measured against."""

    @abstractmethod
    def report(self) -> Report: ...

    def check_quality(
        self, runner: Runner, text: Text | None, max_kl: float | None, *, all_logits: bool = True
    ) -> None:
        """Without `text`, this reads the sample or random tokens: all for `max_kl`, else what the plan affords."""
        if text is None:
            text = self.sample or Text(None, self.tracks[0].tokens.tolist())
            if max_kl is None:
                text = replace(text, tokens=text.tokens[: 4 * max(len(track.tokens) for track in self.tracks)])
        piece = min(self.asked.tokens or PIECE, self.context)
        chunk = min(self.plan.capacity, runner.chunk) if all_logits else 1
        model = Model(runner, self.context)
        found = divergence(model, self._unquantized, text, piece=piece, chunk=chunk, status=self.status)
        self.divergence, kl = found, found.kl
        if max_kl is not None and not kl <= max_kl:
            self._over_max_kl = [Mismatch("quality", "quality", 0, 0, None, [], kl, max_kl, found.positions, kl)]

    def _allow_for_angles(self, track: Track) -> None:
        """Other tools compute rotary angles in float32, so their logits are less exact far into a row."""
        rounding = np.array([track.end * (ANGLE_AFTER_JUMP if track.start else ANGLE)])
        self.findings.learn_rounding([Measurement(LOGITS, LOGITS, track, np.array([track.end]), rounding)])

    def _report(
        self, model: str, mismatches: list[Mismatch], layers: list[LayerResult], blocks: list[BlockResult]
    ) -> Report:
        findings = self.findings
        counted, checks = findings.counted(), defaultdict(list)
        for measured in (*counted, *flip_rates(counted)):
            checks[measured.check].append(measured)
        errors = {check: errors_of(alike) for check, alike in checks.items()}
        widened = [measured for measured in counted if findings.limit(measured) > findings.tabled(measured)]
        return Report(
            model=model,
            precision=findings.precision(LOGITS),
            tolerance=TOLERANCES[findings.precision(LOGITS)],
            widened={measured.tensor: findings.limit(measured) for measured in sorted(widened, key=findings.limit)},
            cases={case.name: case.lengths for case in self.plan.cases},
            jumps=self.jumps,
            boundaries=self.plan.crossings,
            mismatches=mismatches + self._over_max_kl,
            worst={check: float(values.max(initial=0.0)) for check, values in errors.items()},
            typical={check: float(np.median(values)) for check, values in errors.items() if len(values)},
            choices=len(errors_of(measured for measured in counted if measured.flipped is not None)),
            excused=len(errors_of(findings.measurements)) - len(errors_of(counted)),
            layers=layers,
            blocks=blocks,
            span=self.span,
            divergence=self.divergence,
            notes=self._notes,
        )


@dataclass(frozen=True)
class Request:
    """What the check of a bundle and that of another tool's graph both take."""

    coverage: Coverage
    text: Path | None
    max_kl: float | None
    device: str | None
    status: Status

    @property
    def quality(self) -> bool:
        return self.text is not None or self.max_kl is not None
