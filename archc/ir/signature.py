"""The inputs, outputs and state of a graph, as its host sees them."""

from dataclasses import dataclass
from typing import Any

from archc.ir.types import State, Type

NEXT = ".next"  # state NAME comes in as NAME and goes out as NAME.next
SLOTS = "slots"  # the backends' own input: the row of the state for each row of the batch
CARRY = "carry."  # begins the name of a value that one pipeline stage makes and later ones read
TAP = "tap."  # a graph result of this prefix is a named tensor that is an output only when asked for


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Type]
    outputs: dict[str, Type]
    state: dict[str, State]
    taps: dict[str, Type]  # by tensor name, in order of execution. Meaningful only when every token is wanted.

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Signature":
        """The inverse of `dataclasses.asdict`."""

        def section(name: str, kind: type) -> dict[str, Any]:
            return {
                key: kind(**{field: tuple(x) if isinstance(x, list) else x for field, x in item.items()})
                for key, item in data[name].items()
            }

        return cls(section("inputs", Type), section("outputs", Type), section("state", State), section("taps", Type))
