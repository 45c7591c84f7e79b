"""From a fused graph to `model.onnx`: everything that the ONNX-based targets share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx.helper import make_opsetid, make_tensor, make_tensor_value_info
from torch import Tensor, fx, nn

from archc.backends.base import Job
from archc.graph.lower import results, signature
from archc.ir.onnx_types import ELEMENT_TYPES
from archc.ir.op import Op
from archc.ir.signature import COLLECTIVES, EXCHANGE, NEXT, SLOTS, TAP
from archc.ir.types import Shape, Type
from archc.plugins.collective import COLLECTIVE_OPS, all_gather
from archc.runtime.runners.onnx_format import MODEL_FILE, TAPS_FILE

OPSET = 24
IR_VERSION = 12
COLLECTIVE_DOMAIN, COLLECTIVE = "archc.ranks", "Collective"  # as in collectives.c


class OnnxWriter(ABC):
    """Walks a job's graph. A target says what each node becomes, and declares the weights that it reads."""

    calls_host = True  # whether a rank's collectives are the host's to run
    takes_slots = True  # whether a call may work on any rows of the state
    slots_optional = True  # whether a host may leave that input out

    def __init__(self, job: Job) -> None:
        self.job = job
        has_state = bool(signature(job.graph).state)
        self.slots = gs.Variable(SLOTS, ELEMENT_TYPES["int32"], (SLOTS,)) if self.takes_slots and has_state else None
        self.graph = gs.Graph(name="archc", opset=OPSET, producer_name="archc", ir_version=IR_VERSION)
        self.tensors: dict[fx.Node, Any] = {}  # what each node so far has become
        self.optional: list[gs.Variable] = []  # inputs that a host may leave out, whose first axis is then empty
        if self.slots and self.slots_optional:
            self.optional.append(self.slots)
        self._weights: list[onnx.TensorProto] = []
        self._weight_inputs: list[gs.Variable] = []
        self._names: Counter[str] = Counter()
        self._exchange = gs.Variable(EXCHANGE, ELEMENT_TYPES["int64"], (1,))

    @abstractmethod
    def translate(self, node: fx.Node, arguments: dict[str, Any]) -> gs.Tensor | Sequence[gs.Tensor]:
        """Add to `self.graph` what computes an operator's node, and return its result or results.

        `arguments` is `node.kwargs` with a tensor for each activation and state. Weights stay `get_attr` nodes,
        for the target to lay out. A result is [batch, length, ...] in any shape with the right elements.
        """

    def collective(self, node: Any, arguments: dict[str, Any]) -> gs.Tensor:
        """As `translate`. The node hands x to the host, which gathers along a new first axis."""
        name, x = self.unique(f"layers.{node.meta['place'].layer}.{node.target.name}"), arguments["x"]
        kind = [COLLECTIVES.index(node.target.name), self.job.options.tensor_parallel]
        inputs = [self._exchange, gs.Constant(f"{name}.kind", np.array(kind, np.int64)), x]
        inputs += [arguments["after"]] if arguments["after"] else []
        type, element = node.meta["type"], ELEMENT_TYPES["float32"]
        gathers = node.target is all_gather
        result = gs.Variable(name, element, (kind[1], *type.lead, type.shape[1]) if gathers else x.shape)
        self.graph.nodes.append(gs.Node(COLLECTIVE, name, inputs=inputs, outputs=[result], domain=COLLECTIVE_DOMAIN))
        if gathers:
            by_token = self._variable(f"{name}.by_token", type)
            result = self._appended("Transpose", [result], by_token, perm=[1, 2, 0, 3])
        return result

    def held_as(self, dtype: str) -> str:
        """The element type that the graph gives an input or output of this dtype."""
        return dtype

    def axes(self, type: Type) -> tuple[str | int, ...]:
        """The shape that the graph declares. With `slots`, the state may have more rows than the batch."""
        return (*(("rows",) if self.slots and type.is_state else type.lead), *type.shape)

    def unique(self, name: str) -> str:
        """`name`, with a number if it has been given out before."""
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}#{self._names[name]}"

    def weight(self, name: str, dtype: str, shape: Shape, pieces: Callable[[], Iterable[Tensor]]) -> gs.Variable:
        """A new weight whose bytes are those of `pieces()`. In a graph without weights it is an input."""
        name = self.unique(name)
        if self.job.options.graph_only:
            self._weight_inputs.append(gs.Variable(name, ELEMENT_TYPES[dtype], shape))
            return self._weight_inputs[-1]
        self.job.status(f"writing {name}")
        at = self.job.store.add(name, pieces)
        tensor = onnx.TensorProto(name=name, data_type=ELEMENT_TYPES[dtype], dims=shape, data_location="EXTERNAL")
        for key, value in (("location", at.file), ("offset", at.offset), ("length", at.length)):
            tensor.external_data.add(key=key, value=str(value))
        self._weights.append(tensor)
        return gs.Variable(name)  # only a reference, so that the body of a loop can use it too

    def write(self) -> Path:
        """Translate the graph and save it, and beside it the list of its taps."""
        interface = signature(self.job.graph)
        self._names.update([*interface.inputs, *interface.state])
        self._walk()
        if self.calls_host and self.job.options.tensor_parallel > 1:
            self._admit_collectives()
        named = {id(tensor) for tensor in self.graph.inputs}
        for name, node in sorted(results(self.job.graph).items(), key=lambda item: item[0].startswith(TAP)):
            tensor, type = self.tensors[node], node.meta["type"]
            declared = self._variable(name, type)
            if name in interface.outputs and tuple(tensor.shape or ()) != declared.shape:
                shape = gs.Constant(f"{name}.shape", np.array([0] * len(type.lead) + [*type.shape], np.int64))
                tensor = self._appended("Reshape", [tensor, shape], declared)
            elif id(tensor) in named:
                tensor = self._appended("Identity", [tensor], gs.Variable(name))
            named.add(id(tensor))
            tensor.name = name
            if name.endswith(NEXT) or name in interface.outputs:
                tensor.dtype, tensor.shape = declared.dtype, declared.shape
                self.graph.outputs.append(tensor)
        if self.slots and not self.slots_optional:
            self.graph.inputs.append(self.slots)
        for input in self.optional:  # an input that has an initializer is optional
            self._weights.append(make_tensor(input.name, input.dtype, [0, *input.shape[1:]], []))
        self.graph.inputs += [*self.optional, *self._weight_inputs]

        model = gs.export_onnx(self.graph)
        model.graph.initializer.extend(self._weights)
        tapped = interface.taps.items()
        taps = onnx.GraphProto(
            output=[make_tensor_value_info(name, ELEMENT_TYPES[tap.dtype], None) for name, tap in tapped]
        )
        for file, content in ((MODEL_FILE, model), (TAPS_FILE, onnx.ModelProto(graph=taps))):
            (self.job.folder / file).write_bytes(content.SerializeToString(deterministic=True))
        return self.job.folder / MODEL_FILE

    def _walk(self) -> None:
        tensors = self.tensors
        for node in self.job.graph.find_nodes(op="placeholder"):
            tensors[node] = self._variable(node.target, node.meta["type"])
            self.graph.inputs.append(tensors[node])
        tensors |= {node: node for node in self.job.graph.find_nodes(op="get_attr")}
        _Translation(self).run(initial_env=tensors)

    def _admit_collectives(self) -> None:
        self.graph.inputs.append(self._exchange)
        domains = self.graph.import_domains or [make_opsetid("", self.graph.opset)]
        self.graph.import_domains = [*domains, make_opsetid(COLLECTIVE_DOMAIN, 1)]

    def _appended(self, op: str, inputs: list[gs.Tensor], output: gs.Variable, **attributes: Any) -> gs.Variable:
        self.graph.nodes.append(gs.Node(op, output.name, attributes, inputs=inputs, outputs=[output]))
        return output

    def _variable(self, name: str, type: Type) -> gs.Variable:
        return gs.Variable(name, ELEMENT_TYPES[self.held_as(type.dtype)], self.axes(type))


class _Translation(fx.Interpreter):
    """Hands each operator to the writer, and keeps what every node has become."""

    def __init__(self, writer: OnnxWriter) -> None:
        super().__init__(nn.Module(), garbage_collect_values=False, graph=writer.job.graph)
        self.writer, self.extra_traceback = writer, False  # an error's message is for the user

    def run_node(self, node: fx.Node) -> Any:
        if isinstance(node.target, Op):
            write = self.writer.collective if node.target in COLLECTIVE_OPS else self.writer.translate
            return write(node, dict(self.fetch_args_kwargs_from_env(node)[1]))
        return super().run_node(node)
