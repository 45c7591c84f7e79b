"""A graph as text."""

from collections.abc import Iterator
from typing import Any

from torch import fx

from archc.ir.builder import Place


def listing(graph: fx.Graph) -> str:
    return "\n".join(_lines(graph, ""))


def _lines(graph: fx.Graph, indent: str) -> Iterator[str]:
    place = Place()
    for node in graph.nodes:
        if not indent and node.meta.get("place", place) != place:
            place = node.meta["place"]
            yield f"# layer {place.layer}: {place.kind}" if place.kind else "# inputs"
        if node.op == "output":
            yield f"{indent}return {_shown(node.args[0])}"
            continue
        type = node.meta["type"]
        reach = f"  # reach {node.meta['reach']}" if "reach" in node.meta else ""
        yield f"{indent}{node.name}: {_shown(type)} = {_source(node)}{reach}"
        for body in node.kwargs.values():
            if isinstance(body, fx.Graph):
                yield from _lines(body, indent + "    ")


def _source(node: fx.Node) -> str:
    if node.op == "placeholder":
        return "state" if "state" in node.meta else "input"
    if node.op == "get_attr":
        return f"weight {node.meta.get('storage', '')}".rstrip()
    if node.args:
        return f"{node.args[0]}[{node.args[1]}]"
    shown = (f"{name}={_shown(x)}" for name, x in node.kwargs.items() if x is not None and not isinstance(x, fx.Graph))
    return f"{node.target}({', '.join(shown)})"


def _shown(x: Any) -> str:
    if isinstance(x, tuple):
        return f"({', '.join(map(_shown, x))})"
    return f"{x:.6g}" if isinstance(x, float) else str(x)
