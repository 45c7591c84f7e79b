"""Selection on the CPU. Scores exist for one group of queries at a time, and top-k is a search for a threshold."""

from typing import NamedTuple

from archc.codegen.cpu import vectors as v
from archc.codegen.cpu.calls import allocate, parallel, release
from archc.codegen.cpu.dialect import Call, Ptr, inlined, routine
from archc.codegen.cpu.launch import Absent, Field, Launch, Machine, Result
from archc.codegen.cpu.memory import address, cast, cdiv, itemsize, load, load_tile, round_up, store, store_tile
from archc.codegen.cpu.panels import PANEL, ROWS, VECTORS, left_stride, multiply, panel_of_columns, stage
from archc.codegen.cpu.processors import DEPTH, LANES
from archc.ir.value import Value
from archc.plugins.cache.cpu import any_wanted, state_row

QUERY_ROWS = 1024  # heads of all the tokens of a group: these stay in the second-level cache
SCORES = 2**23  # held at once, unless one token has more
SPAN = 512  # entries that a task scores
PRODUCT_ROWS = 96  # multiplied at once, unless one token has more heads


class Group(NamedTuple):
    """Consecutive tokens of one row."""

    row: int
    first: int
    tokens: int
    queries: Ptr  # staged
    scores: Ptr  # [tokens, lists, stride]
    stride: int


def select(on: Machine, q: Value, keys: Value, weights: Value | None, **operands: Value | int) -> Launch:
    fields: dict[str, Field] = {**operands, "q": q, "keys": keys, "weights": weights or Absent(), "out": Result()}
    fields |= {"heads": q.shape[0], "width": q.shape[1], "size": keys.shape[1], "lists": 1 if weights else q.shape[0]}
    return Launch(select_kernel, fields | {"operand": on.operand(), "wanted": on.wanted or Absent("int32")})


@inlined
def _visible(c: Call, row: int, t: int) -> int:
    """Entries that a token sees."""
    return (c.past[row] + t + 1) // c.rate if t < c.lengths[row] else 0


@routine
def select_kernel(c: Call) -> None:
    stride = left_stride(c.width)
    for row in range(c.batch):
        length = c.lengths[row]
        runs = round_up(cdiv(_visible(c, row, length - 1), c.block), LANES) + PANEL
        most = min(c.tokens, max(1, min(QUERY_ROWS // c.heads, SCORES // (runs * c.lists))))
        staged = most * c.heads * stride * itemsize(c.operand)
        memory = allocate(c, staged + 4 * most * c.lists * runs)
        if not address(memory):
            return
        queries, scores = cast(memory, c.operand), cast(memory + staged, "float32")
        for first in range(0, c.tokens, most):
            tokens = min(most, length - first)
            group = Group(row, first, tokens, queries, scores, runs)
            entries = _visible(c, row, first + tokens - 1)
            # With no more entries than that, every run wins.
            if tokens > 0 and entries > c.top * c.block and any_wanted(c, row, first, first + tokens):
                q = c.q + (row * c.tokens + first) * c.heads * c.width
                for i in range(tokens * c.heads):
                    stage(queries + i * stride, q + i * c.width, c.width, round_up(c.width, DEPTH), 1.0)
                span = max(1, SPAN // c.block) * c.block
                parallel(_score, cdiv(entries, span), True, (c, group, span))
            parallel(_keep_best, min(most, c.tokens - first) * c.lists, True, (c, group))
        release(memory)


@routine
def _score(task: int, c: Call, group: Group, span: int) -> None:
    row, first, tokens, queries, scores, runs = group
    together, stride = min(tokens, max(1, PRODUCT_ROWS // c.heads)), left_stride(c.width)
    panel_bytes = round_up(c.width, DEPTH) * PANEL * itemsize(c.operand)
    memory = allocate(c, panel_bytes + PANEL * (8 + 4 * together * c.heads))
    if not address(memory):
        return
    panel, table = cast(memory, c.operand), cast(memory + panel_bytes, "int64")
    products = cast(table + PANEL, "float32")
    end = min((task + 1) * span, _visible(c, row, first + tokens - 1))
    for start in range(task * span, end, PANEL):
        keys, count = c.keys + (state_row(c, row) * c.size + start) * c.width, min(PANEL, end - start)
        for i in range(count):
            table[i] = address(keys + i * c.width)
        ahead = address(keys + PANEL * c.width)
        panel_of_columns(panel, table, c.keys, count, c.width, ahead if tokens * c.heads < ROWS else 0)
        for t0 in range(0, tokens, together):
            block = queries + t0 * c.heads * stride, stride, min(together, tokens - t0) * c.heads
            multiply((products, PANEL, PANEL), block, panel, c.width, False, ahead)
            for t in range(t0, min(t0 + together, tokens)):
                own = products + (t - t0) * c.heads * PANEL
                if address(c.weights):
                    _weigh_heads(own, c.weights + (row * c.tokens + first + t) * c.heads, c.heads)
                seen = min(count, _visible(c, row, first + t) - start)
                for i in range(c.lists):
                    _record(scores + (t * c.lists + i) * runs, own + i * PANEL, start, seen, c.block)
    release(memory)


@inlined
def _weigh_heads(products: Ptr, weights: Ptr, heads: int) -> None:
    """Leave sum(weights * relu(products)) in the first row."""
    total = v.zeros(1, VECTORS)
    for head in range(heads):
        total += v.maximum(0.0, load_tile(total, products + head * PANEL, 0)) * weights[head]
    store_tile(total, products, 0)


@inlined
def _record(scores: Ptr, products: Ptr, start: int, count: int, block: int) -> None:
    """Let `count` entries from `start` raise their runs' scores."""
    if block == 1:
        store_tile(load_tile(v.zeros(1, VECTORS), products, 0), scores + start, 0, count)
        return
    for run in range(start // block, cdiv(start + count, block) if count > 0 else 0):
        low, high = run * block - start, min(count, (run + 1) * block - start)
        best = v.full(scores[run] if low < 0 else -v.INFINITY)
        for i in range(0, PANEL, LANES):
            best = v.maximum(best, v.between(load(products + i), low - i, high - i, -v.INFINITY))
        scores[run] = v.lane_max(best)


@inlined
def _float_of_rank(rank: int) -> float:
    """The float32 values in order: rank 0 is zero, and negative ranks are below it."""
    return v.float_of_bits(rank if rank >= 0 else 2**31 - rank)


@routine
def _count(scores: Ptr, n: int, bound: float) -> int:
    total = 0
    for i in range(0, n, LANES):
        total += v.count_bits(v.at_least(load(scores + i), bound))
    return total


@routine
def _keep_best(task: int, c: Call, group: Group) -> None:
    row, first = group.row, group.first
    t, scores = first + task // c.lists, group.scores + task * group.stride
    out, runs = c.out + ((row * c.tokens + first) * c.lists + task) * c.top, cdiv(_visible(c, row, t), c.block)
    for i in range(c.top):
        out[i] = i if i < runs else -1
    if runs <= c.top or not any_wanted(c, row, t, t + 1):
        return
    store(scores + runs, v.full(-v.INFINITY))
    for run in range(runs - c.local, runs):
        scores[run] = v.INFINITY

    # At least `top` scores reach the rank `low`, and `above`, fewer than `top`, reach `high`.
    low, high, above = -0x7F7FFFFF, 0x7F800001, 0
    while high - low > 1:
        middle = (low + high) // 2
        count = _count(scores, runs, _float_of_rank(middle))
        if count < c.top:
            high, above = middle, count
        else:
            low = middle
            if count == c.top:
                break
    kept, ties, least, clear = 0, c.top - above, _float_of_rank(low), _float_of_rank(high)
    for i in range(0, runs, LANES):
        bits = v.at_least(load(scores + i), least)
        while bits:
            run, bits = i + v.lowest_bit(bits), bits & (bits - 1)
            tied = not scores[run] >= clear
            if ties or not tied:
                out[kept], kept, ties = run, kept + 1, ties - tied
