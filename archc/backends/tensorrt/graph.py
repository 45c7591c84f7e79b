"""The ONNX graph that TensorRT is given. A plugin node calls a local function, which is its portable form."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from operator import getitem
from typing import Any

import onnx_graphsurgeon as gs
from torch import fx

from archc.backends.base import Job
from archc.backends.gpu_plugins import packed_weight, plugin_names
from archc.backends.onnx import StandardWriter
from archc.backends.onnx_file import OPSET
from archc.backends.tensorrt.unpacking import unpacked
from archc.codegen.gpu import nodes
from archc.codegen.gpu.nodes import result_types, storage, takes_state
from archc.codegen.onnx.storage import Matrix
from archc.codegen.onnx.tensor import Dialect, Scope, Tensor, op
from archc.graph.external import lacks_kernel
from archc.ir import ops
from archc.ir.op import traits_of
from archc.ir.types import Type
from archc.options import Options
from archc.plugins.collective import COLLECTIVE_OPS, all_reduce
from archc.plugins.linear import linear
from archc.plugins.tokenwise import embed, pick, positions
from archc.runtime.runners.tensorrt.settings import DOMAIN, Settings
from archc.weights.formats import FORMATS

ELEMENTS = 2**31 - 1  # of a tensor in many of TensorRT's own layers


def plugin_nodes(graph: fx.Graph, options: Options) -> dict[fx.Node, str]:
    """The nodes that run as plugins, each with its plugin's name."""
    return plugin_names(
        node for node in graph.nodes if options.plugins and _needs_plugin(node) and not lacks_kernel(node, "gpu")
    )


def _needs_plugin(node: Any) -> bool:
    """TensorRT's own layers serve products and look-ups, except with three kinds of weight.

    They would widen a packed one at every step, store a tied one twice, and may not index a huge one.
    """
    if node.target in (linear, embed):
        weight = node.kwargs[traits_of(node).matrix]
        tied = {user.target for user in weight.users} >= {linear, embed}
        return tied or weight.meta["storage"] in FORMATS or prod(weight.meta["type"].shape) > ELEMENTS
    return node.op == "call_function" and node.target not in (getitem, ops.reshape, pick, positions, *COLLECTIVE_OPS)


class EngineWriter(StandardWriter):
    calls_host = False
    slots_optional = False  # TensorRT has no optional inputs

    def __init__(self, job: Job, settings: Settings, version: str = "") -> None:
        """`version` is that of the library with the graph's plugins."""
        dialect = Dialect(products=job.options.dtype, most_tokens=settings.tokens, room=2**25, checks_indices=False)
        self.takes_slots = job.options.plugins  # TensorRT's own cache layer writes row i of the batch to row i
        super().__init__(job, dialect)
        self._plugins = plugin_nodes(job.graph, job.options)
        self._attributes = {"plugin_namespace": DOMAIN, "plugin_version": version}
        self._packed: dict[fx.Node, Tensor] = {}

    def held_as(self, dtype: str) -> str:
        return "int8" if dtype == "float8" else dtype  # TensorRT has no float8 before SM 89, and no uint8 in a plugin

    def operand(self, operand: fx.Node, user: fx.Node) -> Any:
        """A plugin takes each tensor as it is stored."""
        if operand.op != "get_attr":
            return self._tensor(operand)  # an engine cannot report a bad input, so none is checked
        if user not in self._plugins:
            return super().operand(operand, user)
        if operand.meta["storage"] not in FORMATS:
            return self._matrix(operand).values
        if operand not in self._packed:
            self._packed[operand] = Tensor(self.scope, packed_weight(self, operand), "int8")
        return self._packed[operand]

    def apply(self, node: Any, operands: dict[str, Any]) -> Any:
        dtypes = [self.held_as(result.dtype) for result in result_types(node)]
        if name := self._plugins.get(node):
            inputs = [self.operand(operand, node) for _, operand in nodes.operands(node)]
            if takes_state(node):
                inputs.append(Tensor(self.scope, self.slots, "int32"))
            if all(function.name != name for function in self.graph.functions):
                self._define(name, node, inputs, dtypes)
            results = self.scope.emit(name, inputs, dtypes, **self._attributes)
            self.graph.nodes[-1].domain = DOMAIN
        elif node.target is linear and self._plugins:
            results = [_product(**operands).to(*dtypes)]
        else:
            results = _converted(super().apply(node, operands), dtypes)
        return results[0] if isinstance(node.meta["type"], Type) else results

    def collective(self, node: Any, arguments: dict[str, Any]) -> gs.Tensor:
        """The parser makes TensorRT's own collective layer of this node. It gathers along the first axis."""
        self.scope.label = f"{node.meta['place'].block}/{node.target.name}"
        x, name, ranks = self._tensor(node.kwargs["x"]), node.target.name, self.job.options.tensor_parallel
        layer = partial(op, "DistCollective", collective_operation=name, root=-1, nb_rank=ranks)
        if node.target is all_reduce:
            return layer(x, reduce_op="sum").variable
        flat = op("Reshape", x, self.scope.constant([0, 0, node.meta["type"].shape[1]], "int64"))
        return layer(flat[None], reduce_op="none").transpose(1, 2, 0, 3).variable

    def _define(self, name: str, node: Any, inputs: list[Tensor], dtypes: list[str]) -> None:
        function = gs.Function(name, DOMAIN, opset=OPSET, attrs=dict.fromkeys(self._attributes))
        scope = Scope(function, self.scope.dialect, label=node.target.name)
        given = [scope.input(tensor.dtype) for tensor in inputs]
        held, rows = iter(given), None
        if takes_state(node):
            types = (operand.meta["type"] for _, operand in nodes.operands(node))
            activation = next(x for x, type in zip(given, types, strict=False) if len(type.lead) == 2)
            rows = given[-1].to("int64")[: activation.dim(0)]

        def parameter(operand: fx.Node) -> Any:
            """As the portable forms take it: bytes are uint8, and only state and matrices may be narrow."""
            type, x = operand.meta["type"], next(held)
            x = x.to("uint8") if x.dtype == "int8" else x
            if type.is_state:
                return replace(x.typed(type), rows=rows)
            if type.lead or not traits_of(node).matrix:
                return x.to(type.dtype).typed(type)
            return unpacked(Matrix(x, type.shape, storage(operand))) if x.dtype == "uint8" else Matrix(x, type.shape)

        parameters: Any = fx.map_arg(node.kwargs, parameter)
        function.outputs = [x.variable for x in _converted(super().apply(node, dict(parameters)), dtypes)]
        self.graph.functions.append(function)


def _product(x: Tensor, weight: Matrix) -> Tensor:
    """`linear` with no arithmetic on shapes. With such arithmetic, build time grows faster than the model's depth."""
    matrix = weight.load()
    x = x.to(matrix.dtype)
    return x @ matrix.transpose(1, 0) if len(weight.shape) == 2 else op("Einsum", x, matrix, equation="btgi,goi->btgo")


def _converted(results: Tensor | Sequence[Tensor], dtypes: list[str]) -> list[Tensor]:
    return list(map(Tensor.to, [results] if isinstance(results, Tensor) else results, dtypes))
