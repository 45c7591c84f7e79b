"""What a plugin's `gpu` form is given: buffers in place of its operands, and a planner to record launches with."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from math import prod
from typing import Any

import triton.language as tl

from archc.codegen.gpu.launch_plan import Launch, Schedule
from archc.codegen.gpu.sizes import Size, formula
from archc.ir.types import Shape
from archc.options import BITS, Options

# Anything else is bytes, float8 included: Triton has no such type before SM 89.
ELEMENTS = {"float32": tl.float32, "bfloat16": tl.bfloat16, "float16": tl.float16, "int32": tl.int32}
PROCESSORS = 132  # grids are sized to fill this many; the count affects only speed
BUSY = PROCESSORS * 3 // 4  # programs that give most of them work


def element(dtype: str) -> tl.dtype:
    return ELEMENTS.get(dtype, tl.uint8)


@dataclass(frozen=True)
class Buffer:
    index: int  # among the plan's inputs, outputs and scratch buffers
    dtype: str
    shape: Shape = ()  # the static axes
    lead: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True)
class Kernel:
    """A Triton function with all that compiling it needs."""

    function: Any
    pointers: tuple[tuple[str, tl.dtype], ...]
    integers: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int
    state_rows: str | None = None  # the pointer to `slots`, which comes in a tuple with its length and the state's rows

    def arguments(self, pointer: Callable[[tl.dtype], Any], integer: Callable[[], Any]) -> dict[str, Any]:
        """The arguments that are not constants. Each parameter is asked for in the order that the driver takes them."""
        pointers = {
            name: (pointer(dtype), integer(), integer()) if name == self.state_rows else pointer(dtype)
            for name, dtype in self.pointers
        }
        return pointers | {name: integer() for name in self.integers}


class Planner:
    def __init__(self, options: Options, shared: int, outputs: list[Buffer], state_rows: Buffer | None = None) -> None:
        self.dtype = options.dtype  # of the operands of products
        # An engine reserves its largest scratch for good, so only the `torch` target unpacks matrices into it.
        self.unpacks = options.target == "torch"
        self.shared = shared  # bytes of shared memory that tiles should fit in
        self.outputs = outputs
        self.state_rows = state_rows  # the `slots` input, for `cache.gpu.state_row`; None if the plan has none
        self.turns: Size | int = 1
        self._when: Size | int = 1
        self._first_scratch = outputs[-1].index + 1
        self._launches: list[Launch[Kernel]] = []
        self._scratch: list[Size | int] = []

    @property
    def itemsize(self) -> int:
        return BITS[self.dtype] // 8

    def part(self, when: Size, *outputs: Buffer) -> "Planner":
        """A view of this plan whose launches happen only `when`, for another operator to write these outputs with."""
        part = copy(self)
        part._when, part.outputs = when & self._when, list(outputs)
        return part

    def scratch(self, dtype: str, count: Size | int, *shape: int) -> Buffer:
        """Room for `count` values of this shape."""
        self._scratch.append(count * (prod(shape) * BITS[dtype] // 8))
        return Buffer(self._first_scratch + len(self._scratch) - 1, dtype, shape)

    def launch(
        self,
        function: Any,
        grid: tuple[Size | int, ...],
        *arguments: Any,
        when: Size | int = 1,
        warps: int = 4,
        stages: int = 1,
    ) -> None:
        """Buffers are passed as pointers, then sizes as integers. Every other argument is a compile-time constant."""
        named = dict(zip(function.arg_names, arguments, strict=True))
        buffers = {name: value for name, value in named.items() if isinstance(value, Buffer)}
        sizes = {name: value for name, value in named.items() if isinstance(value, Size)}
        assert [name for name in named if name in buffers or name in sizes] == [*buffers, *sizes]
        constants = tuple((name, value) for name, value in named.items() if name not in buffers and name not in sizes)
        pointers = tuple((name, element(buffer.dtype)) for name, buffer in buffers.items())
        state_rows = next((name for name, buffer in buffers.items() if buffer == self.state_rows), None)
        self._launches.append(
            Launch(
                Kernel(function, pointers, tuple(sizes), constants, warps, stages, state_rows),
                formula(when if self._when == 1 else Size(formula(when)) & self._when),
                [formula(size) for size in (*grid, 1, 1)[:3]],
                [buffer.index for buffer in buffers.values()],
                [size.formula for size in sizes.values()],
            )
        )

    def schedule(self) -> Schedule[Kernel]:
        return Schedule(self._launches, [formula(size) for size in self._scratch], formula(self.turns))
