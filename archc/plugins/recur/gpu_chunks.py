"""`recur` by chunks of tokens, as matrix products.

With g the running sum of a chunk's log decays and S the state before it, the delta rule is

    E = V - (K e^g) S          what the old state misses of each value
    O = (Q e^g) S + M E        M = P T                      P_ij = q_i . e^(g_i - g_j) k_j,  j <= i
    S <- e^g_last S + W' E     W = T' (K e^(g_last - g))    A_ij = k_i . e^(g_i - g_j) k_j,  j < i
                               T = (I + diag(beta) A)^-1 diag(beta)

Without the delta rule, E = V and T = I. `_prepare` finds M and W of all chunks at once. `_carry` then walks the chunks
with S in registers, so no state but the last is ever written to memory.

An erase key takes the place of K in E, and of k_i in A. If it reads before the decay, it has g_(i-1) for g_i. Where a
token has several steps, a chunk's rows are steps: a token's first has its decay, and its last has its query.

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
    steps: int  # for each token
    delta: bool  # a step erases what the state holds for a key
    erase_first: bool


@dataclass(frozen=True)
class ChunkTile:
    dtype: tl.dtype  # of the operands of products
    precision: str  # of float32 products
    fine_dtype: tl.dtype  # the same two for the products that make the delta rule's M and W
    fine_precision: str
    levels: int
    chunk: int  # 2 ** levels steps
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
    erase: Buffer | None,
    lengths: Buffer,
    when: Size,
) -> None:
    tile = _tile(plan, p, unit_keys=erase is None)
    chunk, dtype = tile.chunk, "bfloat16" if tile.dtype == tl.bfloat16 else "float32"
    chunks = (TOKENS * p.steps if p.steps > 1 else TOKENS).blocks(chunk)
    rows = BATCH * chunks * (p.heads * chunk)
    scratch = (
        plan.scratch(dtype, rows * chunk),
        plan.scratch(dtype, rows * p.padded_keys) if p.delta or p.decays > 1 else None,
        plan.scratch("float32", rows // chunk * p.padded_keys if p.decays > 1 else rows),
        plan.scratch(dtype, rows * (2 * p.padded_keys)) if p.decays > 1 else None,
    )
    grid: tuple[Size | int, Size] = chunks * p.heads, BATCH
    warps = 4 if erase else 2  # its finer operands need the registers of more warps
    plan.launch(_prepare, grid, *scratch, q, k, decay, beta, erase, lengths, TOKENS, p, tile, when=when, warps=warps)
    grid = blocks(p.value_width, tile.columns) * p.heads, BATCH
    plan.launch(
        _carry,
        grid,
        out,
        state,
        *scratch,
        q,
        erase or k,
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


def _tile(plan: Planner, p: Problem, unit_keys: bool) -> ChunkTile:
    """A state can outgrow float16, so those builds use tf32, which has the same digits and float32's range.

    The delta rule's M and W need some bits more than the build has. Three tf32 products serve float16 builds, and one
    serves bfloat16 builds. Where the key that writes also erases, queries and keys are normalised, so the factors are
    at most about 1 and float16 does as well as tf32.
    """
    dtype, itemsize = (tl.bfloat16, 2) if plan.dtype == "bfloat16" else (tl.float32, 4)
    room = plan.shared // ((3 * p.padded_keys + 192) * itemsize)  # in tokens
    levels = 4 if plan.dtype == "float32" else max(4, min(6, room.bit_length() - 2))
    coarse = plan.dtype == "bfloat16" and p.decays > 1
    halved = plan.dtype == "bfloat16" and unit_keys
    return ChunkTile(
        dtype=dtype,
        precision="ieee" if plan.dtype == "float32" else "tf32",
        fine_dtype=tl.float16 if halved else tl.float32,
        fine_precision="ieee" if halved else {"float32": "ieee", "float16": "tf32x3", "bfloat16": "tf32"}[plan.dtype],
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
    """In base 2. Their running sum is g."""
    return tl.maximum(tl.load(decay, live, 0.0), t.least_log_decay) * LOG2_E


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
    erase: tensor,
    lengths: tensor,
    tokens: tensor,
    p: constexpr,
    t: constexpr,
) -> None:
    """Stores M in `reads`, W in `writes` and g in `logs`. `writes` is absent where W is just K, scaled by rows.

    With a decay for each channel, `logs` gets only g_last, and `decayed` gets Q e^g and the K e^g of E.
    """
    row, head = tl.program_id(1).to(tl.int64), tl.program_id(0) % p.heads
    mine = row * tl.num_programs(0) + tl.program_id(0)
    i = tl.arange(0, t.chunk)
    step = tl.program_id(0) // p.heads * t.chunk + i
    live = step < length_of(lengths, row, tokens) * p.steps
    decaying = live & (step % p.steps == 0)
    at, token_at = (row * tokens * p.steps + step) * p.heads + head, (row * tokens + step // p.steps) * p.heads + head
    key_at = (at // (p.heads // p.key_heads))[:, None] * p.key_width
    query_at = (token_at // (p.heads // p.key_heads))[:, None] * p.key_width
    write_at = (mine * t.chunk + i[:, None]) * p.padded_keys
    pairs, scores = tl.zeros([t.chunk, t.chunk], tl.float32), tl.zeros([t.chunk, t.chunk], tl.float32)  # A and P

    for first in range(0, p.padded_keys, t.channels):
        channel = first + tl.arange(0, t.channels)[None, :]
        mask = live[:, None] & (channel < p.key_width)
        query, key = tl.load(q + query_at + channel, mask, 0.0), tl.load(k + key_at + channel, mask, 0.0)
        eraser = key if erase is None else tl.load(erase + key_at + channel, mask, 0.0)
        if p.decays > 1:
            own = _log_decays(decay + token_at[:, None] * p.key_width + channel, mask & decaying[:, None], t)
            g = tl.cumsum(own, 0)
            if p.erase_first:  # the clamp bounds this factor, which takes the step's own decay back
                eraser = eraser * tl.exp2(-own)
            pairs, scores = add_channelwise(pairs, scores, query, key, eraser, g, p.delta, t)
            last = tl.min(g, 0)[None, :]
            tl.store(logs + mine * p.padded_keys + channel, last)
            place = decayed + (mine * 2 * t.chunk + i[:, None]) * p.padded_keys + channel
            tl.store(place, query * tl.exp2(g))
            tl.store(place + t.chunk * p.padded_keys, eraser * tl.exp2(g))
            if not p.delta:
                tl.store(writes + write_at + channel, key * tl.exp2(last - g))
        elif p.delta:
            scores = fine_product(query, tl.trans(key), scores, t)
            pairs = fine_product(eraser, tl.trans(key), pairs, t)
        else:
            scores = product(query, tl.trans(key), scores, t)

    if p.decays <= 1:
        own = _log_decays(decay + token_at, decaying, t) if p.decays else tl.zeros([t.chunk], tl.float32)
        g = tl.cumsum(own, 0)
        tl.store(logs + mine * t.chunk + i, g)
        fade = tl.exp2(tl.where(i[:, None] >= i[None, :], g[:, None] - g[None, :], -float("inf")))
        pairs, scores = pairs * fade, scores * fade
        if p.erase_first:
            pairs *= tl.exp2(-own)[:, None]
    if p.delta:
        strength = tl.full([t.chunk], 1.0, tl.float32) if beta is None else tl.load(beta + at, live, 0.0)
        transform = invert(pairs * strength[:, None], t) * strength[None, :]  # T
        scores = fine_product(scores, transform, None, t)
    tl.store(reads + (mine * t.chunk + i[:, None]) * t.chunk + i[None, :], scores)

    if p.delta:
        if p.decays <= 1:
            transform *= tl.exp2(tl.min(g, 0) - g)[:, None]
        width: constexpr = min(t.channels, 32)  # any more of W at once would spill registers
        for first in range(0, p.padded_keys, width):
            channel = first + tl.arange(0, width)[None, :]
            mask = live[:, None] & (channel < p.key_width)
            key = tl.load(k + key_at + channel, mask, 0.0)
            if p.decays > 1:
                place = decay + token_at[:, None] * p.key_width + channel
                logged = tl.cumsum(_log_decays(place, mask & decaying[:, None], t), 0)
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
    p: constexpr,
    t: constexpr,
) -> None:
    """Takes some columns of one head's state through every chunk, and stores those columns of O.

    `k` is the erase key, if there is one: the delta rule has the keys that write in W.
    """
    parts: constexpr = (p.value_width + t.columns - 1) // t.columns
    row, head = tl.program_id(1).to(tl.int64), tl.program_id(0) // parts
    i, channel = tl.arange(0, t.chunk), tl.arange(0, p.padded_keys)
    column = tl.program_id(0) % parts * t.columns + tl.arange(0, t.columns)[None, :]
    keyed, valued = channel < p.key_width, column < p.value_width
    state += ((state_row(state_rows, row) * p.heads + head) * p.key_width + channel[:, None]) * p.value_width + column
    memory = tl.load(state, keyed[:, None] & valued, 0.0)
    length, chunks = length_of(lengths, row, tokens) * p.steps, tl.cdiv(tokens * p.steps, t.chunk)
    cell = i[:, None] * t.chunk + i[None, :]
    key_at = i[:, None] * (p.key_heads * p.key_width) + channel[None, :]
    scratch_at = i[:, None] * p.padded_keys + channel[None, :]
    value_at = i[:, None] * (p.heads * p.value_width) + column

    for chunk in tl.range(chunks, num_stages=t.stages):
        mine = (row * chunks + chunk) * p.heads + head
        first = (row * tokens * p.steps + chunk * t.chunk) * p.heads + head
        step = (chunk * t.chunk + i)[:, None]
        live = step < length
        # Queries and outputs have a row for each token. `token` counts from the one that the chunk begins in.
        first_token = (row * tokens + chunk * t.chunk // p.steps) * p.heads + head
        token = (chunk * t.chunk % p.steps + i[:, None]) // p.steps
        # `since` is the decay from the chunk's start to a token, `until` from a token to its end, and `whole` both.
        # `erase_since` ends where the erase key reads.
        if p.decays > 1:
            place = decayed + mine * (2 * t.chunk * p.padded_keys) + scratch_at
            query, key = tl.load(place), tl.load(place + t.chunk * p.padded_keys)
            since, erase_since = 1.0, 1.0  # it is in the queries and keys already
            whole = tl.exp2(tl.load(logs + mine * p.padded_keys + channel))[:, None]
        else:
            # One decay for all channels can scale the products, so that q and k are used as they are stored.
            key_first = first // (p.heads // p.key_heads) * p.key_width
            query_first = first_token // (p.heads // p.key_heads) * p.key_width
            query_at = token * (p.key_heads * p.key_width) + channel[None, :]
            query = tl.load(q + query_first + query_at, live & keyed[None, :], 0.0)
            key = tl.load(k + key_first + key_at, live & keyed[None, :], 0.0)
            g = tl.load(logs + mine * t.chunk + i)[:, None]
            last = tl.load(logs + mine * t.chunk + t.chunk - 1 + tl.zeros([1], tl.int32))[:, None]
            since, until, whole = tl.exp2(g), tl.exp2(last - g), tl.exp2(last)
            erase_since = since
            if p.erase_first:
                erase_since = tl.exp2(tl.load(logs + mine * t.chunk + i - 1, i > 0, 0.0))[:, None]
        before = memory.to(t.dtype)
        error = tl.load(v + first * p.value_width + value_at, live & valued, 0.0)  # E
        if p.delta:
            error = error - product(key, before, None, t) * erase_since
        if writes is None:
            memory = product(tl.trans(key), error * until, memory * whole, t)
        else:
            written = tl.load(writes + mine * (t.chunk * p.padded_keys) + scratch_at)
            memory = product(tl.trans(written), error, memory * whole, t)
        result = product(query, before, None, t) * since
        result = product(tl.load(reads + mine * (t.chunk * t.chunk) + cell), error, result, t)
        ends_token = (step < tokens * p.steps) & (step % p.steps == p.steps - 1)
        out_at = token * (p.heads * p.value_width) + column
        tl.store(out + first_token * p.value_width + out_at, result, ends_token & valued)
    tl.store(state, memory, keyed[:, None] & valued)
