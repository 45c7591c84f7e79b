"""Products with weight matrices on a GPU."""

from dataclasses import replace
from functools import partial

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.matrices import (
    Matrix,
    ProductTile,
    gather_inputs,
    load_weights,
    matrix_tile,
    products,
    vector_tile,
)
from archc.codegen.gpu.planner import BUSY, PROCESSORS, Buffer, Planner
from archc.codegen.gpu.sizes import BATCH, TOKENS, Size, blocks, padded

VECTORS = 2  # rows up to which each reads the matrix for itself
BAND = constexpr(8)  # tiles of rows that run side by side, so that they share the matrix in the L2 cache
SPLIT_INPUTS = 128  # the fewest inputs of a split
FEWEST_SPLITS = 4  # a product too short for this many is not worth a second launch
PACKED_ROWS = 256  # beyond these, a quantised matrix is unpacked once, and not by each tile of rows
UNPACKED_BYTES = 2**29  # the most scratch that an unpacked matrix may take


def linear(plan: Planner, x: Buffer, weight: Buffer) -> None:
    (out,), matrix, rows = plan.outputs, Matrix.of(plan, weight), BATCH * TOKENS
    _product(plan, x, weight, vector_tile(matrix), rows <= VECTORS)
    if matrix.group and plan.unpacks and plan.itemsize == 2 and weight.size * plan.itemsize <= UNPACKED_BYTES:
        _tiled(plan.part((rows > VECTORS) & (rows <= PACKED_ROWS), out), x, weight, PACKED_ROWS)
        long, plain = plan.part(rows > PACKED_ROWS, out), plan.scratch(plan.dtype, rows > PACKED_ROWS, *weight.shape)
        stacked = replace(matrix, outputs=weight.size // matrix.inputs)
        tile = vector_tile(stacked)
        grid = blocks(stacked.outputs, tile.outputs), blocks(stacked.inputs, tile.inputs)
        long.launch(_unpack, grid, plain, weight, stacked, tile)
        _tiled(long, x, plain)
    else:
        _tiled(plan.part(rows > VECTORS, out), x, weight)


def _tiled(plan: Planner, x: Buffer, weight: Buffer, most_rows: int | None = None) -> None:
    """Large tiles pay once there are rows to fill them, and they give most processors work."""
    matrix, rows = Matrix.of(plan, weight), BATCH * TOKENS
    small, large = matrix_tile(plan, matrix, 64, 64), matrix_tile(plan, matrix, 128, 256)
    many = max(small.rows, (BUSY - 1) // _across(weight, large) * large.rows)
    if small == large or (most_rows and many >= most_rows):
        _product(plan, x, weight, small, 1)
    else:
        _product(plan, x, weight, small, rows <= many)
        _product(plan, x, weight, large, rows > many, may_split=False)


def _across(weight: Buffer, tile: ProductTile) -> int:
    """The programs of one tile of rows."""
    outputs, inputs = weight.shape[-2:]
    return weight.size // (outputs * inputs) * blocks(outputs, tile.outputs)


def _product(
    plan: Planner, x: Buffer, weight: Buffer, tile: ProductTile, when: Size | int, *, may_split: bool = True
) -> None:
    """If its tiles would leave processors idle, the inputs are split among programs, whose sums are then added."""
    (out,), matrix, rows = plan.outputs, Matrix.of(plan, weight), BATCH * TOKENS
    groups, across = weight.size // (matrix.outputs * matrix.inputs), _across(weight, tile)
    tiles = rows.blocks(tile.rows) * blocks(matrix.outputs, tile.outputs)
    launch = partial(plan.launch, _multiply, when=when, warps=tile.warps, stages=tile.stages)
    most = matrix.inputs // max(tile.inputs, SPLIT_INPUTS)
    if not may_split or most < FEWEST_SPLITS or across >= BUSY:
        launch((tiles, groups), out, x, weight, None, rows, 1, groups, matrix, tile)
        return
    unsplit, most = tiles * groups, min(most, 2 * PROCESSORS // across)
    splits = ((unsplit <= BUSY - 1) * (2 * PROCESSORS // unsplit)).at_most(most).at_least(1)
    partials = plan.scratch("float32", 2 * PROCESSORS, tile.rows, tile.outputs)
    launch((tiles, groups, splits), out, x, weight, partials, rows, splits, groups, matrix, tile)
    count, depth = rows * out.size, min(padded(most), 32)
    width = 2048 // depth
    plan.launch(
        _add_splits, (count.blocks(width),), out, partials, count, splits, depth, width, when=(splits > 1) & when
    )


@triton.jit
def _multiply(
    out: tensor,
    x: tensor,
    weight: tensor,
    partials: tensor,
    rows: tensor,
    splits: tensor,
    groups: constexpr,
    m: constexpr,
    t: constexpr,
) -> None:
    """Writes `out`, or with several splits each one's sums to `partials` [splits, rows, groups, outputs]."""
    across: constexpr = (m.outputs + t.outputs - 1) // t.outputs
    band, place = tl.program_id(0) // (BAND * across) * BAND, tl.program_id(0) % (BAND * across)
    height = tl.minimum(tl.cdiv(rows, t.rows) - band, BAND)
    row = (band + place % height) * t.rows + tl.arange(0, t.rows)
    output = place // height * t.outputs + tl.arange(0, t.outputs)
    group = tl.program_id(1).to(tl.int64)
    vector = row.to(tl.int64) * groups + group
    x, weight = x + vector * m.inputs, weight + group * m.outputs * m.stride
    at, mask = vector[:, None] * m.outputs + output[None, :], (row < rows)[:, None] & (output < m.outputs)[None, :]
    if partials is None:
        total, _ = products(x, row < rows, weight, None, output, m, t)
        tl.store(out + at, total, mask)
    else:
        total, _ = products(x, row < rows, weight, None, output, m, t, tl.program_id(2), splits)
        if splits == 1:
            tl.store(out + at, total, mask)
        else:
            tl.store(partials + tl.program_id(2) * rows * (groups * m.outputs) + at, total, mask)


@triton.jit
def _add_splits(
    out: tensor, partials: tensor, count: tensor, splits: tensor, depth: constexpr, width: constexpr
) -> None:
    """In a fixed order, where atomic additions would differ from run to run."""
    at = tl.program_id(0) * width + tl.arange(0, width)
    total = tl.zeros([depth, width], tl.float32)
    for first in range(0, splits, depth):
        split = first + tl.arange(0, depth)[:, None]
        total += tl.load(partials + split * count + at[None, :], (split < splits) & (at < count)[None, :], 0.0)
    tl.store(out + at, tl.sum(total, 0), at < count)


@triton.jit
def _unpack(plain: tensor, weight: tensor, m: constexpr, t: constexpr) -> None:
    output, first = tl.program_id(0) * t.outputs + tl.arange(0, t.outputs), tl.program_id(1) * t.inputs
    row, column = output.to(tl.int64)[:, None], first + tl.arange(0, t.inputs)[None, :]
    mask = (row < m.outputs) & (column < m.inputs)
    tl.store(plain + row * m.inputs + column, load_weights(weight, output, first, m, t), mask)


def reorder(plan: Planner, x: Buffer, order: Buffer) -> None:
    groups = x.size // x.shape[-1]
    gather_inputs(plan, plan.outputs[0], x, order, BATCH * TOKENS * groups)
