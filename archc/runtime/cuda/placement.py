"""Where TensorRT and ONNX Runtime leave a step's results: on the host, or on the GPU for a chooser to read there."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from archc.ir.types import Shape
from archc.runtime.generation.choosing import Chooser
from archc.runtime.runners.base import Arrays, Memory, Runner

if TYPE_CHECKING:
    from archc.runtime.cuda.device import Gpu


class Placement:
    """Makes the arrays that results are written to. This one makes NumPy's; any other's are indexed alike."""

    device = "cpu"

    def empty(self, shape: Shape, dtype: str) -> Any:
        """A contiguous array that any stream may write to at once."""
        return np.empty(shape, dtype)

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def concatenate(self, arrays: Sequence[Any]) -> Any:
        return np.concatenate(arrays)

    def settled(self, array: Any) -> Any:
        """One of its arrays, contiguous and whole, so that any stream may read it at once."""
        return np.ascontiguousarray(array)


HOST = Placement()


class PlacingRunner(Runner):
    """A runner that writes its results to any address that it is given."""

    gpu: "Gpu | None"
    fresh_outputs = True
    _resident_placement = HOST

    def choose_with(self, chooser: Chooser, placement: Placement) -> None:
        """From now on, `resident_steps` gives arrays of this placement, which `chooser` reads."""
        self.chooser, self._resident_placement = chooser, placement

    def as_input(self, value: Any, dtype: str) -> Any:
        """A contiguous array. What an earlier stage has left on the GPU stays there."""
        if self._resident_placement is HOST or not hasattr(value, "data_ptr"):
            return np.array(value, dtype, order="C")
        return self._resident_placement.settled(value)

    @abstractmethod
    def step(self, inputs: Arrays, memory: Memory, placement: Placement = HOST) -> Arrays:
        """The results are written whole before it returns, so their reader needs none of this runner's streams."""

    def resident_steps(self, calls: Sequence[Arrays], memory: Memory) -> Iterator[dict[str, Any]]:
        return (self.step(inputs, memory, self._resident_placement) for inputs in calls)
