"""A selection that is confined to listed runs, on a GPU. Their visible entries get consecutive *places*, in order.

A token's record in `candidates` is its number of places, and then the first entry of each run.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.plugins.cache.gpu import length_of, past_of


@triton.jit
def order_candidates(
    candidates: tensor,
    among: tensor,
    past: tensor,
    lengths: tensor,
    tokens: tensor,
    first: tensor,
    count: tensor,
    p: constexpr,
    slots: constexpr,
) -> None:
    row, token, slot = tl.program_id(1).to(tl.int64), first + tl.program_id(0), tl.arange(0, slots)
    visible = tl.minimum((past_of(past, row) + token + 1) // p.rate, p.capacity)
    visible = tl.where(token < length_of(lengths, row, tokens), visible, 0)
    runs = tl.load(among + (row * tokens + token) * p.candidates + slot, slot < p.candidates, -1)
    starts = tl.sort(tl.where(runs < 0, p.capacity, runs * p.among_block))
    candidates += (row * count + tl.program_id(0)) * (1 + p.candidates)
    tl.store(candidates, tl.sum(tl.minimum(tl.maximum(visible - starts, 0), p.among_block)))
    tl.store(candidates + 1 + slot, starts, slot < p.candidates)


@triton.jit
def entry_at(candidates: tensor, place: tensor, live: tensor, p: constexpr) -> tensor:
    return tl.load(candidates + 1 + place // p.among_block, live, 0) + place % p.among_block
