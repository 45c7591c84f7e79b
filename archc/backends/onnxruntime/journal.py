"""Giving a graph of CPU kernels a journal, which `runtime/state/journal.py` explains."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_graphsurgeon as gs
from onnx import TensorProto
from torch import fx

from archc.codegen.cpu.launch import Field, Launch
from archc.codegen.gpu.nodes import takes_state
from archc.graph.lower import GraphRecorder
from archc.ir.onnx_types import ELEMENT_TYPES
from archc.ir.op import is_external
from archc.ir.types import Type
from archc.ir.value import Value
from archc.plugins.cache import write_ring
from archc.plugins.recur import accumulate, recur, scan
from archc.plugins.recur.cpu_journal import replay_ring_kernel, write_or_record_kernel
from archc.runtime.state.journal import JOURNAL, MOST_REWOUND, REPLAY

# For each operator that overwrites state, the operands that its new state depends on.
RECORDED = {
    recur: ("k", "v", "decay", "beta", "erase"),
    scan: ("k", "v", "step"),
    accumulate: ("x",),
    write_ring: ("new",),
}


class Journal:
    """Lays out the entries, and adds what the kernels need. A graph that has only caches gets nothing.

    Nor does one in which a package's operator has state, since it knows no journal. The runtime then keeps copies.
    """

    def __init__(self, recorder: GraphRecorder) -> None:
        self._recorder = recorder
        self._columns: dict[fx.Node, dict[str, Field]] = {}
        width = 0
        possible = not any(is_external(node) and takes_state(node) for node in recorder.graph.nodes)
        for node in (node for node in recorder.graph.nodes if possible and node.target in RECORDED):
            self._columns[node] = {}
            for name in RECORDED[node.target]:
                self._columns[node][f"{name}_column"] = width
                width += node.kwargs[name].meta["type"].size if node.kwargs[name] else 0
        self._unread_rings = {node.kwargs["ring"]: node for node in self._columns if node.target is write_ring}
        self._fields: dict[str, Field] = {"journal_entries": MOST_REWOUND, "journal_width": width}
        self.inputs: list[gs.Variable] = []
        self.nodes: list[gs.Node] = []
        self.tensors: dict[int, gs.Tensor] = {}  # by the id of the value that stands for each in a launch
        if self._columns:
            (past,) = recorder.graph.find_nodes(op="placeholder", target="past")
            self._fields["past"] = recorder.value(past)
            layer = next(iter(self._columns)).meta["place"].layer or 0  # so that each stage has a name of its own
            self._add_input("journal", f"{JOURNAL}{layer}", "float32", ("journal_rows", 1, MOST_REWOUND, width))
            self._add_input("replay", REPLAY, "int32", (REPLAY,))

    def before(self, node: fx.Node) -> Iterator[Launch]:
        """What brings each ring up to date that this node is the first to read."""
        for ring in node.all_input_nodes:
            if write := self._unread_rings.pop(ring, None):
                fields: dict[str, Field] = dict(zip(("heads", "size", "width"), ring.meta["type"].shape, strict=True))
                arguments = self._recorder.arguments(write)
                fields |= {name: arguments[name] for name in ("ring", "lengths")}
                yield Launch(replay_ring_kernel, fields | self._fields | self._columns[write])

    def added_to(self, node: fx.Node, launch: Launch) -> Launch:
        if node not in self._columns:
            return launch
        kernel = write_or_record_kernel if node.target is write_ring else launch.kernel
        return replace(launch, kernel=kernel, fields=launch.fields | self._fields | self._columns[node])

    def _add_input(self, field: str, name: str, dtype: str, shape: tuple[str | int, ...]) -> None:
        """It may be empty, so its node does not check it. The kernels do, and are given its size."""
        self.inputs.append(tensor := gs.Variable(name, ELEMENT_TYPES[dtype], shape))
        size = gs.Variable(f"{name}.size", TensorProto.INT64, ())
        self.nodes.append(gs.Node("Size", size.name, inputs=[tensor], outputs=[size]))
        for key, variable, element in ((field, tensor, dtype), (f"{field}_size", size, "int64")):
            value = self._fields[key] = Value(self._recorder, None, Type((), (), element))
            self.tensors[id(value)] = variable
