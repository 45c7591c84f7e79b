"""What a plugin's CPU form returns: which kernel runs a node, on what."""

import struct
from dataclasses import dataclass, field
from typing import Any

from archc.codegen.cpu.processors import Processor
from archc.ir.value import Value
from archc.options import QUANTIZATIONS, Options


@dataclass(frozen=True)
class Machine:
    """The first argument of every CPU form."""

    processor: Processor
    options: Options
    wanted: Value | None = None  # the only tokens at which the node's result is read, if it is not read at all of them

    def operand(self, *weights: Value) -> "Absent":
        """A null pointer that tells a kernel the type of its products' operands. Exact weights keep float32."""
        storages = {weight.node.meta["storage"] for weight in weights}
        if self.options.activations and storages and storages <= set(QUANTIZATIONS):
            return Absent(self.options.activations)
        return Absent("float32" if "float32" in storages else self.processor.operand(self.options.dtype))


@dataclass(frozen=True)
class Absent:
    """A null pointer."""

    element: str = "float32"


@dataclass(frozen=True)
class Packed:
    """A weight matrix, in panels that suit the type of the other operand."""

    weight: Value
    operand: str


@dataclass(frozen=True)
class Result:
    """One of the node's results. If it `updates` state, it holds that state when the kernel starts."""

    index: int = 0
    updates: Value | None = None


@dataclass(frozen=True)
class Scratch:
    """Room for `size` float32 for each token of `like`. Unlike memory that a kernel allocates, it outlasts the call."""

    like: Value
    size: int


@dataclass(frozen=True)
class Words:
    """Constant int64 data."""

    values: list[int]


Field = Value | Absent | Packed | Result | Scratch | Words | int | float


@dataclass(frozen=True)
class Launch:
    kernel: Any  # a routine of one call
    fields: dict[str, Field]  # the call's attributes
    unnamed: list[Value] = field(default_factory=list)  # the first of the call's `tensors`


def float_bits(x: float) -> int:
    return struct.unpack("<I", struct.pack("<f", x))[0]
