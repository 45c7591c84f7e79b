"""One matrix product for all the projections of a value."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from archc.graph.lower import GraphRecorder
from archc.ir.value import Value
from archc.passes.context import Context
from archc.plugins.linear import adapted_linear, linear
from archc.weights.recipes import Computed, Recipe, Stacked
from archc.weights.source import Source


def merge_projections(graph: fx.Graph, context: Context) -> None:
    """linear(x, A), linear(x, B) -> split(linear(x, [A; B])).

    Leaves alone grouped matrices, tied ones, and siblings in another storage, layer or precision.
    """
    recorder = GraphRecorder(graph)
    siblings = defaultdict(list)
    node: Any
    for node in (node for node in graph.nodes if node.target in (linear, adapted_linear)):
        weight = node.kwargs["weight"]
        if len(weight.meta["type"].shape) == 2 and len(weight.users) == 1:
            place = node.meta["place"]
            siblings[node.kwargs["x"], weight.meta["storage"], place.layer, place.wide].append(node)
    for (_, storage, *_), nodes in siblings.items():
        if len(nodes) == 1:
            continue
        parts = tuple(node.kwargs["weight"].meta["recipe"] for node in nodes)
        sizes = [part.shape[0] for part in parts]
        with recorder.before(nodes[0]):
            x, weight = recorder.value(nodes[0].kwargs["x"]), _declared(recorder, Stacked.of(parts), storage)
            if any(node.target is adapted_linear for node in nodes):
                merged = adapted_linear(x, weight, **_merged_factors(recorder, nodes, sizes))
            else:
                merged = linear(x, weight)
            for node, part in zip(nodes, merged.split(*sizes), strict=True):
                node.replace_all_uses_with(part.node)


def _merged_factors(recorder: GraphRecorder, nodes: list[Any], sizes: list[int]) -> dict[str, Any]:
    """The other arguments of one `adapted_linear` for these nodes. Each plain `linear` is a run of rank 0."""
    ranks = tuple(sum(node.kwargs.get("ranks", ())) for node in nodes)
    adapted = [node for node in nodes if node.target is adapted_linear]
    lefts = {node: node.kwargs["left"].meta["recipe"] for node in adapted}
    storage = adapted[0].kwargs["right"].meta["storage"]

    def side_by_side(source: Source, start: int, stop: int) -> Tensor:
        runs = zip(nodes, sizes, strict=True)
        factors = [lefts[node].whole(source) if node in lefts else torch.zeros(0, size) for node, size in runs]
        return torch.cat([functional.pad(factor, (0, 0, 0, max(ranks) - len(factor))) for factor in factors], 1)[
            start:stop
        ]

    left = Computed(Stacked.of(tuple(lefts.values())).name, (max(ranks), sum(sizes)), "dense", side_by_side)
    right = Stacked.of(tuple(node.kwargs["right"].meta["recipe"] for node in adapted))
    factors = {"right": _declared(recorder, right, storage), "left": _declared(recorder, left, storage)}
    return factors | {"sizes": tuple(sizes), "ranks": ranks}


def _declared(recorder: GraphRecorder, recipe: Recipe, storage: str) -> Value:
    weight = recorder.recipe(recipe)
    weight.node.meta["storage"] = storage
    return weight
