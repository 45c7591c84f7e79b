"""Calling a plugin library from Python, as the `torch` target does. The launcher itself is in `plugin.cpp`."""

from collections.abc import Sequence
from ctypes import CDLL, c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path

from archc.codegen.gpu.launch_plan import Cubin, Plan
from archc.errors import UnavailableError

Sizes = c_int64 * 6  # as in plugin.cpp: batch, tokens, wanted, turn, the state's rows and the length of `slots`


class Library:
    """A plugin library with its kernels in the current CUDA context. Open it before any graph capture."""

    def __init__(self, path: Path) -> None:
        library = CDLL(str(path))
        self.workspace, self.run, load = library.archc_workspace, library.archc_run, library.archc_load
        self.workspace.argtypes, self.run.argtypes = [c_size_t, c_void_p], [c_size_t, *[c_void_p] * 5]
        self.workspace.restype, self.run.restype, load.restype = c_int64, c_char_p, c_char_p
        _succeeded(load())


class Launcher:
    """One plan of a library. Threads may share it."""

    def __init__(self, library: Library, index: int, plan: Plan[Cubin]) -> None:
        self._library, self._index, self.plan = library, index, plan

    def workspace(self, batch: int, tokens: int, wanted: int = 0) -> int:
        """Bytes of scratch memory for one call."""
        return self._library.workspace(self._index, Sizes(batch, tokens, wanted))

    def __call__(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
        batch: int,
        tokens: int,
        wanted: int = 0,
        rows: int | None = None,
    ) -> None:
        """Enqueue the node on device addresses. State is copied first if its output is another buffer.

        `batch` and `tokens` are the first two axes of input `plan.sized_by`. Only `pick` needs `wanted`.
        `rows` are the state's, if it has more than the batch and the plan takes `slots`.
        """
        sources, targets = (c_void_p * len(inputs))(*inputs), (c_void_p * len(outputs))(*outputs)
        sizes = Sizes(batch, tokens, wanted, 0, rows or batch, batch)
        _succeeded(self._library.run(self._index, sizes, sources, targets, workspace, stream))


def _succeeded(failure: bytes | None) -> None:
    if failure:
        raise UnavailableError(failure.decode())
