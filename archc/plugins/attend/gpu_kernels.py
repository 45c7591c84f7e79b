"""Flash attention: a running softmax over the cache, the ring and the new tokens in turn.

The rows of a tile are (token, head) pairs of one key head, so that all its query heads share each read of the keys.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.numerics import LOG2_E, dot, narrow, tanh, widen
from archc.plugins.cache.gpu import length_of, past_of, state_row

UNSEEN = constexpr(-1e30)  # a running maximum before any key; finite, so that differences from it are defined


@dataclass(frozen=True)
class Problem:
    """The operator's static sizes. Absent sources have no capacity, and an absent selection has a `top` of 0."""

    dtype: tl.dtype
    scale: float
    score_cap: float  # 0 for none
    key_heads: int
    group: int  # query heads of a key head
    width: int
    front: int  # keys are read in two parts, so that 576 channels need not be padded to 1,024
    value_dim: int
    padded_front: int
    padded_tail: int
    padded_values: int
    capacity: int
    rate: int
    lists: int
    top: int
    block: int
    ring_capacity: int
    window: int
    chunked: bool


@dataclass(frozen=True)
class FlashTile:
    """The query rows of one program, and the keys that it takes at each step."""

    rows: int
    keys: int
    warps: int
    stages: int


@triton.jit
def flash(
    out: tensor,
    partials: tensor,
    weights: tensor,
    q: tensor,
    past: tensor,
    lengths: tensor,
    state_rows: tensor,
    keys: tensor,
    values: tensor,
    selection: tensor,
    ring_keys: tensor,
    ring_values: tensor,
    new_keys: tensor,
    new_values: tensor,
    sinks: tensor,
    tokens: tensor,
    splits: tensor,
    p: constexpr,
    t: constexpr,
) -> None:
    """Writes `out`, or with several splits each one's result and the log of its weight."""
    key_head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    backwards = tl.num_programs(0) - 1 - tl.program_id(0)  # late queries have the most keys, so they start first
    tile, split = backwards // splits, backwards % splits
    if p.top:
        parts: constexpr = (p.group + t.rows - 1) // t.rows
        member = tile % parts * t.rows + tl.arange(0, t.rows)
        earliest = tile // parts
        token = tl.full([t.rows], 0, tl.int32) + earliest
        stored = member < p.group
    else:
        pair = tile * t.rows + tl.arange(0, t.rows)
        earliest, token, member = tile * t.rows // p.group, pair // p.group, pair % p.group
        stored = token < tokens
    head = key_head * p.group + member
    # Queries are counted from the tile's earliest token. An index of 64 bits for each would not fit in the registers.
    before = (row * tokens + earliest) * (p.key_heads * p.group)
    query = (token - earliest) * (p.key_heads * p.group) + head
    q += before * p.width
    start = past_of(past, row)
    live = stored & (token < length_of(lengths, row, tokens))
    end = tl.where(live, start + token + 1, 0)  # each query sees positions below this

    front = _read(q, query * p.width, live, 0, p.front, p.padded_front).to(p.dtype)
    tail = front
    if p.padded_tail:
        tail = _read(q, query * p.width, live, p.front, p.width, p.padded_tail).to(p.dtype)
    peak, mass = tl.full([t.rows], UNSEEN, tl.float32), tl.zeros([t.rows], tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head, stored, 0.0) * LOG2_E, peak)
        mass = tl.where(split == 0, 1.0, mass)
    softmax = tl.zeros([t.rows, p.padded_values], tl.float32), peak, mass
    work = front, tail, split, splits
    mine = state_row(state_rows, row) * p.key_heads + key_head

    if p.capacity:
        if p.top:
            selection += ((row * tokens + earliest) * p.lists + key_head % p.lists) * p.top
        seen = tl.zeros_like(end), tl.minimum(end // p.rate, p.capacity)
        softmax = _sweep(softmax, work, seen, keys, values, selection, mine * p.capacity, 1, 0, keys, p, t)
    if p.window:
        oldest = (start + token) // p.window * p.window if p.chunked else tl.maximum(start + token + 1 - p.window, 0)
        seen = oldest, tl.minimum(end, start)
        first = mine * p.ring_capacity
        softmax = _sweep(softmax, work, seen, ring_keys, ring_values, None, first, 1, p.ring_capacity, ring_keys, p, t)
        seen = tl.maximum(oldest - start, 0), end - start
        first = row * tokens * p.key_heads + key_head
        softmax = _sweep(softmax, work, seen, new_keys, new_values, None, first, p.key_heads, 0, ring_keys, p, t)

    total, peak, mass = softmax
    mass = tl.where(mass > 0, mass, 1.0)
    total *= (1 / mass)[:, None]
    channel = tl.arange(0, p.padded_values)[None, :]
    mask = stored[:, None] & (channel < p.value_dim)
    if splits == 1:
        tl.store(out + before * p.value_dim + (query[:, None] * p.value_dim + channel), total, mask)
    else:
        part = before * splits + split
        tl.store(partials + part * p.value_dim + ((query * splits)[:, None] * p.value_dim + channel), total, mask)
        tl.store(weights + part + query * splits, peak + tl.log2(mass), stored)


@triton.jit
def _read(base: tensor, offsets: tensor, live: tensor, first: constexpr, end: constexpr, size: constexpr) -> tensor:
    """Channels first..end of some vectors, padded with zeros to `size`."""
    channel = first + tl.arange(0, size)[None, :]
    return tl.load(base + offsets[:, None] + channel, live[:, None] & (channel < end), 0)


@triton.jit
def _sweep(
    softmax: tl.tuple,
    work: tl.tuple,
    seen: tl.tuple,
    keys: tensor,
    values: tensor,
    selection: tensor,
    first: tensor,
    step: constexpr,
    wrap: constexpr,
    cache: tensor,
    p: constexpr,
    t: constexpr,
) -> tl.tuple:
    """Add this split's share of one source to the running softmax. Each query sees the entries low..high.

    Entry n is vector `first` + n * `step` of the source, with n taken modulo `wrap` in a ring. It is rounded as
    `cache` would hold it.
    """
    total, peak, mass = softmax
    front, tail, split, splits = work
    low, high = seen
    lowest, highest = tl.min(tl.where(low < high, low, 2**30)), tl.max(high)
    common_low, common_high = tl.max(low), tl.min(high)
    if selection is not None:
        begin, end = 0, tl.where(highest > 0, p.top * p.block, 0)
    else:
        begin, end = lowest, tl.maximum(highest, lowest)
    share = tl.cdiv(tl.cdiv(end - begin, t.keys), splits) * t.keys
    begin += split * share
    end = tl.minimum(end, begin + share)
    stored: constexpr = cache.dtype.element_ty
    keys += first * p.width
    if values is not None:
        values += first * p.value_dim

    for at in range(begin, end, t.keys):
        entry = at + tl.arange(0, t.keys)
        live = entry < end
        if selection is not None:
            run = tl.load(selection + entry // p.block, live, -1)
            entry = run * p.block + entry % p.block
            live = (run >= 0) & (run < p.capacity) & (entry < highest)  # a junk run could overflow `entry`
        vector = (entry % wrap if wrap else entry).to(tl.int64) * step
        k = widen(narrow(_read(keys, vector * p.width, live, 0, p.front, p.padded_front), stored), p.dtype)
        scores = dot(front, tl.trans(k))
        if p.padded_tail:
            rest = _read(keys, vector * p.width, live, p.front, p.width, p.padded_tail)
            scores = dot(tail, tl.trans(widen(narrow(rest, stored), p.dtype)), scores)
        if p.score_cap > 0:
            scores = tanh(scores * (p.scale / p.score_cap)) * (p.score_cap * LOG2_E)
        else:
            scores *= p.scale * LOG2_E
        if selection is not None:
            # `highest` is always positive here. Without a branch between the two products, Triton gives every group
            # of four warps all of a tall tile's scores to compute, and the copies spill.
            if t.rows < 64 or highest > 0:
                scores = tl.where(live[None, :], scores, -float("inf"))
        elif (at < common_low) | (at + t.keys > common_high):
            visible = (entry[None, :] >= low[:, None]) & (entry[None, :] < high[:, None])
            scores = tl.where(visible, scores, -float("inf"))

        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * fade + tl.sum(shares, 1)
        v = k
        if values is not None:
            v = widen(
                narrow(_read(values, vector * p.value_dim, live, 0, p.value_dim, p.padded_values), stored), p.dtype
            )
        total = dot(shares.to(p.dtype), v, total * fade[:, None])
    return total, peak, mass


@triton.jit
def merge(
    out: tensor, partials: tensor, weights: tensor, splits: tensor, width: constexpr, most: constexpr, tile: constexpr
) -> None:
    """The weighted mean of one query's splits."""
    query, split = tl.program_id(0), tl.arange(0, most)
    channel = tl.program_id(1) * tile + tl.arange(0, tile)
    logs = tl.load(weights + query * splits + split, split < splits, -float("inf"))
    mask = (split < splits)[:, None] & (channel < width)[None, :]
    parts = tl.load(partials + (query * splits + split)[:, None] * width + channel[None, :], mask, 0.0)
    shares = tl.exp2(logs - tl.max(logs))
    tl.store(out + query * width + channel, tl.sum(parts * shares[:, None], 0) / tl.sum(shares), channel < width)
