"""Naming the first block at which two implementations part, from the inner values of the rows that failed."""

import re
from dataclasses import replace
from itertools import groupby
from math import inf, isinf

import numpy as np

from archc.runtime.runners.base import Arrays
from archc.verification.foreign.host import ForeignRunner
from archc.verification.foreign.insides import Inside, Mark, Tapped, values_name
from archc.verification.foreign.opened import Opened
from archc.verification.judge.findings import LOGITS, relative_error
from archc.verification.judge.tolerances import TOLERANCES
from archc.verification.plan.cases import Call, Case
from archc.verification.report.report import Block, Mismatch
from archc.verification.tracks import Track
from archc.verification.trial import Status

PROBE = 6  # tokens by whose values a graph's residuals are found
FEWEST = 8  # tokens that are traced, since attention does nothing for the first
CLEAR, FAINT = 10, 2.5  # how many times the error must grow in a block, to be named first or for want of another
AMPLIFIED = 30  # an error is taken to change by at most this factor on its way to the logits
ANGLES = 2.0**-27  # the error that float32 rotary angles cause in a residual, for each position


class Blame:
    """`ours` is held to `theirs`. The nodes that it names are those of the first that is another tool's graph."""

    def __init__(
        self, ours: Inside | ForeignRunner, theirs: Inside | ForeignRunner, vocab: int, precision: str
    ) -> None:
        case = Case("probe", (Call((PROBE,)),))
        probe = [Track(case, 0, case.prompts(vocab, 0)[0])], [PROBE]
        sides = [
            Opened(side, probe[0][0].tokens) if isinstance(side, ForeignRunner) else side for side in (ours, theirs)
        ]
        self._graph = next((side for side in sides if isinstance(side, Opened)), None)
        guides = (side for side in reversed(sides) if isinstance(side, Inside))
        guide = next(guides, None) or next(side for side in reversed(sides) if isinstance(side, Opened)).own_stream()
        (expected,), self._marks = guide.trace(*probe), guide.marks
        self._sides = [side.matched(self._marks, expected) if isinstance(side, Opened) else side for side in sides]
        self._noise = TOLERANCES[precision].layer / 10
        self._names = self._comparable(*(side.trace(*probe)[0] for side in self._sides))

    @property
    def by_caches(self) -> bool:
        """Whether only the caches can be compared, and no residuals."""
        return not any(mark.name in self._names for mark in self._marks[:-1])

    def located(self, mismatches: list[Mismatch], cases: dict[str, list[Track]], status: Status) -> list[Mismatch]:
        """The same, with the blocks and nodes of those that can be traced to some, and the earliest layer's first."""
        located = []
        for name, group in groupby(sorted(mismatches, key=lambda found: found.case), lambda found: found.case):
            failed, tracks = list(group), cases.get(name)
            if not tracks:
                located += failed
                continue
            status(f"finding the block at fault in {name}")
            lengths = [0] * len(tracks)
            for mismatch in failed:
                track = tracks[mismatch.row]
                lengths[track.row] = min(max(mismatch.position - track.start + 1, FEWEST), len(track.tokens))
            for graph in self._runners():
                graph.failures.clear()
            ours, theirs = (side.trace(tracks, lengths) for side in self._sides)
            located += [self._place(found, tracks[found.row], ours[found.row], theirs[found.row]) for found in failed]
        order = {name: index for index, name in enumerate([*cases, "quality"])}
        return sorted(
            located, key=lambda found: (inf if found.layer is None else found.layer, found.position, order[found.case])
        )

    def _runners(self) -> list[ForeignRunner]:
        runners = (side.runner for side in self._sides if isinstance(side, Tapped))
        return [runner for runner in runners if isinstance(runner, ForeignRunner)]

    def _comparable(self, ours: Arrays, theirs: Arrays) -> list[str]:
        """The residuals that both have, or else their caches of values, in order.

        A value that is far off on the probe while the logits are not is kept in another form, such as a rotated one.
        """
        errors = {
            name: float(relative_error(ours[name][-1], theirs[name][-1]))
            for name in ours.keys() & theirs.keys()
            if ours[name].shape == theirs[name].shape
        }
        limit = AMPLIFIED * max(errors.get(LOGITS, inf), self._noise)
        alike = [name for name, error in errors.items() if error <= limit]
        residuals = [mark.name for mark in self._marks[:-1] if mark.name in alike]
        caches = [name for name in map(values_name, range(self._marks[-1].layer)) if name in alike]
        return residuals if len(residuals) > 1 else caches

    def _place(self, mismatch: Mismatch, track: Track, ours: Arrays, theirs: Arrays) -> Mismatch:
        names = [name for name in self._names if name in ours and name in theirs]
        if not names:
            return mismatch
        spans = list(zip([None, *names], [*names, LOGITS], strict=True))
        later_call = mismatch.position >= track.start + track.case.calls[0].lengths[track.row] or bool(track.start)

        def within(start: str | None, end: str, growth: tuple[float, float] | None = None) -> Mismatch:
            marks = self._marks_between(start, end)
            blocks = [block for mark in marks for block in mark.blocks]
            nodes = self._graph.nodes(start, end, later_call=later_call) if self._graph else []
            return replace(mismatch, layer=marks[0].layer, blocks=blocks, nodes=nodes, growth=growth)

        if isinf(mismatch.error) and (refusals := " ".join(why for run in self._runners() for why in run.failures)):
            named = set(re.findall(r"Name:'(.*?)'", refusals))
            return next((found for span in spans if named & set((found := within(*span)).nodes)), mismatch)
        errors = []
        for name in names:
            count = min(len(ours[name]), len(theirs[name]))  # a window's cache may hold fewer
            errors.append(float(relative_error(ours[name][-count:], theirs[name][-count:]).max()))
        errors.append(mismatch.error)
        before = np.maximum.accumulate([0.0, *errors[:-1]])
        index = _parting(np.array(errors), np.maximum(before, max(self._noise, ANGLES * mismatch.position)))
        return mismatch if index is None else within(*spans[index], (float(before[index]), errors[index]))

    def _marks_between(self, start: str | None, end: str) -> list[Mark]:
        """Those whose blocks run after `start`, up to `end`."""
        if not self.by_caches:
            names = [None, *(mark.name for mark in self._marks)]
            return self._marks[names.index(start) : names.index(end)]
        # A layer's values are made early in its mixer, so the fault may lie in either of the two mixers.
        head = self._marks[-1]
        layers = {values_name(layer): layer for layer in range(head.layer)}
        first, last = layers.get(start or "", 0), layers.get(end, head.layer)
        marks = []
        for layer in range(first, last + 1):
            own = [mark for mark in self._marks[1 if start else 0 : -1] if mark.layer == layer]
            own = own or [head if layer == head.layer else Mark("", layer, (Block(f"layer {layer}", ""),))]
            kept = own[: 1 + (own[0] is self._marks[0])] if layer == last else own
            marks += [replace(mark, blocks=tuple(_in_layer(mark, block) for block in mark.blocks)) for mark in kept]
        return marks


def _in_layer(mark: Mark, block: Block) -> Block:
    return block if block.origin or mark.name in ("", LOGITS) else replace(block, origin=f"layer {mark.layer}")


def _parting(errors: np.ndarray, before: np.ndarray) -> int | None:
    """The first place where the error leaps to a size that explains the last, which is that of the logits."""
    with np.errstate(invalid="ignore"):
        growth = np.nan_to_num(errors / before, nan=0.0, posinf=inf)
    if (clear := (growth >= CLEAR) & (errors >= errors[-1] / AMPLIFIED)).any():
        return int(clear.argmax())
    return int(growth.argmax()) if growth.max() >= FAINT else None
