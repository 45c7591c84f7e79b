"""Selection on a GPU. Each turn scores a slab of queries into bounded scratch, then finds each one's best runs."""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.numerics import dot, ordered, widen
from archc.codegen.gpu.planner import PROCESSORS, Buffer, Planner, element
from archc.codegen.gpu.sizes import BATCH, TOKENS, TURN, Size, blocks, padded
from archc.plugins.cache.gpu import length_of, past_of, state_row
from archc.plugins.select.gpu_top import keep_best

SLAB = 2**26  # scores in memory at once


@dataclass(frozen=True)
class Problem:
    dtype: tl.dtype
    heads: int
    width: int
    capacity: int
    rate: int
    block: int
    local: int
    lists: int
    stride: int  # between two lists' scores
    padded_heads: int
    padded_width: int


@dataclass(frozen=True)
class ScoreTile:
    """The queries and index keys that one program scores."""

    tokens: int
    runs: int
    entries: int  # of each run at once


def select(
    plan: Planner,
    q: Buffer,
    keys: Buffer,
    past: Buffer,
    lengths: Buffer,
    *,
    top: int,
    weights: Buffer | None,
    rate: int,
    block: int,
    local: int,
) -> None:
    (out,), (heads, width), capacity = plan.outputs, q.shape, keys.shape[1]
    lists, runs = out.shape[0], blocks(capacity, block)
    stride = blocks(runs, 16) * 16
    sizes = heads, width, capacity, rate, block, local, lists, stride, padded(heads), padded(width, 16)
    problem = Problem(element(plan.dtype), *sizes)

    # A slab is the same tokens of every row, so scratch grows with the batch only once it is down to one token.
    slab = (max(1, SLAB // (lists * stride)) // BATCH).at_least(1).at_most(TOKENS)
    room = (BATCH * TOKENS * (lists * stride)).at_most((BATCH * (lists * stride)).at_least(SLAB))
    scores, places = plan.scratch("int32", room), plan.scratch("int32", room)
    plan.turns = (TOKENS + slab - 1) // slab
    first = TURN * slab
    count = slab.at_most(TOKENS - first)
    where = past, lengths, TOKENS, first, count

    for tile, when in _tiles(plan, problem).items():
        query_tiles = count.blocks(tile.tokens)
        splits = (4 * PROCESSORS // (query_tiles * BATCH)).at_most(blocks(runs, tile.runs)).at_least(1)
        grid = splits, query_tiles, BATCH
        plan.launch(_score, grid, scores, q, keys, weights, plan.state_rows, *where, problem, tile, when=when, stages=3)

    span = min(padded(max(2 * top, 1024)), padded(runs, 32))
    ranking = rate, block, lists, stride, top, span
    warps = min(max(span // 512, 4), 16)
    plan.launch(keep_best, (count * lists, BATCH), out, scores, places, *where, *ranking, warps=warps)


def _tiles(plan: Planner, problem: Problem) -> dict[ScoreTile, Size | int]:
    """Each tile, with the sizes that it serves."""
    vectors = plan.shared // (problem.padded_width * plan.itemsize)
    side = 16 if plan.dtype == "float32" else min(128, max(16, padded(vectors // 4 + 1) // 2))
    keys = side if problem.block > 64 else min(side, 64)
    entries = min(padded(problem.block), keys)
    small, large = (
        ScoreTile(max(1, columns // problem.padded_heads), keys // entries, entries)
        for columns in (16, side if keys <= 64 else 64)
    )
    return {small: 1} if small == large else {small: small.tokens >= TOKENS, large: small.tokens < TOKENS}


@triton.jit
def _score(
    scores: tensor,
    q: tensor,
    keys: tensor,
    weights: tensor,
    state_rows: tensor,
    past: tensor,
    lengths: tensor,
    tokens: tensor,
    first: tensor,
    count: tensor,
    p: constexpr,
    t: constexpr,
) -> None:
    """Keys are the product's rows and (token, head) pairs its columns, so the sum over heads stays within a warp."""
    row = tl.program_id(2).to(tl.int64)
    start, length = past_of(past, row) + first, tl.minimum(length_of(lengths, row, tokens) - first, count)
    base = tl.program_id(1) * t.tokens
    pair, channel = tl.arange(0, t.tokens * p.padded_heads), tl.arange(0, p.padded_width)[None, :]
    token, head = base + pair // p.padded_heads, pair % p.padded_heads
    live = (token < length) & (head < p.heads)
    query = (row * tokens + first + token) * p.heads + head
    queries = tl.load(q + query[:, None] * p.width + channel, live[:, None] & (channel < p.width), 0.0).to(p.dtype)
    if weights is not None:
        weight = tl.load(weights + query, live, 0.0)
        token = base + tl.arange(0, t.tokens)
        head, live = tl.zeros_like(token), token < length
    visible = tl.where(live, tl.minimum((start + token + 1) // p.rate, p.capacity), 0)[None, :]
    scores += (((row * count + token) * p.lists + head) * p.stride)[None, :]
    keys += state_row(state_rows, row) * p.capacity * p.width
    most = tl.max(visible)
    member = tl.arange(0, t.runs * t.entries)[:, None]

    for at in range(tl.program_id(0) * t.runs, tl.cdiv(most, p.block), tl.num_programs(0) * t.runs):
        best = tl.full([t.runs, visible.shape[1]], -float("inf"), tl.float32)
        for offset in tl.static_range(0, p.block, t.entries):
            inner = offset + member % t.entries
            entry = (at + member // t.entries) * p.block + inner
            k = tl.load(
                keys + entry.to(tl.int64) * p.width + channel,
                (inner < p.block) & (entry < most) & (channel < p.width),
                0,
            )
            score = dot(widen(k, p.dtype), tl.trans(queries))
            if weights is not None:
                score = tl.maximum(score, 0.0) * weight[None, :]
                score = tl.sum(tl.reshape(score, [t.runs * t.entries, t.tokens, p.padded_heads]), 2)
            if p.block > 1:
                score = tl.where((inner < p.block) & (entry < visible), score, -float("inf"))
                score = tl.maximum(best, tl.max(tl.reshape(score, [t.runs, t.entries, visible.shape[1]]), 1))
            best = score
        run = at + tl.arange(0, t.runs)[:, None]
        behind = tl.cdiv(visible, p.block) - 1 - run
        if p.local:
            best = tl.where(behind < p.local, float("inf"), best)
        tl.store(scores + run, ordered(best), behind >= 0)
