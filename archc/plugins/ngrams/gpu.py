"""The hashes on a GPU: one program takes a tile of a row's tokens."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.planner import Buffer, Planner
from archc.codegen.gpu.sizes import BATCH, TOKENS
from archc.plugins.cache.gpu import length_of, past_of, recent, state_row
from archc.plugins.ngrams import DIGIT_BITS, DIGITS

TILE = 128


def hash_ngrams(
    plan: Planner,
    new: Buffer,
    ring: Buffer,
    multipliers: Buffer,
    past: Buffer,
    lengths: Buffer,
    *,
    stop: int,
    sizes: tuple[int, ...],
    pad: Buffer | None = None,
) -> None:
    fixed = ring.shape[1], multipliers.shape[0], DIGITS, DIGIT_BITS, stop, sizes, len(sizes), TILE
    operands = new, ring, multipliers, pad, past, lengths, plan.state_rows
    plan.launch(_hash, (TOKENS.blocks(TILE), BATCH), *plan.outputs, *operands, TOKENS, *fixed)


@triton.jit
def _hash(
    out: tensor,
    new: tensor,
    ring: tensor,
    multipliers: tensor,
    pad: tensor,
    past: tensor,
    lengths: tensor,
    state_rows: tensor,
    tokens: tensor,
    capacity: constexpr,
    order: constexpr,
    digits: constexpr,
    digit_bits: constexpr,
    stop: constexpr,
    sizes: constexpr,
    heads: constexpr,
    tile: constexpr,
) -> None:
    row, token = tl.program_id(1).to(tl.int64), tl.program_id(0) * tile + tl.arange(0, tile)
    start, live, digit = past_of(past, row), token < length_of(lengths, row, tokens), tl.arange(0, digits).to(tl.int64)
    ring += state_row(state_rows, row) * capacity
    out += (row * tokens + token) * heads
    hashed, stopped, first = tl.zeros([tile], tl.int64), token < 0, 0
    missing = stop if pad is None else tl.load(pad).to(tl.int64)
    for back in tl.static_range(order):
        position = start + token - back
        ids = recent(ring, new + row * tokens, start, position, live, capacity, 1).to(tl.int64)
        if back:
            stopped |= (ids == stop) | (position < 0)
        factor = tl.sum(tl.load(multipliers + back * digits + digit).to(tl.int64) << digit * digit_bits)
        hashed ^= tl.where(stopped, missing, ids) * factor
        if back:
            for head in tl.static_range((back - 1) * heads // (order - 1), back * heads // (order - 1)):
                remainder = hashed % sizes[head]  # which has the hash's sign
                found = first + tl.where(remainder < 0, remainder + sizes[head], remainder)
                tl.store(out + head, tl.where(live, found, 0), token < tokens)
                first += sizes[head]
