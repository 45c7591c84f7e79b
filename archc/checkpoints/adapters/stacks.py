"""Adapters of stacked experts (`target_parameters`), whose tensors name neither their parameter nor its orientation."""

from dataclasses import replace

from archc.checkpoints.adapters.tensors import Adapter, Delta
from archc.ir.types import Shape


def stacked_deltas(adapter: Adapter, owner: str, down: Shape) -> dict[str, Delta]:
    """The deltas [experts, outputs, inputs] of the gated experts `owner`, whose down matrices have this shape.

    The sizes tell the two parameters apart. Versions of PEFT differ in which side of them is the input, and the sizes
    tell that too, from whichever parameter is not square.
    """
    count, width, hidden = down
    sides = {"gate_up_proj": (2 * hidden, width), "down_proj": (width, hidden)}
    deltas = {}
    for module, a, b in adapter.stacks.pop(owner):
        name = next((name for name, it in sides.items() if sorted(it) == sorted((b.shape[0], a.shape[1]))), None)
        if name is None or name in deltas:
            adapter.problems.append(f"`{a.name}` and `{b.name}` fit neither stack of experts")
        else:
            deltas[name] = adapter.delta(f"{module}.{name}", a, b, (count,))
    turned = {it.shape[1:] != sides[name] for name, it in deltas.items() if len(set(sides[name])) == 2}
    if len(turned) != 1:
        adapter.problems.append(f"the factors of `{owner}` do not show which of their sides is the input")
    return {f"{owner}.{name}": replace(it, transposed=any(turned)) for name, it in deltas.items()}
