"""The fused graph as custom ONNX nodes."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from math import prod
from string import digits
from typing import Any

import onnx_graphsurgeon as gs
from onnx import GraphProto, ModelProto, TensorProto
from onnx.helper import make_opsetid, make_tensor_value_info
from torch import Tensor, fx

from archc.backends.base import Job
from archc.backends.onnx import StandardWriter
from archc.backends.onnxruntime.journal import Journal
from archc.backends.onnxruntime.registration import DOMAIN
from archc.backends.onnxruntime.steps import BoundCall, Step, nodes_of
from archc.codegen.cpu.calls import Variant
from archc.codegen.cpu.descriptor import UNLIMITED
from archc.codegen.cpu.launch import Launch, Machine
from archc.codegen.cpu.packing import pack, panel_bytes
from archc.codegen.cpu.processors import Processor
from archc.codegen.onnx.tensor import Dialect
from archc.graph.external import lacks_kernel
from archc.graph.lower import GraphRecorder, results
from archc.ir import ops
from archc.ir.faults import blaming_form
from archc.ir.onnx_types import ELEMENT_TYPES
from archc.ir.op import Op
from archc.ir.signature import AHEAD
from archc.ir.types import ROWS, Type
from archc.ir.value import Value
from archc.passes.hoist_pick import only_picked
from archc.passes.reach import longest_reach
from archc.plugins.cache import write_ring
from archc.runtime.runners.onnx_format import TICKS_FILE


class OnnxRuntimeWriter(StandardWriter):
    def __init__(self, job: Job, processor: Processor) -> None:
        super().__init__(job, Dialect())
        self.processor = processor
        self.kernels: dict[Variant, str] = {}  # with the name that a profile gives each
        self.timed: dict[str, list[str]] = {}  # each node's output of ticks, and the operator and kernel of each step
        self._steps: list[Step] = []
        self._breaks: list[list[gs.Tensor]] = []  # the operands of each node so far that is not one of the steps
        self._panel_shapes: dict[int, tuple[int, int]] = {}  # by a packed tensor's id
        self.plugins: set[str] = set()
        self._recorder = GraphRecorder(job.graph)
        self._slots = Value(self._recorder, None, Type((), ROWS, "int32"))  # it has no node in the fused graph
        self._journal = Journal(self._recorder)
        self.optional += self._journal.inputs
        self.graph.nodes += self._journal.nodes
        self._ahead = None if longest_reach(job.graph) is None else gs.Variable(AHEAD, TensorProto.INT32, (AHEAD,))
        self.optional += filter(None, [self._ahead])
        self._written: dict[tuple[fx.Node, str | None], gs.Tensor] = {}
        self.graph.import_domains = [make_opsetid("", self.graph.opset), make_opsetid(DOMAIN, 1)]

    def translate(self, node: Any, arguments: dict[str, Any]) -> gs.Tensor | list[gs.Tensor]:
        if node.target is ops.reshape:
            return arguments["x"]  # kernels are told their shapes
        if lacks_kernel(node, "cpu"):
            self._breaks.append([self.tensors[operand] for operand in node.all_input_nodes])
            return super().translate(node, arguments)
        self.plugins.add(node.target.plugin)
        wanted = only_picked(node)
        options = node.meta["place"].within(self.job.options)
        machine = Machine(self.processor, options, self._recorder.value(wanted) if wanted else None)
        with blaming_form(node):
            launch = node.target.form("cpu")(machine, **self._recorder.arguments(node))
        types = node.meta["type"] if isinstance(node.meta["type"], tuple) else (node.meta["type"],)
        for replay in self._journal.before(node):
            self._add_step(write_ring, node, replay, ())
        outputs = self._add_step(node.target, node, self._journal.added_to(node, launch), types)
        return outputs[: len(types)] if isinstance(node.meta["type"], tuple) else outputs[0]

    def collective(self, node: Any, arguments: dict[str, Any]) -> gs.Tensor:
        self._breaks.append([arguments["x"]])
        return super().collective(node, arguments)

    def _add_step(self, operator: Op, node: fx.Node, launch: Launch, types: tuple[Type, ...]) -> list[gs.Tensor]:
        """Run a kernel on a node's behalf, and return its results."""
        if any(operand.meta["type"].is_state for operand in node.all_input_nodes):
            launch = replace(launch, fields=launch.fields | {"state_rows": self._slots})
        call = BoundCall(launch, types, self._past(launch))
        name = self.unique(f"layers.{node.meta['place'].layer}.{operator.name}")
        inputs = [self._operand(value, packed) for value, packed in call.inputs]
        outputs = [
            gs.Variable(f"{name}.{i}", ELEMENT_TYPES[self.held_as(type.dtype)], self.axes(type))
            for i, type in enumerate(call.outputs)
        ]
        self._name_kernel(operator.name, call.variant)
        panels = [self._panel_shapes[id(tensor)] for tensor in inputs if id(tensor) in self._panel_shapes]
        kernel, layer = list(self.kernels).index(call.variant), node.meta["place"].layer or 0
        # A step with no results brings a ring up to date from the journal, which must happen even if no reader runs.
        reach = node.meta.get("reach", UNLIMITED) if types else UNLIMITED
        self._steps.append(Step(operator, layer, len(self._breaks), kernel, call, inputs, outputs, panels, reach))
        return outputs

    def _walk(self) -> None:
        super()._walk()
        kept = [self.tensors[node] for node in results(self.job.graph).values()] + [*chain(*self._breaks)]
        for steps, node in nodes_of(self._steps, kept, self.job.options.max_context, self._ahead):
            self.graph.nodes.append(node)
            self.timed[node.outputs[-2].name] = [
                f"{step.operator.name} {self.kernels[step.call.variant]}" for step in steps
            ]
        if self._breaks:
            self.graph.toposort()
        ticks = GraphProto(output=[make_tensor_value_info(name, TensorProto.INT64, None) for name in self.timed])
        (self.job.folder / TICKS_FILE).write_bytes(ModelProto(graph=ticks).SerializeToString(deterministic=True))

    def _past(self, launch: Launch) -> Value | None:
        """`past` goes wherever `lengths` does, so that no kernel touches state when the context is full."""
        if "lengths" not in launch.fields:
            return None
        return self._recorder.value(*self.job.graph.find_nodes(op="placeholder", target="past"))

    def _name_kernel(self, name: str, variant: Variant) -> None:
        """`Linear`, then `Linear2` for a second set of types or a second kernel."""
        if variant not in self.kernels:
            earlier = sum(other.rstrip(digits) == name.title() for other in self.kernels.values())
            self.kernels[variant] = name.title() + (str(earlier + 1) if earlier else "")

    def _operand(self, value: Value, packed: str | None) -> gs.Tensor:
        """`packed` is the type that a matrix is multiplied with, and None for any other operand."""
        if (node := value.node) is None:
            return self.slots if value is self._slots else self._journal.tensors[id(value)]
        if node.op != "get_attr":
            return self.tensors[node]
        if (node, packed) not in self._written:
            recipe, storage = node.meta["recipe"], node.meta["storage"]
            if packed:
                self._written[node, packed] = self._panels(recipe, storage, packed)
            else:
                pieces = lambda: recipe.pieces(self.job.source, storage)  # noqa: E731
                self._written[node, packed] = self.weight(recipe.name, storage, recipe.shape, pieces)
        return self._written[node, packed]

    def _panels(self, recipe: Any, storage: str, operand: str) -> gs.Tensor:
        processor, (*stack, outputs, inputs) = self.processor, recipe.shape
        columns = processor.panel

        def pieces() -> Iterator[Tensor]:
            for piece in recipe.pieces(self.job.source, storage, multiple=1 if stack else columns):
                yield pack(piece, columns, operand)

        shape = prod(stack) * -(-outputs // columns), panel_bytes(inputs, storage, columns)
        tensor = self.weight(f"{recipe.name}.panels", "uint8", shape, pieces)
        self._panel_shapes[id(tensor)] = shape
        return tensor
