"""The `torch` target on a GPU. PyTorch holds the weights and activations, and every node is a launch plan."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from operator import getitem
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from archc.codegen.gpu.library import launchers
from archc.codegen.gpu.nodes import operands, result_types
from archc.codegen.gpu.plan import compile_plans
from archc.errors import UnavailableError
from archc.graph.lower import results, signature
from archc.graph.memory import torch_dtype
from archc.ir import ops
from archc.ir.signature import SLOTS
from archc.ir.types import ROWS, Shape, Type
from archc.options import Options
from archc.runtime.batching import slots_of
from archc.runtime.device import Gpu
from archc.runtime.device_memory import DeviceMemory
from archc.runtime.launcher import Launcher
from archc.runtime.onnx_format import lead_sizes, sized
from archc.runtime.runner import Arrays, Memory, Profile, Runner

Tensors = dict[str, Any]  # each a Tensor or a Resident
REPLAYS = 8  # batch sizes for which a state keeps the CUDA graph of a decode step


class Call:
    """One node's plan, on tensors."""

    def __init__(self, node: fx.Node, launcher: Launcher) -> None:
        self.launcher = launcher
        self.operands = [operand for _, operand in operands(node)]
        self.takes_slots = len(launcher.plan.inputs) > len(self.operands)
        self.results = [
            (port.alias, it, torch_dtype(it.dtype))
            for port, it in zip(launcher.plan.outputs, result_types(node), strict=True)
        ]

    def __call__(self, inputs: list[Tensor], sizes: dict[str, int], stream: int) -> list[Tensor]:
        batch, tokens = inputs[self.launcher.plan.sized_by].shape[:2]
        wanted, device = sizes.get("wanted", 0), inputs[self.launcher.plan.sized_by].device
        outputs = [
            torch.empty(batch, _length(it, sizes), *it.shape, dtype=dtype, device=device)
            if alias is None
            else inputs[alias]
            for alias, it, dtype in self.results
        ]
        room = self.launcher.workspace(batch, tokens, wanted)
        workspace = torch.empty(room, dtype=torch.uint8, device=device) if room else outputs[0]
        sources, targets = [it.data_ptr() for it in inputs], [it.data_ptr() for it in outputs]
        self.launcher(sources, targets, workspace.data_ptr(), stream, batch, tokens, wanted)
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

    def __init__(self, graph: fx.Graph, options: Options, *, taps: bool = False) -> None:
        self.graph, self.signature = graph, signature(graph)
        self._gpu = Gpu(torch.cuda.current_device())
        self.device = torch.device("cuda", self._gpu.ordinal)
        self.inputs = self.signature.inputs | {SLOTS: Type((), ROWS, "int32")}
        self.replays: WeakKeyDictionary[Memory, dict[int, Replay]] = WeakKeyDictionary()  # least recently used first
        self.wanted = {
            name: results(graph)[name] for name in self.signature.outputs | (self.signature.taps if taps else {})
        }
        with _enough_memory():
            self._weights = {
                node: node.meta["recipe"].content.to(self.device) for node in graph.find_nodes(op="get_attr")
            }
        nodes = [
            node for node in graph.nodes if node.op == "call_function" and node.target not in (getitem, ops.reshape)
        ]
        plans = compile_plans(nodes, options, [self._gpu.sm], slots=True)
        self._gpu.enter()
        self._calls: dict[Any, Call] = {node: Call(node, it) for node, it in zip(nodes, launchers(plans), strict=True)}
        steps = [node for node in graph.nodes if node.op == "call_function"]
        last_user = {operand: node for node in steps for operand in node.all_input_nodes}
        last_user |= dict.fromkeys(self.wanted.values())
        self._steps = [(node, [it for it in node.all_input_nodes if last_user[it] is node]) for node in steps]

    def allocate(self, batch: int) -> DeviceMemory:
        return DeviceMemory(self._gpu, self.signature.state, batch)

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        assert isinstance(memory, DeviceMemory)
        sizes = lead_sizes(self.signature.inputs, inputs)
        if not sizes["tokens"] == sizes["wanted"] == 1:
            return self._begin(inputs, memory)()
        with torch.cuda.device(self.device), _enough_memory():
            inputs, replays = _prepared(inputs, memory), self.replays.setdefault(memory, {})
            replay = replays.pop(sizes["batch"], None) or Replay.capture(self, inputs, _state(memory))
            replays[sizes["batch"]] = replay
            if len(replays) > REPLAYS:
                del replays[next(iter(replays))]
            return replay(inputs)

    def steps(self, calls: Sequence[Arrays], memory: Memory) -> Iterator[Arrays]:
        """Each chunk of a prompt is enqueued before the last has ended, so the GPU never waits for Python."""
        assert isinstance(memory, DeviceMemory)
        if len(calls) < 2:
            yield from super().steps(calls, memory)
            return
        finish = self._begin(calls[0], memory)
        for inputs in calls[1:]:
            finish, earlier = self._begin(inputs, memory), finish
            yield earlier()
        yield finish()

    def _begin(self, inputs: Arrays, memory: DeviceMemory) -> Callable[[], Arrays]:
        """Enqueue a step. What it returns waits for the results."""
        types, done = self.inputs, torch.cuda.Event()
        with torch.cuda.device(self.device), _enough_memory():
            inputs = _prepared(inputs, memory)
            given = {name: torch.tensor(inputs[name], dtype=torch_dtype(it.dtype)) for name, it in types.items()}
            given = {name: tensor.pin_memory().to(self.device, non_blocking=True) for name, tensor in given.items()}
            made = self.run(given | _state(memory), lead_sizes(types, inputs))
            outputs = {name: tensor.to("cpu", non_blocking=True) for name, tensor in made.items()}
            done.record()

        def finish() -> Arrays:
            done.synchronize()
            return {name: tensor.numpy() for name, tensor in outputs.items()}

        return finish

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
        times = {it.key: round(it.device_time_total) for it in trace.key_averages() if it.key in plugins}
        return Profile({(plugins[kernel], kernel.lstrip("_")): time for kernel, time in times.items()})

    def run(self, inputs: Tensors, sizes: dict[str, int]) -> Tensors:
        """Enqueue the whole graph on the current stream, without waiting for any of it."""
        stream = torch.cuda.current_stream().cuda_stream
        values: dict[fx.Node, Any] = {node: inputs[node.target] for node in self.graph.find_nodes(op="placeholder")}
        values |= self._weights
        for node, dead in self._steps:
            if call := self._calls.get(node):
                given = [values[operand] for operand in call.operands]
                outputs = call([*given, inputs[SLOTS]] if call.takes_slots else given, sizes, stream)
                values[node] = outputs if isinstance(node.meta["type"], tuple) else outputs[0]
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
    """A decode step as one CUDA graph, from pinned inputs to pinned outputs."""

    graph: torch.cuda.CUDAGraph
    inputs: Arrays
    outputs: Arrays

    @classmethod
    def capture(cls, runner: CudaRunner, example: Arrays, state: Tensors) -> "Replay":
        types, sizes = runner.inputs, lead_sizes(runner.inputs, example)
        starts = list(accumulate((-(-example[name].size // 4) * 4 for name in types), initial=0))  # 16-byte aligned

        def parts(words: Tensor) -> Tensors:
            return {
                name: words.narrow(0, start, example[name].size).view(torch_dtype(it.dtype)).view(example[name].shape)
                for (name, it), start in zip(types.items(), starts, strict=False)
            }

        staged = torch.empty(starts[-1], dtype=torch.int32, pin_memory=True)
        every = runner.signature.outputs | runner.signature.taps
        outputs = {
            name: torch.empty(sized(every[name], sizes), dtype=torch_dtype(every[name].dtype), pin_memory=True)
            for name in runner.wanted
        }
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for name, result in runner.run(
                    parts(staged.to(runner.device, non_blocking=True)) | state, sizes
                ).items():
                    outputs[name].copy_(result, non_blocking=True)
            finally:
                graph.capture_end()
        inputs = {name: tensor.numpy() for name, tensor in parts(staged).items()}
        return cls(graph, inputs, {name: tensor.numpy() for name, tensor in outputs.items()})

    def __call__(self, inputs: Arrays) -> Arrays:
        for name, pinned in self.inputs.items():
            pinned[...] = inputs[name]
        self.graph.replay()
        torch.cuda.current_stream().synchronize()
        return {name: pinned.copy() for name, pinned in self.outputs.items()}


def _prepared(inputs: Arrays, memory: DeviceMemory) -> Arrays:
    """The inputs with their `slots`, once those rows have pages for the new tokens."""
    slots = slots_of(inputs)
    memory.prepare(slots.tolist(), (inputs["past"] + inputs["lengths"]).tolist())
    return inputs | {SLOTS: slots}


def _state(memory: DeviceMemory) -> Tensors:
    return {name: Resident(memory.address(name), (memory.batch, *it.shape)) for name, it in memory.tensors.items()}


@contextmanager
def _enough_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UnavailableError(
            "the GPU is out of memory; use a smaller batch or --max-context, --cache-dtype float8 or --quantize"
        ) from None
