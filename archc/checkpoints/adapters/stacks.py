"""Adapters of stacked experts (`target_parameters`), whose tensors name neither their parameter nor its orientation."""

from dataclasses import replace

from archc.checkpoints.adapters.tensors import Adapter, Delta
from archc.checkpoints.families.family import Family
from archc.ir.types import Shape

SWAPS_MARKED, SWAPS_UNMARKED = (0, 19, 0), (0, 19, 1)  # the first version of PEFT that does each; see `_is_turned`


def stacked_deltas(adapter: Adapter, owner: str, down: Shape, family: Family) -> dict[str, Delta]:
    """The deltas [experts, outputs, inputs] of the gated experts `owner`, whose down matrices have this shape.

    The sizes tell the two parameters apart. Versions of PEFT differ in which side of them is the input, and the sizes
    tell that too, from whichever parameter is not square. A square one alone is read as the PEFT that wrote it does.
    """
    count, width, hidden = down
    sides = {"gate_up_proj": (2 * hidden, width), "down_proj": (width, hidden)}
    deltas = {}
    for module, a, b in adapter.stacks.pop(owner):
        name = next((name for name, sizes in sides.items() if sorted(sizes) == sorted((b.shape[0], a.shape[1]))), None)
        if name is None or name in deltas:
            adapter.problems.append(f"`{a.name}` and `{b.name}` fit neither stack of experts")
        else:
            deltas[name] = adapter.delta(f"{module}.{name}", a, b, (count,))
    turned = {delta.shape[1:] != sides[name] for name, delta in deltas.items() if len(set(sides[name])) == 2}
    if len(turned) > 1:
        adapter.problems.append(f"the factors of `{owner}` disagree on which of their sides is the input")
    transposed = any(turned) if turned else _is_turned(adapter, family)
    return {f"{owner}.{name}": replace(delta, transposed=transposed) for name, delta in deltas.items()}


def _is_turned(adapter: Adapter, family: Family) -> bool:
    """Whether A is on the side of the outputs.

    PEFT puts A on a stack's second axis, or swaps the two. A model may mark its stacks as [experts, inputs, outputs],
    which gpt-oss does, and Llama 4 does not although they are so too.
    """
    marked, version = "gpt_oss" in family.model_types, adapter.config.version
    inputs_first = marked or any(model_type.startswith("llama4") for model_type in family.model_types)
    swapped = not marked if version >= SWAPS_UNMARKED else marked and version >= SWAPS_MARKED
    return swapped == inputs_first
