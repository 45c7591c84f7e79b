"""Finding the tensors in a bundle's files of weights, and reading their bytes a piece at a time."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor

from archc.backends.torch.runner import GRAPH_FILE
from archc.bundle import Bundle
from archc.bundle.manifest import graph_path
from archc.graph.serialize import from_json
from archc.runtime.runners.onnx_format import MODEL_FILE


@dataclass(frozen=True)
class Stored:
    name: str  # of its recipe, with any ending that its layout adds, such as ".panels"
    path: Path
    offset: int
    length: int
    units: int  # the size of its first axis

    def read(self, start: int, stop: int) -> Tensor:
        """The bytes [stop - start, bytes] of a range of its first axis. A mapped file would stay in memory."""
        size = self.length // self.units
        data = np.fromfile(self.path, np.uint8, (stop - start) * size, offset=self.offset + start * size)
        return torch.from_numpy(data).view(stop - start, size)


def stored_tensors(bundle: Bundle) -> list[Stored]:
    """Those that the graph of a bundle, or of one stage, refers to."""
    read, usual = (_of_torch_graph, GRAPH_FILE) if bundle.options.target == "torch" else (_of_onnx_graph, MODEL_FILE)
    return read(graph_path(bundle.path, bundle.details, usual))


def _of_onnx_graph(file: Path) -> list[Stored]:
    tensors, folder = [], file.parent
    for tensor in onnx.load(file, load_external_data=False).graph.initializer:
        if at := {entry.key: entry.value for entry in tensor.external_data}:
            name = tensor.name.partition("#")[0]  # a name that is used again gets a number
            tensors.append(Stored(name, folder / at["location"], int(at["offset"]), int(at["length"]), tensor.dims[0]))
    return tensors


def _of_torch_graph(file: Path) -> list[Stored]:
    content, folder = json.loads(file.read_bytes()), file.parent
    nodes = {node.name: node for node in from_json(content["graph"]).find_nodes(op="get_attr")}
    return [
        Stored(str(node.target), folder / at["file"], at["offset"], at["length"], node.meta["type"].shape[0])
        for node, at in ((nodes[name], at) for name, at in content["weights"].items())
    ]
