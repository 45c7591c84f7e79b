"""Gathering the graph's operators into a few ONNX nodes, so that a step of decoding seldom returns to ONNX Runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import onnx_graphsurgeon as gs
from onnx import TensorProto

from archc.backends.onnxruntime.registration import DOMAIN, OPERATOR
from archc.codegen.cpu import descriptor
from archc.codegen.cpu.calls import Variant
from archc.codegen.cpu.launch import Absent, Field, Launch, Packed, Result, Scratch, Words, float_bits
from archc.ir.op import Op
from archc.ir.types import Type
from archc.ir.value import Value
from archc.plugins.linear import adapted_linear, linear

LAYERS_IN_NODE = 4  # every tap of a node is an output, and so has memory of its own until the node ends


class BoundCall:
    """A launch in the host's terms: its inputs, the kernel's variant and the source of each field."""

    def __init__(self, launch: Launch, outputs: tuple[Type, ...], past: Value | None) -> None:
        self.fields, self.outputs = dict(launch.fields), outputs
        for name, room in launch.fields.items():
            if isinstance(room, Scratch):  # becomes a further result, which nothing reads
                self.fields[name] = Result(len(self.outputs))
                self.outputs += (replace(room.like.type, shape=(room.size,)),)
        self.named = self.fields | {"checked past": past}
        self.inputs: list[tuple[Value, str | None]] = [(value, None) for value in launch.unnamed]  # see `Packed`
        for field in (*launch.fields.values(), past):
            value = field.weight if isinstance(field, Packed) else field.updates if isinstance(field, Result) else field
            if isinstance(value, Value):
                self.inputs.append((value, field.operand if isinstance(field, Packed) else None))
        kernel = launch.kernel.py_func
        kinds = tuple((name, self._kind(field)) for name, field in self.fields.items())
        self.variant = Variant(kernel.__module__, kernel.__name__, kinds)
        self.extra: list[int] = []
        self.sources = [self._source(field, self.extra) for field in self.fields.values()]

    def updated(self, result: int) -> int:
        """The index of the input that a result updates, or -1."""
        updates = (
            field.updates for field in self.fields.values() if isinstance(field, Result) and field.index == result
        )
        return self.index(next(updates, None))

    def index(self, value: object) -> int:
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
                return descriptor.TENSOR, self.index(value)
            case Result(index=index):
                return descriptor.TENSOR, len(self.inputs) + index
            case Words(values=values):
                extra += values
                return descriptor.EXTRA, len(extra) - len(values)
            case Absent():
                return descriptor.CONSTANT, 0
        assert isinstance(field, int | float)
        return descriptor.CONSTANT, float_bits(field) if isinstance(field, float) else int(field)


@dataclass(frozen=True)
class Step:
    """One operator of the graph."""

    operator: Op
    layer: int
    breaks: int  # the collectives and standard operators before it, each of which ends a node
    kernel: int  # its place in the library
    call: BoundCall
    inputs: list[gs.Tensor]
    outputs: list[gs.Tensor]
    matrices: list[tuple[int, int]]  # the panels of each packed input, and their bytes
    reach: int = descriptor.UNLIMITED

    def typed(self) -> list[tuple[gs.Tensor, Type]]:
        types = [*(value.type for value, _ in self.call.inputs), *self.call.outputs]
        return list(zip([*self.inputs, *self.outputs], types, strict=True))


def nodes_of(
    steps: Sequence[Step], kept: Sequence[gs.Tensor], context: int, ahead: gs.Tensor | None = None
) -> Iterator[tuple[list[Step], gs.Node]]:
    """Each node with its steps. `kept` are the tensors that the graph gives, taps or reads elsewhere."""
    parts = accumulate(((step.breaks, step.layer // LAYERS_IN_NODE) for step in steps), max)
    groups = [[step for _, step in run] for _, run in groupby(zip(parts, steps, strict=True), lambda pair: pair[0])]
    last_group = {id(tensor): index for index, group in enumerate(groups) for step in group for tensor in step.inputs}
    last_group |= {id(tensor): len(groups) for tensor in kept}
    for index, group in enumerate(groups):
        leaving = {key for step in group for key in map(id, step.outputs) if last_group.get(key, index) > index}
        yield group, _node(f"run.{index}", group, leaving, context, ahead)


def _node(name: str, steps: list[Step], leaving: set[int], context: int, ahead: gs.Tensor | None) -> gs.Node:
    typed = {id(tensor): (tensor, type) for step in steps for tensor, type in step.typed()}
    if ahead and any(step.reach < descriptor.UNLIMITED for step in steps):
        typed[id(ahead)] = ahead, Type((), (), "int32")
    made = {id(tensor): (step, i) for step in steps for i, tensor in enumerate(step.outputs)}
    inputs = sorted((key for key in typed if key not in made), key=lambda key: typed[key][1].rate)
    outputs = [key for key in made if key in leaving or typed[key][1].is_state]
    buffers = _buffers(steps, made.keys() - set(outputs))
    numbers = {key: number for number, key in enumerate([*inputs, *outputs, *buffers])}

    def number(step: Step, index: int) -> int:
        return -1 if index < 0 else numbers[id(step.inputs[index])]

    def named(field: str) -> int:
        return max(number(step, step.call.index(step.call.named.get(field))) for step in steps)

    updated = [number(step, step.call.updated(i)) for step, i in map(made.__getitem__, outputs)]
    assert max(updated, default=-1) < len(inputs), "a state is written twice"
    words = descriptor.describe(
        [typed[key][1] for key in inputs],
        [(typed[key][1], home) for key, home in zip(outputs, updated, strict=True)],
        [(typed[key][1], buffer) for key, buffer in buffers.items()],
        _step_words(steps, numbers),
        context=context,
        lengths=named("lengths"),
        past=named("checked past"),
        slots=named("state_rows"),
        ahead=numbers.get(id(ahead), -1),
    )
    ticks = gs.Variable(f"{name}.ticks", TensorProto.INT64, (len(steps),))
    workspace = gs.Variable(f"{name}.workspace", TensorProto.UINT8, (f"{name}.bytes",))
    return gs.Node(
        OPERATOR,
        name,
        inputs=[gs.Constant(f"{name}.descriptor", words), *(typed[key][0] for key in inputs)],
        outputs=[*(typed[key][0] for key in outputs), ticks, workspace],
        domain=DOMAIN,
    )


def _step_words(steps: list[Step], numbers: dict[int, int]) -> list[list[int]]:
    """Idle threads fetch the next plain product's matrix, unless experts would push it out of their caches first."""
    words, coming = [], descriptor.Matrix()
    for step in reversed(steps):
        if step.operator in (linear, adapted_linear) and step.matrices:
            coming = descriptor.Matrix(numbers[id(step.inputs[1])], *step.matrices[0])
        elif len(step.matrices) > 1:
            coming = descriptor.Matrix()
        tensors = [(numbers[id(tensor)], type) for tensor, type in step.typed()]
        call = step.call
        words.append(descriptor.step_words(step.kernel, tensors, call.sources, call.extra, coming, step.reach))
    return words[::-1]


def _buffers(steps: list[Step], temporaries: set[int]) -> dict[int, int]:
    """The buffer of each temporary: the free one that is nearest in size, or else a new one."""
    last_step = {id(tensor): step for step in steps for tensor in (*step.inputs, *step.outputs)}
    buffers: dict[int, int] = {}
    sizes, free = list[float](), list[int]()  # elements for each token
    for step in steps:
        for tensor, type in zip(step.outputs, step.call.outputs, strict=True):
            if id(tensor) in temporaries:
                size = type.size / type.rate
                if not free:
                    free.append(len(sizes))
                    sizes.append(size)
                _, buffer = min((abs(sizes[buffer] - size), buffer) for buffer in free)
                free.remove(buffer)
                buffers[id(tensor)], sizes[buffer] = buffer, max(sizes[buffer], size)
        ended = {id(tensor) for tensor in (*step.inputs, *step.outputs) if last_step[id(tensor)] is step}
        free += [buffers[key] for key in ended & temporaries]
    return buffers
