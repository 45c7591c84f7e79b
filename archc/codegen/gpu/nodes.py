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
    given = ((name, it) for name, value in node.kwargs.items() for it in (value if type(value) is tuple else (value,)))
    return [(name, it) for name, it in given if isinstance(it, fx.Node)]


def result_types(node: fx.Node) -> list[Type]:
    """The plan's outputs, with the dtypes that they are stored in."""
    if isinstance(types := node.meta["type"], Type):
        return [replace(types, dtype=storage(node))]
    stored = {user.args[1]: storage(user) for user in node.users if user.target is getitem}
    return [replace(it, dtype=stored.get(index, it.dtype)) for index, it in enumerate(types)]
