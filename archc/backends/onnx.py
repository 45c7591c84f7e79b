"""The `onnx` target: standard operators only."""

from functools import cached_property
from typing import Any

import onnx_graphsurgeon as gs
from torch import fx

from archc.backends.base import Backend, Job
from archc.backends.onnx_file import OnnxWriter
from archc.backends.onnx_matrices import declare_matrix
from archc.codegen.onnx.storage import Matrix
from archc.codegen.onnx.tensor import Dialect, Scope, Tensor, require
from archc.graph.lower import signature
from archc.ir.types import TOKENS
from archc.plugins.experts import experts
from archc.plugins.linear import linear
from archc.plugins.tokenwise import embed
from archc.weights.formats import FORMATS

READS_MATRICES = (linear, experts, embed)


class StandardWriter(OnnxWriter):
    """Writes every node in its portable form."""

    def __init__(self, job: Job, dialect: Dialect) -> None:
        super().__init__(job)
        self.scope = Scope(self.graph, dialect)
        self._stored: dict[tuple[fx.Node, bool], Matrix] = {}

    def held_as(self, dtype: str) -> str:
        return "uint8" if dtype == "float8" else dtype

    def translate(self, node: Any, arguments: dict[str, Any]) -> gs.Tensor | list[gs.Tensor]:
        self.scope.label = node.name
        operands: Any = fx.map_arg(node.kwargs, lambda operand: self.operand(operand, node))
        results = self.apply(node, dict(operands))
        if isinstance(results, Tensor):
            return results.variable
        return [result.variable for result in results]

    def apply(self, node: Any, operands: dict[str, Any]) -> Any:
        """A node's results from its operands, which may be in any scope."""
        counts = {name: operands[name].to("int64") for name in ("past", "lengths") if name in operands}
        return node.target.form("portable")(**operands | counts)

    def operand(self, operand: fx.Node, user: fx.Node) -> Any:
        """A Tensor, or a Matrix for the operators that read weights as they are stored."""
        type = operand.meta["type"]
        if operand.op == "placeholder" and operand.target in ("lengths", "wanted"):
            return self._checked[operand.target]
        if operand.op != "get_attr":
            return self._tensor(operand)
        key = operand, user.target is experts and operand.meta["storage"] in FORMATS
        if key not in self._stored:
            recipe, storage = operand.meta["recipe"], operand.meta["storage"]
            self._stored[key] = declare_matrix(self, self.scope, recipe, storage, indexed=key[1])
        matrix = self._stored[key]
        return matrix if user.target in READS_MATRICES else matrix.values.to(type.dtype).typed(type)

    def _tensor(self, node: fx.Node) -> Tensor:
        type = node.meta["type"]
        return Tensor(self.scope, self.tensors[node], self.held_as(type.dtype)).typed(type)

    @cached_property
    def _checked(self) -> dict[str, Tensor]:
        """Inputs that have passed their checks. Every write to state needs `lengths`, so it gets them all."""
        nodes = self.job.graph.find_nodes(op="placeholder")
        inputs = {node.target: self._tensor(node) for node in nodes}
        tokens = next(self._tensor(node) for node in nodes if node.meta["type"].lead == TOKENS).dim(1).to("int32")
        limit, lengths = self.job.options.max_context, inputs["lengths"]
        rules = {
            "lengths": (tokens, "`lengths` must be from 0 to the number of tokens"),
            "past": (limit - lengths, f"the context is full: past + lengths must be at most {limit}"),
            "wanted": (tokens - 1, "`wanted` is out of range"),
        }
        checked = {}
        for name, (most, complaint) in rules.items():
            if x := inputs.get(name):
                holds = (x >= 0) & (x <= most)
                checked[name], lengths = require(x, holds, complaint), require(lengths, holds, complaint)
        return checked | {"lengths": lengths}


class Onnx(Backend):
    formats = frozenset(FORMATS)

    def write(self, job: Job) -> dict[str, Any]:
        StandardWriter(job, Dialect()).write()
        return {"in_place": [name for name, it in signature(job.graph).state.items() if it.kind != "recurrent"]}


BACKEND = Onnx()
