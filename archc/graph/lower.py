"""Building the torch.fx graph of a model, and editing it in the same terms."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import getitem
from typing import Any

import torch
from torch import fx

from archc.blocks.model import Model
from archc.ir.builder import Recorder
from archc.ir.op import Op
from archc.ir.signature import NEXT, TAP, Signature
from archc.ir.types import Role, State, Type, Weight
from archc.ir.value import Value
from archc.options import Options
from archc.weights.recipes import Computed, Original, Recipe


class GraphRecorder(Recorder):
    """Adds what blocks and passes write to a graph."""

    def __init__(self, graph: fx.Graph | None = None) -> None:
        self.graph = fx.Graph() if graph is None else graph

    def value(self, node: fx.Node) -> Value:
        return Value(self, node, node.meta["type"])

    def arguments(self, node: fx.Node) -> dict[str, Any]:
        """A node's arguments, with values in place of nodes."""
        return dict(fx.map_arg(node.kwargs, self.value))  # type: ignore[arg-type]

    @contextmanager
    def before(self, node: fx.Node) -> Iterator[None]:
        """Write in front of a node, on its behalf."""
        self.place = node.meta["place"]
        with self.graph.inserting_before(node):
            yield

    def input(self, name: str, type: Type) -> Value:
        return self._added(self.graph.placeholder(name), type)

    def static(self, content: Weight | tuple[float, ...], type: Type) -> Value:
        if isinstance(content, Weight):
            return self.recipe(Original.of(content))
        values = torch.tensor(content, dtype=getattr(torch, type.dtype)).view(type.shape)
        role: Role = "ids" if type.dtype == "int32" else "exact"
        return self.recipe(Computed("constant", type.shape, role, lambda _, start, stop: values[start:stop]))

    def recipe(self, recipe: Recipe) -> Value:
        node = self.graph.create_node("get_attr", recipe.name)
        node.meta["recipe"] = recipe
        return self._added(node, Type(recipe.shape, (), "int32" if recipe.role == "ids" else "float32"))

    def call(self, op: Op, arguments: dict[str, Any], result: Type | tuple[Type, ...]) -> Any:
        kwargs = fx.node.map_aggregate(arguments, lambda x: x.node if isinstance(x, Value) else x)
        node = self.graph.create_node("call_function", op, kwargs=kwargs, name=op.name)
        if isinstance(result, Type):
            return self._added(node, result)
        node.meta.update(type=result, place=self.place)
        return tuple(self._added(self.graph.call_function(getitem, (node, i)), type) for i, type in enumerate(result))

    def trace(self, function: Callable[..., Value], *types: Type) -> fx.Graph:
        inner = GraphRecorder()
        inner.graph.output((function(*(inner.input(f"x{i}", type) for i, type in enumerate(types))).node,))
        return inner.graph

    def _added(self, node: fx.Node, type: Type) -> Value:
        node.meta.update(type=type, place=self.place)
        return Value(self, node, type)


def lower(model: Model, options: Options, cuts: Collection[int] = ()) -> fx.Graph:
    """The model's graph before any pass, with no weight in memory."""
    recorder = GraphRecorder()
    g, logits = model.lower(recorder, options, cuts)
    inputs = {node.target: node for node in recorder.graph.find_nodes(op="placeholder")}
    for state in g.states:
        inputs[state.name].meta["state"] = state
    recorder.graph.output(
        {"logits": logits.node}
        | {name + NEXT: value.node for name, value in g.updates.items()}
        | {name: value.node for name, value in g.outputs.items()}
        | {TAP + name: value.node for name, value in g.taps.items()}
    )
    prune(recorder.graph)
    return recorder.graph


def leaves(nested: Any, kind: type) -> list[Any]:
    """The items of a kind among a node's arguments, in order."""
    found: list[Any] = []
    fx.node.map_aggregate(nested, lambda x: found.append(x) if isinstance(x, kind) else None)
    return found


def prune(graph: fx.Graph) -> None:
    """Remove what no result needs. Inputs stay."""
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))


def results(graph: fx.Graph) -> dict[str, fx.Node]:
    return graph.output_node().args[0]  # type: ignore[return-value]


def signature(graph: fx.Graph) -> Signature:
    inputs = graph.find_nodes(op="placeholder")
    types = {name: node.meta["type"] for name, node in results(graph).items() if not name.endswith(NEXT)}
    return Signature(
        inputs={node.target: node.meta["type"] for node in inputs if "state" not in node.meta},
        outputs={name: type for name, type in types.items() if not name.startswith(TAP)},
        state={node.target: _state(node) for node in inputs if "state" in node.meta},
        taps={name: type for name, type in types.items() if name.startswith(TAP)},
    )


def _state(node: fx.Node) -> State:
    """A cache's rate is that of the operator that writes it."""
    state = node.meta["state"]
    rates = (user.kwargs.get("rate", 1) for user in node.users if user.kwargs.get("cache") is node)
    return replace(state, rate=next(rates, 1))
