"""The ONNX graph that TensorRT is given. A plugin node calls a local function, which is its portable form."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from ml_dtypes import bfloat16
from torch import fx

from archc.backends.base import Job
from archc.backends.onnx import StandardWriter
from archc.backends.onnx_file import OPSET
from archc.codegen.onnx.storage import Matrix
from archc.codegen.onnx.tensor import Dialect, Scope, Tensor
from archc.graph.listing import listing
from archc.ir.types import ROWS, Type
from archc.plugins.tokenwise import tokenwise
from archc.runtime.tensorrt.settings import DOMAIN, KERNELS, Settings
from archc.weights.formats import FORMATS
from archc.weights.packing import RowLayout, pack

LEFT_TO_TENSORRT = ("tokenwise", "linear")  # its own fusions and matrix products serve these plugins


class EngineWriter(StandardWriter):
    takes_slots = False  # an engine cannot have an optional input

    def __init__(self, job: Job, settings: Settings) -> None:
        dialect = Dialect(products=job.options.dtype, most_tokens=settings.tokens, room=2**25, checks_indices=False)
        super().__init__(job, dialect)
        self.settings = settings
        self.plugin_nodes: list[Any] = []  # the first to call each function
        self._functions: dict[Hashable, str] = {}

    def operand(self, operand: fx.Node, user: fx.Node) -> Any:
        if operand.meta.get("storage") != "int8" or not self._is_plugin(user):
            return super().operand(operand, user)
        recipe = operand.meta["recipe"]
        shape = (*recipe.shape[:-1], RowLayout("int8", recipe.shape[-1]).bytes)
        rows = self.weight(recipe.name, "int8", shape, lambda: map(pack, recipe.pieces(self.job.source, "int8")))
        return Matrix(Tensor(self.scope, rows, "int8"), recipe.shape, "int8")

    def apply(self, node: Any, operands: dict[str, Any]) -> Any:
        if not self._is_plugin(node):
            return super().apply(node, operands)
        if (kind := _kind(node)) not in self._functions:
            self._functions[kind] = self._define(node, operands)
        inputs = [_tensor(it) for it in operands.get("operands", operands.values()) if isinstance(it, Tensor | Matrix)]
        results = self.scope.emit(
            self._functions[kind], inputs, [it.dtype for it in _types(node)], plugin_namespace=DOMAIN
        )
        self.graph.nodes[-1].domain = DOMAIN
        return results[0] if isinstance(node.meta["type"], Type) else results

    def write_kernels(self) -> None:
        """Compile a launch plan for each function."""
        if not self.plugin_nodes:
            return
        from archc.codegen.gpu.plan import compile_plans, operands
        from archc.runtime.tensorrt.kernel import Kernel, Result

        self.job.status("compiling the GPU kernels")
        plans = compile_plans(self.plugin_nodes, self.job.options, self.settings.sm)
        (self.job.folder / KERNELS).mkdir(exist_ok=True)
        for node, name, plan in zip(self.plugin_nodes, self._functions.values(), plans, strict=True):
            inputs, results = [operand for _, operand in operands(node)], []
            rates = {ROWS: None, inputs[plan.sized_by].meta["type"].lead: 1}
            for type, port in zip(_types(node), plan.outputs, strict=True):
                # Told of an alias whose input has another reader, as a ring's has, TensorRT fails to build.
                alias = port.alias if port.alias is not None and len(inputs[port.alias].users) == 1 else None
                results.append(Result(type.shape, rates.get(type.lead, node.kwargs.get("rate")), alias))
            (self.job.folder / KERNELS / f"{name}.plan").write_bytes(Kernel(plan, results).to_bytes())

    def _is_plugin(self, node: Any) -> bool:
        return self.job.options.plugins and (node.target is tokenwise or node.target.plugin not in LEFT_TO_TENSORRT)

    def _define(self, node: Any, operands: dict[str, Any]) -> str:
        function = gs.Function(
            f"{node.target}_{len(self._functions)}", DOMAIN, opset=OPSET, attrs={"plugin_namespace": None}
        )
        scope = Scope(function, self.scope.dialect, label=node.target.name)

        def parameter(operand: Any) -> Any:
            if isinstance(operand, Matrix):
                matrix = replace(operand, values=parameter(operand.values))
                return _unpacked(matrix) if matrix.format else matrix
            if isinstance(operand, tuple):
                return tuple(map(parameter, operand))
            if isinstance(operand, Tensor):
                return replace(operand, scope=scope, variable=scope.input(operand.dtype).variable)
            return operand

        results = super().apply(node, {name: parameter(operand) for name, operand in operands.items()})
        function.outputs = [it.variable for it in ([results] if isinstance(results, Tensor) else results)]
        self.graph.functions.append(function)
        self.plugin_nodes.append(node)
        return function.name


def _unpacked(matrix: Matrix) -> Matrix:
    """The codes and scales of a matrix that is packed for the kernels. Loading it drops what follows the codes."""
    layout, rows = RowLayout("int8", matrix.shape[-1]), matrix.values
    halves = rows[..., layout.code_bytes : layout.code_bytes + 2 * layout.groups].to("int32") % 256
    every_bfloat16 = rows.scope.constant(np.arange(2**16, dtype=np.uint16).view(bfloat16), "bfloat16")
    scales = every_bfloat16.take(halves[..., ::2] + halves[..., 1::2] * 256).to("float32")
    return replace(matrix, values=rows[..., : layout.groups * FORMATS["int8"].group], scales=scales)


def _kind(node: fx.Node) -> Hashable:
    """Equal for nodes that do the same to operands of the same types."""

    def described(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return argument.meta["type"], argument.meta.get("storage")
        if isinstance(argument, tuple):
            return tuple(map(described, argument))
        return listing(argument) if isinstance(argument, fx.Graph) else argument

    return node.target, *map(described, node.kwargs.values())


def _tensor(operand: Tensor | Matrix) -> Tensor:
    return operand.values if isinstance(operand, Matrix) else operand


def _types(node: fx.Node) -> tuple[Type, ...]:
    types = node.meta["type"]
    return (types,) if isinstance(types, Type) else types
