"""How attention is tiled on a GPU, and when its keys are split among programs."""

from dataclasses import replace
from itertools import pairwise

from torch import fx

from archc.codegen.gpu.matrices import Matrix, matrix_tile
from archc.codegen.gpu.planner import PROCESSORS, Buffer, Planner, element
from archc.codegen.gpu.sizes import BATCH, TOKENS, Size, blocks, padded
from archc.codegen.gpu.source import elementwise
from archc.options import BITS
from archc.plugins.attend.gpu_kernels import FlashTile, Problem, flash, merge, relative_biases
from archc.plugins.attend.gpu_latent import Latents, absorb, expand, to_values
from archc.plugins.attend.score import count_terms

SPLIT_KEYS = 64  # the fewest keys of a split
SPLIT_TOKENS = 256  # of a row, beyond which merging splits would cost more than they save
MERGED_SPLITS = (8, 32, PROCESSORS)  # each has a kernel, so that a merge's tile is not mostly padding
LONG_KEYS = 4096  # from which a short prompt's attention is worth a tile of its own
FEW_ROWS = 64  # queries of a key head, up to which the decode tile is used
ABSORBED_TOKENS = 256  # of a row, up to which expanding its latents would cost more than it saves
BIAS_TILE = 64  # queries and distances whose relative biases one program computes
EXPANDED_BYTES = 2**32  # the most scratch that expanded latents may take


def attend(
    plan: Planner,
    q: Buffer,
    past: Buffer,
    lengths: Buffer,
    *,
    scale: float,
    value_dim: int,
    keys: Buffer | None = None,
    values: Buffer | None = None,
    rate: int = 1,
    selection: Buffer | None = None,
    block: int = 1,
    ring_keys: Buffer | None = None,
    ring_values: Buffer | None = None,
    new_keys: Buffer | None = None,
    new_values: Buffer | None = None,
    window: int = 0,
    chunked: bool = False,
    sinks: Buffer | None = None,
    relative: Buffer | None = None,
    profiles: Buffer | None = None,
    score: fx.Graph | None = None,
    query_terms: Buffer | None = None,
    key_terms: Buffer | None = None,
    ring_terms: Buffer | None = None,
    new_terms: Buffer | None = None,
) -> None:
    (out,), (heads, width) = plan.outputs, q.shape
    key_heads = next(source.shape[0] for source in (keys, ring_keys) if source)
    separate = bool(values or ring_values)
    front = (width if width < 64 else padded(width + 1) // 2) if separate else value_dim
    (own_terms, terms_of_keys), held_terms = count_terms(score, query_terms), key_terms or ring_terms
    problem = Problem(
        dtype=element(plan.dtype),
        scale=scale,
        key_heads=key_heads,
        group=heads // key_heads,
        width=width,
        front=front,
        value_dim=value_dim,
        padded_front=padded(front, 16),
        padded_tail=padded(width - front, 16) if front < width else 0,
        padded_values=padded(value_dim, 16),
        capacity=keys.shape[1] if keys else 0,
        rate=rate,
        lists=selection.shape[0] if selection else 0,
        top=selection.shape[1] if selection else 0,
        block=block,
        ring_capacity=ring_keys.shape[1] if ring_keys else 0,
        window=window,
        chunked=chunked,
        sinks_vary=bool(sinks and sinks.lead),
        extent=profiles.shape[0] if profiles else 0,
        query_terms=own_terms,
        query_terms_vary=bool(query_terms and query_terms.lead),
        key_terms=terms_of_keys,
        term_heads=held_terms.shape[0] // terms_of_keys if held_terms else key_heads,
    )
    biases = _biases(plan, relative, profiles) if relative and profiles else None
    most_keys = max(problem.top * block or problem.capacity, problem.ring_capacity)
    most_splits = min(blocks(most_keys, SPLIT_KEYS), PROCESSORS)
    stored = max(BITS[operand.dtype] // 8 for operand in (keys, ring_keys, new_keys) if operand)
    tiles = _tiles(plan, problem, separate, stored, most_keys)
    partial_rows = 2 * PROCESSORS * max(tile.rows for tile in tiles)
    partials, weights = plan.scratch("float32", partial_rows * value_dim), plan.scratch("float32", partial_rows)
    sources = keys, values, selection, ring_keys, ring_values, new_keys, new_values, sinks
    scoring = biases, query_terms, key_terms, ring_terms, new_terms
    function = score and elementwise(score)
    state_rows = None if keys and not keys.lead else plan.state_rows  # expanded latents are scratch, by batch row
    for tile, when in tiles.items():
        # A selection belongs to one token, so a tile then holds only that token's heads.
        query_tiles = (
            TOKENS * blocks(problem.group, tile.rows) if selection else (TOKENS * problem.group).blocks(tile.rows)
        )
        # Few tiles divide one wave of programs evenly enough; more need two.
        unsplit = query_tiles * key_heads * BATCH
        waves = (TOKENS <= SPLIT_TOKENS) * ((unsplit > 16) + 1)
        splits = (waves * PROCESSORS // unsplit).at_most(most_splits).at_least(1)
        arguments = out, partials, weights, q, past, lengths, state_rows, *sources, *scoring, TOKENS, splits
        grid = query_tiles * splits, key_heads, BATCH
        plan.launch(flash, grid, *arguments, function, problem, tile, when=when, warps=tile.warps, stages=tile.stages)
        for fewer, most in pairwise(sorted({1, *(min(splits, most_splits) for splits in MERGED_SPLITS)})):
            channels = min(padded(value_dim), max(2048 // padded(most), 32))
            queries, sizes = (BATCH * TOKENS * heads, blocks(value_dim, channels)), (value_dim, padded(most), channels)
            suits = (splits > fewer) & (splits <= most) & when
            plan.launch(merge, queries, out, partials, weights, splits, *sizes, when=suits)


def _biases(plan: Planner, relative: Buffer, profiles: Buffer) -> Buffer:
    """Each query's relative bias at every distance. Computed within `flash`, they would not fit in its registers."""
    (heads, rank), extent = relative.shape, profiles.shape[0]
    dtype, queries = "float32" if profiles.dtype == "float32" else plan.dtype, BATCH * TOKENS * heads
    biases, grid = plan.scratch(dtype, queries, extent), (queries.blocks(BIAS_TILE), blocks(extent, BIAS_TILE))
    plan.launch(relative_biases, grid, biases, relative, profiles, queries, rank, padded(rank, 16), extent, BIAS_TILE)
    return biases


def attend_latent(
    plan: Planner,
    q: Buffer,
    past: Buffer,
    lengths: Buffer,
    *,
    cache: Buffer,
    up: Buffer,
    scale: float,
    selection: None,
    block: int = 1,
    sinks: Buffer | None = None,
) -> None:
    """Short calls attend to the latents. Long ones expand them first, which leaves a third of the arithmetic."""
    (out,), (heads, width), (_, capacity, entry), rank = plan.outputs, q.shape, cache.shape, up.shape[2]
    content, value, matrix = width - (entry - rank), out.shape[1], Matrix.of(plan, up)
    latents = Latents(heads, capacity, rank, entry - rank, content, value, padded(entry - rank))
    most_rows = EXPANDED_BYTES // (heads * capacity * (width + value) * plan.itemsize)
    expanding = (TOKENS > ABSORBED_TOKENS) & (most_rows >= BATCH)

    rows, short, tile = BATCH * TOKENS, expanding <= 0, matrix_tile(plan, matrix, 16, 64)
    absorbed, mixed = plan.scratch(plan.dtype, rows, heads, entry), plan.scratch(plan.dtype, rows, heads, rank)
    grid = rows.blocks(tile.rows), blocks(entry, tile.outputs), heads
    plan.launch(absorb, grid, absorbed, q, up, rows, latents, tile, when=short)
    attend(plan.part(short, mixed), absorbed, past, lengths, scale=scale, value_dim=rank, keys=cache, sinks=sinks)
    grid = rows.blocks(tile.rows), blocks(value, tile.outputs), heads
    plan.launch(to_values, grid, out, mixed, up, rows, latents, matrix, tile, when=short, stages=tile.stages)

    if most_rows:
        count, tile = (TOKENS > ABSORBED_TOKENS) * BATCH.at_most(most_rows), matrix_tile(plan, matrix, 128, 128)
        keys, values = (plan.scratch(plan.dtype, count, heads, capacity, size) for size in (width, value))
        programs = blocks(capacity, tile.rows) * heads * blocks(matrix.outputs, tile.outputs)
        long = plan.part(expanding, out)
        arguments = keys, values, cache, up, past, lengths, plan.state_rows, latents, matrix, tile
        long.launch(expand, (programs, BATCH), *arguments, stages=min(3, tile.stages))
        attend(long, q, past, lengths, scale=scale, value_dim=value, keys=keys, values=values, sinks=sinks)


def _tiles(plan: Planner, problem: Problem, separate: bool, stored: int, most_keys: int) -> dict[FlashTile, Size | int]:
    """Each tile, with the sizes that it serves. `stored` is the most bytes of a key's channel in memory."""
    query_bytes = (problem.padded_front + problem.padded_tail) * plan.itemsize
    channels = problem.padded_front + problem.padded_tail + separate * problem.padded_values
    key_bytes = channels * max(stored, plan.itemsize)

    def fitted(rows: int, keys: int) -> FlashTile:
        while rows > 16 and rows * query_bytes > plan.shared // 3:
            rows //= 2
        if rows >= 64 and problem.padded_values > 256:
            keys = min(keys, 32)  # the sums fill half the registers, and the scores of more keys would spill
        room = plan.shared - rows * query_bytes
        while keys > 16 and 2 * keys * key_bytes > room:
            keys //= 2
        stages = min(3, room // (keys * key_bytes) + (rows < 64))  # a small tile keeps one stage in registers
        return FlashTile(rows, keys, 8 if rows * max(problem.padded_values, 128) >= 128 * 128 else 4, max(1, stages))

    if plan.dtype == "float32":
        return {fitted(16, 32): 1}
    small = fitted(min(padded(problem.group, 16), 64), 128 if problem.padded_values <= 128 and not problem.top else 64)
    large = fitted(128 if problem.padded_values <= 256 else 64, 64)
    if problem.top and small.rows == 16:
        # Gathering is bound by memory, so a prompt gains from many small programs on each processor.
        large = FlashTile(16, 32, 1, 3) if problem.padded_values <= 128 else replace(small, stages=min(small.stages, 2))
    elif problem.top:
        large = small
    if small == large:
        return {small: 1}
    few = max(1, FEW_ROWS // problem.group)
    heads, half = problem.key_heads * problem.group, replace(fitted(64, large.keys), stages=large.stages)
    if problem.top or most_keys < LONG_KEYS or half in (small, large) or heads * SPLIT_TOKENS >= PROCESSORS * half.rows:
        return {small: few >= TOKENS, large: few < TOKENS}
    # Keys that are not split leave processors idle if the queries are few, so those get tiles of half the size.
    idle = (TOKENS > SPLIT_TOKENS) & (BATCH * TOKENS * heads <= PROCESSORS * half.rows)
    return {small: few >= TOKENS, half: idle, large: (few < TOKENS) & (idle <= 0)}
