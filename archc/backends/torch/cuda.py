"""The `torch` target on a GPU. PyTorch holds the weights and activations, and each node has a launch plan."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from math import inf
from operator import getitem
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from archc.backends.row_copies import copy_rows
from archc.backends.torch.collectives import exchanged
from archc.backends.torch.definitions import by_definition
from archc.backends.torch.products import LibraryProduct, keep_sums_in_float32, own_workspace
from archc.codegen.gpu.launcher import Launcher
from archc.codegen.gpu.library import launchers
from archc.codegen.gpu.nodes import operands, result_types
from archc.codegen.gpu.plan import compile_plans
from archc.errors import UnavailableError
from archc.graph.external import lacks_kernel
from archc.graph.lower import results, signature
from archc.graph.memory import torch_dtype
from archc.ir import ops
from archc.ir.signature import AHEAD, CARRY, SLOTS
from archc.ir.types import ROWS, Shape, Type
from archc.options import Options
from archc.plugins.collective import COLLECTIVE_OPS
from archc.runtime.cuda.choosing import TorchChooser
from archc.runtime.cuda.device import Gpu, capturing
from archc.runtime.cuda.graph_cache import GraphCache
from archc.runtime.cuda.memory import DeviceMemory
from archc.runtime.runners.base import Arrays, Memory, Profile, Runner
from archc.runtime.runners.batching import slots_of
from archc.runtime.runners.exchange import Exchange
from archc.runtime.runners.onnx_format import lead_sizes

Tensors = dict[str, Any]  # each a Tensor or a Resident


class Call:
    """One node on tensors: its plan, or cuBLAS where that is faster."""

    def __init__(self, node: fx.Node, launcher: Launcher) -> None:
        self.launcher, self.product = launcher, LibraryProduct.of(node)
        self.reach = node.meta.get("reach", inf)
        self.operands = [operand for _, operand in operands(node)]
        self.takes_slots = len(launcher.plan.inputs) > len(self.operands)
        self.results = [
            (port.alias, type, torch_dtype(type.dtype))
            for port, type in zip(launcher.plan.outputs, result_types(node), strict=True)
        ]

    def __call__(self, inputs: list[Tensor], sizes: dict[str, int], stream: int) -> list[Tensor]:
        """If the call's tokens are out of its reach, its results are only allocated."""
        needed = self.reach > sizes.get(AHEAD, 0)
        if needed and self.product and self.product.serves(inputs[0]):
            return [self.product(*inputs)]
        batch, tokens = inputs[self.launcher.plan.sized_by].shape[:2]
        wanted, device = sizes.get("wanted", 0), inputs[self.launcher.plan.sized_by].device
        outputs = [
            torch.empty(batch, _length(type, sizes), *type.shape, dtype=dtype, device=device)
            if alias is None
            else inputs[alias]
            for alias, type, dtype in self.results
        ]
        if not needed:
            return outputs
        room = self.launcher.workspace(batch, tokens, wanted)
        workspace = torch.empty(room, dtype=torch.uint8, device=device) if room else outputs[0]
        sources, targets = [tensor.data_ptr() for tensor in inputs], [tensor.data_ptr() for tensor in outputs]
        self.launcher(sources, targets, workspace.data_ptr(), stream, batch, tokens, wanted, sizes.get("rows"))
        return outputs


def _length(type: Type, sizes: dict[str, int]) -> int:
    return sizes[type.lead[1]] if type.rate == 1 else -(-sizes["tokens"] // type.rate)


@dataclass(frozen=True)
class Resident:
    """A state tensor. PyTorch cannot hold one, since most of its addresses have no memory behind them."""

    address: int
    shape: Shape

    def data_ptr(self) -> int:
        return self.address


class CudaRunner(Runner):
    chunk = 8192
    fresh_outputs = True
    chooser = TorchChooser()

    def __init__(
        self, graph: fx.Graph, options: Options, *, taps: bool = False, exchange: Exchange | None = None
    ) -> None:
        copy_rows(graph)
        self._defined = {node for node in graph.nodes if lacks_kernel(node, "gpu")}
        self.graph, self.signature, self._exchange = graph, signature(graph), exchange
        self._gpu = Gpu(torch.cuda.current_device(), reclaim=torch.cuda.empty_cache)
        self.device = torch.device("cuda", self._gpu.ordinal)
        self.inputs = self.signature.inputs | {SLOTS: Type((), ROWS, "int32")}
        self.replays: WeakKeyDictionary[Memory, GraphCache[Replay]] = WeakKeyDictionary()  # by batch size
        self.wanted = {
            name: results(graph)[name] for name in self.signature.outputs | (self.signature.taps if taps else {})
        }
        with _enough_memory():
            self._weights = {
                node: node.meta["recipe"].content.to(self.device) for node in graph.find_nodes(op="get_attr")
            }
        nodes = [
            node
            for node in graph.nodes
            if node.op == "call_function"
            and node.target not in (getitem, ops.reshape, *COLLECTIVE_OPS)
            and node not in self._defined
        ]
        plans = compile_plans(nodes, options, [self._gpu.sm], slots=True)
        self._gpu.enter()
        keep_sums_in_float32()
        self._calls: dict[Any, Call] = {
            node: Call(node, launcher) for node, launcher in zip(nodes, launchers(plans), strict=True)
        }
        steps = [node for node in graph.nodes if node.op == "call_function"]
        last_user = {operand: node for node in steps for operand in node.all_input_nodes}
        last_user |= dict.fromkeys(self.wanted.values())
        self._steps = [
            (node, [operand for operand in node.all_input_nodes if last_user[operand] is node]) for node in steps
        ]

    def allocate(self, batch: int) -> DeviceMemory:
        return DeviceMemory(self._gpu, self.signature.state, batch)

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        (outputs,) = self.steps([inputs], memory)
        return outputs

    def steps(self, calls: Sequence[Arrays], memory: Memory) -> Iterator[Arrays]:
        """The arrays are the pinned memory that the GPU copied them to."""
        for outputs in self._results(calls, memory, lambda tensor: tensor.to("cpu", non_blocking=True)):
            yield {name: tensor.numpy() for name, tensor in outputs.items()}

    def resident_steps(self, calls: Sequence[Arrays], memory: Memory) -> Iterator[Tensors]:
        return iter(list(self._results(calls, memory, Tensor.clone)))

    def _results(self, calls: Sequence[Arrays], memory: Memory, copy: Callable[[Tensor], Tensor]) -> Iterator[Tensors]:
        """A `copy` of each step's outputs, once it has ended: the next replay of a CUDA graph overwrites its own.

        Each chunk of a prompt is enqueued before the last has ended, so the GPU never waits for Python.
        """
        assert isinstance(memory, DeviceMemory)
        begun = deque[tuple[torch.cuda.Event, Tensors]]()
        try:
            for index, inputs in enumerate(calls, 1):
                with torch.cuda.device(self.device), _enough_memory():
                    made = self._enqueue(_prepared(inputs, memory), memory, alone=len(calls) == 1)
                    begun.append((done := torch.cuda.Event(), {name: copy(tensor) for name, tensor in made.items()}))
                    done.record()
                while len(begun) > (index < len(calls)):
                    done, outputs = begun.popleft()
                    done.synchronize()
                    yield outputs
        except BaseException:
            # The caller will reset these rows, and a kernel that is still running would lose the pages under it.
            torch.cuda.current_stream(self.device).synchronize()
            raise

    def _enqueue(self, inputs: Arrays, memory: DeviceMemory, *, alone: bool) -> Tensors:
        """One step. A replay reuses its buffers, so it serves only a step that is `alone` in flight."""
        sizes = lead_sizes(self.inputs, inputs)
        # A definition may read a tensor's values on the host, which no CUDA graph can do.
        if alone and sizes["tokens"] == sizes["wanted"] == 1 and not self._defined:
            replays = self.replays.setdefault(memory, GraphCache())
            with replays.using(sizes["batch"], lambda _: self._capture(inputs, memory, sizes["batch"])) as replay:
                return replay(inputs)
        return self.run(self.uploaded(inputs) | _state(memory), sizes | {AHEAD: int(inputs.get(AHEAD, [0])[0])})

    def uploaded(self, inputs: Arrays) -> Tensors:
        """What an earlier stage has left on the GPU stays where it is."""
        on_host = {name: type for name, type in self.inputs.items() if not isinstance(inputs[name], Tensor)}
        given = {name: torch.tensor(inputs[name], dtype=torch_dtype(type.dtype)) for name, type in on_host.items()}
        uploaded = {name: tensor.pin_memory().to(self.device, non_blocking=True) for name, tensor in given.items()}
        return {name: inputs[name] for name in self.inputs} | uploaded

    def _capture(self, inputs: Arrays, memory: DeviceMemory, batch: int) -> "Replay":
        self._warm_up(batch)
        return Replay.capture(self, inputs, _state(memory))

    def _warm_up(self, batch: int) -> None:
        """Run each shape of cuBLAS's products once, since it cannot set itself up during a capture."""
        shapes = {}
        for call in self._calls.values():
            if call.product:
                weight = self._weights[call.operands[1]]
                shapes[call.product, weight.shape, weight.dtype] = weight
        for (product, _, _), weight in shapes.items():
            if product.serves(x := weight.new_zeros(batch, 1, weight.shape[1])):
                product(x, weight)

    def profile(self, calls: Sequence[Arrays], memory: Memory, past: Sequence[int]) -> Profile:
        """Time on the device, by plugin and kernel."""
        plugins = {
            launch.kernel.entry: node.target.plugin
            for node, call in self._calls.items()
            for launch in call.launcher.plan.schedules[self._gpu.sm].launches
        }
        memory = memory.copy(past)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as trace:
            deque(self.steps(calls, memory), 0)
        profile = Profile()
        for event in trace.key_averages():
            if event.key in plugins:
                profile[plugins[event.key], event.key.lstrip("_")] = round(event.device_time_total)
            elif event.device_time_total and not event.key.startswith(("Memcpy", "Memset")):
                profile["linear", "cublas"] += round(event.device_time_total)
        return profile

    def run(self, inputs: Tensors, sizes: dict[str, int]) -> Tensors:
        """Enqueue the whole graph on the current stream, without waiting for any of it."""
        stream = torch.cuda.current_stream().cuda_stream
        values: dict[fx.Node, Any] = {node: inputs[node.target] for node in self.graph.find_nodes(op="placeholder")}
        values |= self._weights
        sizes = sizes | {"rows": max((inputs[name].shape[0] for name in self.signature.state), default=0)}
        for node, dead in self._steps:
            if call := self._calls.get(node):
                given = [values[operand] for operand in call.operands]
                outputs = call([*given, inputs[SLOTS]] if call.takes_slots else given, sizes, stream)
                values[node] = outputs if isinstance(node.meta["type"], tuple) else outputs[0]
            elif node in self._defined:
                outputs = by_definition(node, values)
                values[node] = outputs if isinstance(node.meta["type"], tuple) else outputs[0]
            elif node.target in COLLECTIVE_OPS:
                values[node] = exchanged(node, values[node.kwargs["x"]], self._exchange)
            elif node.target is getitem:
                values[node] = values[node.args[0]][node.args[1]]
            else:
                x = values[node.kwargs["x"]]
                values[node] = x.view(*x.shape[:2], *node.meta["type"].shape)
            for operand in dead:
                del values[operand]
        return {name: values[node] for name, node in self.wanted.items()}


@dataclass(frozen=True)
class Replay:
    """A decode step as one CUDA graph, from pinned inputs to outputs on the device."""

    graph: torch.cuda.CUDAGraph
    inputs: Arrays
    carried: Tensors  # the inputs that an earlier stage makes, which are on the device
    outputs: Tensors

    @classmethod
    def capture(cls, runner: CudaRunner, example: Arrays, state: Tensors) -> "Replay":
        types = {name: type for name, type in runner.inputs.items() if not name.startswith(CARRY)}
        carried = {name: tensor.clone() for name, tensor in runner.uploaded(example).items() if name not in types}
        sizes = lead_sizes(runner.inputs, example)
        starts = list(accumulate((-(-example[name].size // 4) * 4 for name in types), initial=0))  # 16-byte aligned

        def parts(words: Tensor) -> Tensors:
            return {
                name: words.narrow(0, start, example[name].size).view(torch_dtype(type.dtype)).view(example[name].shape)
                for (name, type), start in zip(types.items(), starts, strict=False)
            }

        staged = torch.empty(starts[-1], dtype=torch.int32, pin_memory=True)
        graph = torch.cuda.CUDAGraph()
        with capturing(), own_workspace(), torch.cuda.stream(torch.cuda.Stream()):
            # PyTorch keeps the memory of every dropped graph until it runs out, and during a capture it can free none.
            torch.cuda.empty_cache()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = runner.run(parts(staged.to(runner.device, non_blocking=True)) | carried | state, sizes)
            finally:
                graph.capture_end()
        return cls(graph, {name: tensor.numpy() for name, tensor in parts(staged).items()}, carried, outputs)

    def __call__(self, inputs: Arrays) -> Tensors:
        """Enqueue the step. It must have ended before the next call."""
        for name, pinned in self.inputs.items():
            pinned[...] = inputs[name]
        for name, tensor in self.carried.items():
            tensor.copy_(torch.as_tensor(inputs[name]))
        self.graph.replay()
        return self.outputs


def _prepared(inputs: Arrays, memory: DeviceMemory) -> Arrays:
    """The inputs with their `slots`, once those rows have pages for the new tokens."""
    slots = slots_of(inputs)
    memory.prepare(slots.tolist(), (inputs["past"] + inputs["lengths"]).tolist())
    return inputs | {SLOTS: slots}


def _state(memory: DeviceMemory) -> Tensors:
    return {name: Resident(memory.address(name), (memory.batch, *type.shape)) for name, type in memory.tensors.items()}


@contextmanager
def _enough_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UnavailableError(
            "the GPU is out of memory; use a smaller batch or --max-context, --cache-dtype float8 or --quantize"
        ) from None
