"""What a build can learn of its rounding from the reference alone, before there is a bundle or a GPU to run it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, isfinite, log2
from typing import Any

import numpy as np
from torch import fx

from archc.blocks.model import Model
from archc.ir.op import traits_of
from archc.options import Options
from archc.passes.cache_scales import scalable, state_of
from archc.runtime.model import feed
from archc.verification.comparison import Comparison
from archc.verification.judge.quality import Text
from archc.verification.plan.budget import Coverage
from archc.verification.reference.eager import Reference, reference_graph
from archc.verification.report.report import Report
from archc.verification.trial import Status
from archc.weights.source import Source

TOKENS = 256
# Where a float8 cache's largest entry should lie: 8 times under where it saturates, and far over where it loses digits.
PEAKS = 2.0, 56.0


@dataclass(frozen=True)
class Simulation:
    spec: Model
    source: Source
    cuts: Sequence[int]
    sample: Text | None
    status: Status

    def cache_scales(self, options: Options) -> dict[str, float]:
        """A power of two for each cache whose entries, on the sample and on random tokens, are outside `PEAKS`."""
        self.status("measuring the caches' ranges")
        reference = Reference(reference_graph(self.spec, options, self.cuts), self.source, options)
        peaks: dict[fx.Node, float] = defaultdict(float)

        def watch(node: fx.Node, arguments: dict[str, Any]) -> None:
            if traits_of(node).writes:
                peaks[state_of(node)] = float(arguments["new"].abs().max())

        reference.before = watch
        random = np.random.default_rng(0).integers(self.spec.vocab, size=TOKENS).tolist()
        tokens = np.array([*(self.sample.tokens[: TOKENS // 2] if self.sample else ()), *random])
        tokens = tokens[: min(TOKENS, options.max_context)]
        reference.step(feed([tokens], np.zeros(1, np.int32), all_logits=False), reference.allocate(1))
        scales: dict[str, float] = {}
        for group in scalable(reference.graph):
            peak = max(peaks[state] for state in group)
            if peak and isfinite(peak) and not PEAKS[0] <= peak <= PEAKS[1]:
                scales |= {str(state.target): 2.0 ** ceil(log2(peak / PEAKS[1])) for state in group}
        return scales

    def report(self, options: Options) -> Report:
        """On the reference with these options' rounding."""
        cases = ["one-shot", "text"] if self.sample else ["one-shot"]
        asked = Coverage(cases=cases, tokens=min(TOKENS, options.max_context))
        comparison = Comparison(
            self.spec, self.source, options, asked, cuts=self.cuts, sample=self.sample, status=self.status
        )
        comparison.check_simulation()
        return comparison.report()
