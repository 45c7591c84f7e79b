"""How an operator is declared, and where its implementations are found."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from inspect import signature
from typing import Any, Literal

from archc.ir.types import Type

Form = Literal["definition", "training", "portable", "cpu", "gpu"]
Infer = Callable[..., Type | tuple[Type, ...]]


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What passes, backends and the verifier may assume of an operator. Strings are the names of its arguments.

    Used as a decorator, it declares an operator that has these traits.
    """

    per_token: bool = False  # a token's result depends on that token's operands alone
    primitive: bool = False  # it can be fused into a `tokenwise` node
    view: bool = False  # it only renumbers its operand's elements
    reduces: bool = False  # each element of its result depends on the whole last axis of `x`
    traced: bool = False  # PyTorch traces through its definition, and does not call it as one opaque kernel

    matrix: str | None = None  # the weight that it reads as it is stored, which may be quantised
    multiplies: tuple[str, ...] = ()  # the activations that a kernel may round to the build's dtype to multiply them
    # The dtypes in which the GPU kernels always do round those, so that they may as well be stored rounded.
    narrows_in: tuple[str, ...] = ()
    # Activations that it rounds to the type in which another argument, a weight or a state, is stored.
    rounds_like: Mapping[str, str] = field(default_factory=dict)
    sums_products: bool = False  # its result is a sum of products, which a bfloat16 build may store in 16 bits

    writes: str | None = None  # the cache or ring that it stores `new` in
    keys: tuple[str, ...] = ()  # the caches and rings that it scores `q` against
    # Those that it averages under a softmax of the scores times `scale`. Where none is given, it averages the keys.
    values: tuple[str, ...] = ()

    def __call__(self, infer: Infer) -> "Op":
        return Op(infer, self)


NO_TRAITS = Traits()


class Op:
    """An operator, declared by decorating the function that gives its result's type.

    Calling it on values adds a node to their graph, with every argument passed by name. Calling it on tensors
    computes it. Each of its forms is the function of the same name in a module of its package:
    `attend` is defined by `attend/definition.py`.
    """

    def __init__(self, infer: Infer, traits: Traits = NO_TRAITS) -> None:
        self.infer, self.traits = infer, traits
        self.name = self.__name__ = infer.__name__
        self.__doc__ = infer.__doc__
        self.package = infer.__module__  # holds the forms; a plugin that implements another's operator sets it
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


def traits_of(node: Any) -> Traits:
    """Those of a graph node's operator. Inputs, weights and the other nodes have none."""
    return node.target.traits if isinstance(node.target, Op) else NO_TRAITS


@cache
def _find(package: str, form: str, name: str) -> Callable[..., Any]:
    return getattr(import_module(f"{package}.{form}"), name)
