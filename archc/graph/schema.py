"""An operator's declaration as PyTorch schemas, and its arguments as those schemas take them."""

import json
from functools import lru_cache
from itertools import product
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from torch import fx

from archc.graph.serialize import from_json, to_json
from archc.ir.op import Op
from archc.ir.types import Type
from archc.ir.value import Value

PLAIN = {Value: "Tensor", int: "int", float: "float", bool: "bool", str: "str"}


class Schema:
    """Read off the annotations. An argument that is `Any` is a graph or None, and travels as JSON."""

    def __init__(self, op: Op) -> None:
        hints = get_type_hints(op.infer, localns={"Value": Value})
        self.returns = _returns(hints.pop("return"))
        self.names = list(hints)
        self._graphs = [name for name, hint in hints.items() if hint is Any]
        self._choices = {name: _choices(hint) for name, hint in hints.items()}

    def overloads(self) -> dict[str, str]:
        """The parameters of each, by its name. `y: Value | float` gives the default one, and one named `y`."""
        found = {}
        for kinds in product(*self._choices.values()):
            chosen = dict(zip(self.names, kinds, strict=True))
            name = "_".join(name for name, kind in chosen.items() if kind != self._choices[name][0])
            found[name] = ", ".join(f"{kind} {name}" for name, kind in chosen.items())
        return found

    def overload(self, arguments: dict[str, Any]) -> str:
        """The one that takes a node's arguments."""
        either = (name for name, kinds in self._choices.items() if len(kinds) > 1)
        return "_".join(name for name in either if not isinstance(arguments[name], fx.Node))

    def encoded(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: json.dumps(x and to_json(x)) if name in self._graphs else x for name, x in arguments.items()}

    def decoded(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """The arguments of a kernel's call, as a definition takes them."""
        return {
            name: _graph(x) if name in self._graphs else tuple(x) if isinstance(x, list) else x
            for name, x in zip(self.names, arguments, strict=True)
        }


def _choices(hint: Any) -> list[str]:
    """The schema's types for an annotation, with the tensor first."""
    if get_origin(hint) in (Union, UnionType):
        optional = "?" if NoneType in get_args(hint) else ""
        kinds = (kind for member in get_args(hint) if member is not NoneType for kind in _choices(member))
        return sorted((kind + optional for kind in kinds), key=lambda kind: not kind.startswith("Tensor"))
    if get_origin(hint) is Literal:
        return _choices(type(get_args(hint)[0]))
    if get_origin(hint) is tuple:
        return [f"{kind}[]" for kind in _choices(get_args(hint)[0])]
    return ["str" if hint is Any else PLAIN[hint]]


def _returns(hint: Any) -> str:
    if hint is Type:
        return "Tensor"
    return "Tensor[]" if ... in get_args(hint) else f"({', '.join('Tensor' for _ in get_args(hint))})"


@lru_cache(maxsize=4096)
def _graph(text: str) -> fx.Graph | None:
    return (data := json.loads(text)) and from_json(data)
