"""A launch plan: everything that one node does on a GPU, as plain data.

A plan's inputs are the node's tensor arguments in the order of its operator's signature, absent ones left out.
Every tensor is contiguous and aligned to 16 bytes. Grids, integer arguments and scratch sizes are formulas in
`batch` and `tokens`, so nothing is read back from the device and a launch can be captured in a CUDA graph. `plugin.cpp`
evaluates them.

A plan may take `slots` as one more input, its last. Its state then has `rows` rows in place of `batch`, and row i of
the batch works on row slots[i]. Where `slots` is too short to say, it works on row i.
"""

import json
import re
from base64 import b64decode, b64encode
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

from archc.errors import ArchcError
from archc.ir.types import Shape

K = TypeVar("K")

# A number, a variable's name, or [operation, formula, formula].
Formula = int | str | list[Any]

Axis = tuple[str, int]  # a variable and a rate, for a length of ceil(variable / rate)

FORMAT = 2  # of plans, as bytes and in a plugin library


@dataclass(frozen=True)
class Port:
    """An input or output."""

    name: str
    dtype: str  # as in `archc.options.BITS`; a quantised weight is packed as `archc.weights.packing` says
    lead: tuple[Axis, ...] = ()
    shape: Shape = ()  # the static axes that follow
    row_bytes: int = 0  # of one row of state. An input has them only if `slots` chooses among its rows.
    alias: int | None = None  # of an output, the input that it updates in place


@dataclass(frozen=True)
class Cubin:
    entry: str
    image: bytes
    threads: int
    shared: int  # bytes of dynamic shared memory
    tensor_columns: int = 0  # of tensor memory, which the kernel allocates for itself

    @property
    def cuda(self) -> int:
        """The major version of CUDA that a driver needs to load it, as ptxas noted. CUDA 12's may leave no note."""
        found = re.search(rb"Cuda compilation tools, release (\d+)\.", self.image)
        return int(found[1]) if found else 12


@dataclass(frozen=True)
class Launch(Generic[K]):
    """A kernel's parameters are its pointers and then its 32-bit integers.

    The launcher puts two more integers right after a pointer to `slots`: its length, and the state's rows.
    """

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


@dataclass(frozen=True)
class Plan(Generic[K]):
    inputs: list[Port]
    outputs: list[Port]
    sized_by: int  # the input whose first two axes are `batch` and `tokens`
    schedules: dict[int, Schedule[K]]  # by compute capability, such as 90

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
            int(sm): Schedule(**schedule | {"launches": list(map(launch, schedule["launches"]))})
            for sm, schedule in data["schedules"].items()
        }
        inputs, outputs = ([port(**fields) for fields in data[side]] for side in ("inputs", "outputs"))
        return Plan(inputs, outputs, data["sized_by"], schedules)
