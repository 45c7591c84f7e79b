"""Cutting a lowered graph into pipeline stages."""

from bisect import bisect_right

from torch import fx

from archc.graph.lower import results
from archc.ir.builder import Place
from archc.ir.op import traits_of
from archc.ir.signature import CARRY
from archc.passes.context import Context
from archc.plugins.tokenwise import positions


def cut_stages(graph: fx.Graph, context: Context) -> list[fx.Graph]:
    """One graph for each stage of a graph that was lowered with `context.cuts`.

    Every stage has the model's inputs and its own layers' state. A value that crosses is an output `carry.N` of
    the stage that makes it and an input of each stage that reads it, unless it is cheaper to make again.
    """
    if not (cuts := context.cuts):
        return [graph]
    stages = [fx.Graph() for _ in range(len(cuts) + 1)]
    copies: list[dict[fx.Node, fx.Node]] = [{} for _ in stages]
    outputs: list[dict[str, fx.Node]] = [{} for _ in stages]
    repeatable, carried = _repeatable(graph), dict[fx.Node, str]()

    def home(node: fx.Node) -> int:
        return bisect_right(cuts, node.meta["place"].layer or 0)

    def within(index: int, node: fx.Node) -> fx.Node:
        if node in copies[index]:
            return copies[index][node]
        if home(node) == index or node in repeatable:
            copy = stages[index].node_copy(node, lambda operand: within(index, operand))
        else:
            name = carried.setdefault(node, f"{CARRY}{len(carried)}")
            outputs[home(node)][name] = copies[home(node)][node]
            copy = stages[index].placeholder(name)
            copy.meta.update(type=node.meta["type"], place=Place())
        copies[index][node] = copy
        return copy

    for node in graph.nodes:
        if node.op != "output":
            for index in range(len(stages)) if node.op == "placeholder" and node in repeatable else [home(node)]:
                within(index, node)
    for name, node in results(graph).items():
        outputs[home(node)][name] = copies[home(node)][node]
    for stage, named in zip(stages, outputs, strict=True):
        stage.output(named)
    return stages


def _repeatable(graph: fx.Graph) -> set[fx.Node]:
    """The inputs, the weights, and what primitives make of those and of positions, such as rotary phases."""
    nodes: set[fx.Node] = set()
    for node in graph.nodes:
        cheap = node.op != "call_function" or node.target is positions or traits_of(node).primitive
        if cheap and "state" not in node.meta and nodes.issuperset(node.all_input_nodes):
            nodes.add(node)
    return nodes
