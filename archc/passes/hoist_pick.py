"""Spare the last layer the tokens whose logits nobody wants."""

from typing import Any

from torch import fx

from archc.graph.check import inferred
from archc.graph.lower import GraphRecorder, results
from archc.ir.op import traits_of
from archc.ir.signature import TAP
from archc.ir.types import TOKENS
from archc.passes.context import Context
from archc.plugins.tokenwise import pick


def hoist_pick(graph: fx.Graph, context: Context) -> None:
    """pick(f(x)) -> f(pick(x)) for every f of the last layer that works token by token and feeds only the head."""
    picks = graph.find_nodes(op="call_function", target=pick)
    if not picks:
        return
    recorder = GraphRecorder(graph)
    wanted, last_layer = recorder.value(picks[0].kwargs["wanted"]), picks[0].meta["place"].layer - 1
    outputs = _outputs(graph)
    moved: dict[fx.Node, None] = {}
    for node in reversed(graph.nodes):
        if (
            traits_of(node).per_token
            and node.meta["place"].layer == last_layer
            and node.meta["type"].lead == TOKENS
            and node not in outputs
            and all(user in moved or user in picks or user.op == "output" for user in node.users)
        ):
            moved[node] = None

    picked: dict[fx.Node, fx.Node] = {}
    for node in reversed(moved):
        for operand in node.all_input_nodes:
            if operand not in moved and operand.meta["type"].lead == TOKENS:
                if operand not in picked:
                    with recorder.before(node):
                        picked[operand] = pick(recorder.value(operand), wanted).node
                node.replace_input_with(operand, picked[operand])
        node.meta["type"] = inferred(node)
    for node in picks:
        if node.kwargs["x"] in moved:
            node.replace_all_uses_with(node.kwargs["x"])


def only_picked(node: fx.Node) -> fx.Node | None:
    """The input `wanted`, if nothing but a tap reads this node's result at other tokens."""
    found = set[Any]()
    for user in node.users:
        if user.target is pick:
            found.add(user.kwargs["wanted"])
        elif user.kwargs.get("selection") is node:
            found.add(only_picked(user))
        elif user.op != "output" and user.kwargs.get("after") is not node:  # which only puts the two in order
            return None
    return wanted if len(found) == 1 and (wanted := found.pop()) and node not in _outputs(node.graph) else None


def _outputs(graph: fx.Graph) -> set[fx.Node]:
    return {node for name, node in results(graph).items() if not name.startswith(TAP)}
