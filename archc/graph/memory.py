"""The rows of a state that one call works on, as the tensors that the operators' definitions take."""

import numpy as np
import torch
from torch import Tensor

from archc.ir.signature import NEXT
from archc.runtime.runners.base import Arrays
from archc.runtime.runners.batching import slots_of
from archc.runtime.state.memory import HostMemory, entries_held


def torch_dtype(name: str) -> torch.dtype:
    return torch.float8_e4m3fn if name == "float8" else getattr(torch, name)


class CallState:
    """`tensors` are [batch, ...], with no more entries than the longest row fills. Consecutive rows are not copied."""

    def __init__(self, memory: HostMemory, inputs: Arrays) -> None:
        self.memory, self.rows = memory, slots_of(inputs).tolist()
        self.ends = (inputs["past"] + inputs["lengths"]).tolist()
        first, count = self.rows[0], len(self.rows)
        self.shared = self.rows == list(range(first, first + count))
        self.tensors, self._arrays = dict[str, Tensor](), dict[str, np.ndarray]()
        for name, state in memory.tensors.items():
            entries = max(entries_held(state, max(self.ends)), 1)
            whole = memory.array(name) if state.kind == "recurrent" else memory.array(name)[:, :, :entries]
            array = self._arrays[name] = whole[first : first + count] if self.shared else whole[self.rows]
            self.tensors[name] = torch.from_numpy(array.view(np.uint8)).view(torch_dtype(state.dtype))

    def store(self, results: dict[str, Tensor]) -> None:
        """Move the new state out of the graph's results, and into the memory."""
        for name, state in self.memory.tensors.items():
            if (result := results.pop(name + NEXT)) is not self.tensors[name]:
                self.tensors[name].copy_(result)
            if not self.shared:
                for row, end, values in zip(self.rows, self.ends, self._arrays[name], strict=True):
                    held = values if state.kind == "recurrent" else values[:, : entries_held(state, end)]
                    self.memory.write(name, row, 0, held)
