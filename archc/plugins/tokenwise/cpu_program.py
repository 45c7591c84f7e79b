"""A body of primitives as a program for `cpu_machine.py`, which runs it a token at a time within the cache.

One compiled interpreter serves every model, so a new architecture needs no new kernel. An instruction works on
a whole [rows, columns] value, which makes its dispatch cheap beside its work. Views are only strides.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, get_args

import numpy as np
from torch import fx

from archc.codegen.cpu.launch import float_bits
from archc.codegen.cpu.processors import LANES
from archc.ir import ops
from archc.ir.types import Shape

OPCODES = (*get_args(ops.Binary), "copy", *get_args(ops.Unary))
OPCODES += ("total", "rms", "softmax", "mix", "sinkhorn", "rotate", "choose", "take")

# A program: these three words, each tensor's elements for one token, and the instructions.
INSTRUCTIONS, TENSORS, SCRATCH, SIZES = range(4)
# An instruction: what to do, three views, and arguments.
OPCODE, ROWS, COLUMNS, OUT, X, Y, ARGUMENTS, WIDTH = 0, 1, 2, 3, 8, 13, 18, 23
BASE, OFFSET, ROW_STRIDE, COLUMN_STRIDE, TOKEN_STRIDE = range(5)  # a view
# The bases: scratch memory, the instruction's own arguments, and then the body's operands and results.
IN_SCRATCH, IN_ARGUMENTS, FIRST_TENSOR = range(3)


@dataclass(frozen=True)
class View:
    base: int
    offset: int
    rows: int
    columns: int
    stride: int

    @classmethod
    def whole(cls, base: int, offset: int, shape: Shape) -> "View":
        """Every axis but the last counts towards the rows."""
        return cls(base, offset, prod(shape[:-1]), prod(shape[-1:]), prod(shape[-1:]))

    @property
    def contiguous(self) -> bool:
        return self.rows == 1 or self.stride == self.columns

    def part(self, axis: int, start: int, size: int) -> "View":
        if axis == -1:
            return replace(self, offset=self.offset + start, columns=size)
        return replace(self, offset=self.offset + start * self.stride, rows=size)

    def parts(self, shape: Shape, axis: int, start: int, size: int) -> list["View"]:
        """A range along an axis of a value of this shape. It takes several views if other axes come before that."""
        if axis == -1:
            return [self.part(-1, start, size)]
        inner = prod(shape[axis + 1 : -1])
        return [
            self.part(-2, (outer * shape[axis] + start) * inner, size * inner) for outer in range(prod(shape[:axis]))
        ]

    def matrices(self, shape: Shape, result: Shape) -> list["View"]:
        """The last two axes of a value of this shape, for each index of the other axes of a broadcast `result`."""
        rows = prod(shape[-2:-1])
        numbers = np.broadcast_to(np.arange(prod(shape[:-2])).reshape(shape[:-2]), result[:-2])
        return [self.part(-2, number * rows, rows) for number in numbers.ravel().tolist()]

    def flat(self) -> "View":
        return View.whole(self.base, self.offset, (self.rows * self.columns,))

    def words(self, sizes: list[int]) -> list[int]:
        token_stride = sizes[self.base - FIRST_TENSOR] if self.base >= FIRST_TENSOR else 0
        return [self.base, self.offset, self.stride * (self.rows > 1), int(self.columns > 1), token_stride]


NUMBER = View(IN_ARGUMENTS, 0, 1, 1, 1)


def _shape(node: fx.Node) -> Shape:
    return node.meta["type"].shape


def assemble(body: fx.Graph) -> list[int]:
    return _Assembler(body).words()


class _Assembler:
    def __init__(self, body: fx.Graph) -> None:
        operands: list[fx.Node] = body.find_nodes(op="placeholder")
        self.tensors = [*operands, *body.output_node().args[0]]  # type: ignore[misc]
        self.homes = {
            node: View.whole(base, 0, node.meta["type"].shape) for base, node in enumerate(self.tensors, FIRST_TENSOR)
        }
        self.sizes = [node.meta["type"].size if node.meta["type"].lead else 0 for node in self.tensors]
        self.views = {node: self.homes[node] for node in operands}
        self.code: list[int] = []
        self.scratch = 0
        for node in body.nodes:
            if node.op == "call_function":
                self.views[node] = self._translate(node)

    def words(self) -> list[int]:
        return [len(self.code) // WIDTH, len(self.sizes), self.scratch, *self.sizes, *self.code]

    def _translate(self, node: Any) -> View:
        given: Any = fx.map_arg(node.kwargs, self.views.__getitem__)  # type: ignore[arg-type]
        x, name = given.get("x", given.get("scores")), node.target.name
        if name in ("reshape", "narrow"):
            return self._view(node, x, given)
        out = self.homes.get(node) or self._reusable(node) or self._temporary(node.meta["type"].shape)
        match name:
            case "unary":
                self._elementwise(given["fn"], out, x)
            case "binary" if isinstance(given["y"], View):
                self._broadcast(node, out, x, given["y"])
            case "binary":
                self._elementwise(given["fn"], out, x, NUMBER, float_bits(given["y"]))
            case "concat":
                start, axis = 0, given["axis"]
                for part, view in zip(node.kwargs["parts"], given["parts"], strict=True):
                    size = _shape(part)[axis]
                    self._copy(out.parts(_shape(node), axis, start, size), view.parts(_shape(part), axis, 0, size))
                    start += size
            case "total" | "softmax" | "rms" | "sinkhorn":
                self._emit(name, x, out, x, NUMBER, float_bits(given.get("eps", 0.0)), given.get("rounds", 0))
            case "mix":
                self._emit(name, out, out, given["rows"], given["weights"], given["rows"].rows)
            case "rotate":
                self._elementwise("copy", out, x)
                phases = given["phases"]
                layout = given["start"], given["stride"], given["gap"], phases.columns, int(given["inverse"])
                self._emit(name, x, out, x, phases, *layout)
            case "choose":
                among = given["among"]
                run, listed = x.columns // given["groups"], among.columns if among else 0
                self._emit(name, x, out, x, among or NUMBER, given["top"], run, listed)
            case "take":
                self._emit(name, out, out, x, given["ids"], x.columns)
            case _:
                raise NotImplementedError(name)
        return out

    def _broadcast(self, node: Any, out: View, x: View, y: View) -> None:
        """One instruction repeats a single row or column. Other repeats take one for each matrix."""
        if all(view.rows in (1, out.rows) for view in (x, y)):
            self._elementwise(node.kwargs["fn"], out, x, y)
            return
        pairs = zip((out, x, y), (node, node.kwargs["x"], node.kwargs["y"]), strict=True)
        for views in zip(*(view.matrices(_shape(value), _shape(node)) for view, value in pairs), strict=True):
            self._elementwise(node.kwargs["fn"], *views)

    def _copy(self, targets: list[View], sources: list[View]) -> None:
        for target, source in zip(targets, sources, strict=True):
            self._elementwise("copy", target, source)

    def _view(self, node: Any, x: View, given: dict[str, Any]) -> View:
        if node.target is ops.narrow:
            axis, size = given["axis"], given["size"]
            view, *others = parts = x.parts(_shape(node.kwargs["x"]), axis, given["start"], size)
            if others:
                view = self._temporary(_shape(node))
                self._copy(view.parts(_shape(node), axis, 0, size), parts)
        else:
            if not x.contiguous:
                x = self._elementwise("copy", self._temporary((x.rows, x.columns)), x)
            view = View.whole(x.base, x.offset, given["shape"])
        return self._elementwise("copy", self.homes[node], view) if node in self.homes else view

    def _reusable(self, node: Any) -> View | None:
        """The memory of an operand that nothing else reads, where writing over it is safe."""
        x = node.kwargs.get("x")
        if node.target not in (ops.unary, ops.binary, ops.rms) or x.target in (ops.reshape, ops.narrow):
            return None
        alone = len(x.users) == 1 and x not in self.homes and x.meta["type"].shape == node.meta["type"].shape
        return self.views[x] if alone else None

    def _temporary(self, shape: Shape) -> View:
        view = View.whole(IN_SCRATCH, self.scratch, shape)
        self.scratch += prod(shape) + -prod(shape) % LANES
        return view

    def _elementwise(self, opcode: str, out: View, x: View, y: View = NUMBER, *arguments: int) -> View:
        views = out, x, y
        if all(v is NUMBER or (v.contiguous and (v.rows, v.columns) == (out.rows, out.columns)) for v in views):
            views = out.flat(), x.flat(), y.flat()
        self._emit(opcode, views[0], *views, *arguments)
        return out

    def _emit(self, opcode: str, extent: View, out: View, x: View, y: View, *arguments: int) -> None:
        views = (word for view in (out, x, y) for word in view.words(self.sizes))
        words = [OPCODES.index(opcode), extent.rows, extent.columns, *views, *arguments]
        self.code += words + [0] * (WIDTH - len(words))
