"""Nodes of the operators that packages bring, whose forms archc checks as it calls them."""

from operator import getitem
from typing import Any

from torch import Tensor, fx

from archc.graph.lower import leaves, results
from archc.ir.faults import BlockError, blaming_form
from archc.ir.op import is_external, traits_of
from archc.ir.signature import NEXT
from archc.ir.types import Type


def lacks_kernel(node: Any, form: str) -> bool:
    """Whether it has to run in its portable form, or by its definition, on a target that uses such kernels."""
    if not is_external(node):
        return False
    with blaming_form(node):
        return node.target.lacks(form)


def types_of(node: fx.Node) -> tuple[Type, ...]:
    return node.meta["type"] if isinstance(node.meta["type"], tuple) else (node.meta["type"],)


def is_recurrent(node: fx.Node) -> bool:
    """Whether it is recurrent state, as an input or as an operator's result."""
    return (
        node.meta["state"].kind == "recurrent"
        if "state" in node.meta
        else node.meta["type"].is_state and not traits_of(node).writes
    )


def updates(node: fx.Node) -> dict[int, fx.Node]:
    """The operand that each new state replaces, by its place among the results."""
    named = results(node.graph)
    unclaimed, found = [operand for operand in node.all_input_nodes if is_recurrent(operand)], {}
    for index, type in enumerate(types_of(node)):
        if type.is_state:
            alike = [operand for operand in unclaimed if operand.meta["type"] == type]
            own = (operand for operand in alike if named.get(f"{operand.target}{NEXT}") in result_nodes(node, index))
            found[index] = next(own, alike[0])
            unclaimed.remove(found[index])
    return found


def result_nodes(node: fx.Node, index: int) -> list[fx.Node]:
    """Those that stand for one of its results."""
    if isinstance(node.meta["type"], Type):
        return [node]
    return [user for user in node.users if user.target is getitem and user.args[1] == index]


def call_form(node: Any, form: str, kind: type, arguments: dict[str, Any]) -> list[Any]:
    """Each result of one of the node's forms, which must be of this kind."""
    types = types_of(node)
    with blaming_form(node):
        function = node.target.form(form)
        returned = function(**arguments)
        made = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(made) != len(types) or not all(isinstance(result, kind) for result in made):
            given = ", ".join(type(result).__name__ for result in made)
            message = f"`{node.target}` is declared to give {', '.join(map(str, types))}, but this form gave {given}"
            raise BlockError.of(function, message)
        if kind is Tensor:
            _check_tensors(node, function, made, arguments)
    return made


def _check_tensors(node: Any, function: Any, made: list[Tensor], arguments: dict[str, Any]) -> None:
    pairs = zip(leaves(node.kwargs, fx.Node), leaves(arguments, Tensor), strict=True)
    sizes = {axis: size for operand, x in pairs for axis, size in zip(operand.meta["type"].lead, x.shape, strict=False)}
    for type, x in zip(types_of(node), made, strict=True):
        dtype = str(x.dtype).removeprefix("torch.")
        lead = type.lead[:1] if type.is_row_copy else type.lead
        shape = (*(sizes.get(axis, size) for axis, size in zip(lead, x.shape, strict=False)), *type.shape)
        if x.shape != shape or dtype != type.dtype:
            message = f"`{node.target}` is declared to give {type}, which is {list(shape)} here, "
            raise BlockError.of(function, message + f"but its definition gave {dtype}{list(x.shape)}")
