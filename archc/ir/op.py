"""How an operator is declared, and where its implementations are found."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any, ClassVar, Literal

from archc.ir.faults import UsageError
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
    computes it. Each of its forms is the function of the same name in a module of the package that declares it:
    `attend` is defined by `attend/definition.py`.
    """

    _declared: ClassVar[list["Op"]] = []

    def __init__(self, infer: Infer, traits: Traits = NO_TRAITS) -> None:
        self.infer, self.traits = infer, traits
        self.name = self.__name__ = infer.__name__
        self.__doc__ = infer.__doc__
        # It holds the forms. A plugin that implements another's operator sets it.
        self.package: str = infer.__globals__.get("__package__") or infer.__module__
        self.external = self.package.partition(".")[0] != "archc"
        self._defaults = {name: parameter.default for name, parameter in signature(infer).parameters.items()}
        self._forms: dict[str, Callable[..., Any]] = {}
        self._declared.append(self)

    @classmethod
    def loaded(cls) -> list["Op"]:
        """The operators of every module that is imported now."""
        return [op for op in cls._declared if getattr(sys.modules.get(op.infer.__module__), op.name, None) is op]

    @property
    def plugin(self) -> str:
        """What a report calls it. Each of a package's operators goes by its own name."""
        return self.name if self.external else self.package.rpartition(".")[2]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = self.named(*args, **kwargs)
        operands = (item for value in named.values() for item in (value if type(value) in (tuple, list) else (value,)))
        builder = next((operand.builder for operand in operands if hasattr(operand, "builder")), None)
        if not builder:
            return self.form("definition")(**named)
        from archc.ir.declarations import result_of  # which needs `Value`, whose arithmetic needs operators

        result = builder.call(self, named, result_of(self, named))
        return replace(result, role=self.traits.writes) if self.traits.writes else result

    def named(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Every argument by name, in the order of the declaration."""
        if len(args) > len(self._defaults):
            raise UsageError(f"`{self}` takes {len(self._defaults)} arguments, and got {len(args)}")
        return self._defaults | dict(zip(self._defaults, args, strict=False)) | kwargs

    def form(self, form: Form) -> Callable[..., Any]:
        if form not in self._forms:
            self._forms[form] = getattr(import_module(f"{self.package}.{form}"), self.name)
        return self._forms[form]

    def lacks(self, form: str) -> bool:
        """Whether its package has no such form."""
        module = f"{self.package}.{form}"
        if not hasattr(sys.modules.get(self.package), "__path__") or not find_spec(module):
            return True
        return isinstance(getattr(import_module(module), self.name, self), Op)  # a module may import the declaration

    def __repr__(self) -> str:
        return self.name


def traits_of(node: Any) -> Traits:
    """Those of a graph node's operator. Inputs, weights and the other nodes have none."""
    return node.target.traits if isinstance(node.target, Op) else NO_TRAITS


def is_external(node: Any) -> bool:
    """Whether a graph node calls an operator that a package brought."""
    return isinstance(node.target, Op) and node.target.external
