"""The GPU kernel that scores runs of entries.

Keys are a product's rows and (token, ranking, head) its columns, so the sum over a list's heads stays within a warp.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.numerics import dot, ordered, widen
from archc.plugins import select
from archc.plugins.cache.gpu import length_of, past_of, state_row
from archc.plugins.select.gpu_candidates import entry_at

LARGEST = constexpr(select.LARGEST)


@triton.jit
def score_runs(
    scores: tensor,
    q: tensor,
    keys: tensor,
    weights: tensor,
    candidates: tensor,
    state_rows: tensor,
    past: tensor,
    lengths: tensor,
    tokens: tensor,
    first: tensor,
    count: tensor,
    p: constexpr,
    t: constexpr,
    score: constexpr,
    pool: constexpr,
) -> None:
    row, key_head = (tl.program_id(2) // p.key_heads).to(tl.int64), tl.program_id(2) % p.key_heads
    start, length = past_of(past, row) + first, tl.minimum(length_of(lengths, row, tokens) - first, count)
    keys += (state_row(state_rows, row) * p.key_heads + key_head) * p.capacity * p.width
    if candidates is not None:
        candidates += (row * count + tl.program_id(1)) * (1 + p.candidates)

    column, channel = tl.arange(0, t.tokens * p.padded_lists * p.padded_summed), tl.arange(0, p.padded_width)[None, :]
    token, ranking, counted = _lists(column // p.padded_summed, key_head, length, p, t)
    counted &= column % p.padded_summed < p.heads // p.lists
    query = (row * tokens + first + token) * p.heads + ranking * (p.heads // p.lists) + column % p.padded_summed
    queries = tl.load(q + query[:, None] * p.width + channel, counted[:, None] & (channel < p.width), 0.0).to(p.dtype)
    weight = None if weights is None else tl.load(weights + query, counted, 0.0)[None, :]
    log_mass = None
    if p.softmax:
        log_mass = _log_mass(queries, keys, candidates, _places(candidates, start + token, counted, p), p, t)

    token, ranking, live = _lists(tl.arange(0, t.tokens * p.padded_lists), key_head, length, p, t)
    visible = _places(candidates, start + token, live, p)
    begun = visible
    if p.ahead:
        begun = tl.where(live, tl.minimum((start + token + 1 + p.ahead) // p.rate, p.capacity + 1), 0)[None, :]
    scores += (((row * count + token) * p.lists + ranking) * p.stride)[None, :]
    most = tl.max(visible)
    member = tl.arange(0, t.runs * t.entries)[:, None]

    for at in range(tl.program_id(0) * t.runs, tl.cdiv(tl.max(begun), p.block), tl.num_programs(0) * t.runs):
        origin = (at + member // t.entries) * p.block
        if pool is None:
            best = tl.full([t.runs, visible.shape[1]], -float("inf"), tl.float32)
            for offset in tl.static_range(0, p.block, t.entries):
                inner = offset + member % t.entries
                place = origin + inner
                products = _products(queries, keys, candidates, place, (inner < p.block) & (place < most), p)
                found = _entry_scores(products, weight, log_mass, counted, p, score)
                if p.block > 1:
                    found = tl.where((inner < p.block) & (place < visible), found, -float("inf"))
                    found = tl.maximum(best, tl.max(tl.reshape(found, [t.runs, t.entries, visible.shape[1]]), 1))
                best = found
        else:
            best = tl.zeros([t.runs, visible.shape[1]], tl.float32)
            for step in range(p.block):
                products = _products(queries, keys, candidates, origin + step, origin + step < most, p)
                found = _entry_scores(products, weight, log_mass, counted, p, score)
                best = tl.where(step == 0, found, tl.where(origin + step < visible, pool(best, found), best))
        if score is not None or pool is not None:
            best = tl.minimum(tl.maximum(best, -LARGEST), LARGEST)
        run = at + tl.arange(0, t.runs)[:, None]
        behind = tl.cdiv(begun, p.block) - 1 - run
        if p.local:
            best = tl.where(behind < p.local, float("inf"), best)
        if p.initial:
            best = tl.where(run < p.initial, float("inf"), best)
        tl.store(scores + run, ordered(best), behind >= 0)


@triton.jit
def _lists(index: tensor, key_head: tensor, length: tensor, p: constexpr, t: constexpr) -> tuple[tensor, ...]:
    """The token and the list that each of a tile's lists stands for, and whether it is more than padding."""
    token, own = tl.program_id(1) * t.tokens + index // p.padded_lists, index % p.padded_lists
    return token, key_head * (p.lists // p.key_heads) + own, (token < length) & (own < p.lists // p.key_heads)


@triton.jit
def _places(candidates: tensor, position: tensor, live: tensor, p: constexpr) -> tensor:
    """[1, columns]: how many entries the queries at these positions score."""
    places = tl.minimum((position + 1) // p.rate, p.capacity) if candidates is None else tl.load(candidates)
    return tl.where(live, places, 0)[None, :]


@triton.jit
def _products(queries: tensor, keys: tensor, candidates: tensor, place: tensor, live: tensor, p: constexpr) -> tensor:
    channel = tl.arange(0, p.padded_width)[None, :]
    entry = place if candidates is None else entry_at(candidates, place, live, p)
    found = tl.load(keys + entry.to(tl.int64) * p.width + channel, live & (channel < p.width), 0)
    return dot(widen(found, p.dtype), tl.trans(queries)) * p.scale


@triton.jit
def _log_mass(queries: tensor, keys: tensor, candidates: tensor, visible: tensor, p: constexpr, t: constexpr) -> tensor:
    """The logarithm of each column's softmax denominator, from a pass of its own."""
    peak, mass = tl.full(visible.shape, -1e30, tl.float32), tl.zeros(visible.shape, tl.float32)
    most = tl.max(visible)
    for at in range(0, most, t.runs * t.entries):
        place = at + tl.arange(0, t.runs * t.entries)[:, None]
        products = tl.where(
            place < visible, _products(queries, keys, candidates, place, place < most, p), -float("inf")
        )
        higher = tl.maximum(peak, tl.max(products, 0)[None, :])
        peak, mass = higher, mass * tl.exp(peak - higher) + tl.sum(tl.exp(products - higher), 0)[None, :]
    return tl.where(visible > 0, peak + tl.log(tl.maximum(mass, 1.0)), 0.0)


@triton.jit
def _entry_scores(
    terms: tensor, weight: tensor, log_mass: tensor, counted: tensor, p: constexpr, score: constexpr
) -> tensor:
    """Products as a score for each entry and list."""
    if p.softmax:
        terms = tl.exp(tl.minimum(terms - log_mass, 0.0))
    if score is not None:
        terms = score(terms) if weight is None else score(terms, weight)
    elif weight is not None:
        terms = tl.maximum(terms, 0.0) * weight
    if p.softmax or score is not None:  # otherwise a column of padding is already zero
        terms = tl.where(counted[None, :], terms, 0.0)
    if p.padded_summed > 1:
        terms = tl.sum(tl.reshape(terms, [terms.shape[0], terms.shape[1] // p.padded_summed, p.padded_summed]), 2)
    return terms
