"""What each target implements to be run."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from archc.errors import UnavailableError
from archc.ir.signature import Signature
from archc.runtime.generation.choosing import Chooser
from archc.runtime.state.memory import HostMemory, Memory

__all__ = ["Arrays", "Memory", "Profile", "Runner"]

Arrays = dict[str, np.ndarray]
Profile = Counter[tuple[str, str]]  # microseconds, by the graph's operator and the target's operator within it


class Runner(ABC):
    """A loaded graph. Threads may share one, each with its own memory."""

    signature: Signature
    chunk = 512  # tokens of a row that go through the graph at once
    full_rows = 1  # a call's padded tokens fill at most this many chunks, which bounds the memory of its activations
    pads_past = False  # whether each row of a call attends over as many tokens as its longest row holds
    most_tokens: int | None = None  # of a row in one step, where the target has a limit
    most_wanted: int | None = None  # of those, how many get logits before the step has to be cut
    reach: int | None = None  # if it takes `ahead`: the tokens after which rings are whole again, whatever it left out
    fresh_outputs = False  # whether no later step writes to the arrays that a step returned
    chooser: Chooser | None = None  # of tokens from `resident_steps`, for a runner that has those
    depth = 1  # calls that it works on at the same time, each in another stage
    lookahead = 0  # calls that `steps` has begun beyond those whose results it has given, even before the first
    ended: Future[str] | None = None  # under torchrun, it gets the cause when the job ends, or "" if there is no fault

    def cut_calls_as(self, other: "Runner") -> None:
        """Take the limits of a runner that this one passes its calls on to."""
        self.chunk, self.full_rows = other.chunk, other.full_rows
        self.pads_past, self.most_tokens = other.pads_past, other.most_tokens

    def allocate(self, batch: int) -> Memory:
        """Empty state for `batch` rows."""
        return HostMemory(self.signature.state, batch)

    @abstractmethod
    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        """Run the graph once on `signature.inputs` and advance `memory`.

        `inputs["slots"]`, if given, is the row of `memory` for each row of the batch, in ascending order.
        Returns `signature.outputs`, and `signature.taps` too if the runner was opened with taps.
        """

    def steps(self, calls: Sequence[Arrays], memory: Memory) -> Iterator[Arrays]:
        """`step` on each in order. A runner of several processes may begin one before the last has ended."""
        return (self.step(inputs, memory) for inputs in calls)

    def resident_steps(self, calls: Sequence[Arrays], memory: Memory) -> Iterator[dict[str, Any]]:
        """As `steps`, but the outputs stay on the device, where `chooser` reads them."""
        raise NotImplementedError

    def profile(self, calls: Sequence[Arrays], memory: Memory, past: Sequence[int]) -> Profile:
        """Where the time of these steps goes. They run on a copy of `memory`, whose rows hold `past` tokens."""
        raise UnavailableError("--profile needs the onnxruntime or onnx target, or torch on a GPU, in one process")
