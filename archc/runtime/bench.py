"""Timing prefill and decode after a context has really been fed."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from archc.errors import ArchcError
from archc.ir.signature import LOGITS
from archc.runtime.generation.sampling import Sampler, Sampling
from archc.runtime.generation.text_model import TextModel
from archc.runtime.model import ByRow, Model
from archc.runtime.runners.base import Arrays


@dataclass(frozen=True)
class Workload:
    depth: int
    prefill: int
    decode: int
    batch: int
    rounds: int = 5
    choose: bool = False  # end each call in a greedy token for each row, as generation does, and not in logits


@dataclass(frozen=True)
class Timing:
    """What was measured of one phase, prefill or decode."""

    speeds: list[float]  # tokens a second over all rows, in each round
    microseconds: dict[str, dict[str, int]] | None  # by plugin and operator, if it was profiled

    @property
    def median(self) -> float:
        return median(self.speeds)

    @property
    def spread(self) -> float:
        """The fastest round less the slowest, over the median."""
        return (max(self.speeds) - min(self.speeds)) / self.median


class Bench:
    """One state of random tokens, which is fed the depth once, and then a prefill and a decode in each round."""

    def __init__(self, model: Model, work: Workload) -> None:
        if work.depth < 0 or min(work.prefill, work.decode, work.batch, work.rounds) < 1:
            raise ArchcError("--prefill, --decode, --batch and --rounds must be at least 1, and --depth at least 0")
        if (tokens := work.depth + work.prefill + work.decode) > model.max_context:
            raise ArchcError(
                f"--depth, --prefill and --decode add up to {tokens:,} tokens, but the limit is "
                f"{model.max_context:,}; lower them, or build with a larger --max-context"
            )
        self.model, self.work, self.random = model, work, np.random.default_rng(0)
        self.state = model.new_state(work.batch)
        self._samplers = [Sampler(Sampling(), ()) for _ in range(work.batch)]

    def fill(self, advance: Callable[[int], None]) -> None:
        """Warm up, and feed the depth. `advance` is told the tokens of a row as they go in."""
        for tokens in (min(self.work.prefill, self.model.chunk), 1):
            self._feed(self._ids(tokens))
        self.state = self.model.new_state(self.work.batch)
        stride = 8 * self.model.chunk
        for start in range(0, self.work.depth, stride):
            self.model(self._ids(tokens := min(stride, self.work.depth - start)), self.state)
            advance(tokens)

    def measure(self, *, profile: bool = False) -> dict[str, Timing]:
        """Every round starts at the depth. A profile is taken before the last round's phase, outside its time."""
        snapshots = [self.state.snapshot(row) for row in range(self.work.batch)]
        speeds, profiles = dict[str, list[float]](), {}
        for turn in range(1, self.work.rounds + 1):
            for row, snapshot in enumerate(snapshots if turn > 1 else ()):
                self.state.restore(row, snapshot)
            for name, phase in self.phases().items():
                if profile and turn == self.work.rounds:
                    profiles[name] = self.profile(phase)
                speeds.setdefault(name, []).append(self.speed(phase))
        return {name: Timing(rounds, profiles.get(name)) for name, rounds in speeds.items()}

    def phases(self) -> dict[str, list[np.ndarray]]:
        """The token ids of each call that is to be timed."""
        return {"prefill": [self._ids(self.work.prefill)], "decode": [self._ids(1) for _ in range(self.work.decode)]}

    def speed(self, phase: list[np.ndarray]) -> float:
        """Feed it, and return the tokens a second over all rows."""
        start = perf_counter()
        if len(phase) > 1 and (groups := min(self.model.runner.depth, self.work.batch)) > 1:
            self._feed_in_turns(phase, groups)
        else:
            for ids in phase:
                self._feed(ids)
        return sum(ids.size for ids in phase) / (perf_counter() - start)

    def profile(self, phase: list[np.ndarray]) -> dict[str, dict[str, int]]:
        """Microseconds by plugin and operator, the greatest first. The state stays as it is."""
        calls, past = list[Arrays](), self.state.past
        for ids in phase:
            calls += self.model.calls(list(ids), past)
            past = past + ids.shape[1]
        plugins: dict[str, dict[str, int]] = {}
        profile = self.model.runner.profile(calls, self.state.memory, self.state.past.tolist())
        if isinstance(self.model, TextModel):  # a runner may open the folder a second time, to profile it
            self.model.bundle.require_unchanged()
        for (plugin, operator), time in profile.most_common():
            plugins.setdefault(plugin, {})[operator] = time
        return dict(sorted(plugins.items(), key=lambda item: -sum(item[1].values())))

    def _feed(self, ids: np.ndarray) -> None:
        if not self.work.choose:
            self.model(ids, self.state)
            return
        self._choose(self.model.advance(ids, self.state))

    def _feed_in_turns(self, phase: list[np.ndarray], groups: int) -> None:
        """As generation keeps stages busy: each group of rows goes on as soon as its own logits are back."""
        under_way = deque[Callable[[], ByRow]]()

        def finish() -> None:
            logits = under_way.popleft()()[LOGITS]
            if self.work.choose:
                self._choose(logits)

        for ids in phase:
            for rows in np.array_split(np.arange(self.work.batch), groups):
                if len(under_way) == groups:
                    finish()
                under_way.append(self.model.begin(ids[rows], self.state, rows=rows.tolist(), alone=False))
        while under_way:
            finish()

    def _choose(self, logits: Sequence[Sequence[Any]]) -> None:
        for token in self.model.chooser.choose(self._samplers[: len(logits)], [row[0] for row in logits]):
            if isinstance(token, Exception):
                raise token

    def _ids(self, tokens: int) -> np.ndarray:
        return self.random.integers(self.model.vocab, size=(self.work.batch, tokens))
