"""The registry of targets: what writes a bundle of each, and what runs it.

Each part is imported when it is asked for, so that running a bundle needs none of the compiler's dependencies.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from archc.backends.base import Backend
    from archc.runtime.runners.base import Runner

    OpenRunner = Callable[..., Runner]  # (folder, signature, details, *, taps, threads, device)


@dataclass(frozen=True)
class Target:
    backend: Callable[[], Backend]
    opener: Callable[[], OpenRunner]


def _onnxruntime_backend() -> Backend:
    from archc.backends.onnxruntime import BACKEND

    return BACKEND


def _onnx_backend() -> Backend:
    from archc.backends.onnx import BACKEND

    return BACKEND


def _onnxruntime_opener() -> OpenRunner:
    from archc.runtime.runners.onnxruntime import open_runner

    return open_runner


def _tensorrt_backend() -> Backend:
    from archc.backends.tensorrt.backend import BACKEND

    return BACKEND


def _tensorrt_opener() -> OpenRunner:
    from archc.backends.tensorrt.engine import open_runner

    return open_runner


def _torch_backend() -> Backend:
    from archc.backends.torch import BACKEND

    return BACKEND


def _torch_opener() -> OpenRunner:
    from archc.backends.torch.runner import open_runner

    return open_runner


TARGETS = {
    "onnxruntime": Target(_onnxruntime_backend, _onnxruntime_opener),
    "onnx": Target(_onnx_backend, _onnxruntime_opener),
    "tensorrt": Target(_tensorrt_backend, _tensorrt_opener),
    "torch": Target(_torch_backend, _torch_opener),
}
