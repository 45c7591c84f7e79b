"""How an operator is declared, and where its implementations are found."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from inspect import signature
from typing import Any, Literal

from archc.ir.types import Type

Form = Literal["definition", "training", "portable", "cpu", "gpu"]


class Op:
    """An operator, declared by decorating the function that gives its result's type.

    Calling it on values adds a node to their graph, with every argument passed by name. Calling it on tensors
    computes it. Each of its forms is the function of the same name in a module of its package:
    `attend` is defined by `attend/definition.py`.
    """

    def __init__(self, infer: Callable[..., Type | tuple[Type, ...]]) -> None:
        self.infer = infer
        self.name = self.__name__ = infer.__name__
        self.__doc__ = infer.__doc__
        self.package = infer.__module__  # holds the forms; a plugin that implements another's operator sets it
        self.tokenwise = infer.__module__ == "archc.ir.ops"  # one of the primitives
        self._defaults = {name: parameter.default for name, parameter in signature(infer).parameters.items()}

    @property
    def plugin(self) -> str:
        return self.package.rpartition(".")[2]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = self.named(*args, **kwargs)
        operands = (item for value in named.values() for item in (value if isinstance(value, tuple) else (value,)))
        builder = next((operand.builder for operand in operands if hasattr(operand, "builder")), None)
        return builder.call(self, named, self.infer(**named)) if builder else self.form("definition")(**named)

    def named(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Every argument by name, in the order of the declaration."""
        return self._defaults | dict(zip(self._defaults, args, strict=False)) | kwargs

    def form(self, form: Form) -> Callable[..., Any]:
        return _find(self.package, form, self.name)

    def __repr__(self) -> str:
        return self.name


@cache
def _find(package: str, form: str, name: str) -> Callable[..., Any]:
    return getattr(import_module(f"{package}.{form}"), name)
