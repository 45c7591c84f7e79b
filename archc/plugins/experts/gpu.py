"""Experts on a GPU. A pair is a token with one of its experts.

A few pairs each read their expert for themselves. More are sorted by expert, and multiplied in tiles.
A pair whose share of the result is 0 is skipped.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import fx
from triton.language import constexpr, tensor

from archc.codegen.gpu.matrices import Matrix, gather_inputs, matrix_tile, products, vector_tile
from archc.codegen.gpu.planner import Buffer, Planner
from archc.codegen.gpu.sizes import BATCH, TOKENS, blocks, padded
from archc.codegen.gpu.source import elementwise
from archc.errors import ArchcError

SORT = constexpr(2048)  # ids that a program reads at once


@dataclass(frozen=True)
class Routing:
    repeat: int  # consecutive pairs that read one row of x
    experts: int
    padded_experts: int
    weigh_input: bool


def experts(
    plan: Planner,
    x: Buffer,
    ids: Buffer,
    shares: Buffer,
    *,
    gate: Buffer | None,
    up: Buffer,
    down: Buffer,
    activation: fx.Graph,
    weigh_input: bool,
    gate_bias: Buffer | None,
    up_bias: Buffer | None,
    down_bias: Buffer | None,
    order: Buffer | None,
    hidden_order: Buffer | None,
) -> None:
    if gate and gate.dtype != up.dtype:
        raise ArchcError(f"the experts' gate is {gate.dtype} and their up matrix {up.dtype}; on a GPU they must match")
    (out,), (count, inner, width) = plan.outputs, up.shape
    routing = Routing(1 if order else ids.size, count, padded(count), weigh_input)
    up_matrix, down_matrix = Matrix.of(plan, up), Matrix.of(plan, down)
    pairs = BATCH * TOKENS * ids.size
    wide = "bfloat16" if plan.dtype == "bfloat16" else "float32"  # float16 might overflow
    hidden, results = plan.scratch(plan.dtype, pairs * inner), plan.scratch(wide, pairs * width)
    launch = _sorted_launcher(plan, ids, shares, routing)
    if order:
        gather_inputs(plan, gathered := plan.scratch(x.dtype, pairs * width), x, order, pairs, ids, ids.size)
        x = gathered
    launch(_up, up_matrix, 1 + bool(gate), hidden, x, gate, up, gate_bias, up_bias, elementwise(activation))
    if hidden_order:
        gather_inputs(plan, gathered := plan.scratch(plan.dtype, pairs * inner), hidden, hidden_order, pairs, ids)
        hidden = gathered
    launch(_down, down_matrix, 1, results, hidden, down, down_bias)
    channels = min(padded(width), 1024)
    grid = (BATCH * TOKENS, blocks(width, channels))
    plan.launch(_add, grid, out, results, shares, routing, ids.size, width, channels)


def expert_linear(plan: Planner, x: Buffer, ids: Buffer, weight: Buffer, order: Buffer | None) -> None:
    (out,), (count, _, inputs), pairs = plan.outputs, weight.shape, BATCH * TOKENS * ids.size
    repeat = ids.size * inputs // x.size
    if order:
        gather_inputs(plan, gathered := plan.scratch(x.dtype, pairs * inputs), x, order, pairs, ids, repeat)
        x, repeat = gathered, 1
    launch = _sorted_launcher(plan, ids, None, Routing(repeat, count, padded(count), weigh_input=False))
    launch(_up, Matrix.of(plan, weight), 1, out, x, None, weight, None, None, _unchanged)


def _sorted_launcher(plan: Planner, ids: Buffer, shares: Buffer | None, routing: Routing) -> Callable[..., None]:
    """Sort the pairs, and return a function that launches a kernel over them with the tile that suits their number."""
    count = routing.experts
    pairs, few, many = BATCH * TOKENS * ids.size, max(2 * ids.size, count // 4), 64 * count
    by_expert, counts = plan.scratch("int32", pairs), plan.scratch("int32", count)
    plan.launch(_sort, (count,), by_expert, counts, ids, shares, pairs, routing, when=pairs > few, warps=8)

    def launch(function: Any, matrix: Matrix, matrices: int, *arguments: Any) -> None:
        for tile, when in (
            (vector_tile(matrix), pairs <= few),
            (matrix_tile(plan, matrix, 16, 64, matrices), (pairs > few) & (pairs <= many // 4)),
            (matrix_tile(plan, matrix, 128, 256 // matrices, matrices), (pairs > few) & (pairs > many // 4)),
        ):
            tiles = pairs if tile.rows == 1 else pairs // tile.rows + pairs.at_most(count)
            grid = (tiles * blocks(matrix.outputs, tile.outputs),)
            shared = ids, shares, by_expert, counts, routing, matrix, tile
            plan.launch(function, grid, *arguments, *shared, when=when, warps=tile.warps, stages=tile.stages)

    return launch


@triton.jit
def _unchanged(x: tensor) -> tensor:
    return x


@triton.jit
def _counted(exists: tensor, shares: tensor, pair: tensor, r: constexpr) -> tensor:
    """Of the pairs that exist, those that add something to the result."""
    if shares is not None and not r.weigh_input:
        exists = exists & (tl.load(shares + pair, exists, 0.0) != 0)
    return exists


@triton.jit
def _sort(order: tensor, counts: tensor, ids: tensor, shares: tensor, pairs: tensor, r: constexpr) -> None:
    """Each program lists one expert's pairs, after those of the lower experts. A junk id is in no list."""
    expert, lane = tl.program_id(0), tl.arange(0, SORT)
    lower = tl.zeros([SORT], tl.int32)
    for at in range(0, pairs, SORT):
        id = tl.load(ids + at + lane, _counted(at + lane < pairs, shares, at + lane, r), expert)
        lower += ((id >= 0) & (id < expert)).to(tl.int32)
    order += tl.sum(lower)
    count = 0
    for at in range(0, pairs, SORT):
        id = tl.load(ids + at + lane, _counted(at + lane < pairs, shares, at + lane, r), -1)
        mine = (id == expert).to(tl.int32)
        tl.store(order + count + tl.cumsum(mine, 0) - 1, at + lane, mine != 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit
def _assignment(
    ids: tensor, shares: tensor, order: tensor, counts: tensor, r: constexpr, m: constexpr, t: constexpr
) -> tl.tuple:
    """This program's expert, its pairs, which of them exist, and its outputs. Spare programs get no real expert."""
    across: constexpr = (m.outputs + t.outputs - 1) // t.outputs
    tile, output = tl.program_id(0) // across, tl.program_id(0) % across * t.outputs + tl.arange(0, t.outputs)
    if t.rows == 1:
        pair = tile + tl.arange(0, 1)
        expert, live = tl.maximum(tl.load(ids + tile, _counted(tile >= 0, shares, tile, r), r.experts), 0), pair >= 0
    else:
        every = tl.arange(0, r.padded_experts)
        sizes = tl.load(counts + every, every < r.experts, 0)
        tiles = tl.cdiv(sizes, t.rows)
        expert = tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int32))
        member = (tile - tl.sum(tl.where(every < expert, tiles, 0))) * t.rows + tl.arange(0, t.rows)
        live = member < tl.sum(tl.where(every == expert, sizes, 0))
        pair = tl.load(order + tl.sum(tl.where(every < expert, sizes, 0)) + member, live, 0)
    return expert.to(tl.int64), pair.to(tl.int64), live, output


@triton.jit
def _biased(sums: tensor, bias: tensor, expert: tensor, output: tensor, m: constexpr) -> tensor:
    if bias is not None:
        sums += tl.load(bias + expert * m.outputs + output, output < m.outputs, 0.0)[None, :]
    return sums


@triton.jit
def _up(
    hidden: tensor,
    x: tensor,
    gate: tensor,
    up: tensor,
    gate_bias: tensor,
    up_bias: tensor,
    activation: constexpr,
    ids: tensor,
    shares: tensor,
    order: tensor,
    counts: tensor,
    r: constexpr,
    m: constexpr,
    t: constexpr,
) -> None:
    expert, pair, live, output = _assignment(ids, shares, order, counts, r, m, t)
    if expert < r.experts:
        vectors, offset = x + pair // r.repeat * m.inputs, expert * m.outputs * m.stride
        share = tl.load(shares + pair)[:, None] if r.weigh_input else 1.0
        if gate is not None:
            gates, ups = products(vectors, live, gate + offset, up + offset, output, m, t)
            result = activation(
                _biased(gates * share, gate_bias, expert, output, m), _biased(ups * share, up_bias, expert, output, m)
            )
        else:
            ups, _ = products(vectors, live, up + offset, None, output, m, t)
            result = activation(_biased(ups * share, up_bias, expert, output, m))
        tl.store(
            hidden + pair[:, None] * m.outputs + output[None, :], result, live[:, None] & (output < m.outputs)[None, :]
        )


@triton.jit
def _down(
    results: tensor,
    hidden: tensor,
    down: tensor,
    bias: tensor,
    ids: tensor,
    shares: tensor,
    order: tensor,
    counts: tensor,
    r: constexpr,
    m: constexpr,
    t: constexpr,
) -> None:
    expert, pair, live, output = _assignment(ids, shares, order, counts, r, m, t)
    if expert < r.experts:
        result, _ = products(hidden + pair * m.inputs, live, down + expert * m.outputs * m.stride, None, output, m, t)
        result = _biased(result, bias, expert, output, m)
        if not r.weigh_input:
            result *= tl.load(shares + pair)[:, None]
        tl.store(
            results + pair[:, None] * m.outputs + output[None, :], result, live[:, None] & (output < m.outputs)[None, :]
        )


@triton.jit
def _add(
    out: tensor, results: tensor, shares: tensor, r: constexpr, active: constexpr, width: constexpr, channels: constexpr
) -> None:
    """In a fixed order, where atomic additions would differ from run to run."""
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * channels + tl.arange(0, channels)
    total = tl.zeros([channels], tl.float32)
    for choice in tl.static_range(active):
        pair = tl.zeros([channels], tl.int64) + token * active + choice
        total += tl.load(results + pair * width + channel, _counted(channel < width, shares, pair, r), 0.0)
    tl.store(out + token * width + channel, total, channel < width)
