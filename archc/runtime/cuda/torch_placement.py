"""Logits that TensorRT or ONNX Runtime write to PyTorch's GPU memory, so that tokens are chosen there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from archc.ir.types import Shape
from archc.runtime.cuda.choosing import TorchChooser
from archc.runtime.cuda.placement import Placement, PlacingRunner


class TorchPlacement(Placement):
    device = "cuda"

    def __init__(self, ordinal: int) -> None:
        self._gpu = torch.device("cuda", ordinal)

    def empty(self, shape: Shape, dtype: str) -> Tensor:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self._gpu)
        # PyTorch hands out memory that work on its own stream may still be using, and the writer has another stream.
        torch.cuda.current_stream(self._gpu).synchronize()
        return tensor

    def address(self, array: Tensor) -> int:
        return array.data_ptr()

    def concatenate(self, arrays: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(arrays))

    def settled(self, array: Tensor) -> Tensor:
        array = array.contiguous()
        torch.cuda.current_stream(self._gpu).synchronize()
        return array


def choose_on_gpu(runner: PlacingRunner, ordinal: int) -> None:
    """If PyTorch cannot use a GPU, the runner stays as it is."""
    if torch.cuda.is_available():
        runner.choose_with(TorchChooser(), TorchPlacement(ordinal))
