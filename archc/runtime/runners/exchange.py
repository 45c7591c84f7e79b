"""What a tensor-parallel rank's graph calls at each of its collectives."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from archc.errors import UnavailableError
from archc.ir.signature import COLLECTIVES

ALL_REDUCE = COLLECTIVES.index("all_reduce")
Callback = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p
)


class Exchange(ABC):
    """One rank's way to the others of its stage.

    Each collective has a `kind`, which is an index of `COLLECTIVES`. An all-reduce gives every rank the same bits.
    """

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        self._error: BaseException | None = None
        self._callback = Callback(self._called)
        self.address = np.array([ctypes.cast(self._callback, ctypes.c_void_p).value], np.int64)  # an ONNX graph's input

    @abstractmethod
    def on_host(self, kind: int, x: np.ndarray, result: np.ndarray) -> None:
        """Fill `result`. Both arrays are flat."""

    def on_gpu(self, kind: int, x: int, result: int, count: int, stream: int) -> None:
        """Enqueue the same for `count` floats at these addresses."""
        raise self._needs_torchrun()

    def communicator(self) -> Any:
        """NCCL's, as TensorRT takes it. It is made at the first call, which every rank must make."""
        raise self._needs_torchrun()

    def __call__(self, kind: int, x: Any, result: Any) -> None:
        """For the `torch` target, whose tensors may be on either device."""
        if x.is_cuda:
            raise self._needs_torchrun()
        self.on_host(kind, x.numpy().reshape(-1), result.numpy().reshape(-1))

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Wrap a step. An exception cannot pass through ONNX Runtime, so a failed collective's is raised here."""
        self._error = None
        try:
            yield
        except Exception as error:
            raise self._error or error from None

    def _called(self, kind: int, x: int, result: int, count: int, stream: int | None) -> int:
        try:
            if stream:
                self.on_gpu(kind, x, result, count, stream)
            elif count:
                self.on_host(kind, _floats(x, count), _floats(result, self.result_size(kind, count)))
        except BaseException as error:
            self._error = error
            return 1
        return 0

    def result_size(self, kind: int, count: int) -> int:
        return count if kind == ALL_REDUCE else count * self.ranks

    def _needs_torchrun(self) -> UnavailableError:
        return UnavailableError(
            f"on GPUs, each of the {self.ranks} tensor-parallel ranks needs a process and a GPU of its own; "
            "start the command with torchrun"
        )


def combine(kind: int, parts: Sequence[np.ndarray], result: np.ndarray) -> None:
    """A collective of every rank's flat part. They are added in order of rank, so the bits are the same anywhere."""
    if kind != ALL_REDUCE:
        np.concatenate(parts, out=result)
        return
    with np.errstate(all="ignore"):  # padding may hold anything
        np.add(parts[0], parts[1], out=result)
        for part in parts[2:]:
            result += part


def _floats(address: int, count: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_float * count).from_address(address)), np.float32)
