"""Running `torch` bundles: launch plans on a GPU, and the operators' definitions on the CPU."""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from archc.backends.torch.collectives import exchanged
from archc.bundle.manifest import graph_path
from archc.errors import ArchcError, UnavailableError
from archc.graph.eager import Eager, torch_dtype
from archc.graph.serialize import from_json
from archc.ir.signature import Signature
from archc.options import Options
from archc.passes.context import Context
from archc.passes.narrowing import narrow_activations
from archc.plugins.collective import COLLECTIVE_OPS
from archc.runtime.runners.base import Arrays, Memory, Runner
from archc.runtime.runners.exchange import Exchange
from archc.weights.formats import FORMATS
from archc.weights.packing import RowLayout, unpack
from archc.weights.recipes import Recipe
from archc.weights.source import Source

GRAPH_FILE = "graph.json"


@dataclass(frozen=True, eq=False)
class Mapped(Recipe):
    """A weight as the bundle holds it."""

    storage: str
    content: Tensor

    def read(self, source: Source, start: int, stop: int) -> Tensor:
        rows = self.content[start:stop]
        return unpack(rows, RowLayout(self.storage, self.shape[-1])).dequantize() if self.storage in FORMATS else rows


class CpuRunner(Eager):
    def __init__(
        self, graph: fx.Graph, source: Source | None = None, *, taps: bool, exchange: Exchange | None = None
    ) -> None:
        super().__init__(graph, source or Source())
        self.taps, self.exchange = taps, exchange

    def call(self, node: Any, arguments: dict[str, Any]) -> Any:
        if node.target in COLLECTIVE_OPS:
            return exchanged(node, arguments["x"], self.exchange)
        return super().call(node, arguments)

    def step(self, inputs: Arrays, memory: Memory, observe: Any = None) -> Arrays:
        seen: Arrays = {}

        def keep(name: str, _node: fx.Node, _arguments: Any, value: Tensor) -> Tensor:
            seen[name] = value.numpy()
            return value

        return super().step(inputs, memory, keep if self.taps else None) | seen


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def open_runner(
    folder: Path,
    signature: Signature,
    details: dict[str, Any],
    *,
    taps: bool = False,
    threads: int | None = None,
    device: str | None = None,
    exchange: Exchange | None = None,
) -> Runner:
    device, file = device or default_device(), graph_path(folder, details, GRAPH_FILE)
    if device == "cpu":
        if threads:
            torch.set_num_threads(threads)
        return CpuRunner(read_graph(file), taps=taps, exchange=exchange)
    if device != "cuda":
        raise ArchcError(f"unknown device `{device}`; use cpu or cuda")
    if not torch.cuda.is_available():
        raise UnavailableError(
            "PyTorch sees no GPU here: --device cuda needs an NVIDIA driver and a CUDA build of torch"
        )
    if not (find_spec("triton") and find_spec("cuda") and find_spec("cuda.bindings")):
        raise UnavailableError('the GPU kernels need Triton and cuda-bindings; run `pip install ".[gpu]"` in a clone')
    from archc.backends.torch.cuda import CudaRunner

    graph, options = read_graph(file), Options(target="torch", dtype=details["dtype"])
    if not details.get("narrowed"):  # format 1 left this pass to the runner
        narrow_activations(graph, Context(options, Source(), narrows_activations=True))
    if exchange:
        exchange.communicator()  # which connects the ranks' GPUs
    return CudaRunner(graph, options, taps=taps, exchange=exchange)


def read_graph(file: Path) -> fx.Graph:
    """The bundle's graph, with a `Mapped` recipe for each weight."""
    content, folder = json.loads(file.read_bytes()), file.parent
    graph = from_json(content["graph"])
    shards = {
        name: torch.from_file(str(folder / name), size=(folder / name).stat().st_size, dtype=torch.uint8)
        for name in {location["file"] for location in content["weights"].values()}
    }
    for node in graph.find_nodes(op="get_attr"):
        location, shape, storage = content["weights"][node.name], node.meta["type"].shape, node.meta["storage"]
        data = shards[location["file"]].narrow(0, location["offset"], location["length"])
        data = data.view(*shape[:-1], -1) if storage in FORMATS else data.view(torch_dtype(storage)).view(shape)
        node.meta["recipe"] = Mapped(node.target, shape, "ids" if storage == "int32" else "matrix", storage, data)
    return graph
