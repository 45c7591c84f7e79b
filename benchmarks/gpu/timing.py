"""Timing work on the GPU, and running one of archc's operators by itself."""

from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor

from archc.backends.torch.cuda import Call
from archc.codegen.gpu.library import launchers
from archc.codegen.gpu.nodes import operands
from archc.codegen.gpu.plan import compile_plan
from archc.graph.lower import GraphRecorder
from archc.ir.op import Op
from archc.ir.types import ROWS, TOKENS, Type
from archc.options import Options
from archc.runtime.cuda.device import current_sm

OF_ROWS = {"past", "lengths", "keys", "values", "state"}  # the arguments that have no axis of tokens


def seconds(work: Callable[[], Any], repeats: int = 9) -> float:
    """The median time on the device. `work` runs as a CUDA graph, so nobody is charged for Python."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return median(start.elapsed_time(end) for start, end in pairwise(events)) / 1000


def bandwidth() -> float:
    """Bytes a second: the better of a kernel that reads 4 GiB and one that reads and writes as much."""
    source = torch.randn(2**30, device="cuda")
    target = torch.empty_like(source)
    return source.nbytes / min(seconds(source.sum), seconds(lambda: torch.neg(source, out=target)) / 2)


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def counts(batch: int, count: int) -> Tensor:
    return torch.full((batch,), count, dtype=torch.int32, device="cuda")


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def planned(op: Op, **arguments: Any) -> Callable[..., Tensor]:
    """The operator's launch plan in a bfloat16 build, on these arguments. A call may replace tensors by name."""
    recorder = GraphRecorder()

    def declared(name: str, tensor: Tensor) -> Any:
        lead = ROWS if name in OF_ROWS else TOKENS
        return recorder.input(name, Type(tuple(tensor.shape[len(lead) :]), lead, str(tensor.dtype).split(".")[1]))

    result = op(**{name: declared(name, it) if isinstance(it, Tensor) else it for name, it in arguments.items()})
    node = result[0].node.args[0] if isinstance(result, tuple) else result.node
    call = Call(node, *launchers([compile_plan(node, Options(dtype="bfloat16"), current_sm())]))

    def run(**replaced: Tensor) -> Tensor:
        tensors = [(arguments | replaced)[name] for name, _ in operands(node)]
        return call(tensors, {"tokens": arguments["q"].shape[1]}, torch.cuda.current_stream().cuda_stream)[0]

    return run
