"""Running cases on the graph under test, and keeping what it did for each sequence."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

import numpy as np

from archc.runtime.model import Model, State
from archc.verification.cases import Case

Logits = dict[int, np.ndarray]  # by position


@dataclass(eq=False)
class Track:
    """One row of a case."""

    case: Case
    row: int
    tokens: np.ndarray
    fed: int = 0  # tokens that the graph under test has seen
    replayed: int = 0  # tokens that the reference has seen
    taps: dict[str, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))  # of those in between
    logits: Logits = field(default_factory=dict)
    expected: Logits = field(default_factory=dict)  # by the reference, restarted at each layer from the taps
    end_to_end: Logits = field(default_factory=dict)  # by the reference on its own residuals
    ties: set[int] = field(default_factory=set)  # positions where rounding could flip one of the reference's choices
    first_flip: float = inf  # the position of the first choice that was not the reference's


def tracks_of(case: Case, vocab: int, seed: int) -> list[Track]:
    return [Track(case, row, tokens) for row, tokens in enumerate(case.prompts(vocab, seed))]


def calls(model: Model, tracks: list[Track]) -> Iterator[tuple[list[np.ndarray], State]]:
    """The new tokens and the state for each call of the tracks' case. The caller makes the call."""
    state, done = model.new_state(len(tracks)), np.zeros(len(tracks), int)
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
    outputs = model.step(rows, state, all_logits=stride is not None)
    for track, length in zip(tracks, map(len, rows), strict=True):
        if not length:
            continue
        for name in model.runner.signature.taps:
            track.taps[name].append(outputs[name][track.row, :length].copy())
        logits = outputs["logits"][track.row, :length]
        if stride:
            broken = np.flatnonzero(~np.isfinite(logits).all(-1))[:1].tolist()
            for index in (*range(-track.fed % stride, length, stride), *broken):
                track.logits[track.fed + index] = logits[index].copy()
        track.fed += length
        track.logits[track.fed - 1] = logits[-1].copy()


def last_logits(model: Model, tracks: list[Track]) -> list[Logits]:
    """Each row's logits at the end of each call, got as a user gets them."""
    logits: list[Logits] = [{} for _ in tracks]
    for rows, state in calls(model, tracks):
        for row, last in enumerate(model(rows, state)):
            if len(rows[row]):
                logits[row][int(state.past[row]) - 1] = last
    return logits
