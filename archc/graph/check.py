"""Checking that a graph is well formed, and that every node has the type that its operator declares."""

from operator import getitem
from typing import Any

from torch import fx

from archc.graph.lower import GraphRecorder, results
from archc.ir.op import traits_of
from archc.ir.signature import NEXT
from archc.ir.types import Type
from archc.plugins.tokenwise import tokenwise


class BrokenGraphError(AssertionError):
    """A fault in archc, and never in its input."""


def check(graph: fx.Graph, when: str) -> None:
    """Raise at the first fault. `when` ends up in the message, as in "after the pass hoist_pick"."""
    for node in graph.nodes:
        try:
            _check_node(node)
        except (AssertionError, KeyError) as error:
            raise BrokenGraphError(f"{when}, `{node.name}` is wrong: {error!r}") from error
    graph.lint()


def inferred(node: Any) -> Type | tuple[Type, ...]:
    """The type of a call's result, from its operands' types."""
    if node.target is getitem:
        return node.args[0].meta["type"][node.args[1]]
    return node.target.infer(**GraphRecorder(node.graph).arguments(node))


def _check_node(node: Any) -> None:
    if node.op == "call_function":
        assert node.meta["type"] == (type := inferred(node)), f"its type is {node.meta['type']}, and should be {type}"
        if traits_of(node).per_token:
            leads = {operand.meta["type"].lead for operand in node.all_input_nodes} - {()}
            assert len(leads) <= 1, f"it works token by token, but its operands lead with {sorted(leads)}"
        if node.target is tokenwise:
            _check_body(node.kwargs["body"], node.kwargs["operands"])
    elif node.op == "get_attr":
        assert node.meta["type"].shape == node.meta["recipe"].shape, "its recipe has another shape"
    elif node.op == "placeholder" and "state" in node.meta:
        after = results(node.graph)[node.target + NEXT].meta["type"]
        assert after == node.meta["type"], f"the state comes in as {node.meta['type']} and goes out as {after}"


def _check_body(body: fx.Graph, operands: tuple[fx.Node, ...]) -> None:
    taken, given = ([node.meta["type"] for node in nodes] for nodes in (body.find_nodes(op="placeholder"), operands))
    assert taken == given, f"its body takes {taken}, and is given {given}"
    for node in body.nodes:
        _check_node(node)
