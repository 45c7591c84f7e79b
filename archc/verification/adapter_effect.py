"""Measuring how much of an adapter's own effect a bundle has.

That effect is often smaller than the tolerance for rounding, so the other checks pass a bundle that has lost it. Here
the reference runs twice, with the adapter and without, and each block starts from the residual that the bundle gave it.
The difference of the two is the block's effect. Rounding errors point in no particular direction, while a loss points
against the effect, so the bundle's error is projected onto it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from archc.checkpoints.adapters.merged import Merged
from archc.graph.eager import Eager
from archc.graph.lower import results
from archc.options import Options
from archc.runtime.model import Model, feed
from archc.runtime.runners.base import Arrays, Runner
from archc.verification.judge.findings import LOGITS
from archc.verification.judge.quality import Text
from archc.verification.reference.eager import reference_graph
from archc.verification.report.report import Block, Mismatch, Report

TOKENS = 96
SHARE = 0.03  # of a block's effect that may be lost, besides what the noise leaves in doubt
DEVIATIONS = 8  # standard errors that are left in doubt; a trained model's attention reaches 6 by rounding alone
# The bounds of that doubt, over the size of the rest of the error. Rounding may always line up with the effect a
# little, and never lies almost wholly along it.
LEAST_ALIGNED, MOST_ALIGNED = 0.1, 4.0
FAINTEST = 1e-5  # of a value's size; an effect under this is lost in the float32 rounding of the reference itself


class Loss(NamedTuple):
    share: float  # of the effect: 1 where the adapter does nothing, and negative where it does too much
    allowed: float


@dataclass(frozen=True)
class AdapterEffect:
    """What a bundle gave for some tokens, kept until the other checks are done."""

    source: Merged
    options: Options
    tokens: np.ndarray
    outputs: Arrays

    @staticmethod
    def record(runner: Runner, source: Merged, options: Options, sample: Text | None, seed: int) -> "AdapterEffect":
        """`runner` has its taps. The tokens are some that the adapter trained, some text, and random ones."""
        count = min(TOKENS, options.max_context)
        random = np.random.default_rng(seed)
        trained = random.permutation([token for rows in source.adapter.token_rows.values() for token in rows.tokens])
        text = sample.tokens[: count // 2] if sample else ()
        tokens = np.array([*text, *trained[: count // 3], *random.integers(source.model.vocab, size=count)])[:count]
        model = Model(runner, options.max_context)
        outputs = model.step([tokens], model.new_state(1), all_logits=True)
        return AdapterEffect(source, options, tokens, {name: array.copy() for name, array in outputs.items()})

    def added_to(self, report: Report, cuts: Sequence[int]) -> Report:
        """A bundle that has failed already is left alone, since the reference may be unable to follow it."""
        if not report.passed:
            return report
        graph = reference_graph(self.source.model, self.options, cuts)
        adapted, plain = (self._followed(graph, source) for source in self.source.with_and_without())
        measured = {name: _loss(torch.from_numpy(self.outputs[name]), adapted[name], plain[name]) for name in adapted}
        losses = {name: loss for name, loss in measured.items() if loss}
        if not losses:
            return replace(report, notes=[*report.notes, "the adapter has no effect that can be measured"])
        failed = {name: loss for name, loss in losses.items() if abs(loss.share) > loss.allowed}
        mismatches = [self._mismatch(results(graph)[name], loss) for name, loss in failed.items()]
        typical = float(np.median([loss.share for loss in losses.values()]))
        note = f"of the adapter's own effect, the median of {len(losses):,} blocks keeps {1 - typical:.0%}"
        return replace(report, mismatches=mismatches, notes=[*report.notes, note])

    def _followed(self, graph: fx.Graph, source: Merged) -> dict[str, Tensor]:
        """The reference's value at each tap and its logits, when it goes on from the bundle's values and choices."""
        values = {}

        def observe(name: str, node: fx.Node, arguments: dict[str, Any], own: Tensor) -> Tensor:
            if name not in self.outputs:
                return own
            if own.is_floating_point():
                values[name] = own
            return torch.tensor(self.outputs[name])

        reference = Eager(graph, source, quantize=self.options.quantize)
        inputs = feed([self.tokens], np.zeros(1, np.int32), all_logits=True)
        values[LOGITS] = torch.from_numpy(reference.step(inputs, reference.allocate(1), observe)[LOGITS])
        return values

    def _mismatch(self, node: fx.Node, loss: Loss) -> Mismatch:
        place = node.meta["place"]
        return Mismatch(
            check="adapter",
            case="adapter",
            row=0,
            position=0,
            layer=place.layer or 0,
            blocks=[Block(place.kind or place.block, place.origin)] if place.kind != "layer" else [],
            error=abs(loss.share),
            tolerance=loss.allowed,
            tokens=len(self.tokens),
            worst=abs(loss.share),
        )


def _loss(actual: Tensor, adapted: Tensor, plain: Tensor) -> Loss | None:
    """None if the adapter does nothing here. Every token counts alike, however large its values are."""
    actual, adapted, plain = (values[0].flatten(1).double() for values in (actual, adapted, plain))
    effect, error = adapted - plain, actual - adapted
    felt = effect.norm(dim=1) > FAINTEST * adapted.norm(dim=1)
    if not felt.any():
        return None
    sizes = torch.hypot(effect.norm(dim=1), error.norm(dim=1))[felt, None]
    effect, error = effect[felt] / sizes, error[felt] / sizes
    share = -(error * effect).sum() / effect.square().sum()
    noise = float((error + share * effect).norm() / effect.norm())
    doubt = min(DEVIATIONS * _standard_error(error, effect), MOST_ALIGNED * noise)
    return Loss(float(share), SHARE + max(doubt, LEAST_ALIGNED * noise))


def _standard_error(error: Tensor, effect: Tensor) -> float:
    """Of the share, if the error [tokens, channels] were noise with its own covariances along each axis.

    Errors are far from independent. The rounding of one key that every token attends to moves them all alike.
    """
    across_tokens, across_channels = ((error @ error.T) * (effect @ effect.T)).sum(), (error @ effect.T).square().sum()
    scale = (error.norm() * effect.norm() ** 3).clamp_min(torch.finfo(torch.float64).tiny)
    return float((across_tokens * across_channels).sqrt() / scale)
