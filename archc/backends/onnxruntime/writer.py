"""The fused graph as custom ONNX nodes."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from string import digits
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx.helper import make_opsetid
from torch import Tensor, fx

from archc.backends.base import Job
from archc.backends.onnx_file import OnnxWriter
from archc.backends.onnxruntime.registration import DOMAIN
from archc.codegen.cpu import host
from archc.codegen.cpu.calls import Variant
from archc.codegen.cpu.launch import Absent, Field, Launch, Machine, Packed, Result, Words, float_bits
from archc.codegen.cpu.packing import pack, panel_bytes
from archc.codegen.cpu.processors import Processor
from archc.graph.lower import GraphRecorder
from archc.ir import ops
from archc.ir.onnx_types import ELEMENT_TYPES
from archc.ir.types import ROWS, Type
from archc.ir.value import Value


class OnnxRuntimeWriter(OnnxWriter):
    def __init__(self, job: Job, processor: Processor) -> None:
        super().__init__(job)
        self.processor = processor
        self.operators: dict[Variant, str] = {}  # the ONNX operator that each kernel becomes
        self.plugins: set[str] = set()
        self._recorder = GraphRecorder(job.graph)
        self._slots = Value(self._recorder, None, Type((), ROWS, "int32"))  # it has no node in the fused graph
        self._written: dict[tuple[fx.Node, bool], gs.Tensor] = {}
        self.graph.import_domains = [make_opsetid("", self.graph.opset), make_opsetid(DOMAIN, 1)]

    def held_as(self, dtype: str) -> str:
        return "uint8" if dtype == "float8" else dtype

    def translate(self, node: Any, arguments: dict[str, Any]) -> gs.Tensor | list[gs.Tensor]:
        if node.target is ops.reshape:
            return arguments["x"]  # kernels are told their shapes
        self.plugins.add(node.target.plugin)
        machine = Machine(self.processor, node.meta["place"].within(self.job.options))
        launch = node.target.form("cpu")(machine, **self._recorder.arguments(node))
        types = node.meta["type"] if isinstance(node.meta["type"], tuple) else (node.meta["type"],)
        if any(it.meta["type"].is_state for it in node.all_input_nodes):
            launch = replace(launch, fields=launch.fields | {"state_rows": self._slots})
        call = _Call(launch, types, self._past(launch))
        name = self.unique(f"layers.{node.meta['place'].layer}.{node.target.name}")
        inputs = [gs.Constant(f"{name}.descriptor", call.descriptor(self.job.options.max_context))]
        inputs += [self._operand(value.node, packed) for value, packed in call.inputs]
        outputs = [
            gs.Variable(f"{name}.{i}", ELEMENT_TYPES[self.held_as(type.dtype)], self.axes(type))
            for i, type in enumerate(types)
        ]
        operator = self._operator(node.target.name, call.variant)
        self.graph.nodes.append(gs.Node(operator, name, inputs=inputs, outputs=outputs, domain=DOMAIN))
        return outputs if isinstance(node.meta["type"], tuple) else outputs[0]

    def _past(self, launch: Launch) -> Value | None:
        """`past` goes wherever `lengths` does, so that no kernel touches state when the context is full."""
        if "lengths" not in launch.fields:
            return None
        return self._recorder.value(*self.job.graph.find_nodes(op="placeholder", target="past"))

    def _operator(self, name: str, variant: Variant) -> str:
        """`Linear`, then `Linear2` for a second set of types or a second kernel."""
        if variant not in self.operators:
            earlier = sum(other.rstrip(digits) == name.title() for other in self.operators.values())
            self.operators[variant] = name.title() + (str(earlier + 1) if earlier else "")
        return self.operators[variant]

    def _operand(self, node: fx.Node | None, packed: bool) -> gs.Tensor:
        if node is None:
            return self.slots
        if node.op != "get_attr":
            return self.tensors[node]
        if (node, packed) not in self._written:
            recipe, storage = node.meta["recipe"], node.meta["storage"]
            if packed:
                self._written[node, packed] = self._panels(recipe, storage)
            else:
                pieces = lambda: recipe.pieces(self.job.source, storage)  # noqa: E731
                self._written[node, packed] = self.weight(recipe.name, storage, recipe.shape, pieces)
        return self._written[node, packed]

    def _panels(self, recipe: Any, storage: str) -> gs.Tensor:
        processor, (*stack, outputs, inputs) = self.processor, recipe.shape
        columns = processor.panel

        def pieces() -> Iterator[Tensor]:
            for piece in recipe.pieces(self.job.source, storage, multiple=1 if stack else columns):
                yield pack(piece, columns, pairs=processor.operand(storage) == "bfloat16")

        shape = prod(stack) * -(-outputs // columns), panel_bytes(inputs, storage, columns)
        return self.weight(f"{recipe.name}.panels", "uint8", shape, pieces)


class _Call:
    """A launch in the host's terms: the node's inputs, the kernel's variant and the descriptor."""

    def __init__(self, launch: Launch, outputs: tuple[Type, ...], past: Value | None) -> None:
        self.fields, self.outputs, self.past = launch.fields, outputs, past
        self.inputs = [(value, False) for value in launch.unnamed]  # with whether each is packed
        for field in (*launch.fields.values(), past):
            value = field.weight if isinstance(field, Packed) else field.updates if isinstance(field, Result) else field
            if isinstance(value, Value):
                self.inputs.append((value, isinstance(field, Packed)))
        kernel = launch.kernel.py_func
        kinds = tuple((name, self._kind(field)) for name, field in launch.fields.items())
        self.variant = Variant(kernel.__module__, kernel.__name__, kinds)

    def descriptor(self, context: int) -> np.ndarray:
        extra: list[int] = []
        sources = [self._source(field, extra) for field in self.fields.values()]
        updated = {field.index: field.updates for field in self.fields.values() if isinstance(field, Result)}
        outputs = [(type, self._index(updated.get(i))) for i, type in enumerate(self.outputs)]
        rows = {"lengths": self._index(self.fields.get("lengths")), "past": self._index(self.past)}
        rows["slots"] = self._index(self.fields.get("state_rows"))
        return host.describe([value.type for value, _ in self.inputs], outputs, sources, extra, context=context, **rows)

    def _index(self, value: object) -> int:
        return next((i for i, (other, _) in enumerate(self.inputs) if other is value), -1)

    def _kind(self, field: Field) -> str:
        match field:
            case Value(node=None):
                return field.type.dtype
            case Value(node=node) | Packed(weight=Value(node=node)):
                return node.meta.get("storage", node.meta["type"].dtype)
            case Result(index=index):
                return self.outputs[index].dtype
            case Absent(element=element):
                return element
            case Words():
                return "int64"
        return "float" if isinstance(field, float) else "int"

    def _source(self, field: Field, extra: list[int]) -> tuple[int, int]:
        match field:
            case (Value() as value) | Packed(weight=value):
                return host.TENSOR, self._index(value)
            case Result(index=index):
                return host.TENSOR, len(self.inputs) + index
            case Words(values=values):
                extra += values
                return host.EXTRA, len(extra) - len(values)
            case Absent():
                return host.CONSTANT, 0
        return host.CONSTANT, float_bits(field) if isinstance(field, float) else int(field)
