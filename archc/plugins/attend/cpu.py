"""Attention on the CPU: which queries each task takes, and which keys they see. `cpu_softmax.py` does the sums.

A task takes every query head of one key head, for a tile of tokens, so that they share one pass over the keys.
When that makes few tasks, as in decoding, the keys are split between several.
"""

from math import e, log2
from typing import Any, NamedTuple

from torch import fx

from archc.codegen.cpu.calls import allocate, parallel, release
from archc.codegen.cpu.dialect import Call, Ptr, inlined, routine
from archc.codegen.cpu.launch import Absent, Field, Launch, Machine, Packed, Result, Words
from archc.codegen.cpu.memory import LINE, address, cast, cdiv, copy, fetch, itemsize, load, round_up, store
from archc.codegen.cpu.panels import PANEL
from archc.codegen.cpu.processors import LANES
from archc.codegen.cpu.vectors import LOG2E, exp2, full, lane_max, maximum
from archc.ir.value import Value
from archc.plugins.attend import cpu_score, rules
from archc.plugins.attend import cpu_softmax as softmax
from archc.plugins.attend.cpu_program import assemble
from archc.plugins.attend.cpu_softmax import QueryTile
from archc.plugins.attend.score import count_terms
from archc.plugins.cache.cpu import AHEAD, any_wanted, state_row

TILE_BYTES = 2**19  # of a tile's queries and sums
ENOUGH_TASKS = 32  # fixed, so that results do not depend on the number of threads
SMALL = 2**18  # bytes read by all queries: less is not worth another core
SPLIT_BYTES = 2**16  # of keys and values: the least that is worth a task
FEW_KEYS = 1024  # among no more, few are old enough to weigh nothing

oldest_seen = inlined(rules.oldest_seen)


class Plan(NamedTuple):
    new_keys: Ptr  # this call's, in the cache's type
    new_values: Ptr
    tile: int  # tokens in a tile
    splits: int  # tasks that share a tile's keys
    partials: Ptr  # for each query and split: its peak, its mass and its sums


def attend(
    on: Machine,
    *,
    q: Value,
    scale: float,
    selection: Value | None,
    sinks: Value | None,
    relative: Value | None,
    profiles: Value | None,
    score: fx.Graph | None,
    query_terms: Value | None,
    **given: Any,
) -> Launch:
    keys, ring = given["keys"], given["ring_keys"]
    key_heads, _, width = (keys or ring).shape
    fields: dict[str, Field] = {"q": q, "out": Result(), "operand": on.operand()}
    for name, operand in given.items():
        dtype = "float32" if "new" in name or "terms" in name else (keys or ring).type.dtype
        fields[name] = Absent(dtype) if operand is None else operand
    fields |= {"selection": selection or Absent("int32"), "sinks": sinks or Absent(), "heads": q.shape[0]}
    fields |= {"key_heads": key_heads, "group": q.shape[0] // key_heads, "width": width}
    fields |= {"size": keys.shape[1] if keys else 0, "ring_size": ring.shape[1] if ring else 0}
    fields |= dict(zip(("lists", "top"), selection.shape if selection else (0, 0), strict=True))
    fields["sinks_vary"] = bool(sinks and sinks.type.lead)
    # The softmax is in base 2. Scores are so from the start, unless a function has to see them first.
    before, after = (1.0, log2(e)) if score else (log2(e), 1.0)
    fields |= {"scale": scale * before, "bias_scale": before, "to_base_2": after}
    fields |= _bias_fields(on, relative, profiles)
    fields |= _score_fields(score, query_terms, given["key_terms"] or given["ring_terms"], key_heads)
    fields["wanted"] = on.wanted or Absent("int32")
    fields["separate"] = bool(given["values"] or given["ring_values"])
    return Launch(attend_kernel, fields)


def _bias_fields(on: Machine, relative: Value | None, profiles: Value | None) -> dict[str, Field]:
    operand, (extent, rank) = (on.operand(profiles), profiles.shape) if profiles else (on.operand(), (0, 0))
    packed = Packed(profiles, operand.element) if profiles else operand
    return {
        "relative": relative or Absent(),
        "profiles": packed,
        "bias_operand": operand,
        "extent": extent,
        "rank": rank,
    }


def _score_fields(
    score: fx.Graph | None, query_terms: Value | None, key_terms: Value | None, key_heads: int
) -> dict[str, Field]:
    of_query, of_key = count_terms(score, query_terms)
    return {
        "score": Words(assemble(score, of_query)) if score else Absent("int64"),
        "query_terms": query_terms or Absent(),
        "query_terms_step": query_terms.type.size if query_terms and query_terms.type.lead else 0,  # between tokens
        "terms_of_query": of_query,
        "terms_of_key": of_key,
        "term_group": key_terms.shape[0] // of_key // key_heads if key_terms else 1,  # rows of a term for a key head
    }


@routine
def attend_kernel(c: Call) -> None:
    tile = max(1, min(256, TILE_BYTES // (c.width * itemsize(c.operand) + 4 * c.value_dim)) // c.group)
    tiles = cdiv(c.tokens, tile)
    tasks, longest = c.batch * c.key_heads * tiles, 0
    for row in range(c.batch):
        end = c.past[row] + c.lengths[row]
        longest = max(longest, min(end // c.rate, c.top * c.block or c.size) + min(end, c.window))
    read = longest * (c.width + c.value_dim) * itemsize(c.keys)
    tile_rows = min(tile, c.tokens) * c.group  # each split writes out and reads back as many sums
    splits = max(1, min(ENOUGH_TASKS // tasks, read // SPLIT_BYTES, longest // max(PANEL, 2 * tile_rows)))

    queries, fresh = c.batch * c.tokens * c.heads, c.batch * c.tokens * c.key_heads if c.window else 0
    values_at = round_up(fresh * c.width * itemsize(c.keys), LINE)
    partials_at = values_at + round_up(fresh * c.value_dim * itemsize(c.keys), LINE)
    memory = allocate(c, partials_at + (4 * queries * splits * (c.value_dim + 2) if splits > 1 else 0))
    if not address(memory):
        return
    keys, values = cast(memory, c.keys), cast(memory + values_at, c.keys)
    copy(keys, c.new_keys, fresh * c.width)
    if c.separate:
        copy(values, c.new_values, fresh * c.value_dim)
    plan = Plan(keys, values, cdiv(c.tokens, tiles), splits, cast(memory + partials_at, "float32"))
    parallel(_attend_tile, tasks * splits, read * queries > SMALL, (c, plan))
    if splits > 1:
        parallel(_join_splits, queries, queries > 64, (c, plan))
    release(memory)


@routine
def _attend_tile(task: int, c: Call, plan: Plan) -> None:
    size, splits = plan.tile, plan.splits
    tiles, split = cdiv(c.tokens, size), task % splits
    row, head = task // splits // tiles // c.key_heads, task // splits // tiles % c.key_heads
    first = task // splits % tiles * size
    end = min(first + size, c.tokens)
    if not any_wanted(c, row, first, end):
        return
    live = max(first, min(end, c.lengths[row]))
    memory = allocate(c, softmax.memory_bytes(c, (end - first) * c.group))
    if not address(memory):
        return
    sparse = False
    for t in range(first, live if c.top else first):
        sparse = sparse or not _selects_all(c, row, head, t)
    step = 1 if sparse else size  # tokens that see different keys cannot share a pass
    for t in range(first, live, step):
        if not any_wanted(c, row, t, t + step):
            continue
        tile = softmax.begin(c, memory, row, head, t, min(step, live - t))
        if sparse:
            _selected(c, tile, row, head, t, split, splits)
        elif c.size:
            _cached(c, tile, row, head, t, split, splits)
        if c.window:
            _recent(c, tile, row, head, t, split, plan)
        _finish(c, tile, row, head, t, split, plan)
    for t in range(live, end if splits == 1 else live):  # padding
        out = c.out + ((row * c.tokens + t) * c.heads + head * c.group) * c.value_dim
        for i in range(0, c.group * c.value_dim, LANES):
            store(out + i, full(0.0), c.group * c.value_dim - i)
    release(memory)


@inlined
def _list_of(c: Call, row: int, head: int, t: int) -> Ptr:
    return c.selection + ((row * c.tokens + t) * c.lists + head % c.lists) * c.top


@routine
def _selects_all(c: Call, row: int, head: int, t: int) -> bool:
    runs, chosen = cdiv((c.past[row] + t + 1) // c.rate, c.block), _list_of(c, row, head, t)
    if runs > c.top:
        return False
    listed = 0  # a list names no run twice
    for i in range(c.top):
        listed += (chosen[i] >= 0) & (chosen[i] < runs)
    return listed == runs


@inlined
def _share(start: int, end: int, split: int, splits: int) -> tuple[int, int]:
    size = round_up(cdiv(end - start, splits), PANEL)
    return start + split * size, min(end, start + (split + 1) * size)


@inlined
def _first_place(c: Call, row: int, head: int, size: int) -> int:
    """Where a head of a row begins among all the places of a cache or ring."""
    return (state_row(c, row) * c.key_heads + head) * size


@inlined
def _list_key(c: Call, tile: QueryTile, i: int, keys: Ptr, values: Ptr, index: int) -> None:
    key = keys + index * c.width
    tile.key_rows[i], tile.value_rows[i] = address(key), address(values + index * c.value_dim if c.separate else key)


@inlined
def _term_rows(c: Call) -> int:
    return c.terms_of_key * c.key_heads * c.term_group


@inlined
def _list_cached_terms(c: Call, tile: QueryTile, i: int, count: int, row: int, entry: int) -> None:
    """Tell a score function, if there is one, of `count` consecutive entries."""
    if address(c.score):
        terms = c.key_terms + (state_row(c, row) * _term_rows(c) * c.size + entry)
        cpu_score.list_keys(c, tile.scoring, i, count, ((entry + 1) * c.rate - 1, c.rate), (terms, c.size, 1))


@routine
def _list_recent_terms(c: Call, tile: QueryTile, count: int, row: int, at: int) -> None:
    """The positions from `at` on are up to three runs: to the ring's end, from its start, and among the new tokens."""
    past, rows, i = c.past[row], _term_rows(c), 0
    while i < count:
        if at + i < past:
            place = (at + i) % c.ring_size
            run = min(count - i, past - at - i, c.ring_size - place)
            terms = c.ring_terms + (state_row(c, row) * rows * c.ring_size + place), c.ring_size, 1
        else:
            run, terms = count - i, (c.new_terms + (row * c.tokens + at + i - past) * rows, 1, rows)
        cpu_score.list_keys(c, tile.scoring, i, run, (at + i, 1), terms)
        i += run


@routine
def _cached(c: Call, tile: QueryTile, row: int, head: int, first: int, split: int, splits: int) -> None:
    for t in range(tile.tokens):
        tile.low[t], tile.high[t] = 0, (c.past[row] + first + t + 1) // c.rate
    base = _first_place(c, row, head, c.size)
    start, end = _share(0, tile.high[tile.tokens - 1], split, splits)
    # A score function usually favours recent keys. Once those have set the peaks, old spans often weigh nothing.
    # Decoding waits on memory, which is fastest read forwards.
    spans = cdiv(end - start, tile.span)
    backwards = address(c.score) != 0 and tile.tokens > 1 and end - start > FEW_KEYS
    for turn in range(spans):
        at = start + (spans - 1 - turn if backwards else turn) * tile.span
        count = min(tile.span, end - at)
        for i in range(count):
            _list_key(c, tile, i, c.keys, c.values, base + at + i)
        _list_cached_terms(c, tile, 0, count, row, at)
        softmax.absorb(c, tile, at, count, backwards)


@routine
def _selected(c: Call, tile: QueryTile, row: int, head: int, t: int, split: int, splits: int) -> None:
    chosen, visible, count = _list_of(c, row, head, t), (c.past[row] + t + 1) // c.rate, 0
    tile.low[0], tile.high[0] = 0, tile.span
    base = _first_place(c, row, head, c.size)
    for i in range(c.top * split // splits, c.top * (split + 1) // splits):
        for entry in range(max(0, chosen[i] * c.block), min(visible, (chosen[i] + 1) * c.block)):
            _list_key(c, tile, count, c.keys, c.values, base + entry)
            _list_cached_terms(c, tile, count, 1, row, entry)
            count += 1
            if count == tile.span:
                softmax.absorb(c, tile, 0, count, False)
                count = 0
    if count:
        softmax.absorb(c, tile, 0, count, False)


@routine
def _recent(c: Call, tile: QueryTile, row: int, head: int, first: int, split: int, plan: Plan) -> None:
    past = c.past[row]
    for t in range(tile.tokens):
        position = past + first + t
        tile.low[t] = max(0, oldest_seen(position, c.window, c.chunked))
        tile.high[t] = position + 1
    start, end = _share(tile.low[0], tile.high[tile.tokens - 1], split, plan.splits)
    base, place = _first_place(c, row, head, c.ring_size), start % c.ring_size
    for at in range(start, end, tile.span):
        count = min(tile.span, end - at)
        for i in range(count):
            if at + i < past:
                _list_key(c, tile, i, c.ring_keys, c.ring_values, base + place)
                place = place + 1 if place + 1 < c.ring_size else 0
            else:
                _list_key(
                    c, tile, i, plan.new_keys, plan.new_values, (row * c.tokens + at + i - past) * c.key_heads + head
                )
        if address(c.score):
            _list_recent_terms(c, tile, count, row, at)
        softmax.absorb(c, tile, at, count, False)


@routine
def _finish(c: Call, tile: QueryTile, row: int, head: int, first: int, split: int, plan: Plan) -> None:
    """Write each query's result, or this split's part of it: (peak, mass, sums)."""
    splits, partials = plan.splits, plan.partials
    for i in range(tile.tokens * c.group):
        query = (row * c.tokens + first + i // c.group) * c.heads + head * c.group + i % c.group
        peak, mass, sums = softmax.result(c, tile, i)
        if splits == 1:
            fetch(c.out + (query + AHEAD * c.heads) * c.value_dim, c.value_dim if tile.tokens > AHEAD else 0)
            _normalize(c, query, peak, mass, sums)
        else:
            part = partials + (query * splits + split) * (c.value_dim + 2)
            part[0], part[1] = peak, mass
            copy(part + 2, sums, c.value_dim)


@routine
def _normalize(c: Call, query: int, peak: float, mass: float, sums: Ptr) -> None:
    total = full(mass)
    if address(c.sinks):
        total += exp2(full(c.sinks[query if c.sinks_vary else query % c.heads] * LOG2E - peak))
    factor = 1.0 / maximum(1e-30, total)  # a query that sees no key has no mass, and gives zeros
    for i in range(0, c.value_dim, LANES):
        store(c.out + query * c.value_dim + i, load(sums + i, c.value_dim - i) * factor, c.value_dim - i)


@routine
def _join_splits(query: int, c: Call, plan: Plan) -> None:
    splits, partials = plan.splits, plan.partials
    token, size, out = query // c.heads, c.value_dim + 2, c.out + query * c.value_dim
    if not any_wanted(c, token // c.tokens, token % c.tokens, token % c.tokens + 1):
        return
    for i in range(0, c.value_dim, LANES):
        store(out + i, full(0.0), c.value_dim - i)
    if token % c.tokens >= c.lengths[token // c.tokens]:
        return
    parts = partials + query * splits * size
    peak, mass = parts[0], full(0.0)
    for split in range(splits):
        peak = max(peak, parts[split * size])
    for split in range(splits):
        part = parts + split * size
        factor = exp2(full(part[0] - peak))
        mass += factor * part[1]
        for i in range(0, c.value_dim, LANES):
            store(
                out + i, load(out + i, c.value_dim - i) + load(part + 2 + i, c.value_dim - i) * factor, c.value_dim - i
            )
    _normalize(c, query, peak, lane_max(mass), out)
