"""Driving an engine. It has no `slots`, so each call is bound to a few consecutive rows of the state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np

from archc.errors import ArchcError, UnavailableError
from archc.ir.signature import NEXT, Signature
from archc.runtime.batching import in_windows
from archc.runtime.device_memory import ALIGNMENT, EVERYTHING, DeviceMemory
from archc.runtime.memory import Layout
from archc.runtime.onnx_format import lead_sizes, sized
from archc.runtime.runner import Arrays, Memory, Runner
from archc.runtime.tensorrt import package
from archc.runtime.tensorrt.settings import DECODE, PREFILL, Settings

if TYPE_CHECKING:
    from archc.runtime.device import Buffer, Gpu


class EngineRunner(Runner):
    """Threads take turns at its one execution context."""

    owners: tuple[Any, ...] = ()  # TensorRT's objects that must outlive the context

    def __init__(
        self, context: Any, log: Any, gpu: Gpu, signature: Signature, details: dict[str, Any], *, taps: bool
    ) -> None:
        self.context, self.log, self.gpu, self.signature = context, log, gpu, signature
        self.settings, self.in_place = Settings(**details["settings"]), set(details["in_place"])
        self._results = signature.outputs | (signature.taps if taps else {})
        self._staging: dict[str, Buffer] = {}
        self._lock, self._plugins = Lock(), bool(details["plugins"])
        self.chunk = self.most_tokens = self.settings.tokens
        aligned = all(Layout.of(it).row_bytes % ALIGNMENT == 0 for it in signature.state.values())
        self._block = 1 if aligned else self.settings.rows  # a call begins at a multiple of this many rows

    @contextmanager
    def turn(self) -> Iterator[Gpu]:
        with self._lock:
            self.gpu.enter()
            yield self.gpu

    def allocate(self, batch: int) -> DeviceMemory:
        return DeviceMemory(self.gpu, self.signature.state, batch, self._block)

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        assert isinstance(memory, DeviceMemory)
        with self.turn():
            return in_windows(inputs, partial(self._call, memory), self.settings.rows, self._block)

    def _call(self, memory: DeviceMemory, inputs: Arrays, first: int) -> Arrays:
        context, gpu, sizes = self.context, self.gpu, lead_sizes(self.signature.inputs, inputs)
        profile = DECODE if sizes["tokens"] == sizes["wanted"] == 1 else PREFILL
        if context.active_optimization_profile != profile:
            self._require(context.set_optimization_profile_async(profile, gpu.stream))
        for name, type in self.signature.inputs.items():
            array = np.ascontiguousarray(inputs[name], type.dtype)
            self._require(context.set_input_shape(name, array.shape))
            gpu.upload(self._staged(name, array), array)
        rows = range(first, first + sizes["batch"])
        # TensorRT's own layers copy a whole cache, where the plugins read only what a row holds.
        memory.prepare(rows, (inputs["past"] + sizes["tokens"]).tolist() if self._plugins else [EVERYTHING] * len(rows))
        for name, state in self.signature.state.items():
            self._require(context.set_input_shape(name, (len(rows), *state.shape)))
            self._require(context.set_tensor_address(name, memory.address(name, first)))
            self._require(context.set_tensor_address(name + NEXT, memory.next_address(name, first, self.in_place)))
        results = {name: np.empty(sized(type, sizes), type.dtype) for name, type in self._results.items()}
        addresses = {name: self._staged(name, array) for name, array in results.items()}
        with memory.adopt(first, len(rows)):
            self._require(context.execute_async_v3(gpu.stream))
            for name, array in results.items():
                gpu.download(array, addresses[name])
        return results

    def _staged(self, name: str, array: np.ndarray) -> int:
        """Bind an input or output to device memory with room for the array."""
        if name not in self._staging or self._staging[name].size < array.nbytes:
            self._staging[name] = self.gpu.allocate(array.nbytes)
        self._require(self.context.set_tensor_address(name, self._staging[name].address))
        return self._staging[name].address

    def _require(self, succeeded: bool) -> None:
        if not succeeded:
            raise ArchcError(f"TensorRT could not run the engine: {self.log.errors()}")


def load_engine(path: Path, gpu: Gpu, signature: Signature, details: dict[str, Any], *, taps: bool) -> EngineRunner:
    settings = Settings(**details["settings"])
    trt = package.load(settings.package)
    if details["plugins"]:
        from archc.runtime.tensorrt.plugin import register

        register(trt)
    log = package.logger(trt, "ERROR")
    runtime = trt.Runtime(log)
    engine = runtime.deserialize_cuda_engine(np.memmap(path, mode="r"))
    if engine is None or (context := engine.create_execution_context()) is None:
        raise UnavailableError(
            f"{settings.package} {trt.__version__} cannot load this engine, which {details['version']} built: "
            f"{log.errors()}"
        )
    runner = EngineRunner(context, log, gpu, signature, details, taps=taps)
    runner.owners = engine, runtime
    return runner


def gpu_for(settings: Settings, device: str | None) -> Gpu:
    if device not in (None, "cuda"):
        raise ArchcError(f"a TensorRT engine runs only on a GPU, not on `{device}`")
    package.load(settings.package)
    if not package.installed("cuda"):
        raise package.missing("cuda-bindings", settings.package)
    from archc.runtime.device import Gpu

    built_for = f"the engine is for SM {', '.join(map(str, settings.sm))}"
    try:
        gpu = Gpu()
    except UnavailableError as error:
        raise UnavailableError(f"{built_for}, and {error}") from None
    if gpu.sm not in settings.sm:
        raise UnavailableError(f"{built_for}, and this GPU is SM {gpu.sm}; build with --sm {gpu.sm}")
    return gpu
