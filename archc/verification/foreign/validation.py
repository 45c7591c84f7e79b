"""Checking another tool's export against its checkpoint, or any two bundles or exports against each other."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from archc.checkpoints.reader import Checkpoint
from archc.errors import ArchcError
from archc.options import Options
from archc.sources import Name
from archc.verification.comparison import Comparison
from archc.verification.foreign.batches import batch_cases
from archc.verification.foreign.blame import PROBE, Blame
from archc.verification.foreign.exports import is_export
from archc.verification.foreign.host import ForeignRunner
from archc.verification.foreign.insides import EagerInside, Inside
from archc.verification.foreign.outline import Outline
from archc.verification.foreign.pairing import Pairing, mismatch_of
from archc.verification.foreign.repeats import farthest
from archc.verification.foreign.sessions import RefusedCallError
from archc.verification.foreign.sides import Compiled, Exported, Side, Source
from archc.verification.foreign.steadiness import judged_for_steadiness
from archc.verification.judge.findings import LOGITS
from archc.verification.judge.quality import read_text, sample_text
from archc.verification.judge.tolerances import TOLERANCES, coarsest
from archc.verification.plan.budget import Workload, plan
from archc.verification.plan.chat import sample_chat
from archc.verification.reference.eager import reference_graph
from archc.verification.report.report import Report
from archc.verification.trial import Request, Trial

FEWEST_TOKENS = 16  # of the sample text. A placeholder for a tokenizer gives fewer, and a KL over those means little

Opener = Callable[[], Inside | ForeignRunner]  # of the reference's inner values


def validate(path: Path, source: Name | None, other: Path | None, in_transformers: bool, request: Request) -> Report:
    """The reference is `other` if there is one, and `source` then only tells about the model."""
    if source is None and other is None:
        raise ArchcError(f"{path} is another tool's export, so it takes --source CHECKPOINT, or --against another")
    request.status("loading")
    paths = [path, other] if other else [path]
    opened = [(Exported if is_export(one) else Compiled)(one, request.device) for one in paths]
    checkpoint = None if source is None else Source(source, in_transformers=in_transformers)
    exports = [side for side in opened if isinstance(side, Exported)]
    outline = _outline([*filter(None, [checkpoint]), *sorted(opened, key=lambda side: side in exports)])
    for export in exports:
        export.meet(outline, checkpoint.embed if checkpoint else None)
    ours, theirs = opened[0], opened[1] if other else checkpoint
    assert theirs
    report = _Validation(ours, theirs, checkpoint, outline, request).report()
    notes = [*(checkpoint.notes if checkpoint else ()), *report.notes]
    for export in exports:
        notes += [f"{export.name}: {why}" if other else why for why in export.runner.failures[:1]]
        if left_out := export.export.others:
            notes.append(f"of {export.name}, only {export.export.name} was run, and not {', '.join(left_out)}")
    if other:
        quality = report.divergence and replace(report.divergence, reference=theirs.name)
        return replace(report, model=ours.name, against=theirs.name, notes=notes, divergence=quality)
    assert checkpoint
    return replace(
        report,
        model=checkpoint.name,
        target=exports[0].export.name,
        against="" if checkpoint.checkpoint else "transformers",
        weights=f"fingerprint {checkpoint.fingerprint}",
        notes=notes,
    )


def _outline(sides: list[Side]) -> Outline:
    """That of the first side that knows its model. A second bundle may have other boundaries."""
    first = next((side.outline for side in sides if side.outline != Outline()), Outline())
    described = (boundary for side in sides if side.outline.spec for boundary in side.outline.boundaries)
    return replace(first, boundaries=tuple(dict.fromkeys([*first.boundaries, *described])))


class _Validation:
    def __init__(self, ours: Side, theirs: Side, source: Source | None, outline: Outline, request: Request) -> None:
        self.ours, self.theirs, self.outline, self.request = ours, theirs, outline, request
        self.vocab = theirs.vocab if isinstance(theirs, Source) else theirs.runner.signature.vocab
        if (vocab := ours.runner.signature.vocab) != self.vocab:
            raise ArchcError(f"{ours.name} has {vocab:,} logits, but {theirs.name} has {self.vocab:,} tokens")
        self.subjects = [side for side in (ours, theirs) if not isinstance(side, Source)]
        self.context = min(ours.context, theirs.context)
        self.precision = coarsest(ours.precision, theirs.precision)
        if isinstance(ours, Compiled) and ours.is_variant_of(theirs):
            self.precision = "float32"
        self.all_logits = ours.all_logits and theirs.all_logits
        codec = (source and source.codec) or ours.codec or theirs.codec
        encode = codec.encode if codec else None
        self.text = read_text(request.text, encode, self.vocab) if request.text else None
        self.sample, self.chat = sample_text(encode, self.vocab), sample_chat(codec, self.vocab)
        if self.sample and len(self.sample.tokens) < FEWEST_TOKENS:
            self.sample = None
        graphs = [side.runner for side in self.subjects if isinstance(side, Exported)]
        bundle = len(graphs) < len(self.subjects)
        self.more, self.unasked = batch_cases(graphs, outline, self.context, bundle=bundle) if graphs else ([], {})

    def report(self) -> Report:
        request, eager = self.request, self.theirs.checkpoint if isinstance(self.theirs, Source) else None
        trial, inside = self._against_eager(eager) if eager else self._against_logits()
        if request.quality:
            trial.check_quality(self.ours.runner, self.text, request.max_kl, all_logits=self.all_logits)
        quantized = any(side.quantized for side in self.subjects)
        max_kl = request.max_kl if quantized else None
        # Only eager execution can tell how much 16-bit rounding explains at a single token.
        if max_kl is not None or not (eager or self.precision == "float32"):
            runners = [side.runner for side in self.subjects]
            report = judged_for_steadiness(trial, runners, max_kl, all_logits=self.all_logits)
        else:
            if isinstance(trial, Comparison):
                trial.settle_doubts()
            report = trial.report()
        report = replace(report, unasked=self.unasked)
        if report.passed and len(self.subjects) > 1 and self.precision != "float32":
            return self._with_first_difference(report, trial, inside)
        if all(mismatch.case not in trial.cases for mismatch in report.mismatches):
            return report
        if max_kl is not None:
            return _noted(report, "no block is named, since quantising changes them all")
        if quantized:
            report = _noted(
                report, "a quantised graph, or an engine that rounds more than its outputs show, is judged by --max-kl"
            )
        return self._located(report, trial, inside, self.precision)

    def _against_eager(self, checkpoint: Checkpoint) -> tuple[Trial, Opener]:
        spec, asked = checkpoint.model, self.request.coverage
        options = Options(dtype=self.precision, cache_dtype=self.precision, max_context=self.context)
        graph = reference_graph(spec, options)
        repeats = farthest(graph, self.context, self.vocab, asked.seed, quick=asked.quick) if self.ours.can_jump else []
        given = {"sample": self.sample, "chat": self.chat, "repeats": repeats, "more": self.more}
        comparison = Comparison(spec, checkpoint, options, asked, **given, status=self.request.status)  # type: ignore[arg-type]
        comparison.check_logits(self.ours.runner, all_logits=self.all_logits)
        return comparison, lambda: EagerInside(comparison.reference, options)

    def _against_logits(self) -> tuple[Trial, Opener]:
        asked, repeats = self.request.coverage, []
        workload = Workload.of_size(self.vocab, self.theirs.parameters)
        if spec := self.outline.spec:
            workload = Workload.of(graph := reference_graph(spec, Options(max_context=self.context)))
            alike = (
                self.theirs.outline.boundaries == self.ours.outline.boundaries
                or not self.theirs.outline.spec
                or not self.ours.outline.spec
            )
            if self.ours.can_jump and self.theirs.can_jump and alike:
                repeats = farthest(graph, self.context, self.vocab, asked.seed, quick=asked.quick)
        text, starts = self.sample.tokens if self.sample else (), [made_up.start for made_up in repeats]
        planned = plan(
            workload,
            self.outline.boundaries,
            self.context,
            asked,
            text=text,
            chat=self.chat,
            starts=starts,
            more=self.more,
        )
        pairing = Pairing(planned, asked, self.vocab, self.context, self.sample, repeats, self.request.status)
        pairing.check_logits(self.ours.runner, self.theirs.runner, self.precision, all_logits=self.all_logits)
        return pairing, self.theirs.inside

    def _with_first_difference(self, report: Report, trial: Trial, inside: Opener) -> Report:
        """Two that agree as well as their rounding allows may still not be the same, and the user asked where."""
        limit = TOLERANCES["float32"].logits
        apart = (measured.where(measured.errors > limit) for measured in trial.findings.measurements)
        if not (first := next((measured for measured in apart if len(measured.errors)), None)):
            return report
        found = replace(report, mismatches=[mismatch_of(LOGITS, first, limit)])
        (located,) = self._located(found, trial, inside, "float32").mismatches
        blocks = " or ".join(map(str, located.blocks))
        where = f", first in layer {located.layer}, {blocks}" if blocks else ""
        return _noted(report, f"they are not the same, but differ by no more than rounding may{where}")

    def _located(self, report: Report, trial: Trial, inside: Opener, precision: str) -> Report:
        """The verdict stands even if the graph cannot be opened."""
        self.request.status("finding the residuals")
        try:
            if self.context < PROBE:
                raise ArchcError("the context is too short")
            blame = Blame(self.ours.inside(), inside(), self.vocab, precision)
            report = replace(report, mismatches=blame.located(report.mismatches, trial.cases, self.request.status))
        except (ArchcError, RefusedCallError) as error:
            return _noted(report, f"no block is named, since the inner values cannot be read: {error}")
        if not report.mismatches[0].blocks:
            return _noted(report, "no block stands out among the inner values that can be read")
        if blame.by_caches:
            return _noted(report, "no residuals were found, so only the caches of values bound the fault")
        return report


def _noted(report: Report, note: str) -> Report:
    return replace(report, notes=[*report.notes, note])
