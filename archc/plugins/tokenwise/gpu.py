"""A run of primitives as one generated kernel, and the kernels that fetch a token's operands."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import triton
import triton.language as tl
from torch import fx
from triton.language import constexpr, tensor

from archc.codegen.gpu.indices import Index
from archc.codegen.gpu.matrices import Matrix, load_weights, vector_tile
from archc.codegen.gpu.planner import Buffer, Planner
from archc.codegen.gpu.sizes import BATCH, TOKENS, WANTED, Size, blocks, padded
from archc.codegen.gpu.source import function
from archc.ir import ops
from archc.ir.op import traits_of
from archc.plugins.cache.gpu import past_of
from archc.plugins.tokenwise.gpu_body import Body, shape, width
from archc.weights.formats import FORMATS

TILE = 1024  # elements of a result that one program makes, unless a reduction needs a longer row
PER_WARP = 512  # elements of a tile
MOST_WARPS = 16


@dataclass(frozen=True)
class Tiling:
    """A token's result as a matrix, cut into a tile for each program."""

    height: int
    width: int
    rows: int
    columns: int

    @classmethod
    def of(cls, node: fx.Node, tile: int = TILE) -> "Tiling":
        size = prod(shape(node))
        # A reduction that keeps its operand's shape, as a norm does, needs each of its rows in one tile.
        norms = (source for source in _sources(node) if traits_of(source).reduces and source.target is not ops.total)
        reduced = [width(norm) for norm in norms if prod(shape(norm)) == size]
        across = reduced[0] if reduced else width(node)
        columns = padded(across) if reduced else min(padded(across), tile)
        return cls(size // across, across, min(padded(size // across), max(1, tile // columns)), columns)

    @property
    def programs(self) -> int:
        return blocks(self.height, self.rows) * blocks(self.width, self.columns)


def _sources(node: fx.Node) -> Iterator[fx.Node]:
    """The node and what it is computed from, nearest first."""
    found = [node]
    for source in found:
        found += [operand for operand in source.all_input_nodes if operand not in found]
    return iter(found)


def tokenwise(plan: Planner, operands: tuple[Buffer, ...], body: fx.Graph) -> None:
    """Each token has programs for every tiling of its results. What two of them share, both compute."""
    inputs = {node: f"in{index}" for index, node in enumerate(body.find_nodes(op="placeholder"))}
    pointers = {
        node: f"{name} + token * {operand.size}" if operand.lead else name
        for (node, name), operand in zip(inputs.items(), operands, strict=True)
    }
    branches: dict[Tiling, dict[str, fx.Node]] = defaultdict(dict)
    results: tuple[fx.Node, ...] = body.output_node().args[0]  # type: ignore[assignment]
    # Every program has the warps that the longest row needs, so all get a tile that keeps those busy.
    reduced = [padded(width(node.kwargs["x"])) for node in body.nodes if traits_of(node).reduces]
    tile = min(max([TILE, *reduced]), MOST_WARPS * PER_WARP)
    for index, node in enumerate(results):
        branches[Tiling.of(node, tile)][f"out{index}"] = node

    programs, first = sum(tiling.programs for tiling in branches), 0
    lines = [f"token, part = (tl.program_id(0) // {programs}).to(tl.int64), tl.program_id(0) % {programs}"]
    for tiling, stored in branches.items():
        lines.append(f"{'elif' if first else 'if'} part < {first + tiling.programs}:")
        lines += [f"    {line}" for line in _branch(Body(pointers, f"v{first}_"), tiling, f"(part - {first})", stored)]
        first += tiling.programs
    kernel = function("tokenwise", [*inputs.values(), *(f"out{index}" for index in range(len(results)))], lines)
    warps = max(*(tiling.rows * tiling.columns for tiling in branches), *reduced, PER_WARP) // PER_WARP
    plan.launch(kernel, (BATCH * TOKENS * programs,), *operands, *plan.outputs, warps=min(warps, MOST_WARPS))


def _branch(body: Body, tiling: Tiling, part: str, stored: dict[str, fx.Node]) -> list[str]:
    across = blocks(tiling.width, tiling.columns)
    row = body.let(f"{part} // {across} * {tiling.rows} + tl.arange(0, {tiling.rows})[:, None]")
    column = f"tl.arange(0, {tiling.columns})[None, :]"
    if across > 1:
        column = body.let(f"{part} % {across} * {tiling.columns} + {column}")
    at = Index.of(row, tiling.height) * tiling.width + Index.of(column, tiling.width, wide=True)
    place = f"token * {tiling.height * tiling.width} + ({row} * {tiling.width} + {column})"
    mask = f"({row} < {tiling.height}) & ({column} < {tiling.width})"
    stores = [f"tl.store({name} + {place}, {body.value(node, at)}, {mask})" for name, node in stored.items()]
    return body.lines + stores


def embed(plan: Planner, ids: Buffer, table: Buffer) -> None:
    if table.dtype not in FORMATS:
        return _plan_fetch(plan, table, ids, TOKENS * ids.size, Size(table.shape[0]), by_row=False)
    matrix = Matrix.of(plan, table)
    tile = replace(vector_tile(matrix), outputs=1)
    grid = BATCH * TOKENS * ids.size, blocks(matrix.inputs, tile.inputs)
    plan.launch(_unpack_row, grid, *plan.outputs, table, ids, matrix, tile)


def pick(plan: Planner, x: Buffer, wanted: Buffer) -> None:
    _plan_fetch(plan, x, wanted, WANTED, TOKENS, by_row=True)


def _plan_fetch(plan: Planner, table: Buffer, ids: Buffer, count: Size, limit: Size, by_row: bool) -> None:
    (out,) = plan.outputs
    width = out.size // ids.size
    channels = min(padded(width), TILE)
    rows = TILE // channels
    grid = count.blocks(rows), blocks(width, channels), BATCH
    plan.launch(_fetch, grid, out, table, ids, count, limit, by_row, width, rows, channels)


def positions(plan: Planner, ids: Buffer, past: Buffer, rate: int, offset: int, step: int, modulus: int) -> None:
    entries = TOKENS.blocks(rate)
    plan.launch(_count, (entries.blocks(TILE), BATCH), *plan.outputs, past, entries, rate, offset, step, modulus, TILE)


@triton.jit
def _fetch(
    out: tensor,
    table: tensor,
    ids: tensor,
    count: tensor,
    limit: tensor,
    by_row: constexpr,
    width: constexpr,
    rows: constexpr,
    channels: constexpr,
) -> None:
    """An id that is not below `limit` gives zeros. A kernel cannot raise, so the host checks ids first."""
    row = tl.program_id(2).to(tl.int64)
    entry = tl.program_id(0) * rows + tl.arange(0, rows)[:, None]
    channel = tl.program_id(1) * channels + tl.arange(0, channels)[None, :]
    index = tl.load(ids + row * count + entry, entry < count, -1).to(tl.int64)
    if by_row:
        table += row * limit * width
    x = tl.load(table + index * width + channel, (index >= 0) & (index < limit) & (channel < width), 0)
    tl.store(out + (row * count + entry) * width + channel, x, (entry < count) & (channel < width))


@triton.jit
def _unpack_row(out: tensor, table: tensor, ids: tensor, m: constexpr, t: constexpr) -> None:
    """`_fetch` for a quantised table."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * t.inputs
    index = tl.load(ids + token + tl.arange(0, 1))
    known = (index >= 0) & (index < m.outputs)
    row = tl.where(known[:, None], load_weights(table, tl.where(known, index, 0), first, m, t), 0.0)
    channel = first + tl.arange(0, t.inputs)[None, :]
    tl.store(out + token * m.inputs + channel, row, channel < m.inputs)


@triton.jit
def _count(
    out: tensor,
    past: tensor,
    entries: tensor,
    rate: constexpr,
    offset: constexpr,
    step: constexpr,
    modulus: constexpr,
    tile: constexpr,
) -> None:
    row, entry = tl.program_id(1), tl.program_id(0) * tile + tl.arange(0, tile)
    position = (past_of(past, row) // rate + entry) * rate + offset
    tl.store(out + row * entries + entry, position // step % modulus, entry < entries)
