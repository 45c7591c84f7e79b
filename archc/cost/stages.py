"""Cutting a stack into pipeline stages by the bytes of their weights and state."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from archc.blocks.model import Model
from archc.cost.ledger import Cost, Ledger
from archc.cost.ranks import UNSPLIT, RankShare
from archc.cost.units import in_bytes
from archc.errors import ArchcError
from archc.options import Options


class Stage(NamedTuple):
    layers: range
    cost: Cost


def balanced_cuts(model: Model, options: Options, stages: int, *, mapped: bool = False) -> list[int]:
    """The first layer of each stage after the first, such that the largest stage is as small as it can be.

    A `mapped` embedding does not count: only the rows that are looked up take memory, or time.
    """
    if not 1 <= stages <= len(model.layers):
        raise ArchcError(f"cannot cut {len(model.layers)} layers into {stages} stages")
    return partition(_sizes(partial(Ledger, model, options), 1, mapped=mapped), stages)


def fit(
    model: Model,
    options: Options,
    memory: int,
    batch: int = 1,
    state_dtype: str = "float32",
    share: RankShare = UNSPLIT,
) -> list[Stage]:
    """The fewest balanced stages that each hold their weights and `batch` sequences' state in `memory` bytes a rank."""
    depth = len(model.layers)
    ledger = partial(Ledger, model, options, state_dtype, share=share)
    whole = ledger().total()
    if whole.memory_bytes(batch) <= memory:
        return [Stage(range(depth), whole)]
    # A cut can add bytes: keys and values that layers on both sides of it share are cached on both.
    alone = [cost.memory_bytes(batch) for cost in ledger(range(1, depth)).by_layer()]
    if (largest := max(alone)) > memory:
        raise ArchcError(
            f"no number of stages fits {model.label} in {in_bytes(memory)}: layer {alone.index(largest)} alone takes "
            f"{in_bytes(largest)}; try --quantize, or a smaller --context or --batch"
        )
    for sizes in (_sizes(ledger, batch), alone):
        cuts = partition(sizes, len(_starts(list(accumulate(sizes, initial=0)), memory)))
        layers = ledger(cuts).by_layer()
        plan = [Stage(range(start, end), Cost.sum(layers[start:end])) for start, end in pairwise([0, *cuts, depth])]
        if all(stage.cost.memory_bytes(batch) <= memory for stage in plan):
            break
    return plan


def partition(sizes: list[int], parts: int) -> list[int]:
    """Where each part after the first begins. The largest part is least; within that, the parts are even."""
    ends = list(accumulate(sizes, initial=0))
    low, high = max(sizes), ends[-1]
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(_starts(ends, middle)) <= parts else (middle + 1, high)
    earliest = _starts(ends, low)
    cuts = [0]
    for left in range(parts - 1, 0, -1):  # parts still to come after this cut
        start = cuts[-1]
        first = max(start + 1, earliest[min(left, len(earliest)) - 1])
        last = min(bisect_right(ends, ends[start] + low) - 1, len(sizes) - left)
        even = ends[start] + (ends[-1] - ends[start]) / (left + 1)
        cuts.append(min((abs(ends[cut] - even), cut) for cut in range(first, last + 1))[1])
    return cuts[1:]


def _starts(ends: list[int], capacity: int) -> list[int]:
    """Where the parts begin, from last to first, if each is filled backwards as far as `capacity` allows."""
    starts = [len(ends) - 1]
    while starts[-1]:
        starts.append(bisect_left(ends, ends[starts[-1]] - capacity))
    return starts[1:]


def _sizes(ledger: Callable[..., Ledger], batch: int, *, mapped: bool = False) -> list[int]:
    # A cut at 0 separates nothing but the two uses of a tied table.
    counted = ledger(cuts=[0])
    first, *rest = (cost.memory_bytes(batch) for cost in counted.by_layer())
    return [first - counted.embedding_bytes * mapped, *rest]
