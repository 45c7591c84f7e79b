"""An exact top-k of one list of scores by one program, in two reads of the list and with no sort.

Lane i of the program looks after scores i, i + span, i + 2 span and so on, so neither read synchronises threads.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.numerics import LEAST
from archc.plugins.cache.gpu import length_of, past_of
from archc.plugins.select.gpu_candidates import entry_at

PLACES = constexpr(2**30)  # more than any list has
FLAGS = constexpr(30)  # that a lane keeps in one integer


@triton.jit
def keep_best(
    out: tensor,
    scores: tensor,
    places: tensor,
    candidates: tensor,
    past: tensor,
    lengths: tensor,
    tokens: tensor,
    first: tensor,
    count: tensor,
    p: constexpr,
    top: constexpr,
    span: constexpr,
) -> None:
    row, token = tl.program_id(1).to(tl.int64), first + tl.program_id(0) // p.lists
    if candidates is None:
        runs = tl.cdiv((past_of(past, row) + token + 1 + p.ahead) // p.rate, p.block)
        runs = tl.minimum(tl.where(token < length_of(lengths, row, tokens), runs, 0), p.stride)
    else:
        candidates += (row * count + token - first) * (1 + p.candidates)
        runs = tl.load(candidates)
    out += ((row * tokens + first) * p.lists + tl.program_id(0)) * top
    mine = (row * count * p.lists + tl.program_id(0)) * p.stride
    lane = tl.arange(0, span)
    if runs <= top:
        tl.store(out + lane, tl.where(lane < runs, lane, -1), lane < top)
    elif p.stride <= span:
        _finish(out, scores + mine, None, runs, top, span)
    else:
        shortlisted = _shortlist(scores + mine, places + mine, runs, top, span)
        _finish(out, scores + mine, places + mine, shortlisted, top, span)
    if candidates is not None:
        tl.debug_barrier()
        kept = lane < tl.minimum(runs, top)
        tl.store(out + lane, entry_at(candidates, tl.load(out + lane, kept, 0), kept, p), kept)


@triton.jit
def _chunk(scores: tensor, at: tensor, runs: tensor, span: constexpr) -> tensor:
    """A vector-wide read; lists are padded to 16 scores."""
    place = at + tl.arange(0, span)
    return tl.where(place < runs, tl.load(scores + place, place < tl.cdiv(runs, 16) * 16), LEAST)


@triton.jit
def _shortlist(scores: tensor, places: tensor, runs: tensor, top: constexpr, span: constexpr) -> tensor:
    """List the places of the scores that could be among the best, and return their number.

    A bar that `top` of the lanes' maxima reach is at most the true one. With twice as many lanes as `top`, it
    lets through about 1.5 `top` scores.
    """
    maxima = tl.full([span], LEAST, tl.int32)
    for at in tl.range(0, runs, span, num_stages=4):
        maxima = tl.maximum(maxima, _chunk(scores, at, runs, span))
    lowest = tl.min(tl.where(maxima > LEAST, maxima, 2**31 - 1))
    bar = _bar(maxima, lowest, tl.max(maxima), scores, places, 0, top, top // 8, span)

    kept = 0
    for begin in range(0, runs, FLAGS * span):
        flags, passed, flag = tl.zeros([span], tl.int32), tl.zeros([span], tl.int32), 1
        for at in tl.range(begin, tl.minimum(begin + FLAGS * span, runs), span, num_stages=4):
            reached = (_chunk(scores, at, runs, span) >= bar).to(tl.int32)
            flags, passed, flag = flags + reached * flag, passed + reached, flag * 2
        index = kept + tl.cumsum(passed, 0) - passed
        for turn in range(tl.max(passed)):
            earliest = flags & -flags
            exponent = (earliest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            tl.store(places + index + turn, begin + exponent * span + tl.arange(0, span), flags != 0)
            flags -= earliest
        kept += tl.sum(passed)
    tl.debug_barrier()
    return kept


@triton.jit
def _ranks(scores: tensor, places: tensor, at: tensor, size: tensor, span: constexpr) -> tensor:
    """Some candidates as distinct integers, in the order of their scores and then of their places reversed.

    Without `places`, every score is a candidate.
    """
    index = at + tl.arange(0, span)
    place = index if places is None else tl.load(places + index, index < size, 0)
    return tl.load(scores + place, index < size, LEAST).to(tl.int64) * PLACES + (~place & (PLACES - 1))


@triton.jit
def _bar(
    head: tensor,
    low: tensor,
    high: tensor,
    scores: tensor,
    places: tensor,
    size: tensor,
    top: constexpr,
    slack: constexpr,
    span: constexpr,
) -> tensor:
    """By bisection, a bar that `top` to `top` + `slack` values reach, or else the highest that more of them reach.

    The values are `head` and then, rarely, the ranks of the rest of `size` candidates.
    """
    low, high = low.to(tl.int64), high.to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        reached = (head >= middle.to(head.dtype)).to(tl.int32)
        for at in range(span, size, span):
            reached += (_ranks(scores, places, at, size, span) >= middle).to(tl.int32)
        count = tl.sum(reached)
        low = tl.where(count >= top, middle, low)
        high = tl.where(count < top, middle - 1, tl.where(count <= top + slack, middle, high))
    return low.to(head.dtype)


@triton.jit
def _finish(out: tensor, scores: tensor, places: tensor, size: tensor, top: constexpr, span: constexpr) -> None:
    head = _ranks(scores, places, 0, size, span)
    low, high = tl.where(tl.arange(0, span) < size, head, 2**62), head
    for at in range(span, size, span):
        high = tl.maximum(high, _ranks(scores, places, at, size, span))
    bar = _bar(head, tl.min(low), tl.max(high), scores, places, size, top, 0, span)
    kept = 0
    for at in range(0, size, span):
        ranks = _ranks(scores, places, at, size, span)
        won = (ranks >= bar).to(tl.int32)
        tl.store(out + kept + tl.cumsum(won, 0) - 1, ~ranks & (PLACES - 1), won != 0)
        kept += tl.sum(won)
