"""`recur` by chunks of tokens, as matrix products.

With g the running sum of a chunk's log decays and S the state before it, the delta rule is

    E = V - (K e^g) S          what the old state misses of each value
    O = (Q e^g) S + M E        M = P T                      P_ij = q_i . e^(g_i - g_j) k_j,  j <= i
    S <- e^g_last S + W' E     W = T' (K e^(g_last - g))    A_ij = k_i . e^(g_i - g_j) k_j,  j < i
                               T = (I + diag(beta) A)^-1 diag(beta)

Without beta, E = V and T = I. `_prepare` finds M and W of all chunks at once. `_carry` then walks the chunks with S in
registers, so no state but the last is ever written to memory.

The usual form (Yang et al., 2024, arXiv:2406.06484) multiplies T into E first. Where keys repeat, each token's write
then all but cancels the one before, and a sum of them keeps the rounding error of every term. Here the cancelling
happens inside M and W, at a finer precision than the build's, and only the results are rounded.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.numerics import LOG2_E
from archc.codegen.gpu.planner import Buffer, Planner
from archc.codegen.gpu.sizes import BATCH, TOKENS, Size, blocks, padded
from archc.plugins.cache.gpu import length_of, state_row
from archc.plugins.recur.gpu_chunk_products import add_channelwise, fine_product, invert, product


@dataclass(frozen=True)
class Problem:
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    padded_keys: int
    decays: int  # for each head: 0, 1 or `key_width`


@dataclass(frozen=True)
class ChunkTile:
    dtype: tl.dtype  # of the operands of products
    precision: str  # of float32 products
    fine_dtype: tl.dtype  # the same two for the products that make the delta rule's M and W
    fine_precision: str
    levels: int
    chunk: int  # 2 ** levels tokens
    least_log_decay: float  # a token's is clamped here: e^this of the old state is too little to survive rounding
    short_levels: int  # within a block of 2 ** short_levels tokens, e^-g cannot overflow float32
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
        plan.scratch(dtype, rows * p.padded_keys) if beta or p.decays > 1 else None,
        plan.scratch("float32", rows // chunk * p.padded_keys if p.decays > 1 else rows),
        plan.scratch(dtype, rows * (2 * p.padded_keys)) if p.decays > 1 else None,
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
        beta is not None,
        p,
        tile,
        when=when,
        warps=tile.warps,
        stages=tile.stages,
    )


def _tile(plan: Planner, p: Problem) -> ChunkTile:
    """A state can outgrow float16, so those builds use tf32, which has the same digits and float32's range.

    The delta rule's M and W need some bits more than the build has. Their factors are at most about 1, since its
    queries and keys are normalised, so float16 serves bfloat16 builds. Three tf32 products serve float16 builds.
    """
    dtype, itemsize = (tl.bfloat16, 2) if plan.dtype == "bfloat16" else (tl.float32, 4)
    room = plan.shared // ((3 * p.padded_keys + 192) * itemsize)  # in tokens
    levels = 4 if plan.dtype == "float32" else max(4, min(6, room.bit_length() - 2))
    coarse = plan.dtype == "bfloat16" and p.decays > 1
    return ChunkTile(
        dtype=dtype,
        precision="ieee" if plan.dtype == "float32" else "tf32",
        fine_dtype=tl.float16 if plan.dtype == "bfloat16" else tl.float32,
        fine_precision="tf32x3" if plan.dtype == "float16" else "ieee",
        levels=levels,
        chunk=2**levels,
        least_log_decay=-9.0 if coarse else -30.0,
        short_levels=4 if coarse else 0,
        channels=min(p.padded_keys, 32 if p.decays > 1 else 64),
        columns=16 if plan.dtype == "float32" else min(padded(p.value_width, 16), 32),
        warps=4,
        stages=max(1, min(3, room // 2**levels)),
    )


@triton.jit
def _log_decays(decay: tensor, live: tensor, t: constexpr) -> tensor:
    """g, the running sum of the log decays, in base 2."""
    return tl.cumsum(tl.maximum(tl.load(decay, live, 0.0), t.least_log_decay) * LOG2_E, 0)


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
    """Stores M in `reads`, W in `writes` and g in `logs`. `writes` is absent where W is just K, scaled by rows.

    With a decay for each channel, `logs` gets only g_last, and `decayed` gets Q e^g and K e^g.
    """
    row, head = tl.program_id(1).to(tl.int64), tl.program_id(0) % p.heads
    mine = row * tl.num_programs(0) + tl.program_id(0)
    i = tl.arange(0, t.chunk)
    token = tl.program_id(0) // p.heads * t.chunk + i
    live = token < length_of(lengths, row, tokens)
    at = (row * tokens + token) * p.heads + head
    key_at = (at // (p.heads // p.key_heads))[:, None] * p.key_width
    write_at = (mine * t.chunk + i[:, None]) * p.padded_keys
    pairs, scores = tl.zeros([t.chunk, t.chunk], tl.float32), tl.zeros([t.chunk, t.chunk], tl.float32)  # A and P

    for first in range(0, p.padded_keys, t.channels):
        channel = first + tl.arange(0, t.channels)[None, :]
        mask = live[:, None] & (channel < p.key_width)
        query, key = tl.load(q + key_at + channel, mask, 0.0), tl.load(k + key_at + channel, mask, 0.0)
        if p.decays > 1:
            g = _log_decays(decay + at[:, None] * p.key_width + channel, mask, t)
            pairs, scores = add_channelwise(pairs, scores, query, key, g, beta is not None, t)
            last = tl.min(g, 0)[None, :]
            tl.store(logs + mine * p.padded_keys + channel, last)
            place = decayed + (mine * 2 * t.chunk + i[:, None]) * p.padded_keys + channel
            tl.store(place, query * tl.exp2(g))
            tl.store(place + t.chunk * p.padded_keys, key * tl.exp2(g))
            if beta is None:
                tl.store(writes + write_at + channel, key * tl.exp2(last - g))
        elif beta is not None:
            scores = fine_product(query, tl.trans(key), scores, t)
            pairs = fine_product(key, tl.trans(key), pairs, t)
        else:
            scores = product(query, tl.trans(key), scores, t)

    if p.decays <= 1:
        g = _log_decays(decay + at, live, t) if p.decays else tl.zeros([t.chunk], tl.float32)
        tl.store(logs + mine * t.chunk + i, g)
        fade = tl.exp2(tl.where(i[:, None] >= i[None, :], g[:, None] - g[None, :], -float("inf")))
        pairs, scores = pairs * fade, scores * fade
    if beta is not None:
        strength = tl.load(beta + at, live, 0.0)
        transform = invert(pairs * strength[:, None], t) * strength[None, :]  # T
        scores = fine_product(scores, transform, None, t)
    tl.store(reads + (mine * t.chunk + i[:, None]) * t.chunk + i[None, :], scores)

    if beta is not None:
        if p.decays <= 1:
            transform *= tl.exp2(tl.min(g, 0) - g)[:, None]
        width: constexpr = min(t.channels, 32)  # any more of W at once would spill registers
        for first in range(0, p.padded_keys, width):
            channel = first + tl.arange(0, width)[None, :]
            mask = live[:, None] & (channel < p.key_width)
            key = tl.load(k + key_at + channel, mask, 0.0)
            if p.decays > 1:
                logged = _log_decays(decay + at[:, None] * p.key_width + channel, mask, t)
                key = key * tl.exp2(tl.min(logged, 0)[None, :] - logged)
            tl.store(writes + write_at + channel, fine_product(tl.trans(transform), key, None, t))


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
    delta: constexpr,
    p: constexpr,
    t: constexpr,
) -> None:
    """Takes some columns of one head's state through every chunk, and stores those columns of O."""
    parts: constexpr = (p.value_width + t.columns - 1) // t.columns
    row, head = tl.program_id(1).to(tl.int64), tl.program_id(0) // parts
    i, channel = tl.arange(0, t.chunk), tl.arange(0, p.padded_keys)
    column = tl.program_id(0) % parts * t.columns + tl.arange(0, t.columns)[None, :]
    keyed, valued = channel < p.key_width, column < p.value_width
    state += ((state_row(state_rows, row) * p.heads + head) * p.key_width + channel[:, None]) * p.value_width + column
    memory = tl.load(state, keyed[:, None] & valued, 0.0)
    length, chunks = length_of(lengths, row, tokens), tl.cdiv(tokens, t.chunk)
    cell = i[:, None] * t.chunk + i[None, :]
    key_at = i[:, None] * (p.key_heads * p.key_width) + channel[None, :]
    scratch_at = i[:, None] * p.padded_keys + channel[None, :]
    value_at = i[:, None] * (p.heads * p.value_width) + column

    for chunk in tl.range(chunks, num_stages=t.stages):
        mine, first = (row * chunks + chunk) * p.heads + head, (row * tokens + chunk * t.chunk) * p.heads + head
        live = (chunk * t.chunk + i < length)[:, None]
        # `since` is the decay from the chunk's start to a token, `until` from a token to its end, and `whole` both.
        if p.decays > 1:
            place = decayed + mine * (2 * t.chunk * p.padded_keys) + scratch_at
            query, key = tl.load(place), tl.load(place + t.chunk * p.padded_keys)
            since = 1.0  # it is in the queries and keys already
            whole = tl.exp2(tl.load(logs + mine * p.padded_keys + channel))[:, None]
        else:
            # One decay for all channels can scale the products, so that q and k are used as they are stored.
            key_first = first // (p.heads // p.key_heads) * p.key_width
            query = tl.load(q + key_first + key_at, live & keyed[None, :], 0.0)
            key = tl.load(k + key_first + key_at, live & keyed[None, :], 0.0)
            g = tl.load(logs + mine * t.chunk + i)[:, None]
            last = tl.load(logs + mine * t.chunk + t.chunk - 1 + tl.zeros([1], tl.int32))[:, None]
            since, until, whole = tl.exp2(g), tl.exp2(last - g), tl.exp2(last)
        before = memory.to(t.dtype)
        error = tl.load(v + first * p.value_width + value_at, live & valued, 0.0)  # E
        if delta:
            error = error - product(key, before, None, t) * since
        if writes is None:
            memory = product(tl.trans(key), error * until, memory * whole, t)
        else:
            written = tl.load(writes + mine * (t.chunk * p.padded_keys) + scratch_at)
            memory = product(tl.trans(written), error, memory * whole, t)
        result = product(query, before, None, t) * since
        result = product(tl.load(reads + mine * (t.chunk * t.chunk) + cell), error, result, t)
        tl.store(out + first * p.value_width + value_at, result, (chunk * t.chunk + i < tokens)[:, None] & valued)
    tl.store(state, memory, keyed[:, None] & valued)
