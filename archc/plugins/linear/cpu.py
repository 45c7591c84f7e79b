"""Products with packed matrices on the CPU."""

from itertools import accumulate
from typing import Any

from archc.codegen.cpu.calls import allocate, parallel, release
from archc.codegen.cpu.dialect import Call, Ptr, inlined, routine
from archc.codegen.cpu.launch import Field, Launch, Machine, Packed, Result, Scratch, Words
from archc.codegen.cpu.matrices import (
    block_rows,
    padded_depth,
    panels_for_task,
    project,
    read_in_huge_pages,
    stage_row,
    staged_stride,
)
from archc.codegen.cpu.memory import address, cast, cdiv, fetch, itemsize, load, load_tile, on_stack, store
from archc.codegen.cpu.panels import PANEL
from archc.codegen.cpu.processors import LANES
from archc.codegen.cpu.vectors import add_each_product, lane_sums, zeros
from archc.ir.value import Value

ROWS_FOR_TASK = 32
SMALL = 2**17  # multiplications that take less time than handing half of them to another core
EARLY = 2**14  # elements of an adapter's A that are fetched ahead, until the processor does so by itself
TILE = 4  # rows and outputs that a narrow product takes at once
NARROW = TILE, 40  # outputs of a float32 matrix, such as a router, that would leave much of a panel empty


def linear(on: Machine, x: Value, weight: Value) -> Launch:
    groups, outputs, inputs = (1, *weight.shape)[-3:]
    if weight.node.meta["storage"] == "float32" and groups == 1 and NARROW[0] <= outputs <= NARROW[1]:
        return Launch(narrow_kernel, {"x": x, "weight": weight, "out": Result(), "outputs": outputs, "inputs": inputs})
    return Launch(linear_kernel, _in_panels(on, x, weight))


def _in_panels(on: Machine, x: Value, weight: Value) -> dict[str, Field]:
    (groups, outputs, inputs), operand = (1, *weight.shape)[-3:], on.operand(weight)
    fields: dict[str, Field] = {"x": x, "weight": Packed(weight, operand.element), "out": Result(), "operand": operand}
    return fields | {"groups": groups, "outputs": outputs, "inputs": inputs}


@routine
def linear_kernel(c: Call) -> None:
    _stage_and_run(c, _multiply)


@routine
def _stage_and_run(c: Call, multiply: Any) -> None:
    """`multiply` is the routine of one task: a block of rows times a strip of panels."""
    rows, stride = c.batch * c.entries, staged_stride(c.operand, padded_depth(c.weight, c.inputs))
    read_in_huge_pages(c, c.weight, c.groups, c.outputs, c.inputs)
    memory = allocate(c, c.groups * rows * stride * itemsize(c.operand))
    if address(memory):
        left = cast(memory, c.operand)  # [groups, rows, stride]
        parallel(_stage_rows, cdiv(rows, ROWS_FOR_TASK), True, (c, left, stride))
        height = block_rows(rows)
        panels = panels_for_task(height, c.inputs)
        blocks, strips = cdiv(rows, height), cdiv(c.outputs, panels * PANEL)
        threaded = rows * c.groups * c.outputs * c.inputs > SMALL
        parallel(multiply, c.groups * blocks * strips, threaded, (c, left, stride, height, blocks, panels, strips))
        release(memory)


@routine
def _stage_rows(task: int, c: Call, left: Ptr, stride: int) -> None:
    rows, depth = c.batch * c.entries, padded_depth(c.weight, c.inputs)
    for row in range(task * ROWS_FOR_TASK, min((task + 1) * ROWS_FOR_TASK, rows)):
        for group in range(c.groups):
            x = c.x + (row * c.groups + group) * c.inputs
            stage_row(left + (group * rows + row) * stride, x, c.inputs, depth, 1.0)


@routine
def _multiply(task: int, c: Call, left: Ptr, stride: int, height: int, blocks: int, panels: int, strips: int) -> None:
    rows = c.batch * c.entries
    group, row, strip = task // strips // blocks, task // strips % blocks * height, task % strips
    out = c.out + (row * c.groups + group) * c.outputs, c.groups * c.outputs
    block = left + (group * rows + row) * stride, stride, min(height, rows - row)
    project(c, out, block, (c.weight, group, c.outputs, c.inputs), strip * panels, panels)


@routine
def narrow_kernel(c: Call) -> None:
    """Each result is a dot product of a row and a row of the matrix, which is stored as it is."""
    _narrow_product(c, c.out, c.weight, c.outputs)


@inlined
def _narrow_product(c: Call, out: Ptr, matrix: Ptr, outputs: int) -> None:
    rows = c.batch * c.entries
    threaded = rows * outputs * c.inputs > SMALL // 2
    parallel(_dot_products, cdiv(rows, TILE) * cdiv(outputs, TILE), threaded, (c, out, matrix, outputs))


@routine
def _dot_products(task: int, c: Call, out: Ptr, matrix: Ptr, outputs: int) -> None:
    """The last tile of outputs overlaps the one before. With few rows left, each is taken TILE times over."""
    rows, tiles = c.batch * c.entries, cdiv(outputs, TILE)
    first, start = task // tiles * TILE, task % tiles * TILE
    output, results = min(start, outputs - TILE), cast(on_stack(LANES // 2), "float32")
    height = TILE if first + TILE <= rows else 1
    for row in range(first, min(first + TILE, rows), height):
        x, weights, sums = c.x + row * c.inputs, matrix + output * c.inputs, zeros(TILE, TILE)
        for i in range(0, c.inputs, LANES):
            fetch(x + (TILE + task % tiles) * c.inputs + i, LANES if height > 1 and task % tiles < TILE else 0)
            left = load_tile(zeros(TILE, 1), x + i, c.inputs if height > 1 else 0, c.inputs - i)
            sums = add_each_product(sums, left, load_tile(left, weights + i, c.inputs, c.inputs - i))
        store(results, lane_sums(sums))
        for i in range(height):
            for j in range(start, output + TILE):
                out[(row + i) * outputs + j] = results[i * TILE + j - output]


def adapted_linear(
    on: Machine, x: Value, weight: Value, right: Value, left: Value, sizes: tuple[int, ...], ranks: tuple[int, ...]
) -> Launch:
    """The factors are stored as they are, since panels would pad them to several times their size."""
    assert sum(ranks) >= TILE, ranks
    fields = _in_panels(on, x, weight)
    fields |= {"right": right, "left": left, "reduced": Scratch(x, sum(ranks))}
    starts = zip(accumulate(sizes, initial=0), accumulate(ranks, initial=0), strict=True)
    fields["runs"] = Words([word for start in starts for word in start])  # each one's first output and row of `right`
    fields |= {"count": len(sizes), "ranks": sum(ranks), "rank": max(ranks)}
    return Launch(adapted_linear_kernel, fields)


@routine
def adapted_linear_kernel(c: Call) -> None:
    fetch(c.right, min(c.ranks * c.inputs, EARLY))
    _narrow_product(c, c.reduced, c.right, c.ranks)
    _stage_and_run(c, _multiply_and_adapt)


@routine
def _multiply_and_adapt(
    task: int, c: Call, left: Ptr, stride: int, height: int, blocks: int, panels: int, strips: int
) -> None:
    """Adds the branches to a task's results while those are still in the cache."""
    first, start = task // strips * height, task % strips * panels * PANEL
    end = min(start + panels * PANEL, c.outputs)
    for k in range(c.rank):
        fetch(c.left + k * c.outputs + start, end - start)
    _multiply(task, c, left, stride, height, blocks, panels, strips)
    for run in range(c.count):
        words = c.runs + 2 * run
        stop, rank = min(end, words[2]), words[3] - words[1]
        for i in range(max(start, words[0]), stop, 2 * LANES):
            for row in range(first, min(first + height, c.batch * c.entries)):
                out, reduced = c.out + row * c.outputs + i, c.reduced + row * c.ranks + words[1]
                low, high = load(out, stop - i), load(out + LANES, stop - i - LANES)
                for k in range(rank):
                    low += load(c.left + k * c.outputs + i, stop - i) * reduced[k]
                    high += load(c.left + k * c.outputs + i + LANES, stop - i - LANES) * reduced[k]
                store(out, low, stop - i)
                store(out + LANES, high, stop - i - LANES)


def reorder(on: Machine, x: Value, order: Value) -> Launch:
    return Launch(reorder_kernel, {"x": x, "order": order, "out": Result(), "size": x.type.size, "inputs": x.shape[-1]})


@routine
def reorder_kernel(c: Call) -> None:
    parallel(_reorder_token, c.batch * c.entries, c.batch * c.entries > ROWS_FOR_TASK, (c,))


@routine
def _reorder_token(token: int, c: Call) -> None:
    for start in range(0, c.size, c.inputs):
        x, out, order = c.x + (token * c.size + start), c.out + (token * c.size + start), c.order + start
        for i in range(c.inputs):
            out[i] = x[order[i]]
