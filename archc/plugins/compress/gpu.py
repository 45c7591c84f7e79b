"""Compression on a GPU: one program pools some channels of one group."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.planner import Buffer, Planner
from archc.codegen.gpu.sizes import BATCH, TOKENS, blocks, padded
from archc.plugins.cache.gpu import length_of, past_of, recent, state_row

TILE = 2048


def compress(
    plan: Planner,
    new: Buffer,
    ring: Buffer,
    bias: Buffer | None,
    past: Buffer,
    lengths: Buffer,
    *,
    rate: int,
    overlap: bool,
) -> None:
    (out,) = plan.outputs
    members = padded(rate * (1 + overlap))
    channels = min(padded(out.size), max(TILE // members, 4))
    grid = TOKENS.blocks(rate), blocks(out.size, channels), BATCH
    sizes = ring.shape[1], out.size, rate, int(overlap), members, channels
    plan.launch(_pool, grid, out, new, ring, bias, past, lengths, plan.state_rows, TOKENS, *sizes)


@triton.jit
def _pool(
    out: tensor,
    new: tensor,
    ring: tensor,
    bias: tensor,
    past: tensor,
    lengths: tensor,
    state_rows: tensor,
    tokens: tensor,
    capacity: constexpr,
    width: constexpr,
    rate: constexpr,
    overlap: constexpr,
    members: constexpr,
    channels: constexpr,
) -> None:
    wide: constexpr = width * (1 + overlap)
    size: constexpr = wide if bias is None else 2 * wide  # of a token
    entry, row = tl.program_id(0), tl.program_id(2).to(tl.int64)
    channel = tl.program_id(1) * channels + tl.arange(0, channels)
    member = tl.arange(0, members)[:, None]
    start = past_of(past, row)
    group = start // rate + entry
    end = start + length_of(lengths, row, tokens)
    used = tl.where((group + 1) * rate <= end, width, 0)  # an unfinished group is zeros
    position = (group - overlap) * rate + member
    counted = (member < rate * (1 + overlap)) & (position >= 0)
    live = counted & (channel[None, :] < used)

    column = member // rate * width + channel[None, :]
    ring += state_row(state_rows, row) * capacity * size + column
    new += row * tokens * size + column
    values = recent(ring, new, start, position, live, capacity, size)
    if bias is None:
        pooled = tl.sum(values, 0) / rate
    else:
        gates = recent(ring + wide, new + wide, start, position, live, capacity, size)
        gates = tl.where(counted, gates + tl.load(bias + member % rate * wide + column, live, 0.0), -float("inf"))
        shares = tl.exp(gates - tl.max(gates, 0)[None, :])
        pooled = tl.sum(values * shares, 0) / tl.sum(shares, 0)
    tl.store(out + (row * tl.num_programs(0) + entry) * width + channel, pooled, channel < width)
