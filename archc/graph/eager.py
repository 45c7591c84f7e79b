"""Running a graph on its operators' definitions. This is what a model means."""

from collections.abc import Callable
from copy import copy
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, fx, nn

from archc.graph.external import call_form
from archc.graph.lower import results, signature
from archc.graph.memory import CallState, torch_dtype
from archc.ir.signature import TAP
from archc.runtime.runners.base import Arrays, Memory, Runner
from archc.runtime.state.memory import HostMemory
from archc.weights.recipes import Recipe
from archc.weights.source import Source

__all__ = ["Eager", "Observer", "OnDemand", "torch_dtype"]

RESIDENT = 2**28  # elements of weights kept in memory, none over a quarter of it; other large ones are read at each use
SMALL = 2**20

# Called with a tap's name, its node, the node's arguments and its value. What it returns takes the value's place.
Observer = Callable[[str, fx.Node, dict[str, Any], Tensor], Tensor]


class OnDemand:
    """A weight that reads only what is indexed on its first axis."""

    def __init__(self, recipe: Recipe, source: Source, format: str | None) -> None:
        self.recipe, self.source, self.format, self.shape = recipe, source, format, recipe.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Tensor) -> Tensor:
        if isinstance(index, Tensor):
            rows, inverse = index.unique(return_inverse=True)
            return torch.stack([self[row] for row in rows.tolist()])[inverse]
        if isinstance(index, int):
            return self[index : index + 1][0]
        start, stop, _ = index.indices(len(self))
        if self.format:
            return self.recipe.dequantized(self.source, self.format, start, stop)
        rows = self.recipe.read(self.source, start, stop)
        return rows if self.recipe.role == "ids" else rows.float()


class _Interpreter(fx.Interpreter):
    """Leaves each call to `evaluate`, which also reads the weights, since how they are read depends on the reader."""

    evaluate: Callable[[fx.Node, dict[fx.Node, Any]], Any]

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(nn.Module(), graph=graph)
        self.extra_traceback = False  # an error's message is for the user
        self._results = {name: node for name, node in results(graph).items() if not name.startswith(TAP)}
        # A tap is observed when it is made, so it is freed after its last reader and not held for the output.
        last_reader = {operand: node for node in graph.nodes if node.op != "output" for operand in node.all_input_nodes}
        self.user_to_last_uses = {}
        for value in last_reader.keys() - self._results.values():
            self.user_to_last_uses.setdefault(last_reader[value], []).append(value)

    def run_node(self, node: fx.Node) -> Any:
        match node.op:
            case "call_function":
                return self.evaluate(node, self.env)
            case "placeholder":
                return next(self.args_iter)
            case "output":
                return {name: self.env[result] for name, result in self._results.items()}
        return None


class Eager(Runner):
    """Computes in float32 on the source's own weights, or on those weights as `quantize` rounds them."""

    def __init__(self, graph: fx.Graph, source: Source, *, quantize: str | None = None) -> None:
        self.graph, self.source, self.quantize = graph, source, quantize
        self.signature = signature(graph)
        self._taps = {node: name for name, node in results(graph).items() if name.startswith(TAP)}
        self._interpreter = _Interpreter(graph)
        self._resident: dict[tuple[fx.Node, str | None], Tensor] = {}
        self._room = RESIDENT

    def step(self, inputs: Arrays, memory: Memory, observe: Observer | None = None) -> Arrays:
        assert isinstance(memory, HostMemory)
        state = CallState(memory, inputs)
        with torch.no_grad():
            outputs = self.run({name: torch.tensor(array) for name, array in inputs.items()} | state.tensors, observe)
            state.store(outputs)
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    def run(self, inputs: dict[str, Tensor], observe: Observer | None = None) -> dict[str, Tensor]:
        """Every result of the graph but its taps, which go to `observe`."""
        interpreter = copy(self._interpreter)  # it holds one run's values, and threads share a runner
        interpreter.evaluate = partial(self._evaluate, observe=observe)
        return interpreter.run(*(inputs[node.target] for node in self.graph.find_nodes(op="placeholder")))

    def call(self, node: Any, arguments: dict[str, Any]) -> Any:
        """The value of an operator's node, from its evaluated arguments. Subclasses wrap this."""
        if node.target.external:
            made = call_form(node, "definition", Tensor, arguments)
            return tuple(made) if isinstance(node.meta["type"], tuple) else made[0]
        return node.target.form("definition")(**arguments)

    def _evaluate(self, node: Any, values: dict[fx.Node, Any], observe: Observer | None) -> Any:
        if node.args:
            arguments, value = {}, values[node.args[0]][node.args[1]]
        else:
            operands: Any = {
                x: self._weight(x, node) if x.op == "get_attr" else values[x] for x in node.all_input_nodes
            }
            arguments = fx.map_arg(node.kwargs, operands.__getitem__)
            value = self.call(node, arguments)
        return observe(self._taps[node], node, arguments, value) if observe and node in self._taps else value

    def _weight(self, node: fx.Node, user: Any) -> Tensor | OnDemand:
        recipe = node.meta["recipe"]
        plain = user.target.name == "embed" and recipe.role != "tied"
        format = None if plain else recipe.rounded_to(self.source, self.quantize)
        if (node, format) not in self._resident:
            weight, size = OnDemand(recipe, self.source, format), prod(recipe.shape)
            if (
                size > max(min(self._room, RESIDENT // 4), SMALL)
                and not user.target.traits.primitive
                and recipe.role != "exact"
            ):
                return weight
            self._room -= size
            self._resident[node, format] = weight[:]
        return self._resident[node, format]
