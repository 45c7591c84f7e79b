"""A graph as JSON. Reading one runs nothing: it can name only the operators of archc and of installed blocks."""

from collections.abc import Callable
from dataclasses import asdict
from importlib import import_module
from operator import getitem
from typing import Any

from torch import fx

from archc.errors import ArchcError, UnavailableError
from archc.grammar.registry import registry
from archc.graph.lower import GraphRecorder
from archc.ir import ops
from archc.ir.builder import Place
from archc.ir.op import Op
from archc.ir.types import State, Type
from archc.plugins.attend.score import capped, traced

RECORDS = {kind.__name__: kind for kind in (Type, State, Place)}
META = ("type", "place", "state", "storage", "reach")
RENAMED = {"remember": "write_ring"}  # operators by their names in format 1


def to_json(graph: fx.Graph) -> list[dict[str, Any]]:
    """Weights keep their name, type and storage, but not their recipe."""
    return [
        {
            "name": node.name,
            "op": node.op,
            "target": _encoded(node.target),
            "args": _encoded(node.args),
            "kwargs": _encoded(node.kwargs),
            "meta": _encoded({key: node.meta[key] for key in META if key in node.meta}),
        }
        for node in graph.nodes
    ]


def from_json(data: list[dict[str, Any]]) -> fx.Graph:
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for item in data:
        target, args, kwargs, meta = (
            _decoded(item[key], nodes.__getitem__) for key in ("target", "args", "kwargs", "meta")
        )
        if isinstance(target, Op):
            if cap := kwargs.pop("score_cap", None):  # what `attend` took before it took a score function
                kwargs["score"] = traced(GraphRecorder(), capped(cap))
            kwargs = target.named(**kwargs)  # an older graph lacks the operands that were added since
        node = nodes[item["name"]] = graph.create_node(item["op"], target, args, kwargs, item["name"])
        node.meta.update(meta)
    return graph


def _encoded(x: Any) -> Any:
    match x:
        case fx.Node():
            return {"node": x.name}
        case fx.Graph():
            return {"graph": to_json(x)}
        case Op(external=True):
            return {"operator": x.name, "package": x.package}
        case Op():
            return {"operator": x.name, "plugin": None if x.traits.primitive else x.plugin}
        case Type() | State() | Place():
            return {"record": type(x).__name__, "fields": _encoded(asdict(x))}
        case dict():
            return {"named": {key: _encoded(value) for key, value in x.items()}}
        case tuple():
            return [_encoded(item) for item in x]
    return {"operator": "getitem"} if x is getitem else x


def _decoded(x: Any, node: Callable[[str], fx.Node]) -> Any:
    match x:
        case {"node": name}:
            return node(name)
        case {"graph": data}:
            return from_json(data)
        case {"operator": "getitem"}:
            return getitem
        case {"operator": name, "package": package}:
            return _installed(name, package)
        case {"operator": name, "plugin": plugin}:
            found = getattr(import_module(f"archc.plugins.{plugin}") if plugin else ops, RENAMED.get(name, name), None)
            if not isinstance(found, Op):
                raise ArchcError(f"the graph has the unknown operator `{name}`")
            return found
        case {"record": "Type", "fields": {"named": {"lead": ["batch", axis]} as fields}} if "rate" not in fields:
            rate = int(axis.removeprefix("entries")) if axis.startswith("entries") else 1  # format 1 only names it
            return Type(**_decoded({"named": fields}, node), rate=rate)
        case {"record": kind, "fields": fields}:
            return RECORDS[kind](**_decoded(fields, node))
        case {"named": items}:
            return {key: _decoded(value, node) for key, value in items.items()}
        case list():
            return tuple(_decoded(item, node) for item in x)
    return x


def _installed(name: str, package: str) -> Op:
    """Packages are imported only through their entry points, and never because a file names them."""
    faults = registry().faults
    for op in Op.loaded():
        if (op.package, op.name) == (package, name):
            return op
    reasons = "".join(f"\n  {entry} cannot be used: {fault}" for entry, fault in faults.items())
    raise UnavailableError(
        f"the bundle needs the operator `{name}` of the Python package `{package}`, and no installed package of "
        f"blocks has it; install that package{reasons}"
    )
