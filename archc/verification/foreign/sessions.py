"""One loaded file of another tool's, which maps named arrays to named arrays."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import onnx
import onnxruntime as ort

from archc.errors import ArchcError, UnavailableError
from archc.runtime.runners.base import Arrays
from archc.runtime.runners.onnxruntime import ORT_ERRORS, PROVIDERS

QUANTIZED = ("quantize", "integer", "qlinear", "nbits", "bnb4", "qmoe", "qgemm", "qattention")  # in an operator's name


class Port(NamedTuple):
    name: str
    dtype: str
    shape: list[int | str | None]  # an axis that is left open has a name or None


class RefusedCallError(Exception):
    """The file cannot run a call."""


class Session(ABC):
    path: Path
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    # What an engine was built for. An ONNX graph has no such limits.
    most_rows = most_tokens = most_context = 2**31

    @abstractmethod
    def run(self, feed: Arrays) -> Arrays:
        """Every output. Raises RefusedCallError."""

    @property
    def operators(self) -> set[str]:
        """Empty if they cannot be read."""
        return set()

    @property
    def quantized(self) -> bool:
        """Whether it is, or may be."""
        return not self.operators or any(part in name.lower() for name in self.operators for part in QUANTIZED)


class OnnxSession(Session):
    def __init__(self, path: Path, device: str | None, edited: onnx.ModelProto | None = None) -> None:
        """An `edited` graph takes the place of the file's, and runs node by node as it is written."""
        self.path, self.device, provider = path, device, PROVIDERS[device or "cpu"]
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the reference needs the cores too
        if edited:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
        settings = {"use_tf32": "0"} if device == "cuda" else {}
        try:
            graph = edited.SerializeToString() if edited else path
            self._session = ort.InferenceSession(graph, options, [(provider, settings)], enable_fallback=False)
        except ORT_ERRORS as error:
            raise ArchcError(f"ONNX Runtime cannot load {path}: {error}") from None
        if provider not in self._session.get_providers():
            raise UnavailableError(f"ONNX Runtime cannot use --device {device} here")
        self.inputs, self.outputs = (
            {value.name: Port(value.name, _dtype(value.type), value.shape) for value in values}
            for values in (self._session.get_inputs(), self._session.get_outputs())
        )

    def run(self, feed: Arrays) -> Arrays:
        try:
            return dict(zip(self.outputs, self._session.run(list(self.outputs), feed), strict=True))
        except ORT_ERRORS as error:
            raise RefusedCallError(str(error).strip()) from None

    def read(self) -> onnx.ModelProto:
        """Without the weights that are in other files."""
        return onnx.load(self.path, format="protobuf", load_external_data=False)

    @cached_property
    def operators(self) -> set[str]:
        return {node.op_type for node in every_node(self.read().graph)}


def every_node(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Those in branches and loops too."""
    for node in graph.node:
        yield node
        yield from inner_nodes(node)


def inner_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield from every_node(attribute.g)


def _dtype(type: str) -> str:
    return "float32" if type == "tensor(float)" else type.removeprefix("tensor(").removesuffix(")")
