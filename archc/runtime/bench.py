"""Timing prefill and decode after a context has really been fed."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from archc.errors import ArchcError
from archc.runtime.model import Model
from archc.runtime.runner import Arrays


@dataclass(frozen=True)
class Workload:
    depth: int
    prefill: int
    decode: int
    batch: int


class Bench:
    """One state of random tokens, which goes through the depth, the prefill and the decode in turn."""

    def __init__(self, model: Model, work: Workload) -> None:
        if work.depth < 0 or min(work.prefill, work.decode, work.batch) < 1:
            raise ArchcError("--prefill, --decode and --batch must be at least 1, and --depth at least 0")
        if (tokens := work.depth + work.prefill + work.decode) > model.max_context:
            raise ArchcError(
                f"--depth, --prefill and --decode add up to {tokens:,} tokens, but the limit is "
                f"{model.max_context:,}; lower them, or build with a larger --max-context"
            )
        self.model, self.work, self.random = model, work, np.random.default_rng(0)
        self.state = model.new_state(work.batch)

    def fill(self, advance: Callable[[int], None]) -> None:
        """Warm up, and feed the depth. `advance` is told the tokens of a row as they go in."""
        for tokens in (min(self.work.prefill, self.model.chunk), 1):
            self.model(self._ids(tokens), self.state)
        self.state = self.model.new_state(self.work.batch)
        stride = 8 * self.model.chunk
        for start in range(0, self.work.depth, stride):
            self.model(self._ids(tokens := min(stride, self.work.depth - start)), self.state)
            advance(tokens)

    def phases(self) -> dict[str, list[np.ndarray]]:
        """The token ids of each call that is to be timed."""
        return {"prefill": [self._ids(self.work.prefill)], "decode": [self._ids(1) for _ in range(self.work.decode)]}

    def speed(self, phase: list[np.ndarray]) -> float:
        """Feed it, and return the tokens a second over all rows."""
        start = perf_counter()
        for ids in phase:
            self.model(ids, self.state)
        return sum(ids.size for ids in phase) / (perf_counter() - start)

    def profile(self, phase: list[np.ndarray]) -> dict[str, dict[str, int]]:
        """Microseconds by plugin and operator, the greatest first. The state stays as it is."""
        calls, past = list[Arrays](), self.state.past
        for ids in phase:
            calls += self.model.calls(list(ids), past)
            past = past + ids.shape[1]
        plugins: dict[str, dict[str, int]] = {}
        profile = self.model.runner.profile(calls, self.state.memory, self.state.past.tolist())
        for (plugin, operator), time in profile.most_common():
            plugins.setdefault(plugin, {})[operator] = time
        return dict(sorted(plugins.items(), key=lambda item: -sum(item[1].values())))

    def _ids(self, tokens: int) -> np.ndarray:
        return self.random.integers(self.model.vocab, size=(self.work.batch, tokens))
