"""Selection on a GPU. Each turn scores a slab of queries into bounded scratch, then finds each one's best runs."""

from dataclasses import dataclass

import triton.language as tl
from torch import fx

from archc.codegen.gpu.planner import PROCESSORS, Buffer, Planner, element
from archc.codegen.gpu.sizes import BATCH, TOKENS, TURN, Size, blocks, padded
from archc.codegen.gpu.source import elementwise
from archc.plugins.select.gpu_candidates import order_candidates
from archc.plugins.select.gpu_scores import score_runs
from archc.plugins.select.gpu_top import keep_best

SLAB = 2**26  # scores in memory at once


@dataclass(frozen=True)
class Problem:
    dtype: tl.dtype
    heads: int
    key_heads: int
    lists: int
    width: int
    capacity: int
    rate: int
    block: int
    local: int
    initial: int
    ahead: int  # a run counts if it has an entry this many tokens after the query
    scale: float
    softmax: bool
    candidates: int  # runs in `among`
    among_block: int
    stride: int  # between two lists' scores
    padded_lists: int  # of a key head
    padded_summed: int  # heads of a list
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
    initial: int,
    unfinished: bool,
    lists: int | None,
    scale: float,
    softmax: bool,
    score: fx.Graph | None,
    pool: fx.Graph | None,
    among: Buffer | None,
    among_block: int,
) -> None:
    (out,), heads, (key_heads, capacity, width) = plan.outputs, q.shape[0], keys.shape
    lists, listed = out.shape[0], among.shape[1] if among else 0
    runs = blocks(listed * among_block or capacity + unfinished, block)
    stride, padded_lists = blocks(runs, 16) * 16, padded(lists // key_heads)
    # A product has at least 16 columns. Where each token has its own entries, one token must fill them.
    padded_summed = padded(heads // lists, blocks(16, padded_lists) if among else 1)
    problem = Problem(
        element(plan.dtype),
        *(heads, key_heads, lists, width, capacity),
        *(rate, block, local, initial, (rate - 1) * unfinished),
        *(scale, softmax, listed, among_block),
        *(stride, padded_lists, padded_summed, padded(width, 16)),
    )

    # A slab is the same tokens of every row, so scratch grows with the batch only once it is down to one token.
    slab = (max(1, SLAB // (lists * stride)) // BATCH).at_least(1).at_most(TOKENS)
    room = (BATCH * TOKENS * (lists * stride)).at_most((BATCH * (lists * stride)).at_least(SLAB))
    scores, places = plan.scratch("int32", room), plan.scratch("int32", room)
    plan.turns = (TOKENS + slab - 1) // slab
    first = TURN * slab
    count = slab.at_most(TOKENS - first)
    where = past, lengths, TOKENS, first, count

    candidates = plan.scratch("int32", room // (lists * stride), 1 + listed) if among else None
    if among:
        plan.launch(order_candidates, (count, BATCH), candidates, among, *where, problem, padded(listed, 2))

    functions = [function and elementwise(function) for function in (score, pool)]
    for tile, when in _tiles(plan, problem, one_by_one=bool(pool)).items():
        query_tiles, heads_in_batch = count.blocks(tile.tokens), BATCH * key_heads
        splits = (4 * PROCESSORS // (query_tiles * heads_in_batch)).at_most(blocks(runs, tile.runs)).at_least(1)
        grid = 1 if softmax else splits, query_tiles, heads_in_batch  # a softmax needs all of a query's entries
        operands = scores, q, keys, weights, candidates, plan.state_rows
        plan.launch(score_runs, grid, *operands, *where, problem, tile, *functions, when=when, stages=3)

    span = min(padded(max(2 * top, 1024)), padded(max(runs, top), 32))
    warps = min(max(span // 512, 4), 16)
    plan.launch(
        keep_best, (count * lists, BATCH), out, scores, places, candidates, *where, problem, top, span, warps=warps
    )


def _tiles(plan: Planner, problem: Problem, *, one_by_one: bool) -> dict[ScoreTile, Size | int]:
    """Each tile, with the sizes that it serves. A traced pooling takes a run's entries `one_by_one`."""
    vectors = plan.shared // (problem.padded_width * plan.itemsize)
    side = 16 if plan.dtype == "float32" else min(128, max(16, padded(vectors // 4 + 1) // 2))
    keys = side if problem.block > 64 else min(side, 64)
    entries = 1 if one_by_one else min(padded(problem.block), keys)
    small, large = (
        ScoreTile(max(1, columns // (problem.padded_lists * problem.padded_summed)), keys // entries, entries)
        for columns in (16, side if keys <= 64 else 64)
    )
    if small == large or problem.candidates:
        return {small: 1}
    return {small: small.tokens >= TOKENS, large: small.tokens < TOKENS}
