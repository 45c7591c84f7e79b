"""Selection on the CPU. Scores exist for one group of queries at a time.

With the default functions, products become runs' scores while they are in the first-level cache. Otherwise a group
keeps a row of products for each head, and `cpu_functions.py` turns those into scores.
"""

from typing import Any, NamedTuple

from torch import fx

from archc.codegen.cpu import vectors as v
from archc.codegen.cpu.calls import allocate, parallel, release
from archc.codegen.cpu.dialect import Call, Ptr, inlined, routine
from archc.codegen.cpu.launch import Absent, Field, Launch, Machine, Result
from archc.codegen.cpu.memory import address, cast, cdiv, fetch, itemsize, load, load_tile, round_up, store_tile
from archc.codegen.cpu.panels import PANEL, ROWS, VECTORS, left_stride, multiply, panel_of_columns, stage
from archc.codegen.cpu.processors import DEPTH, LANES
from archc.ir.value import Value
from archc.plugins.cache.cpu import any_wanted, state_row
from archc.plugins.select import count_lists
from archc.plugins.select.cpu_functions import CHUNK, apply_functions, programs
from archc.plugins.select.cpu_top import keep_best

QUERY_ROWS = 1024  # heads of all the tokens of a group: these stay in the second-level cache
SCORES = 2**23  # held at once, unless one token has more
PRODUCTS = 2**21  # the same, where functions read them again and so should find them in a cache
SPAN = 512  # entries that a task scores
PRODUCT_ROWS = 96  # multiplied at once, unless one token has more heads


class Group(NamedTuple):
    """Consecutive tokens of one row. The entries that a token scores have consecutive *places*, in order."""

    row: int
    first: int
    tokens: int
    queries: Ptr  # staged: [key heads, tokens, heads that share one]
    places: Ptr  # how many each token has
    listed: Ptr  # with `among`, the entry at each place: [tokens, stride]
    scores: Ptr  # [tokens, score rows, stride]
    stride: int


def select(
    on: Machine,
    q: Value,
    keys: Value,
    weights: Value | None,
    among: Value | None,
    lists: int | None,
    scale: float,
    score: fx.Graph | None,
    pool: fx.Graph | None,
    **given: Any,
) -> Launch:
    heads, (key_heads, size, width) = q.shape[0], keys.shape
    lists = count_lists(heads, key_heads, weights, lists)
    fields: dict[str, Field] = {**given, "q": q, "keys": keys, "weights": weights or Absent(), "out": Result()}
    fields |= {"heads": heads, "key_heads": key_heads, "width": width, "size": size, "lists": lists}
    fields |= {"among": among or Absent("int32"), "candidates": among.shape[1] if among else 0, "scale": float(scale)}
    fields |= {"operand": on.operand(), "wanted": on.wanted or Absent("int32")}
    # A token has `score_rows` rows of scores, and each score stands for `merged` entries.
    if score or pool or given["softmax"] or (lists < heads and not weights):
        fields |= {"score_rows": heads, "merged": 1, "weighs": False} | programs(q, bool(weights), score, pool)
        return Launch(select_by_functions_kernel, fields)
    return Launch(select_kernel, fields | {"score_rows": lists, "merged": given["block"], "weighs": bool(weights)})


@routine
def select_kernel(c: Call) -> None:
    _select(c, _choose, LANES, SCORES)


@routine
def select_by_functions_kernel(c: Call) -> None:
    _select(c, _choose_by_functions, CHUNK, PRODUCTS)


@inlined
def _visible(c: Call, row: int, t: int) -> int:
    """Entries that a token sees."""
    return (c.past[row] + t + 1) // c.rate if t < c.lengths[row] else 0


@inlined
def _runs(c: Call, row: int, t: int, places: int) -> int:
    """Those that a token chooses from."""
    if c.unfinished and t < c.lengths[row]:
        return (c.past[row] + t) // (c.rate * c.block) + 1
    return cdiv(places, c.block)


@inlined
def _most_places(c: Call, row: int, t: int) -> int:
    """Of a token or any before it."""
    return min(_visible(c, row, t), c.candidates * c.among_block or c.size)


@routine
def _select(c: Call, choose: Any, multiple: int, room: int) -> None:
    """`choose` is the task that finishes one list. It needs rows of scores that are padded to `multiple`."""
    for row in range(c.batch):
        length = c.lengths[row]
        stride = round_up(cdiv(_most_places(c, row, length - 1), c.merged), multiple) + PANEL + LANES
        most = min(c.tokens, max(1, min(QUERY_ROWS // c.heads, room // (stride * c.score_rows))))
        staged = most * c.heads * left_stride(c.width) * itemsize(c.operand)
        listed_size = most * stride if c.candidates else 0
        memory = allocate(c, staged + 4 * (most * c.score_rows * stride + listed_size + most))
        if not address(memory):
            return
        queries, scores = cast(memory, c.operand), cast(memory + staged, "float32")
        listed = cast(scores + most * c.score_rows * stride, "int32")
        for first in range(0, c.tokens, most):
            tokens, padded = min(most, length - first), min(most, c.tokens - first)
            group = Group(row, first, tokens, queries, listed + listed_size, listed, scores, stride)
            parallel(_find_places, padded, c.candidates > 0, (c, group))
            places = _most_places(c, row, first + tokens - 1)
            contested = _runs(c, row, first + tokens - 1, places) > c.top  # otherwise every run wins
            if tokens > 0 and contested and any_wanted(c, row, first, first + tokens):
                _stage_queries(c, group)
                span, sets = max(1, SPAN // c.merged) * c.merged, tokens if c.candidates else 1
                parallel(_score, cdiv(places, span) * sets * c.key_heads, True, (c, group, span))
            parallel(choose, padded * c.lists, True, (c, group))
        release(memory)


@routine
def _find_places(t: int, c: Call, group: Group) -> None:
    visible = _visible(c, group.row, group.first + t)
    if not c.candidates:
        group.places[t] = visible
        return
    among = c.among + (group.row * c.tokens + group.first + t) * c.candidates
    listed, runs = group.listed + t * group.stride, 0
    for i in range(c.candidates):  # an insertion sort, since the lists that this kernel writes are already in order
        start, at = among[i] * c.among_block, runs
        if 0 <= start < visible and runs * c.among_block < visible:
            while at and listed[(at - 1) * c.among_block] > start:
                listed[at * c.among_block], at = listed[(at - 1) * c.among_block], at - 1
            listed[at * c.among_block], runs = start, runs + 1
    places = 0
    for run in range(runs):
        start = listed[run * c.among_block]
        for entry in range(start, start + min(c.among_block, visible - max(start, places))):
            listed[places], places = entry, places + 1
    group.places[t] = places


@inlined
def _stage_queries(c: Call, group: Group) -> None:
    sharing, stride = c.heads // c.key_heads, left_stride(c.width)
    q = c.q + (group.row * c.tokens + group.first) * c.heads * c.width
    for t in range(group.tokens):
        for key_head in range(c.key_heads):
            to = group.queries + (key_head * group.tokens + t) * sharing * stride
            for i in range(sharing):
                stage(to + i * stride, q, c.width, round_up(c.width, DEPTH), c.scale)
                q = q + c.width


@routine
def _score(task: int, c: Call, group: Group, span: int) -> None:
    """A span of one key head's places: for all the group's tokens or, where each has its own entries, for one."""
    key_head, part, low, high = task % c.key_heads, task // c.key_heads, 0, group.tokens
    if c.candidates:
        part, low = divmod(part, group.tokens)
        high = low + 1
        if group.places[low] <= c.top or not any_wanted(c, group.row, group.first + low, group.first + high):
            return
    sharing, stride = c.heads // c.key_heads, left_stride(c.width)
    rows, summed = c.score_rows // c.key_heads, c.heads // c.score_rows
    together = min(high - low, max(1, PRODUCT_ROWS // sharing))
    panel_bytes = round_up(c.width, DEPTH) * PANEL * itemsize(c.operand)
    memory = allocate(c, panel_bytes + PANEL * (8 + 4 * together * sharing))
    if not address(memory):
        return
    panel, table = cast(memory, c.operand), cast(memory + panel_bytes, "int64")
    products = cast(table + PANEL, "float32")
    keys = c.keys + (state_row(c, group.row) * c.key_heads + key_head) * c.size * c.width
    queries = group.queries + key_head * group.tokens * sharing * stride
    end, listed = min((part + 1) * span, group.places[high - 1]), group.listed + low * group.stride
    for start in range(part * span, end, PANEL):
        count = min(PANEL, end - start)
        if c.candidates:
            for i in range(count):
                table[i] = address(keys + listed[start + i] * c.width)
        else:
            for i in range(count):
                table[i] = address(keys + (start + i) * c.width)
        ahead = table[count - 1] + c.width * itemsize(keys)
        panel_of_columns(panel, table, c.keys, count, c.width, ahead if (high - low) * sharing < ROWS else 0)
        if c.candidates:  # the next keys are scattered, so the product cannot fetch them
            ahead = address(panel)
            for place in range(start + PANEL, min(start + 2 * PANEL, end)):
                fetch(keys + listed[place] * c.width, c.width)
        for t0 in range(low, high, together):
            block = queries + t0 * sharing * stride, stride, min(together, high - t0) * sharing
            multiply((products, PANEL, PANEL), block, panel, c.width, False, ahead)
            for t in range(t0, min(t0 + together, high)):
                own, seen = products + (t - t0) * sharing * PANEL, min(count, group.places[t] - start)
                weights = c.weights + (group.row * c.tokens + group.first + t) * c.heads
                for i in range(key_head * rows, (key_head + 1) * rows):
                    if c.weighs:
                        _weigh_heads(own, weights + i * summed, summed)
                    _record(group.scores + (t * c.score_rows + i) * group.stride, own, start, seen, c.merged)
                    own = own + summed * PANEL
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
def _is_contested(c: Call, group: Group, t: int) -> bool:
    """Whether a token has more runs than it keeps, and its choice is read."""
    token = group.first + t
    return _runs(c, group.row, token, group.places[t]) > c.top and any_wanted(c, group.row, token, token + 1)


@routine
def _choose(task: int, c: Call, group: Group) -> None:
    t, scores = task // c.lists, group.scores + task * (c.score_rows // c.lists) * group.stride
    out = c.out + ((group.row * c.tokens + group.first) * c.lists + task) * c.top
    runs = _runs(c, group.row, group.first + t, group.places[t])
    for i in range(c.top):
        out[i] = i if i < runs else -1
    if _is_contested(c, group, t):
        for run in range(min(c.initial, runs)):
            scores[run] = v.INFINITY
        for run in range(max(0, runs - c.local), runs):
            scores[run] = v.INFINITY
        keep_best(out, scores, runs, c.top)
    for i in range(min(runs, c.top) if c.candidates else 0):
        out[i] = group.listed[t * group.stride + out[i]]


@routine
def _choose_by_functions(task: int, c: Call, group: Group) -> None:
    t, summed = task // c.lists, c.heads // c.lists
    if _is_contested(c, group, t):
        weights = c.weights + ((group.row * c.tokens + group.first) * c.heads + task * summed)
        apply_functions(c, group.scores + task * summed * group.stride, group.stride, group.places[t], weights)
    _choose(task, c, group)
