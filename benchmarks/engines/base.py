"""What every runtime offers the benchmark, and the measurements written once on top of that."""

import re
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Logits = NDArray[np.float32]

CHUNK = 512  # tokens a call, while feeding the depth


def finite(logits: Logits) -> None:
    if not np.isfinite(logits).all():
        raise FloatingPointError("the logits are not finite")


@dataclass(frozen=True)
class Workload:
    """Bring each of `batch` rows to `depth` tokens; from there, time a prefill, and time a decode."""

    vocab: int
    depth: int = 0
    prefill: int = 512
    decode: int = 32
    rounds: int = 5
    batch: int = 1
    all_logits: bool = False  # of the timed tokens

    @property
    def context(self) -> int:
        return self.depth + self.prefill + self.decode

    def tokens(self, count: int, seed: int) -> Tokens:
        """Random ids `[batch, count]`, the same for every runtime, clear of the special ids at the start."""
        return np.random.default_rng(seed).integers(3, self.vocab, (self.batch, count), dtype=np.int32)


class Engine(ABC):
    """A loaded model with one sequence state."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    @abstractmethod
    def feed(self, tokens: Tokens) -> Logits:
        """Append `[rows, count]` tokens to the first rows, and return each one's last logits."""

    @abstractmethod
    def mark(self) -> None:
        """Remember the first row's state."""

    @abstractmethod
    def rewind(self) -> None:
        """Bring every row to the marked state, each in memory of its own."""

    def feed_all(self, tokens: Tokens) -> Logits:
        """Append one row of tokens and return the logits `[count, vocab]` after each."""
        return np.concatenate([self.feed(token[None]).copy() for token in tokens.T])

    def fill(self) -> None:
        """Bring the first row to the workload's depth and mark it."""
        self.feed_depth(self.workload.depth)
        self.mark()

    def feed_depth(self, depth: int) -> None:
        tokens = self.workload.tokens(depth, seed=0)[:1]
        for start in range(0, depth, CHUNK):
            finite(self.feed(tokens[:, start : start + CHUNK]))

    def time(self, phase: str, seed: int) -> float:
        """Tokens a second of one "prefill" or "decode" that starts at the marked state."""
        tokens = self.workload.tokens(getattr(self.workload, phase), seed)
        steps = [tokens] if phase == "prefill" else list(tokens.T[:, :, None].copy())
        feed = self.feed_all if self.workload.all_logits else self.feed
        self.rewind()
        start = time.perf_counter()
        for step in steps:
            logits = feed(step)
        seconds = time.perf_counter() - start
        finite(logits)
        return tokens.size / seconds

    def perplexity(self, windows: list[list[int]]) -> float:
        """exp of the mean loss of every token but each window's first; each window starts at the marked state."""
        losses = []
        for window in np.array(windows, np.int32):
            self.rewind()
            logits = self.feed_all(window[None, :-1]).astype(np.float64)
            logits -= logits.max(-1, keepdims=True)
            losses.append(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), window[1:]])
        return float(np.exp(np.mean(losses)))

    def peak_memory(self) -> int:
        """The most bytes this process has held, once it has been fed to the workload's depth."""
        self.feed_depth(self.workload.depth)
        # Not getrusage: its figure starts at the parent's.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
