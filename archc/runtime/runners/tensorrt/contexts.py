"""An engine's execution contexts: one for prefill, and a few for decode that each replay a CUDA graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from archc.errors import ArchcError
from archc.ir.types import Shape
from archc.runtime.cuda.graph_cache import GRAPHS, GraphCache
from archc.runtime.cuda.placement import HOST, Placement
from archc.runtime.runners.base import Arrays
from archc.runtime.runners.tensorrt.settings import DECODE, PREFILL

if TYPE_CHECKING:
    from archc.runtime.cuda.device import Buffer, Gpu, Graph

Bindings = Mapping[str, tuple[int, Shape | None]]  # of state: an address, and for an input its shape


class Context:
    """An IExecutionContext, with device buffers for the inputs and results that are not state."""

    def __init__(self, context: Any, gpu: Gpu, log: Any, owners: list[Any]) -> None:
        self.context, self._gpu, self._log = context, gpu, log
        self._owners = owners  # Python releases attributes in order, so these outlive the context
        self._staging: dict[str, Buffer] = {}
        self._graph: Graph | None = None
        self._capturable = True

    def run(
        self, inputs: Arrays, state: Bindings, results: Arrays, placement: Placement, *, again: bool = False
    ) -> None:
        """Fill `results`. `again` says that the last call had the same shapes and state, so that a graph can serve.

        TensorRT must have run a call before it is captured, and a captured context may not change.
        """
        if not again:
            self._graph = None
            self._bind(inputs, state, results)
        for name, array in inputs.items():
            if isinstance(array, np.ndarray):
                self._gpu.upload(self._staging[name].address, array)
            else:
                self._gpu.copy(self._staging[name].address, array.data_ptr(), array.nbytes)
        if again and self._capturable and not self._graph:
            self._graph = self._gpu.capture(self.context.execute_async_v3)
            self._capturable = self._graph is not None
        if self._graph:
            self._graph.launch()
        else:
            _require(self.context.execute_async_v3(self._gpu.stream), self._log)
        for name, array in results.items():  # even on the GPU they are copied, since a graph's addresses are fixed
            if placement is HOST:
                self._gpu.download(array, self._staging[name].address)
            else:
                self._gpu.copy(placement.address(array), self._staging[name].address, array.nbytes)
        self._gpu.wait()

    def _bind(self, inputs: Arrays, state: Bindings, results: Arrays) -> None:
        bindings = dict(state)
        for name, array in (inputs | results).items():
            if name not in self._staging or self._staging[name].size < array.nbytes:
                self._staging[name] = self._gpu.allocate(array.nbytes)
            bindings[name] = self._staging[name].address, array.shape if name in inputs else None
        for name, (address, shape) in bindings.items():
            _require(shape is None or self.context.set_input_shape(name, shape), self._log)
            _require(self.context.set_tensor_address(name, address), self._log)


class Contexts:
    """The contexts run one at a time, so they share one buffer for activations."""

    def __init__(
        self, trt: Any, runtime: Any, engine: Any, log: Any, gpu: Gpu, *, replays: bool, communicator: Any = None
    ) -> None:
        self._communicator = communicator  # NCCL's, for the collective layers of a tensor-parallel rank
        self._trt, self._engine, self._log, self._gpu, self._replays = trt, engine, log, gpu, replays
        self._scratch = gpu.allocate(max(engine.device_memory_size_v2, 1))
        self._kernels: Any = None
        # TensorRT needs each of these to outlive the contexts and the items after it. Python frees a list from its end.
        self._owners = [log, runtime, engine]
        self._prefill = self._context(PREFILL)
        self._decoders = GraphCache[Context](None if replays else 1)
        # Ranks wait for one another when a context is given the communicator, so all of them make theirs now.
        self._spare = [self._context(DECODE) for _ in range(GRAPHS if replays else 1)] if communicator else []

    def run(self, inputs: Arrays, state: Bindings, results: Arrays, placement: Placement, *, decode: bool) -> None:
        if not decode:
            return self._prefill.run(inputs, state, results, placement)
        key = len(inputs["past"]), *state.items()
        again = self._replays and key in self._decoders
        with self._decoders.using(key, lambda evicted: evicted or self._decoder()) as context:
            context.run(inputs, state, results, placement, again=again)

    def _decoder(self) -> Context:
        return self._spare.pop() if self._spare else self._context(DECODE)

    def _context(self, profile: int) -> Context:
        trt, config = self._trt, self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if hasattr(config, "create_runtime_cache"):  # TensorRT-RTX, which compiles its kernels when it runs
            self._kernels = self._kernels or config.create_runtime_cache()
            config.set_runtime_cache(self._kernels)
            if profile == DECODE:  # or else the graph would keep the slow kernels that serve in the meantime
                strategies = trt.DynamicShapesKernelSpecializationStrategy
                config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        self._owners += [self._kernels, config]
        context = self._engine.create_execution_context(config)
        _require(context is not None, self._log)
        _require(context.set_optimization_profile_async(profile, self._gpu.stream), self._log)
        if self._communicator:
            _require(context.set_communicator(self._communicator), self._log)
        context.set_device_memory(self._scratch.address, self._scratch.size)
        return Context(context, self._gpu, self._log, self._owners)


def _require(succeeded: bool, log: Any) -> None:
    if not succeeded:
        raise ArchcError(f"TensorRT could not run the engine: {log.errors()}")
