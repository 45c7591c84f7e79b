"""The reference, run on the tokens of some tracks and held to the residuals and choices that they recorded.

Each block starts from the residual that the bundle gave it, so its error is its own and does not grow with depth.
Each choice is judged and then replaced by the bundle's, so one flipped near-tie does not spoil what follows.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from archc.graph.eager import Eager
from archc.ir.ops import binary, mix
from archc.ir.signature import NEXT
from archc.plugins.tokenwise import pick
from archc.runtime.model import feed
from archc.runtime.runners.base import Memory
from archc.verification.judge.choices import judge
from archc.verification.judge.findings import RESIDUAL, Findings, Measurement, own_part, relative_error
from archc.verification.tracks import Track

STREAM_ROUNDING = 2.0**-20  # of each element of the residual, which is float32 in every build, is lost in adding to it


class Replay:
    """One batch of the reference: a row for each track, and one more on its own residuals if it goes end to end.

    `taps` are those that the tracks recorded. With none, they only learn the logits and the near-ties.
    """

    def __init__(self, reference: Eager, tracks: list[Track], findings: Findings, taps: Collection[str] = ()) -> None:
        self.reference, self.tracks, self.findings, self.taps = reference, tracks, findings, taps
        self.rows = tracks + [track for track in tracks if track.case.end_to_end and taps]
        self.memory = reference.allocate(len(self.rows))
        for row, track in enumerate(self.rows):
            if track.made_up:
                track.made_up.fill(reference, self.memory, row)
        self._residual: Tensor | None = None  # that the next block adds to

    def backlog(self, more: int) -> int:
        """The padded tokens that `catch_up` would run if the longest row had `more`."""
        return len(self.rows) * (max(track.fed - track.replayed for track in self.tracks) + more)

    def catch_up(self) -> None:
        """Run the tokens that were recorded since the last time, in one call."""
        if not self.backlog(0):
            return
        past = np.array([track.start + track.replayed for track in self.rows], np.int32)
        inputs = feed([track.tokens[track.replayed : track.fed] for track in self.rows], past, all_logits=False)
        wanted = [[at for at in track.logits if at >= track.start + track.replayed] for track in self.rows]
        inputs["wanted"] = np.zeros((len(wanted), max(map(len, wanted))), np.int32)
        for row, positions in enumerate(wanted):
            inputs["wanted"][row, : len(positions)] = np.array(positions) - past[row]
        self._residual = None
        logits = self.reference.step(inputs, self.memory, self._observe)["logits"]
        for row, track in enumerate(self.rows):
            kept = track.expected if row < len(self.tracks) else track.end_to_end
            kept.update((at, logits[row, index].copy()) for index, at in enumerate(wanted[row]))
            track.replayed = track.fed

    def check_entries(self, memory: Memory) -> None:
        """Hold what the tracks' tokens wrote to the bundle's caches and rings to what they wrote to the reference's."""
        for name, own in self.reference.signature.state.items():
            if own.kind == "recurrent" or not (state := memory.tensors.get(name)):
                continue
            for row, track in enumerate(self.tracks):
                written = np.arange(track.start // own.rate, track.end // own.rate)[
                    -min(own.shape[1], state.shape[1]) :
                ]
                if len(written):
                    errors = relative_error(*(_entries(side, name, row, written) for side in (memory, self.memory)))
                    positions = (written + 1) * own.rate - 1
                    self.findings.measurements.append(Measurement("state", name + NEXT, track, positions, errors))

    def _observe(self, name: str, node: fx.Node, arguments: dict[str, Any], own: Tensor) -> Tensor:
        if own.is_floating_point() and name not in self.taps:
            return own
        theirs = own.clone()
        for row, track in enumerate(self.rows):
            if track.taps[name] and (row < len(self.tracks) or not own.is_floating_point()):
                theirs[row, : track.fed - track.replayed] = torch.from_numpy(np.concatenate(track.taps[name]))
        for track in self.tracks:
            track.taps[name].clear()
        if not own.is_floating_point():
            return self._follow_choice(name, node, arguments, own, theirs)
        if name.endswith(RESIDUAL):
            return self._follow_residual(name, node, arguments, own, theirs)
        return self._follow("part", name, own, theirs, own)

    def _follow(self, check: str, name: str, own: Tensor, theirs: Tensor, update: Tensor, lost: float = 0) -> Tensor:
        """Errors are over the norm of `update`. The share `lost` of each element is left out of its own error alone."""
        actual, expected = theirs.flatten(2).numpy(), own.flatten(2).numpy()
        sizes, excess = update.flatten(2).norm(dim=-1).numpy(), (theirs - own).abs_().sub_(own.abs(), alpha=lost)
        errors = relative_error(excess.clamp_min_(0).flatten(2).numpy(), np.zeros(1, np.float32), sizes)
        for track, here, positions in self._spans():
            parts = None
            if track in (end_to_end := self.rows[len(self.tracks) :]):
                unaided = expected[len(self.tracks) + end_to_end.index(track), here[1]]
                parts = own_part(errors[here], relative_error(actual[here], unaided, sizes[here]))
            self.findings.measurements.append(Measurement(check, name, track, positions, errors[here], own_parts=parts))
        return theirs.where(theirs.isfinite(), own)

    def _follow_residual(
        self, name: str, node: fx.Node, arguments: dict[str, Any], own: Tensor, theirs: Tensor
    ) -> Tensor:
        update = own if self._residual is None else own - _carried(self._residual, node, arguments)
        followed = self._follow(RESIDUAL, name, own, theirs, update, STREAM_ROUNDING)
        # With attention residuals, a sum that the head reads is finished, and the next block begins a new one.
        self._residual = None if any(user.target is pick for user in node.users) else followed
        return followed

    def _follow_choice(
        self, name: str, node: fx.Node, arguments: dict[str, Any], own: Tensor, theirs: Tensor
    ) -> Tensor:
        rows = [(track.fed - track.replayed, track.case.repeated) for track in self.tracks]
        verdict = judge(node, arguments, own, theirs, rows)
        for track, here, positions in self._spans():
            for at, gap in zip(positions.tolist(), verdict.gap[here].tolist(), strict=True):
                track.gaps[at] = min(gap, track.gaps.get(at, gap))
            if name in self.taps:
                regrets, flipped, replaced = (
                    x[here].numpy() for x in (verdict.regret, verdict.flipped, verdict.replaced)
                )
                track.first_flip = min([track.first_flip, *positions[flipped][:1]])
                check = name.rpartition(".")[2]
                self.findings.measurements.append(
                    Measurement(check, name, track, positions, regrets, flipped, replaced)
                )
        # A row that goes end to end may rank otherwise, but can follow whatever its track's own row can.
        usable = verdict.regret.isfinite()[[self.tracks.index(track) for track in self.rows]]
        return theirs.where(usable.view(*usable.shape, *[1] * (own.ndim - 2)), own)

    def _spans(self) -> Iterator[tuple[Track, tuple[int, slice], np.ndarray]]:
        """Each track with new tokens, where they are in the batch, and their positions."""
        for row, track in enumerate(self.tracks):
            if length := track.fed - track.replayed:
                yield track, (row, slice(length)), track.start + np.arange(track.replayed, track.fed)


def _carried(before: Tensor, residual: Any, arguments: dict[str, Any]) -> Tensor:
    """What the node `residual` would be if its block had added nothing to the residual `before`."""
    if residual.target is binary and arguments["fn"] == "mul":  # by a layer's scalar
        return before * arguments["y"]
    skip = residual.kwargs["x"] if residual.target is binary else None
    if skip and (skip.target is mix or skip.kwargs.get("fn") == "mul"):  # the stream is mixed, scaled or normed first
        return arguments["x"]
    return before


def _entries(memory: Memory, name: str, row: int, indices: np.ndarray) -> np.ndarray:
    """[indices, heads * width] of a cache or a ring, as the model means them."""
    state = memory.tensors[name]
    found = (memory.read(name, row, slice(at, at + 1)).reshape(-1) for at in (indices % state.shape[1]).tolist())
    return np.stack(list(found)).astype(np.float32) * state.scale
