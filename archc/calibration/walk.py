"""Running a model on many tokens one operator at a time, with a stop before each matrix that will have 4 bits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from archc.graph.eager import Eager
from archc.graph.memory import torch_dtype
from archc.plugins.experts import experts
from archc.plugins.linear import linear
from archc.runtime.runners.batching import feed
from archc.runtime.state.memory import entries_held
from archc.weights.calibrated import FORMAT
from archc.weights.recipes import Original
from archc.weights.source import Source

Values = dict[fx.Node, Any]


class Walk(Eager):
    """Only the values that are still to be read are in memory, and the weights and state of one operator."""

    def __init__(self, graph: fx.Graph, source: Source, *, quantize: str | None = None) -> None:
        super().__init__(graph, source, quantize=quantize)
        self.pending = {node for node in graph.find_nodes(op="get_attr") if self._has_four_bits(node)}

    def visit_linear(self, operands: Any, values: Values) -> None:
        """Called before a product with a pending matrix."""
        raise NotImplementedError

    def visit_experts(self, operands: Any, values: Values) -> None:
        """Called before a mixture of experts that has one."""
        raise NotImplementedError

    def read_through(self, rows: np.ndarray, status: Callable[[str], None]) -> None:
        """Feed token ids [rows, length], as far as the last pending matrix."""
        inputs = feed(list(rows), np.zeros(len(rows), np.int32), all_logits=False)
        calls = [node for node in self.graph.nodes if node.op == "call_function"]
        last_reader = {operand: node for node in calls for operand in node.all_input_nodes}
        values, total = Values(), len(self.pending)
        for node in calls:
            for operand in node.all_input_nodes:
                if operand.op == "placeholder" and operand not in values:
                    name = str(operand.target)
                    values[operand] = torch.tensor(inputs[name]) if name in inputs else self._empty(name, *rows.shape)
            if self.pending.intersection(node.all_input_nodes):
                status(f"matrix {total - len(self.pending) + 1:,} of {total:,}")
                (self.visit_linear if node.target is linear else self.visit_experts)(node.kwargs, values)
                self.pending.difference_update(node.all_input_nodes)
            if not self.pending:
                return
            values[node] = self._evaluate(node, values, None)
            self._resident.clear()
            for value in (node, *node.all_input_nodes):
                if last_reader.get(value, node) is node:
                    values.pop(value, None)

    def _has_four_bits(self, weight: fx.Node) -> bool:
        recipe = weight.meta["recipe"]
        multiplied = all(user.target in (linear, experts) for user in weight.users)
        return multiplied and isinstance(recipe, Original) and recipe.rounded_to(self.source, FORMAT) == FORMAT

    def _empty(self, name: str, rows: int, length: int) -> Tensor:
        state = self.signature.state[name]
        shape = list(state.shape)
        if state.kind != "recurrent":
            shape[1] = max(entries_held(state, length), 1)
        return torch.zeros(rows, *shape, dtype=torch_dtype(state.dtype))
