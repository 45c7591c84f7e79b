"""The prompts and schedules that a model is checked on, derived from the lengths at which it changes behaviour."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal
from zlib import crc32

import numpy as np

from archc.blocks.base import Boundary
from archc.runtime.runners.base import Runner
from archc.verification.plan.chat import Chat

SHORT = 96  # tokens in a case that need not reach every boundary
FAR = 8  # tokens in a row that starts from a made-up state
LONGEST_CALL = Runner.chunk  # as a model sends by default


@dataclass(frozen=True)
class Call:
    """New tokens for each row.

    A detour saves the state, feeds it other tokens and goes on from the saved one. A reset feeds other tokens
    to rows that are still empty, and empties them again. Neither may leave a trace.
    """

    lengths: tuple[int, ...]
    kind: Literal["feed", "detour", "reset"] = "feed"


@dataclass(frozen=True)
class Case:
    name: str
    calls: tuple[Call, ...]
    repeated: bool = False  # every token is the same
    end_to_end: bool = False  # also compared with a reference that never sees the bundle's residuals
    starts: tuple[int, ...] = ()  # each row's first position, if it jumps there
    slots: tuple[int, ...] = ()  # the rows of a larger state that its own are kept in
    text: tuple[int, ...] = ()  # its tokens, if they are not random
    padding: str | None = None  # "left" or "right", if another tool's graph gets its rows as one batch
    skip: int = 0  # positions that are left out after the first call

    @property
    def lengths(self) -> list[int]:
        return np.sum([call.lengths for call in self.calls if call.kind == "feed"], axis=0).tolist()

    def prompts(self, vocab: int, seed: int) -> list[np.ndarray]:
        if self.text:
            return [np.array(self.text)]
        random = np.random.default_rng([seed, crc32(self.name.encode())])
        return [np.resize(random.integers(vocab, size=1 if self.repeated else n), n) for n in self.lengths]


def crosses(length: int, boundary: Boundary) -> bool:
    return length > boundary.tokens + 1


def length_past(tokens: int) -> int:
    """Far enough past a boundary that a top-k has much to discard and a small ring has wrapped again."""
    return tokens + min(tokens, 256) + 13


def far(starts: Sequence[int]) -> Case:
    """A short prompt and two single tokens at each of these positions."""
    return Case("far", tuple(Call((n,) * len(starts)) for n in (FAR - 2, 1, 1)), starts=tuple(starts))


def within_reach(length: int, reach: int, parts: int) -> Case:
    """A prompt whose last `reach` tokens come in so many calls, since layers are left out of whole calls only."""
    later = {0, 1, reach - 1, reach, *range(0, reach, -(-reach // parts) or 1)}  # tokens after the end of each call
    ends = sorted(length - tokens for tokens in later if 0 <= tokens < length)
    return Case("reach", tuple(Call((end - start,)) for start, end in pairwise([0, *ends])))


@dataclass(frozen=True)
class Cases:
    """Cases of at most `length` tokens a row, with at most `capacity` tokens in a call."""

    boundaries: Sequence[Boundary]
    length: int
    capacity: int

    def every(self, longest: int) -> list[Case]:
        """`one-shot` has `longest` tokens, in calls as long as a user's whatever the capacity."""
        short = min(self.length, SHORT)
        prompts = [n for n in self._edges() if n <= min(self.capacity, LONGEST_CALL, self.length - 2)]
        return [
            replace(self, length=longest, capacity=LONGEST_CALL).one_shot(),
            self._split(),
            self._token_by_token(short),
            self._ragged(self.length),
            self._resumed(self.length),
            self._reset(short),
            Case("repeated", self._calls([short - 2, short - 1, short]), repeated=True),
            *(Case(f"length-{n}", self._calls([n, n + 1, n + 2])) for n in prompts),
        ]

    def few(self) -> list[Case]:
        """One long case, and a short one of each other way to use the state."""
        short = min(self.length // 2, SHORT // 2) or 1
        cases = [self._split(), self._token_by_token(short // 2 or 1), self._ragged(short)]
        return [*cases, self._resumed(short), self._reset(short)]

    def one_shot(self) -> Case:
        return Case("one-shot", self._calls([self.length]), end_to_end=True)

    def text(self, tokens: Sequence[int]) -> Case:
        """Real text, on which a trained model has outliers that random tokens do not bring out."""
        kept = tuple(tokens[: min(self.length, SHORT)])
        return Case("text", self._calls([len(kept)]), end_to_end=True, text=kept)

    def chat(self, chat: Chat) -> Case:
        kept = chat.shortened(min(self.length, SHORT))
        return Case("chat", self._calls([len(kept)]), end_to_end=True, text=kept)

    def _edges(self) -> list[int]:
        crossed = [
            boundary.tokens for boundary in self.boundaries if boundary.abrupt and crosses(self.length, boundary)
        ]
        edges = {tokens + offset for tokens in crossed for offset in (-1, 0, 1)}
        return sorted(edges - {0})

    def _split(self) -> Case:
        """Calls end around each boundary and, at odd lengths, inside compression groups."""
        n = self.length
        return Case("split", self._calls(sorted({min(5, n), n // 2 | 1, max(n - 8, 0) | 1, *self._edges(), n})))

    def _token_by_token(self, length: int) -> Case:
        return Case("token-by-token", self._calls(range(1, length + 1)), end_to_end=True)

    def _ragged(self, n: int) -> Case:
        a, b, c = n // 10, n * 2 // 5, n * 3 // 5
        ends = [(a, b, 0), (c, b, 1), (c + 1, b + 1, 2), (c + 2, b + 1, 3), (n - 1, c, b), (n, c + 1, b + 1)]
        return Case("ragged", self._calls(*zip(*np.minimum(ends, n).tolist(), strict=True)), slots=(1, 3, 4))

    def _resumed(self, n: int) -> Case:
        saved = max(n - SHORT // 2, n // 2) | 1
        detour = Call((min(n - saved, self.capacity),), "detour")
        return Case("resumed", (*self._calls([saved]), detour, *self._calls([min(1, n - saved), n - saved])))

    def _reset(self, n: int) -> Case:
        """The second row is used and emptied while the first is halfway."""
        half = n // 2 | 1
        reset = Call((0, min(half, self.capacity // 2)), "reset")
        return Case("reset", (*self._calls([half], [0]), reset, *self._calls([min(1, n - half), n - half], [1, half])))

    def _calls(self, *rows: Iterable[int]) -> tuple[Call, ...]:
        """The calls that bring each row to each of its listed lengths in turn."""
        calls, done = [], np.zeros(len(rows), int)
        most = min(self.capacity // len(rows), LONGEST_CALL)
        for ends in zip(*rows, strict=True):
            while (lengths := np.clip(np.array(ends) - done, 0, most)).any():
                calls.append(Call(tuple(lengths.tolist())))
                done += lengths
        return tuple(calls)
