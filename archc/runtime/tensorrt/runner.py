"""Driving an engine: its state on the GPU, and calls cut down to what its profiles allow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np

from archc.errors import ArchcError, UnavailableError
from archc.ir.onnx_types import numpy_dtype
from archc.ir.signature import NEXT, Signature
from archc.ir.types import TOKENS, WANTED, State
from archc.runtime.onnx_format import lead_sizes, sized
from archc.runtime.runner import Arrays, Memory, Runner
from archc.runtime.tensorrt import package
from archc.runtime.tensorrt.settings import DECODE, PREFILL, Settings

if TYPE_CHECKING:
    from archc.runtime.tensorrt.device import Buffer, Gpu


class Rows:
    """The state of as many rows as one call of the engine takes: for each tensor, the buffer to read and to write."""

    def __init__(self, runner: EngineRunner, count: int) -> None:
        self.count, self.buffers = count, dict[str, list["Buffer"]]()
        for name, state in runner.signature.state.items():
            first = runner.gpu.allocate(count * _row_bytes(state))
            runner.gpu.zero(first.address, first.size)
            self.buffers[name] = [first, first if name in runner.in_place else runner.gpu.allocate(first.size)]


class EngineMemory(Memory):
    def __init__(self, runner: EngineRunner, batch: int) -> None:
        self.runner, self.batch, most = runner, batch, runner.settings.rows
        with runner.turn():
            self.groups = [Rows(runner, min(most, batch - start)) for start in range(0, batch, most)]

    def copy(self) -> EngineMemory:
        other = EngineMemory(self.runner, self.batch)
        with self.runner.turn() as gpu:
            for mine, theirs in zip(self.groups, other.groups, strict=True):
                for name, (buffer, _) in mine.buffers.items():
                    gpu.copy(theirs.buffers[name][0].address, buffer.address, buffer.size)
        return other

    def clear(self, row: int) -> None:
        group, row = divmod(row, self.runner.settings.rows)
        with self.runner.turn() as gpu:
            for name, (buffer, _) in self.groups[group].buffers.items():
                size = _row_bytes(self.runner.signature.state[name])
                gpu.zero(buffer.address + row * size, size)

    def read(self, name: str) -> np.ndarray:
        state = self.runner.signature.state[name]
        parts = [np.empty((group.count, *state.shape), numpy_dtype(state.dtype)) for group in self.groups]
        with self.runner.turn() as gpu:
            for part, group in zip(parts, self.groups, strict=True):
                gpu.download(part, group.buffers[name][0].address)
        return np.concatenate(parts).astype(np.float32)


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
        self._lock = Lock()

    @contextmanager
    def turn(self) -> Iterator[Gpu]:
        with self._lock:
            self.gpu.enter()
            yield self.gpu

    def allocate(self, batch: int) -> EngineMemory:
        return EngineMemory(self, batch)

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        assert isinstance(memory, EngineMemory)
        most, parts = self.settings.rows, []
        with self.turn():
            for index, rows in enumerate(memory.groups):
                theirs = {name: np.asarray(inputs[name])[index * most :][:most] for name in self.signature.inputs}
                parts.append(self._in_chunks(theirs, rows))
        return _joined(parts, 0)

    def _in_chunks(self, inputs: Arrays, rows: Rows) -> Arrays:
        """A call that is too long becomes several that want every token; what was wanted is picked afterwards."""
        sizes, most = lead_sizes(self.signature.inputs, inputs), self.settings.tokens
        if max(sizes["tokens"], sizes["wanted"]) <= most:
            return self._call(inputs, rows)
        parts = []
        for start in range(0, sizes["tokens"], most):
            count = min(most, sizes["tokens"] - start)
            chunk = {
                name: inputs[name][:, start : start + count]
                for name, type in self.signature.inputs.items()
                if type.lead == TOKENS
            }
            chunk["lengths"] = np.clip(inputs["lengths"] - start, 0, count)
            chunk["past"] = inputs["past"] + np.minimum(inputs["lengths"], start)
            chunk["wanted"] = np.tile(np.arange(count), (rows.count, 1))
            parts.append(self._call(chunk, rows))
        wanted = np.arange(rows.count)[:, None], inputs["wanted"]
        return {name: x[wanted] if self._results[name].lead == WANTED else x for name, x in _joined(parts, 1).items()}

    def _call(self, inputs: Arrays, rows: Rows) -> Arrays:
        context, gpu, sizes = self.context, self.gpu, lead_sizes(self.signature.inputs, inputs)
        profile = DECODE if sizes["tokens"] == sizes["wanted"] == 1 else PREFILL
        if context.active_optimization_profile != profile:
            self._require(context.set_optimization_profile_async(profile, gpu.stream))
        for name, type in self.signature.inputs.items():
            array = np.ascontiguousarray(inputs[name], type.dtype)
            self._require(context.set_input_shape(name, array.shape))
            gpu.upload(self._staged(name, array), array)
        for name, (before, after) in rows.buffers.items():
            self._require(context.set_input_shape(name, (rows.count, *self.signature.state[name].shape)))
            self._require(context.set_tensor_address(name, before.address))
            self._require(context.set_tensor_address(name + NEXT, after.address))
        results = {name: np.empty(sized(type, sizes), type.dtype) for name, type in self._results.items()}
        addresses = {name: self._staged(name, array) for name, array in results.items()}
        self._require(context.execute_async_v3(gpu.stream))
        for name, array in results.items():
            gpu.download(array, addresses[name])
        for pair in rows.buffers.values():
            pair.reverse()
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
    from archc.runtime.tensorrt.device import Gpu

    built_for = f"the engine is for SM {', '.join(map(str, settings.sm))}"
    try:
        gpu = Gpu()
    except UnavailableError as error:
        raise UnavailableError(f"{built_for}, and {error}") from None
    if gpu.sm not in settings.sm:
        raise UnavailableError(f"{built_for}, and this GPU is SM {gpu.sm}; build with --sm {gpu.sm}")
    return gpu


def _row_bytes(state: State) -> int:
    return prod(state.shape) * numpy_dtype(state.dtype).itemsize


def _joined(parts: list[Arrays], axis: int) -> Arrays:
    return (
        parts[0] if len(parts) == 1 else {name: np.concatenate([it[name] for it in parts], axis) for name in parts[0]}
    )
