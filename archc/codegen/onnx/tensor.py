"""Tensors whose arithmetic adds nodes to an ONNX graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from archc.ir.onnx_types import ELEMENT_TYPES, numpy_dtype
from archc.ir.types import Shape, Type

LAST = 2**31 - 1  # the end of any axis


@dataclass(frozen=True)
class Dialect:
    """What the runtime that will get the graph can do."""

    products: str = "float32"  # the operands of products with weights and caches
    room: int = 2**20  # elements in the largest tensor of a loop's body
    most_tokens: int | None = None  # in one call, if the runtime plans its memory ahead
    checks_indices: bool = True

    @property
    def fixed_shapes(self) -> bool:
        """Whether shapes may follow only the inputs' shapes, and never their values or a loop's turn."""
        return self.most_tokens is not None


@dataclass(eq=False)
class Scope:
    """A graph, or the body of a loop or branch in it.

    A node goes to the innermost scope among its operands', and only once. So what does not change from turn to
    turn leaves a loop by itself, and layers share their arithmetic on positions.
    """

    graph: gs.Graph
    dialect: Dialect
    parent: Scope | None = None
    label: str = ""  # of the outermost scope: starts the name of each new node
    _names: Counter[str] = field(default_factory=Counter)
    _known: dict[Hashable, list[Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.root: Scope = self.parent.root if self.parent else self
        self.depth: int = self.parent.depth + 1 if self.parent else 0

    def inner(self) -> Scope:
        return Scope(gs.Graph(name=self.name("body"), opset=self.graph.opset), self.dialect, self)

    def name(self, kind: str) -> str:
        name, names = f"{self.root.label}/{kind}", self.root._names
        names[name] += 1
        return name if names[name] == 1 else f"{name}_{names[name]}"

    def input(self, dtype: str, shape: Shape | None = None) -> Tensor:
        self.graph.inputs.append(gs.Variable(self.name("input"), ELEMENT_TYPES[dtype], shape))
        return Tensor(self, self.graph.inputs[-1], dtype)

    def emit(
        self, op: str, inputs: Sequence[Tensor], dtypes: Sequence[str], key: Hashable = None, **attrs: Any
    ) -> list[Tensor]:
        """A node in this very scope. Nodes with equal keys are one."""
        if key in self._known:
            return self._known[key]
        name = self.name(op)
        outputs = [gs.Variable(f"{name}.{index}" if index else name) for index in range(len(dtypes))]
        self.graph.nodes.append(gs.Node(op, name, attrs, [x.variable for x in inputs], outputs))
        tensors = [Tensor(self, variable, dtype) for variable, dtype in zip(outputs, dtypes, strict=True)]
        if key is not None:
            self._known[key] = tensors
        return tensors

    def constant(self, value: Any, dtype: str = "float32") -> Tensor:
        array = np.asarray(value, numpy_dtype(dtype))
        key = dtype, array.shape, array.tobytes()
        known = self.root._known.get(key)
        return (known or self.root.emit("Constant", [], [dtype], key, value=gs.Constant("", array)))[0]

    def tensor(self, value: Any, dtype: str = "int64") -> Tensor:
        """A tensor as it is, a number or an array as a constant, or a list of sizes as a vector."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, list):
            if any(isinstance(size, Tensor) for size in value):
                return concat([x[None] if isinstance(x, Tensor) else self.constant([x], "int64") for x in value], 0)
            dtype = "int64"
        return self.constant(value, dtype)

    def arange(self, size: Size) -> Tensor:
        return op("Range", 0, size, 1) if isinstance(size, Tensor) else self.constant(np.arange(size), "int64")

    def full(self, value: Tensor | float, *shape: Size, dtype: str = "float32") -> Tensor:
        return op("Expand", self.tensor(value, dtype), list(shape))


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a scope. `//` and `%` are for operands that are not negative; `%` also takes a negative left one."""

    scope: Scope
    variable: gs.Variable
    dtype: str
    shape: Shape = ()  # the static axes after [batch, length] or [batch]; known only for an operator's operands
    is_weight: bool = False  # it has no other axes
    rows: Tensor | None = None  # of state, its row for each row of the batch; None where the two are the same
    sized_like: Tensor | None = None  # an earlier tensor of the same batch and length, which `dim` asks instead

    __array_ufunc__ = None

    def __add__(self, other: Operand) -> Tensor:
        return self if _is(other, 0) else op("Add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return self if _is(other, 0) else op("Sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return op("Sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self if _is(other, 1) else op("Mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self if _is(other, 1) else op("Div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return op("Div", other, self)

    __radd__, __rmul__, __floordiv__, __rfloordiv__ = __add__, __mul__, __truediv__, __rtruediv__

    def __mod__(self, other: Operand) -> Tensor:
        return op("Mod", self, other)

    def __neg__(self) -> Tensor:
        return op("Neg", self)

    def __matmul__(self, other: Tensor) -> Tensor:
        return op("MatMul", self, other)

    def __lt__(self, other: Any) -> Tensor:
        return op("Less", self, other, dtype="bool")

    def __le__(self, other: Any) -> Tensor:
        return op("LessOrEqual", self, other, dtype="bool")

    def __gt__(self, other: Any) -> Tensor:
        return op("Greater", self, other, dtype="bool")

    def __ge__(self, other: Any) -> Tensor:
        return op("GreaterOrEqual", self, other, dtype="bool")

    def __and__(self, other: Tensor) -> Tensor:
        return op("And", self, other)

    def __getitem__(self, index: Any) -> Tensor:
        """Slices, then new axes for each None, as in NumPy."""
        items = index if isinstance(index, tuple) else (index,)
        cuts = [
            (axis, item)
            for axis, item in _numbered([item for item in items if item is not None])
            if item != slice(None)
        ]
        x = self
        if cuts:
            bounds = [
                (cut.start or 0, LAST if cut.stop is None else cut.stop, axis, cut.step or 1) for axis, cut in cuts
            ]
            x = op("Slice", x, *map(list, zip(*bounds, strict=True)))
        new = [axis for axis, item in _numbered(items) if item is None]
        return op("Unsqueeze", x, new) if new else x

    def typed(self, type: Type) -> Tensor:
        """As an operand of an operator."""
        return replace(self, shape=type.shape, is_weight=not type.lead)

    def equals(self, other: Operand) -> Tensor:
        return op("Equal", self, other, dtype="bool")

    def to(self, dtype: str) -> Tensor:
        if dtype == self.dtype:
            return self
        return replace(op("Cast", self, dtype=dtype, to=ELEMENT_TYPES[dtype]), shape=self.shape)

    def dim(self, axis: int) -> Tensor:
        """The size of an axis, as a scalar."""
        if self.sized_like and axis in (0, 1):
            return self.sized_like.dim(axis)
        return op("Gather", op("Shape", self, dtype="int64"), axis)

    def reshape(self, *shape: Size) -> Tensor:
        """A size of 0 keeps that axis's, and one of -1 takes the rest."""
        return op("Reshape", self, list(shape))

    def transpose(self, *order: int) -> Tensor:
        return op("Transpose", self, perm=order)

    def take(self, indices: Size, axis: int = 0) -> Tensor:
        return op("Gather", self, self.scope.tensor(indices), axis=axis)

    def take_each(self, indices: Tensor, batch_axes: int) -> Tensor:
        """`take` on the axis after the first `batch_axes`, with `indices` of its own for each index of those."""
        return op("GatherND", self, indices.to("int64")[..., None], batch_dims=batch_axes)

    def reduce(self, kind: str, axis: int | None) -> Tensor:
        """Sum, Max or Min over an axis, which stays with size 1, or over everything, to a scalar."""
        return op(f"Reduce{kind}", self, keepdims=0) if axis is None else op(f"Reduce{kind}", self, [axis])

    def exp(self) -> Tensor:
        return op("Exp", self)


Operand = Tensor | float | np.ndarray
Size = Tensor | int


def node(name: str, operands: Sequence[Any], dtypes: Sequence[str | None], **attrs: Any) -> list[Tensor]:
    """A standard operator. Numbers, and results whose dtype is None, take the dtype of the first tensor of data."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    common = tensors[name == "Where"].dtype
    inputs = [tensors[0].scope.tensor(x, common) for x in operands]
    scope = max((x.scope for x in inputs), key=lambda scope: scope.depth)
    key = name, *(id(x.variable) for x in inputs), *attrs.items()
    return scope.emit(name, inputs, [dtype or common for dtype in dtypes], key, **attrs)


def op(name: str, *operands: Any, dtype: str | None = None, **attrs: Any) -> Tensor:
    """A standard operator with one result."""
    return node(name, operands, [dtype], **attrs)[0]


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else op("Concat", *parts, axis=axis)


def split(x: Tensor, sizes: Tensor | Sequence[int], axis: int, parts: int) -> list[Tensor]:
    """x cut along an axis into `parts` of these sizes."""
    lengths = sizes if isinstance(sizes, Tensor) else list(sizes)
    return [x] if parts == 1 else node("Split", [x, lengths], [None] * parts, axis=axis)


def where(condition: Tensor, yes: Tensor | float, no: Tensor | float) -> Tensor:
    """Two numbers give float32."""
    return op("Where", condition, yes if isinstance(no, Tensor) else condition.scope.tensor(yes, "float32"), no)


def minimum(x: Any, y: Any) -> Any:
    """Of tensors or numbers; two numbers give a number."""
    return op("Min", x, y) if isinstance(x, Tensor) or isinstance(y, Tensor) else min(x, y)


def maximum(x: Any, y: Any) -> Any:
    return op("Max", x, y) if isinstance(x, Tensor) or isinstance(y, Tensor) else max(x, y)


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)


def ceil_div(x: Any, y: Any) -> Any:
    return (x + (y - 1)) // y


def product(x: Tensor, y: Tensor) -> Tensor:
    """x @ y in float32, with the operands narrowed as the dialect says."""
    narrow = x.scope.dialect.products
    return (x.to(narrow) @ y.to(narrow)).to("float32")


def top_k(scores: Tensor, top: Size) -> tuple[Tensor, Tensor]:
    """The greatest scores on the last axis and their indices, in any order. Ties go to the lower index."""
    values, indices = node("TopK", [scores, [top]], [None, "int64"], sorted=0)
    return values, indices


def require(x: Tensor, holds: Tensor, complaint: str) -> Tensor:
    """Integers x, but only where `holds` is true everywhere; otherwise a runtime that checks its indices stops.

    ONNX has no assertion. This is a look-up that falls outside its table, in a node named after the complaint.
    """
    if not x.scope.dialect.checks_indices:
        return x
    broken = 1 - holds.to("int64").reduce("Min", None)
    zero = x.scope.constant([0], x.dtype).take(broken)
    zero.variable.inputs[0].name = f"{zero.variable.name} [{complaint}]"
    return x + zero


def _is(operand: Operand, number: int) -> bool:
    return isinstance(operand, int | float) and operand == number


def _numbered(items: Sequence[Any]) -> list[tuple[int, Any]]:
    """Each index with its axis, counted from the end once an ellipsis has passed."""
    split = next((at for at, item in enumerate(items) if item is Ellipsis), len(items))
    return [(at if at < split else at - len(items), item) for at, item in enumerate(items) if at != split]
