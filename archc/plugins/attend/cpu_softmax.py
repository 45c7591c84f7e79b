"""A running softmax, in base 2, of a tile of queries over keys that come a span at a time."""

from typing import NamedTuple

from archc.codegen.cpu import vectors as v
from archc.codegen.cpu.dialect import Call, Ptr, inlined, routine
from archc.codegen.cpu.memory import LINE, address, cast, fetch, itemsize, load, load_tile, round_up, store, store_tile
from archc.codegen.cpu.panels import (
    PANEL,
    ROWS,
    VECTORS,
    left_stride,
    multiply,
    panel_of_columns,
    panels_of_rows,
    stage,
)
from archc.codegen.cpu.processors import DEPTH, LANES
from archc.plugins.attend import cpu_score
from archc.plugins.attend.cpu_score import TOGETHER, Scoring
from archc.plugins.cache.cpu import AHEAD

SLACK = 8.0  # a score may pass the recorded peak by this much before the sums are rescaled
UNDERFLOW = 128.0  # a score this far below the peak has a weight of exactly zero
LOWEST = -1e30


class QueryTile(NamedTuple):
    """A task's memory. Query i is head i % group of token i // group."""

    tokens: int
    span: int
    queries: Ptr
    sums: Ptr  # [queries, value width]: values weighted by 2^(score - peak)
    masses: Ptr  # [queries, LANES]: those weights, summed by lane
    peaks: Ptr
    low: Ptr  # for each token, the first key that it sees
    high: Ptr  # and the end of them
    key_rows: Ptr  # the addresses of the span's keys
    value_rows: Ptr
    keys: Ptr  # those keys, as panels
    values: Ptr
    scores: Ptr
    weights: Ptr
    scoring: Scoring
    end: Ptr


@inlined
def _cut(memory: Ptr, count: int, kind: Ptr) -> tuple[Ptr, Ptr]:
    return cast(memory, kind), memory + round_up(count * itemsize(kind), LINE)


@routine
def _arrange(c: Call, memory: Ptr, tokens: int, rows: int, origin: tuple[int, int, int]) -> QueryTile:
    """Few queries take short spans, which stay in the first-level cache; many take long ones, which cost less each.

    `origin` has the first query's token, position and head.
    """
    depth, width = round_up(c.width, DEPTH), round_up(c.value_dim, PANEL)
    span = 64 if rows <= TOGETHER else 256 if depth + width <= 512 else 128
    floats, words = c.q, c.tensors
    queries, memory = _cut(memory, rows * left_stride(c.width), c.operand)
    sums, memory = _cut(memory, rows * (width + LANES), floats)
    masses, memory = _cut(memory, rows * LANES, floats)
    peaks, memory = _cut(memory, rows, floats)
    low, memory = _cut(memory, rows, words)
    high, memory = _cut(memory, rows, words)
    key_rows, memory = _cut(memory, span, words)
    value_rows, memory = _cut(memory, span, words)
    keys, memory = _cut(memory, span * depth, c.operand)
    values, memory = _cut(memory, span * width, c.operand)
    scores, memory = _cut(memory, TOGETHER * span, floats)
    weights, memory = _cut(memory, TOGETHER * span, c.operand)
    size = min(rows, TOGETHER) * span + LANES  # with the odd vector, registers start in different cache sets
    registers, memory = _cut(memory, cpu_score.registers_of(c) * size, floats)
    term_rows, memory = _cut(memory, TOGETHER, words)
    key_terms, memory = _cut(memory, c.term_group * c.terms_of_key * span, floats)
    relative, memory = _cut(memory, rows * left_stride(c.rank) if c.extent else 0, c.bias_operand)
    biases, memory = _cut(memory, TOGETHER * cpu_score.biases_stride(span, TOGETHER) if c.extent else 0, floats)
    scoring = Scoring(origin[0], origin[1], origin[2], span, size, registers, term_rows, key_terms, relative, biases)
    parts = queries, sums, masses, peaks, low, high, key_rows, value_rows, keys, values, scores, weights
    return QueryTile(tokens, span, *parts, scoring, memory)


@inlined
def memory_bytes(c: Call, rows: int) -> int:
    """For a tile of at most this many queries."""
    return address(_arrange(c, cast(0, "uint8"), rows, rows, (rows, rows, rows)).end)


@inlined
def _sums_stride(c: Call) -> int:
    return round_up(c.value_dim, PANEL) + LANES


@routine
def begin(c: Call, memory: Ptr, row: int, head: int, first: int, tokens: int) -> QueryTile:
    origin = row * c.tokens + first, c.past[row] + first, head * c.group
    tile, stride = _arrange(c, memory, tokens, tokens * c.group, origin), left_stride(c.width)
    cpu_score.begin(c, tile.scoring, tokens)
    for t in range(tokens):
        q = c.q + ((row * c.tokens + first + t) * c.heads + head * c.group) * c.width
        fetch(q + AHEAD * c.heads * c.width, c.group * c.width if t + AHEAD < tokens else 0)
        for i in range(t * c.group, (t + 1) * c.group):
            stage(tile.queries + i * stride, q, c.width, round_up(c.width, DEPTH), c.scale)
            q, tile.peaks[i] = q + c.width, LOWEST
            store(tile.masses + i * LANES, v.full(0.0))
    for i in range(0, tokens * c.group * _sums_stride(c), LANES):
        store(tile.sums + i, v.full(0.0))
    return tile


@inlined
def result(c: Call, tile: QueryTile, i: int) -> tuple[float, float, Ptr]:
    return tile.peaks[i], v.lane_sum(load(tile.masses + i * LANES)), tile.sums + i * _sums_stride(c)


@routine
def absorb(c: Call, tile: QueryTile, at: int, count: int, backwards: bool) -> None:
    """Take in the `count` keys listed in the tile, numbered from `at` for its `low` and `high`."""
    depth, span, stride, sums_stride = round_up(c.width, DEPTH), tile.span, left_stride(c.width), _sums_stride(c)
    rows = tile.tokens * c.group
    # The next span of a dense pass follows these keys and values, or precedes them if it goes `backwards`. It is
    # fetched during the work that takes longest: the layout for a few queries, and otherwise the products.
    edge, onwards = (0, -span) if backwards else (count - 1, 1)
    next_keys = cast(tile.key_rows[edge], c.keys) + onwards * c.width
    next_values = cast(tile.value_rows[edge], c.keys) + onwards * c.value_dim
    few = rows < 2 * ROWS
    for n in range(0, count, PANEL):
        ahead = address(next_keys + n * c.width) * few
        panel_of_columns(tile.keys + n * depth, tile.key_rows + n, c.keys, min(PANEL, count - n), c.width, ahead)
    panels_of_rows(tile.values, span * PANEL, tile.value_rows, c.keys, count, c.value_dim, address(next_values) * few)

    for first in range(0, rows, TOGETHER):
        height = min(TOGETHER, rows - first)
        end = min(count, tile.high[(first + height - 1) // c.group] - at)
        if end <= 0 or tile.low[first // c.group] >= at + count:
            continue
        queries = tile.queries + first * stride, stride, height
        for n in range(0, end, PANEL):
            ahead = address(next_keys + n * c.width)
            multiply((tile.scores + n, span, PANEL), queries, tile.keys + n * depth, c.width, False, ahead)
        if c.extent:
            cpu_score.add_biases(c, tile.scoring, tile.scores, first, height, at, end)
        if address(c.score):
            cpu_score.rescore(c, tile.scoring, tile.scores, first, height, end)
        if backwards and _weigh_nothing(c, tile, first, height, end):
            continue
        t, head = first // c.group, first % c.group
        for i in range(height):
            _weigh(c, tile, first + i, i * span, tile.low[t] - at, min(end, tile.high[t] - at), round_up(end, PANEL))
            t, head = (t, head + 1) if head + 1 < c.group else (t + 1, 0)
        for n in range(0, c.value_dim, PANEL):
            sums, ahead = (tile.sums + first * sums_stride + n, sums_stride, PANEL), address(next_values + n * span)
            multiply(sums, (tile.weights, span, height), tile.values + n * span, end, True, ahead)


@inlined
def _weigh_nothing(c: Call, tile: QueryTile, first: int, height: int, count: int) -> bool:
    """Whether all these queries' scores are so far below their peaks that every weight would be exactly zero."""
    for i in range(height):
        scores, least = tile.scores + i * tile.span, (tile.peaks[first + i] - UNDERFLOW) / c.to_base_2
        for n in range(0, count, PANEL):
            if v.at_least(load_tile(v.zeros(1, VECTORS), scores + n, 0), least):
                return False
    return True


@inlined
def _weigh(c: Call, tile: QueryTile, query: int, offset: int, low: int, high: int, end: int) -> None:
    """Turn one query's scores into weights, which are zero outside low..high."""
    scores, weights, masses = tile.scores + offset, tile.weights + offset, tile.masses + query * LANES
    if low > 0 or high < end:
        for n in range(0, end, LANES):
            store(scores + n, v.between(load(scores + n), low - n, high - n, -v.INFINITY))
    best = load_tile(v.zeros(1, VECTORS), scores, 0)
    for n in range(PANEL, end, PANEL):
        best = v.maximum(best, load_tile(best, scores + n, 0))
    peak, best = tile.peaks[query], best * c.to_base_2
    if v.at_least(best, peak + SLACK):
        factor = v.exp2(v.full(peak - v.lane_max(best)))
        tile.peaks[query] = peak = v.lane_max(best)
        store(masses, load(masses) * factor)
        sums = tile.sums + query * _sums_stride(c)
        for i in range(0, c.value_dim, LANES):
            store(sums + i, load(sums + i) * factor)
    mass = load(masses)
    for n in range(0, end, PANEL):
        powers = v.exp2(load_tile(best, scores + n, 0) * c.to_base_2 - peak)
        store_tile(powers, weights + n, 0)
        mass += v.sum_vectors(powers)
    store(masses, mass)
