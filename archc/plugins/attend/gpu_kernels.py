"""Flash attention: a running softmax over the cache, the ring and the new tokens in turn.

The rows of a tile are (token, head) pairs of one key head, so that all its query heads share each read of the keys.
"""

from dataclasses import dataclass
from types import FunctionType

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.numerics import LOG2_E, dot, narrow, widen
from archc.plugins.attend import rules
from archc.plugins.cache.gpu import length_of, past_of, state_row

UNSEEN = constexpr(-1e30)  # a running maximum before any key; finite, so that differences from it are defined
# Triton's interpreter takes only a function that has `tl` among its globals.
oldest_seen = triton.jit(FunctionType(rules.oldest_seen.__code__, {**vars(rules), "tl": tl}))


@dataclass(frozen=True)
class Problem:
    """The operator's static sizes. Absent sources have no capacity, and an absent selection has a `top` of 0."""

    dtype: tl.dtype
    scale: float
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
    sinks_vary: bool  # from token to token
    extent: int  # of the relative bias
    query_terms: int
    query_terms_vary: bool
    key_terms: int
    term_heads: int  # that have key terms of their own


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
    biases: tensor,
    query_terms: tensor,
    key_terms: tensor,
    ring_terms: tensor,
    new_terms: tensor,
    tokens: tensor,
    splits: tensor,
    score: constexpr,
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
        sink = tl.load(sinks + before + query if p.sinks_vary else sinks + head, live, 0.0)
        peak = tl.where(split == 0, sink.to(tl.float32) * LOG2_E, peak)
        mass = tl.where(split == 0, 1.0, mass)
    softmax = tl.zeros([t.rows, p.padded_values], tl.float32), peak, mass
    own_terms = ()
    for term in tl.static_range(p.query_terms):
        place = term * p.key_heads * p.group + head
        if p.query_terms_vary:
            place += (before + query - head) * p.query_terms
        own_terms += (tl.load(query_terms + place, live, 0.0).to(tl.float32)[:, None],)  # type: ignore[assignment]
    if biases is not None:
        biases += (before + query) * p.extent
    work = front, tail, split, splits, start + token, head, own_terms
    held = state_row(state_rows, row)
    mine, term_rows = held * p.key_heads + key_head, p.key_terms * p.term_heads

    if p.capacity:
        if p.top:
            selection += ((row * tokens + earliest) * p.lists + key_head % p.lists) * p.top
        seen = tl.zeros_like(end), tl.minimum(end // p.rate, p.capacity)
        places = mine * p.capacity, 1, p.rate, p.rate - 1, held * term_rows * p.capacity, p.capacity, 1
        softmax = _sweep(softmax, work, seen, places, keys, values, key_terms, selection, 0, keys, biases, score, p, t)
    if p.window:
        oldest = tl.maximum(oldest_seen(start + token, p.window, p.chunked), 0)
        seen = oldest, tl.minimum(end, start)
        size: constexpr = p.ring_capacity
        places = mine * size, 1, 1, 0, held * term_rows * size, size, 1
        softmax = _sweep(
            softmax, work, seen, places, ring_keys, ring_values, ring_terms, None, size, ring_keys, biases, score, p, t
        )
        seen = tl.maximum(oldest - start, 0), end - start
        places = row * tokens * p.key_heads + key_head, p.key_heads, 1, start, row * tokens * term_rows, 1, term_rows
        softmax = _sweep(
            softmax, work, seen, places, new_keys, new_values, new_terms, None, 0, ring_keys, biases, score, p, t
        )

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
    places: tl.tuple,
    keys: tensor,
    values: tensor,
    terms: tensor,
    selection: tensor,
    wrap: constexpr,
    cache: tensor,
    biases: tensor,
    score: constexpr,
    p: constexpr,
    t: constexpr,
) -> tl.tuple:
    """Add this split's share of one source to the running softmax. Each query sees the entries low..high.

    Entry n is vector `first` + n * `step` of the source, with n taken modulo `wrap` in a ring. It is rounded as
    `cache` would hold it. Its position is n * `rate` + `origin`, and its term in row r of the terms is element
    `first_term` + r * `row_step` + n * `term_step`.
    """
    total, peak, mass = softmax
    front, tail, split, splits, position, head, own_terms = work
    first, step, rate, origin, first_term, row_step, term_step = places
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
        place = (entry % wrap if wrap else entry).to(tl.int64)
        vector = place * step
        k = widen(narrow(_read(keys, vector * p.width, live, 0, p.front, p.padded_front), stored), p.dtype)
        scores = dot(front, tl.trans(k))
        if p.padded_tail:
            rest = _read(keys, vector * p.width, live, p.front, p.width, p.padded_tail)
            scores = dot(tail, tl.trans(widen(narrow(rest, stored), p.dtype)), scores)
        if biases is None and score is None:
            scores *= p.scale * LOG2_E
        else:
            scores *= p.scale
            distance = position[:, None] - (entry * rate + origin)[None, :]
            if biases is not None:
                near = (low < high)[:, None] & (distance >= 0) & (distance < p.extent)
                scores += tl.load(biases[:, None] + distance, near, 0.0).to(tl.float32)
            if score is not None:
                pair = scores, distance.to(tl.float32), position.to(tl.float32)[:, None], head.to(tl.float32)[:, None]
                pair += own_terms
                for term in tl.static_range(p.key_terms):
                    found = terms + first_term + (_term_row(term, head, p) * row_step + place[None, :] * term_step)
                    pair += (tl.load(found, live[None, :], 0.0).to(tl.float32),)
                scores = tl.broadcast_to(score(*pair), scores.shape)
            scores *= LOG2_E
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
def _term_row(term: constexpr, head: tensor, p: constexpr) -> tensor:
    """The row of the keys' terms that each query reads. Where the whole tile reads one, it is loaded only once."""
    if p.term_heads == p.key_heads:
        return (term * p.term_heads + tl.program_id(1)).to(tl.int64)
    else:
        return (term * p.term_heads + tl.minimum(head, p.term_heads - 1)).to(tl.int64)[:, None]


@triton.jit
def relative_biases(
    out: tensor,
    relative: tensor,
    profiles: tensor,
    queries: tensor,
    rank: constexpr,
    padded_rank: constexpr,
    extent: constexpr,
    tile: constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    distance = tl.program_id(1) * tile + tl.arange(0, tile)
    dtype = out.dtype.element_ty
    left = _read(relative, query * rank, query < queries, 0, rank, padded_rank).to(dtype)
    right = _read(profiles, distance * rank, distance < extent, 0, rank, padded_rank).to(dtype)
    mask = (query < queries)[:, None] & (distance < extent)[None, :]
    tl.store(out + query[:, None] * extent + distance[None, :], dot(left, tl.trans(right)), mask)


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
