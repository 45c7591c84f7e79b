"""A node's tensors as the GPU kernels see them. This module needs no Triton, so any build may use it."""

from dataclasses import replace
from operator import getitem
from typing import Any

from torch import fx

from archc.ir import ops
from archc.ir.types import Type


def storage(node: Any) -> str:
    """How a value is held in memory: as its type says, unless a pass gave it a "storage"."""
    if node.target is ops.reshape:
        return storage(node.kwargs["x"])
    return node.meta.get("storage", node.meta["type"].dtype)


def operands(node: fx.Node) -> list[tuple[str, fx.Node]]:
    """The plan's inputs, each with its argument's name."""
    arguments = ((name, value if type(value) is tuple else (value,)) for name, value in node.kwargs.items())
    return [(name, part) for name, parts in arguments for part in parts if isinstance(part, fx.Node)]


def takes_state(node: fx.Node) -> bool:
    """Whether the plan takes `slots` after those inputs."""
    return any(operand.meta["type"].is_state for _, operand in operands(node))


def result_types(node: fx.Node) -> list[Type]:
    """The plan's outputs, with the dtypes that they are stored in."""
    if isinstance(types := node.meta["type"], Type):
        return [replace(types, dtype=storage(node))]
    stored = {user.args[1]: storage(user) for user in node.users if user.target is getitem}
    return [replace(result, dtype=stored.get(index, result.dtype)) for index, result in enumerate(types)]
