"""Products with weight matrices on a GPU."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.matrices import Matrix, gather_inputs, matrix_tile, products, vector_tile
from archc.codegen.gpu.planner import PROCESSORS, Buffer, Planner
from archc.codegen.gpu.sizes import BATCH, TOKENS, blocks

VECTORS = 2  # rows up to which each reads the matrix for itself
BAND = constexpr(8)  # tiles of rows that run side by side, so that they share the matrix in the L2 cache


def linear(plan: Planner, x: Buffer, weight: Buffer) -> None:
    (out,), matrix, rows = plan.outputs, Matrix.of(plan, weight), BATCH * TOKENS
    groups = weight.size // (matrix.outputs * matrix.inputs)
    small, large = matrix_tile(plan, matrix, 64, 64), matrix_tile(plan, matrix, 128, 256)
    # Large tiles pay once they give most processors work.
    many = max(VECTORS, PROCESSORS * 3 // 4 // (groups * blocks(matrix.outputs, large.outputs)) * large.rows)
    for tile, when in (
        (vector_tile(matrix), rows <= VECTORS),
        (small, (rows > VECTORS) & (rows <= many)),
        (large, rows > many),
    ):
        grid = rows.blocks(tile.rows) * blocks(matrix.outputs, tile.outputs), groups
        plan.launch(
            _multiply, grid, out, x, weight, rows, groups, matrix, tile, when=when, warps=tile.warps, stages=tile.stages
        )


@triton.jit
def _multiply(
    out: tensor, x: tensor, weight: tensor, rows: tensor, groups: constexpr, m: constexpr, t: constexpr
) -> None:
    across: constexpr = (m.outputs + t.outputs - 1) // t.outputs
    band, place = tl.program_id(0) // (BAND * across) * BAND, tl.program_id(0) % (BAND * across)
    height = tl.minimum(tl.cdiv(rows, t.rows) - band, BAND)
    row = (band + place % height) * t.rows + tl.arange(0, t.rows)
    output = place // height * t.outputs + tl.arange(0, t.outputs)
    group = tl.program_id(1).to(tl.int64)
    vector = row.to(tl.int64) * groups + group
    total, _ = products(x + vector * m.inputs, row < rows, weight + group * m.outputs * m.stride, None, output, m, t)
    mask = (row < rows)[:, None] & (output < m.outputs)[None, :]
    tl.store(out + vector[:, None] * m.outputs + output[None, :], total, mask)


def reorder(plan: Planner, x: Buffer, order: Buffer) -> None:
    groups = x.size // x.shape[-1]
    gather_inputs(plan, plan.outputs[0], x, order, BATCH * TOKENS * groups)
