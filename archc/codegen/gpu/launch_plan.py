"""A launch plan: everything that one node does on a GPU, as plain data.

A plan's inputs are the node's tensor arguments in the order of its operator's signature, absent ones left out.
Every tensor is contiguous and aligned to 16 bytes. Grids, integer arguments and scratch sizes are formulas in
`batch` and `tokens`, so nothing is read back from the device and a launch can be captured in a CUDA graph.
"""

import json
import operator
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import Any, Generic, TypeVar

from archc.errors import ArchcError
from archc.ir.types import Shape

K = TypeVar("K")

# A number, a variable's name, or [operation, formula, formula].
Formula = int | str | list[Any]

Axis = tuple[str, int]  # a variable and a rate, for a length of ceil(variable / rate)

FORMAT = 2  # of plans, as bytes and in a plugin library
ALIGNMENT = 256  # of each scratch buffer in the workspace
OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "<=": operator.le,
    "min": min,
    "max": max,
}


def evaluate(formula: Formula, variables: Mapping[str, int]) -> int:
    if isinstance(formula, list):
        operation, left, right = formula
        return int(OPERATIONS[operation](evaluate(left, variables), evaluate(right, variables)))
    return variables[formula] if isinstance(formula, str) else formula


@dataclass(frozen=True)
class Port:
    """An input or output."""

    name: str
    dtype: str  # as in `archc.options.BITS`; a quantised weight is packed as `archc.weights.packing` says
    lead: tuple[Axis, ...] = ()
    shape: Shape = ()  # the static axes that follow
    row_bytes: int = 0  # of state, for each row of the batch
    alias: int | None = None  # of an output, the input that it updates in place


@dataclass(frozen=True)
class Cubin:
    entry: str
    image: bytes
    threads: int
    shared: int  # bytes of dynamic shared memory
    tensor_columns: int = 0  # of tensor memory, which the kernel allocates for itself


@dataclass(frozen=True)
class Launch(Generic[K]):
    """A kernel's parameters are its pointers and then its 32-bit integers."""

    kernel: K
    when: Formula  # the launch is skipped where this is 0: the choice between decode and prefill kernels
    grid: list[Formula]
    pointers: list[int]  # indices into the inputs, then the outputs, then the scratch buffers
    integers: list[Formula]


@dataclass(frozen=True)
class Schedule(Generic[K]):
    """The launches for one kind of GPU. They run in order, `turns` times, and may use the variable `turn`."""

    launches: list[Launch[K]]
    scratch: list[Formula]  # bytes; none shrinks as `batch` or `tokens` grows
    turns: Formula

    def offsets(self, variables: Mapping[str, int]) -> list[int]:
        """Where each scratch buffer starts in the workspace, and then the workspace's size."""
        sizes = (-(-evaluate(size, variables) // ALIGNMENT) * ALIGNMENT for size in self.scratch)
        return list(accumulate(sizes, initial=0))

    def calls(self, variables: Mapping[str, int]) -> Iterator[tuple[Launch[K], list[int], list[int]]]:
        """Each launch that happens at these sizes, with its grid and its integers."""
        for turn in range(evaluate(self.turns, variables)):
            known = {**variables, "turn": turn}
            for launch in self.launches:
                if evaluate(launch.when, known):
                    grid = [evaluate(size, known) for size in launch.grid]
                    yield launch, grid, [evaluate(integer, known) for integer in launch.integers]


@dataclass(frozen=True)
class Plan(Generic[K]):
    inputs: list[Port]
    outputs: list[Port]
    sized_by: int  # the input whose first two axes are `batch` and `tokens`
    schedules: dict[int, Schedule[K]]  # by compute capability, such as 90

    def workspace(self, batch: int, tokens: int) -> int:
        """Bytes of scratch memory that suffice on each of the plan's GPUs, at these sizes and all smaller ones."""
        return max(it.offsets({"batch": batch, "tokens": tokens})[-1] for it in self.schedules.values())

    def to_bytes(self) -> bytes:
        data = {"format": FORMAT} | asdict(self)
        return json.dumps(data, default=lambda image: b64encode(image).decode()).encode()

    @staticmethod
    def from_bytes(serialized: bytes) -> "Plan[Cubin]":
        """Format 1 has no "format", and its ports have no shapes."""

        def port(name: str, dtype: str, lead: Any = (), shape: Any = (), **rest: Any) -> Port:
            return Port(name, dtype, tuple(map(tuple, lead)), tuple(shape), **rest)

        def launch(data: dict[str, Any]) -> Launch[Cubin]:
            cubin = Cubin(**data["kernel"] | {"image": b64decode(data["kernel"]["image"])})
            return Launch(cubin, data["when"], data["grid"], data["pointers"], data["integers"])

        data = json.loads(serialized)
        if data.get("format", 1) > FORMAT:
            raise ArchcError(f"this launch plan has format {data['format']}; it needs a newer archc")
        schedules: dict[int, Schedule[Cubin]] = {
            int(sm): Schedule(**it | {"launches": list(map(launch, it["launches"]))})
            for sm, it in data["schedules"].items()
        }
        inputs, outputs = ([port(**it) for it in data[side]] for side in ("inputs", "outputs"))
        return Plan(inputs, outputs, data["sized_by"], schedules)
