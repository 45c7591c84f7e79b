"""Cache writes on a GPU, and the reads of state that other kernels share."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.numerics import narrow, widen
from archc.codegen.gpu.planner import Buffer, Planner
from archc.codegen.gpu.sizes import BATCH, TOKENS, blocks

TILE = 2048  # elements that one program copies
MOST_PAST = constexpr(2**29)  # beyond any context, and far enough below 2**31 that positions do not overflow


def append(plan: Planner, cache: Buffer, new: Buffer, past: Buffer, lengths: Buffer, rate: int) -> None:
    _plan_write(plan, new, past, lengths, rate, ring=False)


def write_ring(plan: Planner, ring: Buffer, new: Buffer, past: Buffer, lengths: Buffer, after: Buffer) -> None:
    _plan_write(plan, new, past, lengths, 1, ring=True)


def read_rows(plan: Planner, like: Buffer, state: Buffer, past: Buffer, lengths: Buffer, rate: int) -> None:
    capacity, width = state.shape[1:] if rate else (1, 1)
    grid = blocks(state.size, TILE), BATCH
    plan.launch(
        _read_rows, grid, *plan.outputs, state, past, lengths, plan.state_rows, state.size, capacity, width, rate, TILE
    )


def write_rows(plan: Planner, new: Buffer, state: Buffer) -> None:
    plan.launch(_write_rows, (blocks(state.size, TILE), BATCH), *plan.outputs, new, plan.state_rows, state.size, TILE)


def _plan_write(plan: Planner, new: Buffer, past: Buffer, lengths: Buffer, rate: int, ring: bool) -> None:
    (cache,) = plan.outputs
    heads, capacity, width = cache.shape
    grid = (TOKENS.at_most(capacity) * new.size).blocks(TILE), BATCH
    plan.launch(
        _write, grid, cache, new, past, lengths, plan.state_rows, TOKENS, heads, capacity, width, rate, ring, TILE
    )


@triton.jit
def _write(
    cache: tensor,
    new: tensor,
    past: tensor,
    lengths: tensor,
    state_rows: tensor,
    tokens: tensor,
    heads: constexpr,
    capacity: constexpr,
    width: constexpr,
    rate: constexpr,
    ring: constexpr,
    tile: constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    start = past_of(past, row)
    first, count = start // rate, (start + length_of(lengths, row, tokens * rate)) // rate - start // rate
    at = tl.program_id(0) * tile + tl.arange(0, tile)
    entry, head, channel = at // (heads * width), at // width % heads, at % width
    if ring:
        entry += tl.maximum(count - capacity, 0)  # earlier tokens would be overwritten at once
        place = (first + entry) % capacity
    else:
        place = first + entry
    live = (entry < count) & (place < capacity)
    x = tl.load(new + ((row * tokens + entry) * heads + head) * width + channel, live)
    cache += ((state_row(state_rows, row) * heads + head) * capacity + place) * width + channel
    tl.store(cache, narrow(x, cache.dtype.element_ty), live)


@triton.jit
def _read_rows(
    out: tensor,
    state: tensor,
    past: tensor,
    lengths: tensor,
    state_rows: tensor,
    size: constexpr,
    capacity: constexpr,
    width: constexpr,
    rate: constexpr,
    tile: constexpr,
) -> None:
    row, at = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    live = at < size
    if rate:
        live &= at // width % capacity < (past_of(past, row) + length_of(lengths, row, MOST_PAST)) // rate
    x = tl.load(state + state_row(state_rows, row) * size + at, live, 0)
    tl.store(out + row * size + at, widen(x, tl.float32), at < size)


@triton.jit
def _write_rows(state: tensor, new: tensor, state_rows: tensor, size: constexpr, tile: constexpr) -> None:
    row, at = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    tl.store(state + state_row(state_rows, row) * size + at, tl.load(new + row * size + at, at < size), at < size)


@triton.jit
def past_of(past: tensor, row: tensor) -> tensor:
    """A row's `past`. Kernels stay in bounds on any input, since TensorRT's builder and `trtexec` feed them junk."""
    return tl.minimum(tl.maximum(tl.load(past + row), 0), MOST_PAST)


@triton.jit
def length_of(lengths: tensor, row: tensor, tokens: tensor) -> tensor:
    """A row's new tokens, from 0 to `tokens` whatever `lengths` holds."""
    return tl.minimum(tl.maximum(tl.load(lengths + row), 0), tokens)


@triton.jit
def state_row(state_rows: tensor, row: tensor) -> tensor:
    """The row of the state that belongs to a row of the batch. It is a row that exists, whatever `slots` holds.

    `state_rows` is the planner's, which a kernel gets as a tuple.
    """
    if state_rows is not None:
        slots, slot_count, rows = state_rows
        row = tl.load(slots + row, row < slot_count, row.to(tl.int32))
        row = tl.minimum(tl.maximum(row, 0), rows - 1).to(tl.int64)
    return row


@triton.jit
def recent(
    ring: tensor, new: tensor, start: tensor, position: tensor, live: tensor, capacity: constexpr, width: constexpr
) -> tensor:
    """Float32 tokens of one row, from `ring` below `start` and then from `new`; zeros below position 0.

    Both point at the wanted channels of their first token.
    """
    old = tl.load(ring + position % capacity * width, live & (position >= 0) & (position < start), 0.0)
    return old + tl.load(new + (position - start).to(tl.int64) * width, live & (position >= start), 0.0)
