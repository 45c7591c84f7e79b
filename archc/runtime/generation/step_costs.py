"""What guesses add to the time of a step, and what cutting it up among stages saves.

A step is bound by the bytes that it reads, so time is counted in bytes, and arithmetic as the bytes that take as long.
These are estimates and not timings: the same request then makes the same calls, and rounds the same way.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from archc.runtime.state.journal import MOST_REWOUND
from archc.runtime.state.memory import Memory

CALL_BYTES, TOKEN_BYTES = 2**22, 2**19  # the host's own work for a step, and for each token that it chooses
PENDING = MOST_REWOUND // 2  # tokens that go through the model again, where a row has to do that after a rewind
LEAST_SHARE = 32  # a call of under chunk / 32 tokens is bound by reading the weights, even on a GPU
MOST_PARTS = 8  # for each stage, beyond which the stages are as good as always busy

Cost = Callable[[int], float]  # of a step with this many guesses


@dataclass(frozen=True)
class Reads:
    """A model's work for a step, in bytes. A build writes this to the manifest."""

    shared: float  # weights that a step reads once, however many tokens it has
    arithmetic: float  # of each token's products
    routed: Sequence[Sequence[float]] = ()  # the bytes of some experts, and the share of them that a token reads
    attention: float = 0.5  # the share of reading a row's caches that each of its further tokens takes again
    repacking: Sequence[float] = (0, 0)  # of shared matrices, in a step of two tokens and in a longer one

    @classmethod
    def of_unknown_model(cls, size: int) -> "Reads":
        """For a manifest that does not say. A token then costs a tenth of a pass over the weights."""
        return cls(size, size / 10)

    def of(self, tokens: int) -> float:
        """Tokens choose their experts independently, and an expert that several choose is read once."""
        routed = sum(size * (1 - (1 - share) ** tokens) for size, share in self.routed)
        repacking = self.repacking[tokens > 2] if tokens > 1 else 0
        return self.shared + routed + repacking + tokens * self.arithmetic


def micro_batch(tokens: int, chunk: int, stages: int, reads: Reads) -> int:
    """The most tokens in a call, if these are to pass through stages that work at the same time in the least time.

    More calls fill the stages sooner, but each reads the weights again.
    """

    def time(parts: int) -> float:
        return (parts + stages - 1) * (stages * CALL_BYTES + reads.of(-(-tokens // parts)))

    most = min(tokens * LEAST_SHARE // chunk, tokens, MOST_PARTS * stages)
    return max(-(-tokens // min(range(1, most + 1), key=time, default=1)), 1)


class StepCosts:
    """The costs of a model's steps on rows like those of `memory`."""

    def __init__(self, reads: Reads, memory: Memory) -> None:
        self.reads = reads
        # The longest call after which a rewind leaves no token pending.
        self._longest_free = MOST_REWOUND if memory.journals else memory.longest_undone
        self._recurrent = memory.bytes_of(memory.held(1, ("recurrent",)))
        self._attended = Counter[int]()  # the bytes that a token adds to caches and rings, by the tokens they hold
        for name, tensor in memory.tensors.items():
            if tensor.kind in ("cache", "ring"):
                heads, capacity, entry_bytes = memory.layouts[name]
                self._attended[capacity * tensor.rate] += heads * entry_bytes // tensor.rate

    def read(self, rows: int, past: int) -> float:
        """The bytes of a step with no guesses, less the host's own work."""
        return self.reads.of(rows) + rows * (self._attended_at(past) + 2 * self._recurrent)

    def plain(self, rows: int, past: int) -> float:
        """With that work."""
        return CALL_BYTES + rows * TOKEN_BYTES + self.read(rows, past)

    def step(self, guesses: int, rows: int = 1, past: int = 0) -> float:
        """Of a step in which each of these rows has so many guesses after `past` tokens, in steps that have none."""
        attended = self._attended_at(past)
        each_row = attended + 2 * self._recurrent + TOKEN_BYTES
        plain, more = self.plain(rows, past), guesses
        if guesses and guesses >= self._longest_free:
            more += PENDING
            each_row += 4 * self._recurrent  # to the backup and back, each a read and a write
        guessing = more * attended * self.reads.attention + guesses * TOKEN_BYTES
        return (CALL_BYTES + self.reads.of(rows * (1 + more)) + rows * (each_row + guessing)) / plain

    def _attended_at(self, past: int) -> int:
        return sum(size * min(past, most) for most, size in self._attended.items())
