"""The ONNX graph that TensorRT is given. A plugin node calls a local function, which is its portable form."""

from dataclasses import replace
from math import prod
from typing import Any

import onnx_graphsurgeon as gs
from torch import fx

from archc.backends.base import Job
from archc.backends.gpu_plugins import packed_weight, plugin_names
from archc.backends.onnx import StandardWriter
from archc.backends.onnx_file import OPSET
from archc.backends.tensorrt.unpacking import unpacked
from archc.codegen.onnx.storage import Matrix
from archc.codegen.onnx.tensor import Dialect, Scope, Tensor
from archc.ir.types import Type
from archc.options import Options
from archc.plugins.linear import linear
from archc.plugins.tokenwise import embed, tokenwise
from archc.runtime.tensorrt.settings import DOMAIN, Settings
from archc.weights.formats import FORMATS

ELEMENTS = 2**31 - 1  # of a tensor in many of TensorRT's own layers


def plugin_nodes(graph: fx.Graph, options: Options) -> dict[fx.Node, str]:
    """The nodes that run as plugins, each with its plugin's name."""
    return plugin_names(node for node in graph.nodes if options.plugins and _needs_plugin(node))


def _needs_plugin(node: Any) -> bool:
    """TensorRT's own fusions and matrix products serve the token-wise work, except with three kinds of weight.

    It would widen a packed one at every step, store a tied one twice, and may not index a huge one.
    """
    if node.target in (linear, embed):
        weight = node.kwargs["weight" if node.target is linear else "table"]
        tied = {user.target for user in weight.users} >= {linear, embed}
        return tied or weight.meta["storage"] in FORMATS or prod(weight.meta["type"].shape) > ELEMENTS
    return node.target is tokenwise or getattr(node.target, "plugin", "tokenwise") != "tokenwise"


class EngineWriter(StandardWriter):
    takes_slots = False  # an engine cannot have an optional input

    def __init__(self, job: Job, settings: Settings, version: str = "") -> None:
        """`version` is that of the library with the graph's plugins."""
        dialect = Dialect(products=job.options.dtype, most_tokens=settings.tokens, room=2**25, checks_indices=False)
        super().__init__(job, dialect)
        self._plugins = plugin_nodes(job.graph, job.options)
        self._attributes = {"plugin_namespace": DOMAIN, "plugin_version": version}
        self._packed: dict[fx.Node, Matrix] = {}

    def held_as(self, dtype: str) -> str:
        return "int8" if dtype == "float8" else dtype  # TensorRT has no float8 before SM 89, and no uint8 in a plugin

    def translate(self, node: Any, arguments: dict[str, Any]) -> gs.Tensor | list[gs.Tensor]:
        self.scope.dialect = replace(self.scope.dialect, products=node.meta["place"].within(self.job.options).dtype)
        return super().translate(node, arguments)

    def operand(self, operand: fx.Node, user: fx.Node) -> Any:
        storage = operand.meta.get("storage")
        if storage not in FORMATS or user not in self._plugins:
            return super().operand(operand, user)
        if operand not in self._packed:
            rows = Tensor(self.scope, packed_weight(self, operand), "int8")
            self._packed[operand] = Matrix(rows, operand.meta["type"].shape, storage)
        return self._packed[operand]

    def apply(self, node: Any, operands: dict[str, Any]) -> Any:
        if not (name := self._plugins.get(node)):
            return super().apply(node, operands)
        if all(function.name != name for function in self.graph.functions):
            self._define(name, node, operands)
        inputs = [_tensor(it) for it in operands.get("operands", operands.values()) if isinstance(it, Tensor | Matrix)]
        results = self.scope.emit(name, inputs, [self.held_as(it.dtype) for it in _types(node)], **self._attributes)
        self.graph.nodes[-1].domain = DOMAIN
        return results[0] if isinstance(node.meta["type"], Type) else results

    def _define(self, name: str, node: Any, operands: dict[str, Any]) -> None:
        function = gs.Function(name, DOMAIN, opset=OPSET, attrs=dict.fromkeys(self._attributes))
        scope = Scope(function, self.scope.dialect, label=node.target.name)

        def parameter(operand: Any) -> Any:
            if isinstance(operand, Matrix):
                matrix = replace(operand, values=parameter(operand.values))
                return unpacked(matrix) if matrix.format else matrix
            if isinstance(operand, tuple):
                return tuple(map(parameter, operand))
            if isinstance(operand, Tensor):
                given = replace(operand, scope=scope, variable=scope.input(operand.dtype).variable)
                return _recast(given, "int8", "uint8")  # which is how the portable forms take bytes
            return operand

        results = super().apply(node, {name: parameter(operand) for name, operand in operands.items()})
        results = [results] if isinstance(results, Tensor) else results
        function.outputs = [_recast(it, "uint8", "int8").variable for it in results]
        self.graph.functions.append(function)


def _recast(x: Tensor, old: str, new: str) -> Tensor:
    return replace(x, variable=x.to(new).variable, dtype=new) if x.dtype == old else x


def _tensor(operand: Tensor | Matrix) -> Tensor:
    return operand.values if isinstance(operand, Matrix) else operand


def _types(node: fx.Node) -> tuple[Type, ...]:
    types = node.meta["type"]
    return (types,) if isinstance(types, Type) else types
