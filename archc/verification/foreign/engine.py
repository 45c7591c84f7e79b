"""Another tool's TensorRT engine. Every array is copied to the GPU and back, which is fast enough for a check."""

from pathlib import Path
from typing import Any

import numpy as np

from archc.errors import ArchcError, UnavailableError
from archc.runtime.runners.base import Arrays
from archc.runtime.runners.tensorrt import package
from archc.verification.foreign.sessions import Port, RefusedCallError, Session

DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}  # the others have NumPy's names


class EngineSession(Session):
    def __init__(self, path: Path, device: str | None) -> None:
        if device == "cpu":
            raise ArchcError(f"{path} is a TensorRT engine, which runs only on a GPU; drop --device cpu")
        self.path, self._gpu = path, _gpu(path)
        self._load()
        self.inputs, self.outputs = {}, {}
        for name in map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)):
            ports = self.inputs if self._engine.get_tensor_mode(name).name == "INPUT" else self.outputs
            dtype, shape = self._engine.get_tensor_dtype(name).name, self._engine.get_tensor_shape(name)
            ports[name] = Port(name, DTYPES.get(dtype, dtype.lower()), [None if n < 0 else n for n in shape])
        self._profiles = [
            {name: self._range(name, profile) for name in self.inputs}
            for profile in range(self._engine.num_optimization_profiles)
        ]
        self._contexts: dict[int, Any] = {}
        self._read_limits()

    def run(self, feed: Arrays) -> Arrays:
        self._gpu.enter()
        self._log.lines.clear()
        context, feed = self._context(feed), {name: np.asarray(array, order="C") for name, array in feed.items()}
        buffers: list[Any] = []  # which must live until the call has ended
        for name, array in feed.items():
            self._require(context.set_input_shape(name, array.shape))
            address = self._bind(context, name, array, buffers)
            if address and array.size:
                self._gpu.upload(address, array)
        shapes = {name: tuple(context.get_tensor_shape(name)) for name in self.outputs}
        self._require(all(size >= 0 for shape in shapes.values() for size in shape))
        results = {name: np.empty(shape, self.outputs[name].dtype) for name, shape in shapes.items()}
        addresses = {name: self._bind(context, name, array, buffers) for name, array in results.items()}
        enqueued = context.execute_async_v3(self._gpu.stream)
        self._gpu.wait()
        self._require(enqueued)
        for name, address in addresses.items():
            if address and results[name].size:
                self._gpu.download(results[name], address)
        return results

    def _bind(self, context: Any, name: str, array: np.ndarray, buffers: list[Any]) -> int | None:
        """Its address on the GPU, unless the engine reads it on the host. Even an empty array needs one."""
        if self._engine.get_tensor_location(name).name == "HOST":
            self._require(context.set_tensor_address(name, array.ctypes.data))
            return None
        buffers.append(self._gpu.allocate(max(array.nbytes, 1)))
        self._require(context.set_tensor_address(name, buffers[-1].address))
        return buffers[-1].address

    def _load(self) -> None:
        """By either of TensorRT's packages. An engine that holds code of its own is not loaded."""
        reasons = []
        for name in filter(package.installed, (package.FULL, package.RTX)):
            trt = package.load(name)
            self._log = package.logger(trt, "ERROR")
            self._runtime = trt.Runtime(self._log)
            self._engine = self._runtime.deserialize_cuda_engine(np.memmap(self.path, mode="r"))
            if self._engine is not None:
                return
            reasons.append(f"{name} {trt.__version__} cannot load {self.path}: {self._log.errors()}")
        raise UnavailableError("; ".join(reasons)) if reasons else package.missing(package.FULL, package.FULL)

    def _range(self, name: str, profile: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if None not in (shape := self.inputs[name].shape):
            return tuple(shape), tuple(shape)  # type: ignore[arg-type]
        least, _, most = self._engine.get_tensor_profile_shape(name, profile)
        return tuple(least), tuple(most)

    def _read_limits(self) -> None:
        def most(name: str, axis: int) -> int:
            return max(profile[name][1][axis] for profile in self._profiles)

        lengths = []
        for name, port in self.inputs.items():
            if name in ("input_ids", "inputs_embeds"):
                self.most_rows, self.most_tokens = min(profile[name][1][0] for profile in self._profiles), most(name, 1)
            elif name == "attention_mask":
                lengths.append(most(name, -1))
            elif len(port.shape) == 4 and port.shape[2] is None:
                lengths.append(most(name, 2) + 1)
        self.most_context = min(lengths, default=self.most_context)

    def _context(self, feed: Arrays) -> Any:
        """That of the first optimisation profile which has room for the call."""
        for index, profile in enumerate(self._profiles):
            axes = (zip(least, feed[name].shape, most, strict=True) for name, (least, most) in profile.items())
            if all(least <= size <= most for sizes in axes for least, size, most in sizes):
                if index not in self._contexts:
                    self._require((context := self._engine.create_execution_context()) is not None)
                    self._require(context.set_optimization_profile_async(index, self._gpu.stream))
                    self._contexts[index] = context
                return self._contexts[index]
        shapes = ", ".join(f"`{name}` of {list(array.shape)}" for name, array in list(feed.items())[:4])
        raise RefusedCallError(f"no optimisation profile takes {shapes}")

    def _require(self, succeeded: bool) -> None:
        if not succeeded:
            raise RefusedCallError(self._log.errors())

    def __del__(self) -> None:
        """TensorRT needs each of these to go before the next."""
        for name in ("_contexts", "_engine", "_runtime"):
            vars(self).pop(name, None)


def _gpu(path: Path) -> Any:
    try:
        if not package.installed("cuda"):
            raise package.missing("cuda-bindings", package.FULL)
        from archc.runtime.cuda.device import Gpu

        return Gpu()
    except UnavailableError as error:
        raise UnavailableError(f"{path} is a TensorRT engine, which needs a GPU, and {error}") from None
