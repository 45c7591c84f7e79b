"""Running cases on the graph under test, and keeping what it did for each sequence."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Protocol

import numpy as np

from archc.runtime.model import Model, State
from archc.runtime.runners.base import Memory, Runner
from archc.verification.foreign.host import RowMemory
from archc.verification.plan.cases import LONGEST_CALL, Case, Cases

Logits = dict[int, np.ndarray]  # by position


class MadeUp(Protocol):
    """What a row holds of the tokens that were jumped over."""

    def fill(self, runner: Runner, memory: Memory, row: int) -> None: ...


@dataclass(eq=False)
class Track:
    """One row of a case."""

    case: Case
    row: int
    tokens: np.ndarray
    start: int = 0  # the first token's position
    made_up: MadeUp | None = None
    fed: int = 0  # tokens that the graph under test has seen
    replayed: int = 0  # tokens that the reference has seen
    taps: dict[str, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))  # of those in between
    logits: Logits = field(default_factory=dict)
    expected: Logits = field(default_factory=dict)  # by the reference, restarted at each block from the taps
    end_to_end: Logits = field(default_factory=dict)  # by the reference on its own residuals
    gaps: dict[int, float] = field(default_factory=dict)  # by position, the narrowest win of a reference's choice
    first_flip: float = inf  # the position of the first choice that was not the reference's

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def again(self) -> "Track":
        """The same row, with nothing recorded."""
        return Track(self.case, self.row, self.tokens, self.start, self.made_up)

    def alone(self, length: int) -> "Track":
        """Its first tokens as a case of their own, in as few calls as give them the same positions."""
        case = self.case if self.case.skip else Cases((), length, LONGEST_CALL).one_shot()
        return Track(case, 0, self.tokens[: case.lengths[0]], self.start, self.made_up)


def tracks_of(case: Case, vocab: int, seed: int) -> list[Track]:
    prompts = case.prompts(vocab, seed)
    starts = case.starts or (0,) * len(prompts)
    return [Track(case, row, *beginning) for row, beginning in enumerate(zip(prompts, starts, strict=True))]


def begin(model: Model, tracks: list[Track]) -> State:
    """The state before the first call of the tracks' case."""
    state = model.new_state(max(tracks[0].case.slots, default=len(tracks) - 1) + 1)
    if isinstance(state.memory, RowMemory):
        state.memory.case = tracks[0].case
    for track in tracks:
        if track.made_up:
            track.made_up.fill(model.runner, state.memory, track.row)
            state.assume(track.row, track.start)
    return state


def calls(model: Model, tracks: list[Track], state: State) -> Iterator[tuple[list[np.ndarray], State]]:
    """The new tokens and the state for each call of the tracks' case. The caller makes the call."""
    done = np.zeros(len(tracks), int)
    for call in tracks[0].case.calls:
        if call.kind == "feed":
            yield [track.tokens[at : at + n] for track, at, n in zip(tracks, done, call.lengths, strict=True)], state
            done += call.lengths
            continue
        others = [(track.tokens[:n] + 1) % model.vocab for track, n in zip(tracks, call.lengths, strict=True)]
        spoiled, state = state, state.copy() if call.kind == "detour" else state
        model(others, spoiled)
        if call.kind == "reset":
            for row in np.flatnonzero(call.lengths).tolist():
                state.reset(row)


def record(model: Model, tracks: list[Track], rows: list[np.ndarray], state: State, stride: int | None) -> None:
    """Make one call, and add its taps and some of its logits to the tracks.

    Those are the last token's and, if there is a `stride`, those at its multiples and the first that are not finite.
    """
    outputs = model.step(rows, state, all_logits=stride is not None, slots=tracks[0].case.slots or None)
    for track, length in zip(tracks, map(len, rows), strict=True):
        if not length:
            continue
        for name in model.runner.signature.taps.keys() & outputs.keys():  # none, if it was opened without them
            track.taps[name].append(outputs[name][track.row, :length].copy())
        logits, first = outputs["logits"][track.row, :length], track.start + track.fed
        if stride:
            broken = np.flatnonzero(~np.isfinite(logits).all(-1))[:1].tolist()
            for index in (*range(-track.fed % stride, length, stride), *broken):
                track.logits[first + index] = logits[index].copy()
        track.fed += length
        track.logits[first + length - 1] = logits[-1].copy()


def run(model: Model, tracks: list[Track], stride: int | None) -> None:
    """Record the whole of the tracks' case."""
    for rows, state in calls(model, tracks, begin(model, tracks)):
        record(model, tracks, rows, state, stride)


def prompt_logits(model: Model, track: Track, *, sparing: bool) -> Logits:
    """Those of the track's last token. If `sparing`, each earlier call is told how many tokens follow it."""
    state = model.new_state()
    *earlier, last = (rows for rows, _ in calls(model, [track], state))
    for rows in earlier:
        following = len(track.tokens) - state.length(0) - len(rows[0])
        model.outputs(rows, state, last=0, following=[following] * sparing)
    return {track.end - 1: model(last, state)[0]}


def last_logits(model: Model, tracks: list[Track]) -> list[Logits]:
    """Each row's logits at the end of each call. The calls are those that `record` makes, so they round alike."""
    logits: list[Logits] = [{} for _ in tracks]
    ends = np.array([track.start for track in tracks])
    for rows, state in calls(model, tracks, begin(model, tracks)):
        ends += list(map(len, rows))
        for row, (last,) in enumerate(model.step(rows, state, slots=tracks[0].case.slots or None)["logits"]):
            if len(rows[row]):
                logits[row][int(ends[row]) - 1] = last.copy()
    return logits
