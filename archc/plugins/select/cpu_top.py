"""An exact top-k of one list of scores on the CPU, by a search for a threshold."""

from archc.codegen.cpu import vectors as v
from archc.codegen.cpu.dialect import Ptr, inlined, routine
from archc.codegen.cpu.memory import load, store
from archc.codegen.cpu.processors import LANES


@inlined
def _float_of_rank(rank: int) -> float:
    """The float32 values in order: rank 0 is zero, and negative ranks are below it."""
    return v.float_of_bits(rank if rank >= 0 else 2**31 - rank)


@routine
def _count(scores: Ptr, n: int, bound: float) -> int:
    total = 0
    for i in range(0, n, LANES):
        total += v.count_bits(v.at_least(load(scores + i), bound))
    return total


@routine
def keep_best(out: Ptr, scores: Ptr, runs: int, top: int) -> None:
    """Write the indices of the best scores, in rising order. There must be room for a vector after the scores."""
    store(scores + runs, v.full(-v.INFINITY))

    # At least `top` scores reach the rank `low`, and `above`, fewer than `top`, reach `high`.
    low, high, above = -0x7F7FFFFF, 0x7F800001, 0
    while high - low > 1:
        middle = (low + high) // 2
        count = _count(scores, runs, _float_of_rank(middle))
        if count < top:
            high, above = middle, count
        else:
            low = middle
            if count == top:
                break
    kept, ties, least, clear = 0, top - above, _float_of_rank(low), _float_of_rank(high)
    for i in range(0, runs, LANES):
        bits = v.at_least(load(scores + i), least)
        while bits:
            run, bits = i + v.lowest_bit(bits), bits & (bits - 1)
            tied = not scores[run] >= clear
            if ties or not tied:
                out[kept], kept, ties = run, kept + 1, ties - tied
