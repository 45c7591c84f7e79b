"""Splitting a graph among tensor-parallel ranks."""

from collections.abc import Iterator
from dataclasses import replace
from operator import getitem
from typing import Any

import numpy as np
from torch import fx

from archc.graph.lower import GraphRecorder, results
from archc.ir import ops
from archc.ir.signature import NEXT
from archc.ir.split import Plan, Split, runs
from archc.ir.types import Type
from archc.ir.value import Value
from archc.passes.context import Context
from archc.passes.split_plan import WHOLE, is_unread, plan_ranks
from archc.plugins.collective import all_gather, all_reduce
from archc.weights.formats import plain_storage
from archc.weights.recipes import Part


def split_ranks(graph: fx.Graph, context: Context) -> list[fx.Graph]:
    """One graph for each of `options.tensor_parallel` ranks, with its part of the weights and the state.

    Inputs, outputs and taps stay whole. The graphs differ only in their parts of the weights and in where their slices
    start. So what they all compute, they compute to the same bits, and they make the same discrete choices.
    """
    if (ranks := context.options.tensor_parallel) == 1:
        return [graph]
    return list(rank_graphs(graph, ranks))


def rank_graphs(graph: fx.Graph, ranks: int) -> Iterator[fx.Graph]:
    plans, partial = plan_ranks(graph, ranks)
    return (_Rank(rank, ranks, plans, partial).written(graph) for rank in range(ranks))


class _Rank:
    def __init__(self, rank: int, ranks: int, plans: dict[fx.Node, Plan], partial: set[fx.Node]) -> None:
        self.rank, self.ranks, self.plans, self.partial = rank, ranks, plans, partial
        self.recorder = GraphRecorder()
        self.computed: dict[fx.Node, Any] = {}  # what each node's plan gives
        self.parts: dict[tuple[fx.Node, Split | None], Value] = {}  # what its readers have asked for
        self.last_collective: Value | None = None

    def written(self, graph: fx.Graph) -> fx.Graph:
        for node in graph.nodes:
            if node.op == "placeholder":
                self.computed[node] = self._input(node)
            elif node.target is getitem:
                self.computed[node] = self.computed[node.all_input_nodes[0]][node.args[1]]
            elif node.op == "call_function":
                self.computed[node] = self._call(node)
        outputs = {
            name: self.computed[node] if name.endswith(NEXT) else self._part(node, None)
            for name, node in results(graph).items()
        }
        self.recorder.graph.output({name: value.node for name, value in outputs.items()})
        for constant in self.recorder.graph.find_nodes(op="get_attr"):
            constant.meta.setdefault("storage", plain_storage(constant.meta["recipe"].role, "float32"))
        return self.recorder.graph

    def _input(self, node: Any) -> Value:
        type, split = node.meta["type"], self._held(node)
        self.recorder.place = node.meta["place"]
        value = self.recorder.input(node.target, type.shaped(*split.shape(type.shape)) if split else type)
        if "state" in node.meta:
            value.node.meta.update(state=replace(node.meta["state"], shape=value.shape), split=split)
        return value

    def _call(self, node: Any) -> Any:
        plan = self.plans[node]
        takes_terms = node in self.partial and not plan.partial

        def operand(name: str, argument: Any, split: Any) -> Any:
            if isinstance(argument, tuple):
                splits = split or (None,) * len(argument)
                return tuple(operand(name, *pair) for pair in zip(argument, splits, strict=True))
            if not isinstance(argument, fx.Node):
                return argument
            if is_unread(node, name) or (takes_terms and argument in self.partial and len(argument.users) == 1):
                return self.computed[argument]
            return self._part(argument, split.owned_by(self.rank) if split and plan.uneven else split)

        arguments = {name: operand(name, argument, plan.operands.get(name)) for name, argument in node.kwargs.items()}
        self.recorder.place = node.meta["place"]
        if plan.partial and isinstance(inputs := plan.operands.get("x"), Split):
            arguments["x"] = self._counted_once(arguments["x"], inputs)
        result = plan.record(self.rank, **arguments) if plan.record else node.target(**arguments)
        if isinstance(result, Value):
            whole = node.meta["type"].shape
            assert result.shape == (plan.result.shape(whole) if plan.result else whole), f"the rule of {node} is wrong"
        return result

    def _counted_once(self, x: Value, inputs: Split) -> Value:
        """With zeros for the inputs of a sum that an earlier rank has too."""
        if inputs.indices.size == inputs.size:
            return x
        first = inputs.owners()[inputs.indices[self.rank]] == self.rank
        return x * self.recorder.static(tuple(first.astype(float).tolist()), Type((inputs.count,), ()))

    def _held(self, node: fx.Node) -> Split | None:
        return self.plans.get(node.all_input_nodes[0] if node.target is getitem else node, WHOLE).result

    def _part(self, node: fx.Node, split: Split | None) -> Value:
        if (node, split) not in self.parts:
            self.parts[node, split] = self._weight(node, split) if node.op == "get_attr" else self._fetched(node, split)
        return self.parts[node, split]

    def _weight(self, node: fx.Node, split: Split | None) -> Value:
        recipe, self.recorder.place = node.meta["recipe"], node.meta["place"]
        value = self.recorder.recipe(Part.of(recipe, split.axis, split.indices[self.rank]) if split else recipe)
        value.node.meta["storage"] = node.meta["storage"]
        return value

    def _fetched(self, node: fx.Node, split: Split | None) -> Value:
        held, value = self._held(node), self.computed[node]
        if split and not (held and held.contains(split)):
            held, value = None, self._part(node, None)
        self.recorder.place = node.meta["place"]
        if not split and node in self.partial:
            self.last_collective = total = all_reduce(value, self.last_collective)
            return total
        if not split:
            return self._gathered(value, held) if held else value
        if split == held:
            return value
        places = split.indices
        if held:
            places = np.stack([np.searchsorted(*pair) for pair in zip(held.indices, places, strict=True)])
        slices = [
            ops.narrow(value, split.axis, int(places[self.rank, first]), end - first) for first, end in runs(places)
        ]
        return _joined(slices, split.axis)

    def _gathered(self, part: Value, held: Split) -> Value:
        owners, shape = held.owners(), part.shape
        assert held.is_complete
        self.last_collective = gathered = all_gather(part, self.ranks, self.last_collective)
        in_order = np.array_equal(held.indices.ravel(), np.arange(held.size))
        if in_order and all(size == 1 for size in shape[: held.axis]):
            return gathered.reshape(*(-1 if axis == held.axis else shape[axis] for axis in range(-len(shape), 0)))
        parts = [row.reshape(*shape) for row in gathered.split(*[1] * self.ranks, axis=-2)]
        places = _places(held, owners)
        slices = [
            ops.narrow(parts[owners[first]], held.axis, int(places[first]), end - first)
            for first, end in runs((places + owners * 2 * held.count)[None])
        ]
        return _joined(slices, held.axis)


def _places(held: Split, owners: np.ndarray) -> np.ndarray:
    """Where each index of the whole axis is in its owner's part."""
    places = np.zeros((held.ranks, held.size), int)
    np.put_along_axis(places, held.indices, np.arange(held.count)[None], 1)
    return places[owners, np.arange(held.size)]


def _joined(slices: list[Value], axis: int) -> Value:
    return slices[0] if len(slices) == 1 else ops.concat(tuple(slices), axis)
