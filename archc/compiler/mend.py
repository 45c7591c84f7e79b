"""Keeping a model within its tolerances: scales for a float8 cache, and wider types for sensitive blocks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import isfinite

from archc.blocks.model import PREDICTION
from archc.compiler.subject import Subject
from archc.errors import MismatchError
from archc.options import Options
from archc.progress import Progress
from archc.verification.judge.quality import checkpoint_encoder, sample_text
from archc.verification.judge.tolerances import CEILINGS, TOLERANCES, product_precision
from archc.verification.report.report import BlockResult, Report
from archc.verification.simulation import Simulation

ROUNDS = 6  # of mending and checking again, in one build
# Shares of the verifier's limits that a block is mended at, so that a longer check on other tokens passes too. Every
# check finds a few more blocks just past any line, so the line moves up once something has been mended.
NEAR, NEARER = 0.6, 0.8  # of a block's ceiling
DRIFT = 0.4  # of the logits' tolerance, which a float8 cache is not allowed to raise
AIM = 0.7  # of that drift, which mending it tries to leave


@dataclass
class Mender:
    """Each method gives the same options if it finds nothing to change, and otherwise says what it changed."""

    subject: Subject
    cuts: Sequence[int]
    progress: Progress
    rounds: int = 0

    def scaled(self, options: Options) -> Options:
        if scales := self._simulation.cache_scales(options):
            self.progress.say(f"scaled {len(scales)} of the caches to fit the range of float8")
        return replace(options, cache_scales=scales)

    def rehearsed(self, options: Options, *, must_pass: bool = False) -> Options:
        """Mended by what the reference shows when it rounds as the build will. `must_pass` if no real check follows."""
        while product_precision(options) != "float32" or options.cache_dtype != "float32":
            report = self._simulation.report(options)
            if (mended := self.mended(report, options)) == options:
                if must_pass and not report.passed:
                    raise MismatchError(
                        "the new bundle cannot run here, and the reference fails when it rounds as the bundle will\n"
                        + report.summary()
                    )
                break
            options = mended
        return options

    def after_check(self, report: Report, options: Options) -> Options:
        """A drift is mended on the reference, which follows a longer row end to end than a quick check does.

        It also shows where a drift comes from when activations are integers. A check of one block hides their noise,
        since both sides round the same input.
        """
        if _drift(report) <= 1 or not self._may_mend(report):
            return self.mended(report, options)
        rehearsal = self._simulation.report(options)
        shares = {block.scope: block.share for block in rehearsal.blocks}
        blocks = [replace(block, share=shares.get(block.scope, 0.0)) for block in report.blocks]
        typical = max(report, rehearsal, key=_drift).typical
        return self.rehearsed(self.mended(replace(report, blocks=blocks, typical=typical), options))

    def _may_mend(self, report: Report) -> bool:
        """A failure that rounding does not explain is a fault, which a wider type could only hide."""
        faults = [*report.mismatches[:1], *(mismatch for mismatch in report.mismatches if mismatch.weight)]
        return self.rounds < ROUNDS and all(mismatch.remedy for mismatch in faults)

    def mended(self, report: Report, options: Options) -> Options:
        sensitive = list(_sensitive(report, options, NEARER if self.rounds else NEAR))
        if options.wide_activations and any(block.scope in options.wide_blocks for block in sensitive):
            self.progress.say("mending: int16 is too coarse, so the mended blocks' activations are float32")
            return replace(options, wide_activations=None)
        if not self._may_mend(report):
            return options
        caches, blocks, products = set(options.wide_caches), set(options.wide_blocks), product_precision(options)
        for block in sensitive:
            if block.precision != "float32":
                (blocks if block.precision == products else caches).update([block.scope, *block.borrows])
        # A rehearsal has no blocks of the prediction head, whose mends must stay.
        order = dict.fromkeys([*(block.scope for block in report.blocks), *options.wide_blocks, *options.wide_caches])
        wide_caches, wide_blocks = (
            tuple(scope for scope in order if scope in chosen) for chosen in (caches - blocks, blocks)
        )
        if new := [scope for scope in wide_caches if scope not in options.wide_caches]:
            self.progress.say(
                f"mending: a {options.cache_dtype} cache is too coarse, so it is {options.dtype} in {_listed(new)}"
            )
        mended = replace(options, wide_caches=wide_caches, wide_blocks=wide_blocks)
        if new := [scope for scope in wide_blocks if scope not in options.wide_blocks]:
            if options.activations and not options.wide_blocks:  # int16 is tried first, at twice float32's speed
                mended = replace(mended, wide_activations="int16")
            change = "activations are int16 and caches" if mended.wide_activations else "products and caches are"
            self.progress.say(f"mending: {products} is too coarse, so {change} float32 in {_listed(new)}")
        self.rounds += mended != options
        return mended

    @cached_property
    def _simulation(self) -> Simulation:
        model, folder = self.subject.model, self.subject.folder
        sample = sample_text(checkpoint_encoder(folder) if folder else None, model.vocab)
        return Simulation(model, self.subject.source, self.cuts, sample, self.progress.status)


def _drift(report: Report) -> float:
    """The median error of the logits, over the most that is left unmended. One case may fail where most do not."""
    failed = (
        mismatch.tolerance for mismatch in report.mismatches if mismatch.check == "logits" and not mismatch.in_head
    )
    return max([report.typical.get("logits", 0.0), *failed]) / (
        DRIFT * min(report.tolerance.logits, TOLERANCES["bfloat16"].logits)
    )


def _sensitive(report: Report, options: Options, near: float) -> Iterator[BlockResult]:
    sound = []
    for block in report.blocks:
        if (
            block.failed
            or block.worst > near * CEILINGS[block.precision].layer
            or block.typical > TOLERANCES[block.precision].layer
        ):
            yield block
            if not isfinite(block.worst):
                return  # what follows it says nothing
        else:
            sound.append(block)
    # Errors that are each small can add up, or be amplified by later layers. The blocks with the largest shares are
    # taken until those that are left would bring the logits well within their limit. Shares are estimates, so one
    # round aims no lower than a quarter of the drift. Blocks that have int16 activations come last.
    if (drift := _drift(report)) > 1:
        sound = [block for block in sound if options.wide_activations or block.scope not in options.wide_blocks]
        left, allowed = sum(block.share for block in sound), max(AIM / drift, 0.25) ** 2
        for block in sorted(sound, key=lambda block: (block.scope in options.wide_blocks, -block.share)):
            if left > allowed:
                left -= block.share
                yield block


def _listed(scopes: list[str]) -> str:
    """Such as "the mixer of layers 0, 3; the head"."""
    layers: dict[str, list[str]] = {}
    for scope in scopes:
        match = re.fullmatch(r"layers\.(\d+)\.?(.*)", scope)
        part = (match[2] or "own weights") if match else "head" if scope == "final" else scope
        if scope.startswith(PREDICTION):
            part = "prediction head"
        layers.setdefault(part, []).extend([match[1]] if match else [])
    return "; ".join(
        f"the {part}" + (f" of layer{'s' * (len(numbers) > 1)} {', '.join(numbers)}" if numbers else "")
        for part, numbers in layers.items()
    )
