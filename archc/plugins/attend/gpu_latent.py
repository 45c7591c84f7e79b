"""The products on either side of attention over latents. `up` is [heads, content + value, rank]."""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.matrices import products
from archc.codegen.gpu.numerics import dot, widen
from archc.plugins.cache.gpu import length_of, past_of, state_row


@dataclass(frozen=True)
class Latents:
    heads: int
    capacity: int
    rank: int
    shared: int
    content: int
    value_dim: int
    padded_shared: int


@triton.jit
def absorb(out: tensor, q: tensor, up: tensor, rows: tensor, p: constexpr, t: constexpr) -> None:
    """q [heads, content + shared] becomes [heads, rank + shared], a query for the latents themselves."""
    head, row = tl.program_id(2), tl.program_id(0) * t.rows + tl.arange(0, t.rows)[:, None]
    column, live = tl.program_id(1) * t.outputs + tl.arange(0, t.outputs)[None, :], row < rows
    query = row.to(tl.int64) * p.heads + head
    q += query * (p.content + p.shared)
    up += head * ((p.content + p.value_dim) * p.rank) + column
    total = tl.load(q + (column + (p.content - p.rank)), live & (column >= p.rank) & (column < p.rank + p.shared), 0.0)
    total = total.to(tl.float32)
    for first in range(0, p.content, t.inputs):
        channel = first + tl.arange(0, t.inputs)
        weights = tl.load(up + channel[:, None] * p.rank, (channel[:, None] < p.content) & (column < p.rank), 0.0)
        x = tl.load(q + channel[None, :], live & (channel[None, :] < p.content), 0.0)
        total = dot(x.to(weights.dtype), weights, total)
    tl.store(out + query * (p.rank + p.shared) + column, total, live & (column < p.rank + p.shared))


@triton.jit
def to_values(out: tensor, mixed: tensor, up: tensor, rows: tensor, p: constexpr, m: constexpr, t: constexpr) -> None:
    """Each head's mixture of latents becomes its mixture of values."""
    head, row = tl.program_id(2), tl.program_id(0) * t.rows + tl.arange(0, t.rows)
    channel, query = tl.program_id(1) * t.outputs + tl.arange(0, t.outputs), row.to(tl.int64) * p.heads + head
    up += head * (m.outputs * m.stride)
    total, _ = products(mixed + query * p.rank, row < rows, up, None, p.content + channel, m, t)
    mask = (row < rows)[:, None] & (channel < p.value_dim)[None, :]
    tl.store(out + query[:, None] * p.value_dim + channel[None, :], total, mask)


@triton.jit
def expand(
    keys: tensor,
    values: tensor,
    cache: tensor,
    up: tensor,
    past: tensor,
    lengths: tensor,
    state_rows: tensor,
    p: constexpr,
    m: constexpr,
    t: constexpr,
) -> None:
    """Every head's keys and values, laid out as caches, for the latents that are in use."""
    across: constexpr = (m.outputs + t.outputs - 1) // t.outputs
    part, head, row = tl.program_id(0) % across, tl.program_id(0) // across % p.heads, tl.program_id(1).to(tl.int64)
    first = tl.program_id(0) // (across * p.heads) * t.rows
    seen = tl.minimum(past_of(past, row) + length_of(lengths, row, p.capacity), p.capacity)
    if first < seen:
        place, output = first + tl.arange(0, t.rows), part * t.outputs + tl.arange(0, t.outputs)
        latents = cache + (state_row(state_rows, row) * p.capacity + place) * (p.rank + p.shared)
        total, _ = products(latents, place < seen, up + head * (m.outputs * m.stride), None, output, m, t)
        entry, live, channel = (
            ((row * p.heads + head) * p.capacity + place)[:, None],
            (place < seen)[:, None],
            output[None, :],
        )
        key = keys + entry * (p.content + p.shared)
        tl.store(key + channel, total, live & (channel < p.content))
        tl.store(
            values + entry * p.value_dim + (channel - p.content),
            total,
            live & (channel >= p.content) & (channel < m.outputs),
        )
        if part == 0:
            own = tl.arange(0, p.padded_shared)[None, :]
            shared = tl.load(latents[:, None] + p.rank + own, live & (own < p.shared), 0)
            tl.store(key + p.content + own, widen(shared, m.dtype), live & (own < p.shared))
