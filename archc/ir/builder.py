"""What blocks lower themselves to: a record of nodes, weights, state and work."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, TypeVar

from archc.ir import ops
from archc.ir.faults import UsageError, blaming
from archc.ir.op import Op
from archc.ir.signature import CALL_INPUTS
from archc.ir.types import ROWS, Role, Shape, State, Type, Weight
from archc.ir.value import Value
from archc.options import Options

T = TypeVar("T")


@dataclass(frozen=True)
class Place:
    """Where in the model a node came from."""

    layer: int | None = None
    kind: str = ""  # the block's name in the source
    origin: str = ""  # its file and line
    block: str = "embedding"  # its scope, such as "layers.3.mixer"
    wide: bool = False  # the block's products are float32, whatever the build's dtype

    def within(self, options: Options) -> Options:
        """The options that kernels here are made with."""
        return replace(options, dtype="float32", activations=options.wide_activations) if self.wide else options


class Recorder:
    """Receives nodes. This one only infers their types, which is all that costing needs; a subclass keeps them."""

    place = Place()

    def input(self, name: str, type: Type) -> Value:
        return Value(self, None, type)

    def static(self, content: Weight | tuple[float, ...], type: Type) -> Value:
        return Value(self, None, type)

    def call(self, op: Op, arguments: dict[str, Any], result: Type | tuple[Type, ...]) -> Any:
        if isinstance(result, Type):
            return Value(self, None, result)
        return tuple(Value(self, None, type) for type in result)

    def trace(self, function: Callable[..., Value], *types: Type) -> Any:
        """The graph of `function` on operands of these types, to be an operator's argument."""


class Builder:
    """One model being lowered. Names are relative to the current scope."""

    def __init__(
        self, recorder: Recorder, options: Options, *, vocab: int, depth: int, eps: float, norm_offset: bool
    ) -> None:
        self.recorder = recorder
        self.options = options
        self.vocab, self.depth, self.eps, self.norm_offset = vocab, depth, eps, norm_offset
        self.ids, self.lengths, self.past, self.wanted = map(recorder.input, CALL_INPUTS, CALL_INPUTS.values())
        self.stage = 0  # the pipeline stage being lowered; state never crosses from one to the next
        self.shared: dict[Hashable, Any] = {}  # what one block leaves for later ones
        self.weights: dict[Weight, Place] = {}
        self.states: dict[State, Place] = {}
        self.work: list[tuple[Place, int]] = []
        self.updates: dict[str, Value] = {}
        self.taps: dict[str, Value] = {}
        self.outputs: dict[str, Value] = {}  # besides the logits
        self.owner = ""  # begins each weight's name, so that a prediction head's differ from its model's
        self._prefix = ""
        self._named: dict[Hashable, Weight | State] = {}

    @contextmanager
    def scope(self, name: str, place: Place | None = None) -> Iterator[None]:
        """A `place` begins a block, whose faults are reported as its own."""
        outer = self._prefix, self.recorder.place
        if place:
            self.recorder.place = replace(place, block=self._prefix + name)
        self._prefix += f"{name}."
        with blaming(place.kind, place.origin) if place else nullcontext():
            yield
        self._prefix, self.recorder.place = outer

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """One value for every block that asks with this key."""
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]

    def weight(self, name: str, *shape: int, role: Role = "exact", **details: Any) -> Value:
        """Declare a weight. `details` are the other fields of `Weight`."""
        weight = Weight(self.owner + self._prefix + name, _sizes(name, shape), role, **details)
        if self._named.setdefault(weight.name, weight) != weight:
            raise UsageError(f"there is already another weight named `{weight.name}`")
        self.weights[weight] = self.recorder.place
        type = Type(shape, (), "int32" if role == "ids" else "float32")
        return replace(self.recorder.static(weight, type), role=role)

    def matrix(self, name: str, *shape: int, role: Role = "matrix", **details: Any) -> Value:
        """A weight [..., outputs, inputs] whose seeded values keep activations at unit scale."""
        return self.weight(name, *shape, role=role, spread=shape[-1] ** -0.5, **details)

    def constant(self, values: list[float], *shape: int) -> Value:
        if len(values) != prod(_sizes("a constant", shape)):
            raise UsageError(f"{len(values)} numbers do not make a constant of shape {list(shape)}")
        return self.recorder.static(tuple(values), Type(shape, ()))

    def norm(self, name: str, x: Value, *, eps: float | None = None, offset: bool | None = None) -> Value:
        """Weighted RMS norm over the last axis, with the model's epsilon and 1 + w convention unless given."""
        return ops.rms(x, self.eps if eps is None else eps) * self.gain(name, x.shape[-1], offset=offset)

    def gain(self, name: str, size: int, *, offset: bool | None = None) -> Value:
        shift = float(self.norm_offset if offset is None else offset)
        return self.weight(name, size, mean=1.0 - shift) + shift

    def state(
        self, name: str, *shape: int, kind: Literal["cache", "ring", "recurrent"], dtype: str = "float32"
    ) -> tuple[str, Value]:
        """Declare state. Returns its key in `updates`, and its value before this call."""
        state = State(self._prefix + name, _sizes(name, shape), kind, dtype)
        if self._named.setdefault(("state", state.name), state) is not state:
            raise UsageError(f"there is already a state named `{state.name}`")
        if kind not in ("cache", "ring", "recurrent") or (kind == "recurrent" and dtype != "float32"):
            raise UsageError("state is a cache, a ring, or recurrent and float32")
        if not 0 < len(shape) <= 4 or (kind != "recurrent" and len(shape) != 3):
            raise UsageError("a cache or a ring is [heads, capacity, width], and recurrent state has one to four axes")
        self.states[state] = self.recorder.place
        return state.name, replace(self.recorder.input(state.name, Type(shape, ROWS, dtype)), role=kind)

    def tap(self, name: str, value: Value) -> Value:
        """Let a verifier see this value. Integer taps are choices, which eager can replay."""
        self.taps[self._prefix + name] = value
        return value

    def charge(self, flops: int) -> None:
        """Count arithmetic besides the weights' that decoding one token costs at a full context."""
        self.work.append((self.recorder.place, flops))

    @property
    def layer(self) -> int:
        assert self.recorder.place.layer is not None
        return self.recorder.place.layer


def _sizes(name: str, shape: Shape) -> Shape:
    if not all(isinstance(size, int) and size > 0 for size in shape):
        raise UsageError(f"the sizes of `{name}` must be positive whole numbers, and not {list(shape)}")
    return shape
