"""One matrix product for all the projections of a value."""

from collections import defaultdict

from torch import fx

from archc.graph.lower import GraphRecorder
from archc.passes.context import Context
from archc.plugins.linear import linear
from archc.weights.recipes import Stacked


def merge_projections(graph: fx.Graph, context: Context) -> None:
    """linear(x, A), linear(x, B) -> split(linear(x, [A; B])).

    Leaves alone grouped matrices, tied ones, and siblings in another storage, layer or precision.
    """
    recorder = GraphRecorder(graph)
    siblings = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=linear):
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
            weight = recorder.recipe(Stacked.of(parts))
            weight.node.meta["storage"] = storage
            merged = linear(recorder.value(nodes[0].kwargs["x"]), weight)
            for node, part in zip(nodes, merged.split(*sizes), strict=True):
                node.replace_all_uses_with(part.node)
