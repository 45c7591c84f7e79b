"""One verification: a plan of cases, the reference, and the checks that hold a runner to it."""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from archc.blocks.model import Model as Spec
from archc.graph.lower import signature
from archc.options import Options
from archc.plugins.attend import attend_latent
from archc.runtime.model import Model
from archc.runtime.runners.base import Runner
from archc.verification.foreign.repeats import Repeats
from archc.verification.judge.findings import HEAD, LOGITS, REACH, REFERENCE, Findings, Measurement
from archc.verification.judge.locate import Locator
from archc.verification.judge.quality import Text
from archc.verification.judge.tolerances import product_precision
from archc.verification.plan.beacons import make_up
from archc.verification.plan.budget import Coverage, Workload, plan, plan_reach
from archc.verification.plan.cases import SHORT, Case, Cases
from archc.verification.plan.chat import Chat
from archc.verification.reference.eager import Reference, built_graph, far_graph, reference_graph
from archc.verification.reference.replay import Replay
from archc.verification.reference.rounded import Rounded
from archc.verification.report.report import Report
from archc.verification.tracks import Logits, Track, begin, calls, last_logits, prompt_logits, record, tracks_of
from archc.verification.trial import Status, Trial
from archc.weights.source import Source

DRAWS = 4  # of rounding, at most, before an error under the ceiling counts as a fault
CHANCE = 8  # another tool's logits that are this many times over the first draw's limit get no further draw


class Comparison(Trial):
    """`source` has the original weights. `options` and `cuts` are those that the graph under test was built with.

    `sample` is some real text, and `chat` a conversation. Another tool's graph gets far into its context by
    `repeats`, if at all, and has `more` cases.
    """

    def __init__(
        self,
        spec: Spec,
        source: Source,
        options: Options,
        asked: Coverage,
        *,
        cuts: Sequence[int] = (),
        sample: Text | None = None,
        chat: Chat | None = None,
        repeats: Sequence[Repeats] | None = None,
        more: Sequence[Case] = (),
        status: Status = lambda _: None,
    ) -> None:
        self.spec, self.source, self.options, self.cuts = spec, source, options, cuts
        self.foreign = repeats is not None
        self.reference = Reference(reference_graph(spec, options, cuts), source, options)
        self.built = built_graph(spec, options, cuts)
        starts = None if repeats is None else [made_up.start for made_up in repeats]
        text = sample.tokens if sample else ()
        workload, boundaries, context = Workload.of(self.reference.graph), list(spec.boundaries()), options.max_context
        planned = plan(workload, boundaries, context, asked, text=text, chat=chat, starts=starts, more=more)
        super().__init__(planned, asked, spec.vocab, context, sample, repeats or (), status)

    def check_taps(self, runner: Runner) -> None:
        """Every check of a graph of archc's that is opened with its taps."""
        if far := self.cases.get("far"):
            self.status("making up a state far into the context")
            make_up(self._far_reference, far, runner.signature, self.asked.seed)
        self._check_cases(runner, self.plan.stride)

    def check_shipped(self, runner: Runner) -> None:
        """Hold the graph as users run it, with no taps and last tokens only, to the logits that its taps came with."""
        model = Model(runner, self.options.max_context)
        for name, tracks in self.cases.items():
            self.status(f"verifying {name} without taps")
            for track, last in zip(tracks, last_logits(model, tracks), strict=True):
                if last:
                    self.findings.logits("shipped", track, last, track.logits, unreplayed=True)
        if runner.reach is not None:
            self._check_reach(model, runner.reach)

    def check_genai(self, runner: Runner) -> None:
        """Likewise for GenAI's graph. That has no `slots`, so each case keeps its rows together."""
        model = Model(runner, self.options.max_context)
        for name, tracks in self.cases.items():
            self.status(f"verifying {name} in the GenAI graph")
            together = [replace(track, case=replace(track.case, slots=())) for track in tracks]
            for track, last in zip(tracks, last_logits(model, together), strict=True):
                if last:
                    self.findings.logits("genai", track, last, track.logits, unreplayed=True)

    def check_logits(self, runner: Runner, *, all_logits: bool) -> None:
        """All that can be checked of a graph with no taps. Without `all_logits` it gives only a call's last."""
        self._check_cases(runner, self.plan.stride if all_logits else None)

    def check_oracle(self, logits_of: Callable[[np.ndarray, list[int]], Logits]) -> None:
        """After `check_taps`, compare one row with another float32 implementation: (tokens, positions) -> logits.

        The reference is held to it throughout. An unquantised bundle is too, up to its first flipped choice,
        which the other implementation cannot replay.
        """
        self.status("running transformers")
        track = self.tracks[0]
        theirs, alone = logits_of(track.tokens, sorted(track.logits)), self._unaided(track)
        self.findings.logits(REFERENCE, alone, alone.expected, theirs, unreplayed=True)
        if unflipped := {} if self.options.quantize else _before(track.logits, track.first_flip):
            self.findings.logits("transformers", alone, unflipped, theirs, unreplayed=True)
        if self.options.quantize:
            self._notes.append("only the reference was compared with transformers, since the bundle is quantised")
        elif len(unflipped) < len(track.logits):
            self._notes.append(
                f"only the reference was compared with transformers from position {track.first_flip:,} on, "
                "where a choice of the bundle's flipped"
            )
        if any(failure.track is alone for failure in self.findings.failures()):
            float32 = Options(max_context=self.options.max_context)
            graph = built_graph(self.spec, replace(float32, dtype=self.options.dtype), self.cuts)
            runner = Rounded(graph, self.source, float32, foreign=True)
            probe = [
                measured
                for measured in self._probe(runner, track, track.end, self._unquantized)
                if measured.tensor == LOGITS
            ]
            self.findings.learn_rounding(probe + [replace(measured, tensor=REFERENCE) for measured in probe])

    def check_simulation(self) -> None:
        """Measure the errors that the build's rounding will cause, with no bundle to run."""
        self.check_taps(Rounded(self.built, self.source, self.options))
        self.findings.learn_rounding(self.findings.measurements)

    def settle_doubts(self) -> None:
        """Where an error is over the table's tolerance, find out whether rounding alone causes the like."""
        for draw in range(DRAWS):
            doubts = self.findings.doubts(explained=not draw)
            if self.foreign and draw:
                failures, limit = self.findings.failures(), self.findings.limit
                lost = {failure.case for failure in failures if failure.errors.max() > CHANCE * limit(failure)}
                doubts = {track: position for track, position in doubts.items() if track.case.name not in lost}
            if not doubts:
                return
            runner = Rounded(self.built, self.source, self.options, draw=draw, foreign=self.foreign)
            for track, position in doubts.items():
                if self.foreign and track.start:
                    self._allow_for_angles(track)
                self.findings.learn_rounding(self._probe(runner, track, position + 1, self._reference_for(track.case)))

    def report(self) -> Report:
        findings, locator = self.findings, self.locator
        layers = locator.layers(findings, self.span, self.columns, self.jumps)
        return self._report(self.spec.label or "model", locator.mismatches(findings), layers, locator.blocks(findings))

    @cached_property
    def _far_reference(self) -> Reference:
        if not self.reference.graph.find_nodes(op="call_function", target=attend_latent):
            return self.reference
        return Reference(far_graph(self.spec, self.options, self.cuts), self.source, self.options)

    @cached_property
    def _unquantized(self) -> Reference:
        reference = copy(self.reference)  # within the same allowance of weights in memory
        reference.quantize = None
        return reference

    def _reference_for(self, case: Case) -> Reference:
        return self._far_reference if case.starts else self.reference

    def _check_reach(self, model: Model, reach: int) -> None:
        """The cases read logits after every call, so they leave no layer out. Doing so must change nothing."""
        case, crossing = plan_reach(Workload.of(self.reference.graph), reach, self.context, self.asked)
        self.plan = replace(self.plan, crossings=[*self.plan.crossings, crossing])
        if case:
            self.status("verifying a prompt that leaves layers out")
            (track,) = tracks_of(case, model.vocab, self.asked.seed)
            spared, whole = (prompt_logits(model, track, sparing=sparing) for sparing in (True, False))
            self.findings.logits(REACH, track, spared, whole, unreplayed=True)

    def _check_cases(self, runner: Runner, stride: int | None) -> None:
        self._taps = runner.signature.taps.keys() & signature(self.built).taps.keys()
        self.locator = Locator(self.built, self.options, self._taps)
        self.findings = Findings(product_precision(self.options), self.locator.precisions())
        for group in self.plan.groups():
            cases = [self.cases[case.name] for case in group]
            self._follow(runner, self._reference_for(group[0]), cases, stride, self.findings, self._taps)

    def _follow(
        self,
        runner: Runner,
        reference: Reference,
        cases: list[list[Track]],
        stride: int | None,
        findings: Findings,
        taps: Collection[str],
    ) -> None:
        """Run the cases on the runner, with one batch of the reference following them."""
        model = Model(runner, self.options.max_context)
        doing = "measuring rounding in" if isinstance(runner, Rounded) else "verifying"
        if skip := cases[0][0].case.skip:
            reference = reference.skipping(skip)
        replay = Replay(reference, [track for tracks in cases for track in tracks], findings, taps)
        for tracks in cases:
            for rows, state in calls(model, tracks, first := begin(model, tracks)):
                self.status(f"{doing} {tracks[0].case.name}: token {tracks[0].fed:,} of {len(tracks[0].tokens):,}")
                if len(cases) == 1 and not tracks[0].start and replay.backlog(max(map(len, rows))) > self.plan.capacity:
                    replay.catch_up()
                record(model, tracks, rows, state, stride)
                if skip:
                    replay.catch_up()
        replay.catch_up()
        if tracks[0].start and not self.foreign:
            replay.check_entries(first.memory)
        for track in replay.tracks:
            if not track.logits:
                continue
            findings.logits(HEAD if taps else LOGITS, track, track.logits, track.expected, unreplayed=not taps)
            if track.end_to_end:
                findings.logits(LOGITS, track, track.logits, track.end_to_end)
            if not self.foreign:  # a quantised graph is held to them once more
                track.expected, track.end_to_end = {}, {}

    def _probe(self, runner: Rounded, track: Track, end: int, reference: Reference) -> list[Measurement]:
        """The errors that rounding alone causes on a track's tokens, at least up to position `end`."""
        tokens = track.tokens[: max(end - track.start, SHORT)]
        case = Cases((), len(tokens), self.plan.capacity).one_shot()
        case = replace(case, name=track.case.name, repeated=track.case.repeated)
        findings, probed = Findings(), Track(case, 0, tokens, track.start, track.made_up)
        self._follow(runner, reference, [[probed]], self.plan.stride, findings, self._taps or runner.signature.taps)
        return findings.measurements

    def _unaided(self, track: Track) -> Track:
        """The track as the unquantised reference runs it on its own, with near-ties as float32 has them."""
        alone = Track(track.case, track.row, track.tokens)
        replay = Replay(self._unquantized, [alone], Findings())
        while alone.fed < len(track.tokens):
            alone.fed = min(alone.fed + self.plan.capacity, len(track.tokens))
            alone.logits = _before(track.logits, alone.fed)
            replay.catch_up()
        return alone


def _before(logits: Logits, end: float) -> Logits:
    return {at: row for at, row in logits.items() if at < end}
