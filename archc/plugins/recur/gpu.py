"""The recurrences on a GPU, a token at a time. Longer calls of `recur` go by chunks."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu import numerics
from archc.codegen.gpu.planner import Buffer, Planner
from archc.codegen.gpu.sizes import BATCH, TOKENS, blocks, padded
from archc.plugins.cache.gpu import length_of, past_of, recent, state_row
from archc.plugins.recur.gpu_chunks import Problem, plan_chunks

FEW_TOKENS = 4
WHOLE = constexpr(1.5 * 2**52)  # adding this rounds a float64 to a whole number, with ties to even


def convolve(
    plan: Planner,
    new: Buffer,
    ring: Buffer,
    weight: Buffer,
    past: Buffer,
    lengths: Buffer,
    bias: Buffer | None,
    silu: bool,
    dilation: int,
) -> None:
    (out,), (taps, width) = plan.outputs, weight.shape
    rows, channels = 16, min(padded(width), 128)
    grid = TOKENS.blocks(rows), blocks(width, channels), BATCH
    sizes = ring.shape[1], width, taps, dilation, rows, channels
    plan.launch(_convolve, grid, out, new, ring, weight, bias, past, lengths, plan.state_rows, TOKENS, *sizes, silu)


def recur(
    plan: Planner,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    state: Buffer,
    lengths: Buffer,
    *,
    decay: Buffer | None,
    beta: Buffer | None,
    erase: Buffer | None,
    erase_first: bool,
    steps: int,
) -> None:
    (out, state), (heads, key_width, value_width) = plan.outputs, state.shape
    sizes = heads, q.shape[0], key_width, value_width, padded(key_width, 16), decay.shape[1] if decay else 0
    problem = Problem(*sizes, steps=steps, delta=bool(beta or erase), erase_first=erase_first)
    operands = out, state, q, k, v, decay, beta, erase, lengths
    columns = min(padded(value_width), 16)
    grid = blocks(value_width, columns), heads, BATCH
    plan.launch(_step, grid, *operands, plan.state_rows, TOKENS, problem, columns, when=TOKENS <= FEW_TOKENS)
    plan_chunks(plan, problem, *operands, when=TOKENS > FEW_TOKENS)


def scan(
    plan: Planner, q: Buffer, k: Buffer, v: Buffer, step: Buffer, rates: Buffer, state: Buffer, lengths: Buffer
) -> None:
    (out, state), (size, width), channels = plan.outputs, state.shape, 32
    grid = blocks(width, channels), BATCH
    sizes = size, width, padded(size), channels
    plan.launch(_scan, grid, out, state, q, k, v, step, rates, lengths, plan.state_rows, TOKENS, *sizes, warps=1)


def accumulate(plan: Planner, x: Buffer, state: Buffer, lengths: Buffer, wrap: bool) -> None:
    (out, state), rows, channels = plan.outputs, 64, min(padded(x.size), 16)
    grid = blocks(x.size, channels), BATCH
    plan.launch(_accumulate, grid, out, state, x, lengths, plan.state_rows, TOKENS, x.size, rows, channels, wrap)


@triton.jit
def _convolve(
    out: tensor,
    new: tensor,
    ring: tensor,
    weight: tensor,
    bias: tensor,
    past: tensor,
    lengths: tensor,
    state_rows: tensor,
    tokens: tensor,
    capacity: constexpr,
    width: constexpr,
    taps: constexpr,
    dilation: constexpr,
    rows: constexpr,
    channels: constexpr,
    activated: constexpr,
) -> None:
    row = tl.program_id(2).to(tl.int64)
    token = tl.program_id(0) * rows + tl.arange(0, rows)[:, None]
    channel = tl.program_id(1) * channels + tl.arange(0, channels)[None, :]
    start = past_of(past, row)
    live = (token < length_of(lengths, row, tokens)) & (channel < width)
    ring += state_row(state_rows, row) * capacity * width + channel
    new += row * tokens * width + channel
    total = tl.zeros([rows, channels], tl.float32)
    for tap in tl.static_range(taps):
        earlier = token + (tap + 1 - taps) * dilation
        if tl.program_id(0) * rows < (taps - 1) * dilation:
            x = recent(ring, new, start, start + earlier, live, capacity, width)
        else:
            x = tl.load(new + earlier.to(tl.int64) * width, live, 0.0).to(tl.float32)
        total += x * tl.load(weight + tap * width + channel, channel < width, 0.0)
    if bias is not None:
        total += tl.load(bias + channel, channel < width, 0.0)
    if activated:
        total = numerics.silu(total)
    tl.store(out + (row * tokens + token) * width + channel, total, (token < tokens) & (channel < width))


@triton.jit
def _step(
    out: tensor,
    state: tensor,
    q: tensor,
    k: tensor,
    v: tensor,
    decay: tensor,
    beta: tensor,
    erase: tensor,
    lengths: tensor,
    state_rows: tensor,
    tokens: tensor,
    p: constexpr,
    columns: constexpr,
) -> None:
    """Columns of the state do not interact, so each program keeps a few of them in registers."""
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    channel, column = tl.arange(0, p.padded_keys), tl.program_id(0) * columns + tl.arange(0, columns)
    keyed, valued = channel < p.key_width, column < p.value_width
    mine = state_row(state_rows, row) * p.heads + head
    state += (mine * p.key_width + channel[:, None]) * p.value_width + column[None, :]
    memory = tl.load(state, keyed[:, None] & valued[None, :], 0.0)
    length = length_of(lengths, row, tokens)
    for token in range(tokens):
        at = (row * tokens + token) * p.heads + head
        query = tl.load(q + at // (p.heads // p.key_heads) * p.key_width + channel, keyed, 0.0).to(tl.float32)
        after = memory
        if decay is not None:
            after *= tl.exp(tl.load(decay + at * p.decays + channel % p.decays))[:, None]
        seen = memory if p.erase_first else after  # the state that the coming step erases from
        for step in range(p.steps):
            step_at = ((row * tokens + token) * p.steps + step) * p.heads + head
            key_at = step_at // (p.heads // p.key_heads) * p.key_width + channel
            key = tl.load(k + key_at, keyed, 0.0).to(tl.float32)
            write = tl.load(v + step_at * p.value_width + column, valued, 0.0).to(tl.float32)
            if p.delta:
                eraser = key if erase is None else tl.load(erase + key_at, keyed, 0.0).to(tl.float32)
                write -= tl.sum(seen * eraser[:, None], 0)
            if beta is not None:
                write *= tl.load(beta + step_at)
            after += key[:, None] * write[None, :]
            seen = after
        memory = tl.where(token < length, after, memory)
        tl.store(out + at * p.value_width + column, tl.sum(memory * query[:, None], 0), valued)
    tl.store(state, memory, keyed[:, None] & valued[None, :])


@triton.jit
def _scan(
    out: tensor,
    state: tensor,
    q: tensor,
    k: tensor,
    v: tensor,
    step: tensor,
    rates: tensor,
    lengths: tensor,
    state_rows: tensor,
    tokens: tensor,
    size: constexpr,
    width: constexpr,
    padded_size: constexpr,
    channels: constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    index, channel = tl.arange(0, padded_size), tl.program_id(0) * channels + tl.arange(0, channels)
    cell, inside = index[:, None] * width + channel[None, :], (index < size)[:, None] & (channel < width)[None, :]
    state += state_row(state_rows, row) * size * width + cell
    rate, memory = tl.load(rates + cell, inside, 0.0), tl.load(state, inside, 0.0)
    length = length_of(lengths, row, tokens)
    for token in tl.range(tokens, num_stages=4):
        short, wide = (row * tokens + token) * size + index, (row * tokens + token) * width + channel
        elapsed = tl.load(step + wide, channel < width, 0.0)[None, :]
        write = tl.load(k + short, index < size, 0.0)[:, None] * (
            elapsed * tl.load(v + wide, channel < width, 0.0)[None, :]
        )
        memory = tl.where(token < length, tl.exp(rate * elapsed) * memory + write, memory)
        tl.store(out + wide, tl.sum(memory * tl.load(q + short, index < size, 0.0)[:, None], 0), channel < width)
    tl.store(state, memory, inside)


@triton.jit
def _two_parts(x: tensor) -> tl.tuple:
    high = x.to(tl.float32)
    return high, (x - high.to(tl.float64)).to(tl.float32)


@triton.jit
def _accumulate(
    out: tensor,
    state: tensor,
    x: tensor,
    lengths: tensor,
    state_rows: tensor,
    tokens: tensor,
    width: constexpr,
    rows: constexpr,
    channels: constexpr,
    wrap: constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    channel = tl.program_id(0) * channels + tl.arange(0, channels)[None, :]
    inside, length = channel < width, length_of(lengths, row, tokens)
    state += state_row(state_rows, row) * 2 * width + channel
    total = tl.load(state, inside, 0.0).to(tl.float64) + tl.load(state + width, inside, 0.0).to(tl.float64)
    for first in range(0, tokens, rows):
        token = first + tl.arange(0, rows)[:, None]
        at = (row * tokens + token) * width
        terms = tl.load(x + at + channel, inside & (token < length), 0.0).to(tl.float64)
        high, low = _two_parts(total + tl.cumsum(terms, 0))
        if wrap:
            high -= (high.to(tl.float64) + WHOLE - WHOLE).to(tl.float32)
        tl.store(out + 2 * at + channel, high, inside & (token < tokens))
        tl.store(out + 2 * at + width + channel, low, inside & (token < tokens))
        total += tl.sum(terms, 0)[None, :]
    last_high, last_low = _two_parts(total)
    tl.debug_barrier()  # several threads hold each sum, and all must have read the old one
    tl.store(state, last_high, inside)
    tl.store(state + width, last_low, inside)
