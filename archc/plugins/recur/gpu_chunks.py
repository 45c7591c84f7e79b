"""`recur` by chunks of tokens, as matrix products.

With g the running sum of a chunk's log decays and S the state before it,

    U = T (V - (K e^g) S)        T = (I + diag(beta) A)^-1 diag(beta)      A_ij = k_i . e^(g_i - g_j) k_j,  j < i
    O = (Q e^g) S + P U                                                    P_ij = q_i . e^(g_i - g_j) k_j,  j <= i
    S <- e^g_last S + (K e^(g_last - g))' U

and without beta, U = V. `_prepare` finds T and P of all chunks at once. `_carry` then walks the chunks with S in
registers, so no state but the last is ever written to memory.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.numerics import LOG2_E, dot
from archc.codegen.gpu.planner import Buffer, Planner
from archc.codegen.gpu.sizes import BATCH, TOKENS, Size, blocks, padded
from archc.plugins.cache.gpu import state_row

SIDE, BATCHED = constexpr(16), constexpr(4)  # of the smallest tensor-core product, and its levels of the inverse


@dataclass(frozen=True)
class Problem:
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    padded_keys: int
    decays: int  # for each head: 0, 1 or `key_width`


@dataclass(frozen=True)
class Tile:
    dtype: tl.dtype  # of the operands of products
    precision: str  # of float32 products
    levels: int
    chunk: int  # 2 ** levels tokens
    steepest: float  # log decay of one token. What a steeper one would remove besides is lost to rounding anyway.
    near: int  # a block of 2 ** near tokens is so short that e^-g within it cannot overflow
    channels: int  # of keys, that `_prepare` takes at once
    columns: int  # of the state, for each program of `_carry`
    warps: int
    stages: int


def plan_chunks(
    plan: Planner,
    p: Problem,
    out: Buffer,
    state: Buffer,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    decay: Buffer | None,
    beta: Buffer | None,
    lengths: Buffer,
    when: Size,
) -> None:
    tile = _tile(plan, p)
    chunk, dtype = tile.chunk, "bfloat16" if tile.dtype == tl.bfloat16 else "float32"
    rows = BATCH * TOKENS.blocks(chunk) * (p.heads * chunk)
    scratch = (
        plan.scratch(dtype, rows * chunk),
        plan.scratch(dtype, rows * chunk) if beta else None,
        plan.scratch("float32", rows // chunk * p.padded_keys if p.decays > 1 else rows),
        plan.scratch(dtype, rows * (3 * p.padded_keys)) if p.decays > 1 else None,
    )
    grid: tuple[Size | int, Size] = TOKENS.blocks(chunk) * p.heads, BATCH
    plan.launch(_prepare, grid, *scratch, q, k, decay, beta, lengths, TOKENS, p, tile, when=when, warps=2)
    grid = blocks(p.value_width, tile.columns) * p.heads, BATCH
    plan.launch(
        _carry,
        grid,
        out,
        state,
        *scratch,
        q,
        k,
        v,
        lengths,
        plan.state_rows,
        TOKENS,
        p,
        tile,
        when=when,
        warps=tile.warps,
        stages=tile.stages,
    )


def _tile(plan: Planner, p: Problem) -> Tile:
    """A state can outgrow float16, so those builds use tf32, which has the same digits and float32's range."""
    dtype, itemsize = (tl.bfloat16, 2) if plan.dtype == "bfloat16" else (tl.float32, 4)
    room = plan.shared // ((3 * p.padded_keys + 192) * itemsize)  # in tokens
    levels = 4 if plan.dtype == "float32" else max(4, min(6, room.bit_length() - 2))
    coarse = plan.dtype == "bfloat16" and p.decays > 1
    return Tile(
        dtype=dtype,
        precision="ieee" if plan.dtype == "float32" else "tf32",
        levels=levels,
        chunk=2**levels,
        steepest=-9.0 if coarse else -30.0,
        near=4 if coarse else 0,
        channels=min(p.padded_keys, 32 if p.decays > 1 else 128),
        columns=16 if plan.dtype == "float32" else min(padded(p.value_width, 16), 32),
        warps=4,
        stages=max(1, min(3, room // 2**levels)),
    )


@triton.jit
def _operand(x: tensor, t: constexpr) -> tensor:
    """Tensor cores cut float32 down to tf32, which would bias every sum unless it is rounded first."""
    x = x.to(t.dtype)
    if t.dtype == tl.float32 and t.precision == "tf32":
        x = (x.to(tl.int32, bitcast=True) + 0x1000 & -0x2000).to(tl.float32, bitcast=True)
    return x


@triton.jit
def _product(a: tensor, b: tensor, total: tensor, t: constexpr) -> tensor:
    return tl.dot(_operand(a, t), _operand(b, t), total, input_precision=t.precision)


@triton.jit
def _across(level: constexpr, size: constexpr) -> tensor:
    """The pairs (i, j) with i in the second half and j in the first half of one block of 2^(level + 1) tokens."""
    i, j = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    return ((i ^ j) >> level == 1) & (i > j)


@triton.jit
def _doubled(inverse: tensor, lower: tensor, level: constexpr, t: constexpr) -> tensor:
    """From the inverses of diagonal blocks of 2^level tokens to those of twice as many."""
    dtype: constexpr = tl.float32 if t.precision == "ieee" else tl.float16  # entries are small, so digits beat range
    blocks, corners = inverse.to(dtype), tl.where(_across(level, lower.shape[1]), -lower, 0.0).to(dtype)
    return dot(dot(blocks, corners).to(dtype), blocks, inverse)


@triton.jit
def _inverse(lower: tensor, t: constexpr) -> tensor:
    """(I + lower)^-1, by doubling the blocks on the diagonal. Unlike a power series, it is stable on repeated keys.

    While blocks are small, they go as a batch of small products.
    """
    count: constexpr = t.chunk // SIDE
    i, block = tl.arange(0, SIDE), tl.arange(0, count)
    diagonal = block[:, None, None, None] == block[None, None, :, None]
    small = tl.sum(tl.where(diagonal, tl.reshape(lower, [count, SIDE, count, SIDE]), 0.0), 2)
    inverse = tl.where(i[:, None] == i[None, :], 1.0, tl.where(_across(0, SIDE), -small, 0.0))
    for level in tl.static_range(1, BATCHED):
        inverse = _doubled(inverse, small, level, t)
    inverse = tl.reshape(tl.where(diagonal, inverse[:, :, None, :], 0.0), [t.chunk, t.chunk])
    for level in tl.static_range(BATCHED, t.levels):
        inverse = _doubled(inverse, lower, level, t)
    return inverse


@triton.jit
def _log_decays(decay: tensor, live: tensor, t: constexpr) -> tensor:
    """g, in base 2."""
    return tl.cumsum(tl.maximum(tl.load(decay, live, 0.0), t.steepest) * LOG2_E, 0)


@triton.jit
def _prepare(
    reads: tensor,
    writes: tensor,
    logs: tensor,
    decayed: tensor,
    q: tensor,
    k: tensor,
    decay: tensor,
    beta: tensor,
    lengths: tensor,
    tokens: tensor,
    p: constexpr,
    t: constexpr,
) -> None:
    """Writes P to `reads`, T to `writes` and g to `logs`.

    With a decay for each channel, `logs` gets only g_last, and `decayed` gets Q e^g, K e^g and K e^(g_last - g).
    """
    row, head = tl.program_id(1).to(tl.int64), tl.program_id(0) % p.heads
    mine = row * tl.num_programs(0) + tl.program_id(0)
    i = tl.arange(0, t.chunk)
    token = tl.program_id(0) // p.heads * t.chunk + i
    live = token < tl.load(lengths + row)
    at = (row * tokens + token) * p.heads + head
    pairs, scores = tl.zeros([t.chunk, t.chunk], tl.float32), tl.zeros([t.chunk, t.chunk], tl.float32)

    for first in range(0, p.padded_keys, t.channels):
        channel = first + tl.arange(0, t.channels)[None, :]
        mask = live[:, None] & (channel < p.key_width)
        key_at = (at // (p.heads // p.key_heads))[:, None] * p.key_width + channel
        query, key = tl.load(q + key_at, mask, 0.0), tl.load(k + key_at, mask, 0.0)
        if p.decays > 1:
            g = _log_decays(decay + at[:, None] * p.key_width + channel, mask, t)
            pairs, scores = _channelwise(pairs, scores, query, key, g, beta is not None, t)
            last = tl.min(g, 0)[None, :]
            tl.store(logs + mine * p.padded_keys + channel, last)
            place = decayed + (mine * 3 * t.chunk + i[:, None]) * p.padded_keys + channel
            tl.store(place, query * tl.exp2(g))
            tl.store(place + t.chunk * p.padded_keys, key * tl.exp2(g))
            tl.store(place + 2 * t.chunk * p.padded_keys, key * tl.exp2(last - g))
        else:
            scores = _product(query, tl.trans(key), scores, t)
            if beta is not None:
                pairs = _product(key, tl.trans(key), pairs, t)

    if p.decays <= 1:
        g = _log_decays(decay + at, live, t) if p.decays else tl.zeros([t.chunk], tl.float32)
        tl.store(logs + mine * t.chunk + i, g)
        fade = tl.exp2(tl.where(i[:, None] >= i[None, :], g[:, None] - g[None, :], -float("inf")))
        pairs, scores = pairs * fade, scores * fade
    cell = (mine * t.chunk + i[:, None]) * t.chunk + i[None, :]
    tl.store(reads + cell, scores)
    if beta is not None:
        strength = tl.load(beta + at, live, 0.0)
        tl.store(writes + cell, _inverse(pairs * strength[:, None], t) * strength[None, :])


@triton.jit
def _from_middle(g: tensor, level: constexpr, t: constexpr) -> tensor:
    """g less its value at the middle of each block of 2^level tokens."""
    blocks = tl.reshape(g, [t.chunk >> level, 1 << level, t.channels])
    early = 2 * tl.arange(0, 1 << level)[None, :, None] < (1 << level)
    return tl.reshape(blocks - tl.min(tl.where(early, blocks, 0.0), 1)[:, None, :], [t.chunk, t.channels])


@triton.jit
def _channelwise(
    pairs: tensor, scores: tensor, query: tensor, key: tensor, g: tensor, delta: constexpr, t: constexpr
) -> tl.tuple:
    """Add some channels to A and P. Each pair's decay is split at the middle of the least block that holds both."""
    i, j = tl.arange(0, t.chunk)[:, None], tl.arange(0, t.chunk)[None, :]
    for level in tl.static_range(t.near, t.levels + 1):
        offset = _from_middle(g, level, t)
        if level == t.near:
            later, earlier, wanted = tl.exp2(offset), tl.exp2(-offset), ((i ^ j) >> level == 0) & (i >= j)
        else:
            later = tl.exp2(-tl.abs(offset))
            earlier, wanted = later, _across(level - 1, t.chunk)
        faded = tl.trans((key * earlier).to(t.dtype))
        scores = tl.where(wanted, _product(query * later, faded, scores, t), scores)
        if delta:
            pairs = tl.where(wanted, _product(key * later, faded, pairs, t), pairs)
    return pairs, scores


@triton.jit
def _carry(
    out: tensor,
    state: tensor,
    reads: tensor,
    writes: tensor,
    logs: tensor,
    decayed: tensor,
    q: tensor,
    k: tensor,
    v: tensor,
    lengths: tensor,
    state_rows: tensor,
    tokens: tensor,
    p: constexpr,
    t: constexpr,
) -> None:
    parts: constexpr = (p.value_width + t.columns - 1) // t.columns
    row, head = tl.program_id(1).to(tl.int64), tl.program_id(0) // parts
    i, channel = tl.arange(0, t.chunk), tl.arange(0, p.padded_keys)
    column = tl.program_id(0) % parts * t.columns + tl.arange(0, t.columns)[None, :]
    keyed, valued = channel < p.key_width, column < p.value_width
    state += ((state_row(state_rows, row) * p.heads + head) * p.key_width + channel[:, None]) * p.value_width + column
    memory = tl.load(state, keyed[:, None] & valued, 0.0)
    length, chunks = tl.load(lengths + row), tl.cdiv(tokens, t.chunk)
    cell = i[:, None] * t.chunk + i[None, :]
    key_at = i[:, None] * (p.key_heads * p.key_width) + channel[None, :]
    value_at = i[:, None] * (p.heads * p.value_width) + column

    for chunk in tl.range(chunks, num_stages=t.stages):
        mine, first = (row * chunks + chunk) * p.heads + head, (row * tokens + chunk * t.chunk) * p.heads + head
        live = (chunk * t.chunk + i < length)[:, None]
        if p.decays > 1:
            place = decayed + mine * (3 * t.chunk * p.padded_keys) + (i[:, None] * p.padded_keys + channel[None, :])
            query, key = tl.load(place), tl.load(place + t.chunk * p.padded_keys)
            late_key = tl.load(place + 2 * t.chunk * p.padded_keys)
            since, until = 1.0, 1.0
            whole = tl.exp2(tl.load(logs + mine * p.padded_keys + channel))[:, None]
        else:
            # One decay for all channels can scale the products, so that q and k are used as they are stored.
            key_first = first // (p.heads // p.key_heads) * p.key_width
            query = tl.load(q + key_first + key_at, live & keyed[None, :], 0.0)
            key = tl.load(k + key_first + key_at, live & keyed[None, :], 0.0)
            late_key = key
            g = tl.load(logs + mine * t.chunk + i)[:, None]
            last = tl.load(logs + mine * t.chunk + t.chunk - 1 + tl.zeros([1], tl.int32))[:, None]
            since, until, whole = tl.exp2(g), tl.exp2(last - g), tl.exp2(last)
        before = memory.to(t.dtype)
        write = tl.load(v + first * p.value_width + value_at, live & valued, 0.0)
        if writes is not None:
            error = write - _product(key, before, None, t) * since
            write = _product(tl.load(writes + mine * (t.chunk * t.chunk) + cell), error, None, t)
        memory = _product(tl.trans(late_key), write * until, memory * whole, t)
        result = _product(query, before, None, t) * since
        result = _product(tl.load(reads + mine * (t.chunk * t.chunk) + cell), write, result, t)
        tl.store(out + first * p.value_width + value_at, result, (chunk * t.chunk + i < tokens)[:, None] & valued)
    tl.store(state, memory, keyed[:, None] & valued)
