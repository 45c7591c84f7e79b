"""The inputs, outputs and state of a graph, as its host sees them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from archc.ir.types import ROWS, TOKENS, WANTED, State, Type

IDS, LENGTHS, PAST, LOGITS = "input_ids", "lengths", "past", "logits"
# With a prediction head, a model gives HIDDEN for each wanted token. The head takes it as PREVIOUS, and gives its own.
HIDDEN, PREVIOUS = "hidden", "previous_hidden"
NEXT = ".next"  # state NAME comes in as NAME and goes out as NAME.next
SLOTS = "slots"  # the backends' own input: the row of the state for each row of the batch
# An optional input, int32 [1]: the fewest tokens from a row's last in this call to its next observed one. A target that
# takes it leaves out the nodes whose reach is no longer than that; `passes/reach.py` explains those terms.
AHEAD = "ahead"
CARRY = "carry."  # begins the name of a value that one pipeline stage makes and later ones read
EXCHANGE = "exchange"  # an input of a rank's ONNX graph: the address of the host's function that runs a collective
COLLECTIVES = ("all_reduce", "all_gather")  # that function is told which by its index here
TAP = "tap."  # a graph result of this prefix is a named tensor that is an output only when asked for

# The inputs that describe a call. The runtime works them out from the new tokens and the state.
CALL_INPUTS = {
    IDS: Type((), TOKENS, "int32"),
    LENGTHS: Type((), ROWS, "int32"),
    PAST: Type((), ROWS, "int32"),
    "wanted": Type((), WANTED, "int32"),
}
SLOTS_INPUT = {SLOTS: Type((), ROWS, "int32")}


@dataclass(frozen=True, kw_only=True)
class SplitState(State):
    """A whole state of which each tensor-parallel rank holds a part. Ranks may have some of it in common."""

    axis: int  # of `shape`; never that of a cache's or a ring's entries
    runs: tuple[
        tuple[tuple[int, int], ...], ...
    ]  # for each rank, the start and stop of each run of indices that it has


@dataclass(frozen=True)
class Signature:
    """What a graph takes and gives.

    Besides `CALL_INPUTS`, a model may take values for each new token, such as another model's hidden states. Each of
    its outputs has a value for every token or for the wanted ones, as its type's `lead` says.
    """

    inputs: dict[str, Type]
    outputs: dict[str, Type]
    state: dict[str, State]
    taps: dict[str, Type]  # by tensor name, in order of execution. Meaningful only when every token is wanted.

    @property
    def vocab(self) -> int:
        return self.outputs[LOGITS].size

    @cached_property
    def given(self) -> dict[str, Type]:
        """The inputs that only the caller can supply."""
        return {name: type for name, type in self.inputs.items() if name not in CALL_INPUTS | SLOTS_INPUT}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Signature":
        """The inverse of `dataclasses.asdict`."""

        def section(name: str, kind: type) -> dict[str, Any]:
            return {
                key: (SplitState if "runs" in item else kind)(**{field: _tuples(x) for field, x in item.items()})
                for key, item in data[name].items()
            }

        return cls(section("inputs", Type), section("outputs", Type), section("state", State), section("taps", Type))


def _tuples(x: Any) -> Any:
    return tuple(map(_tuples, x)) if isinstance(x, list) else x
