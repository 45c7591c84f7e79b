"""Experts on the CPU: tokens are sorted by expert, so that each expert's weights are read once."""

from typing import NamedTuple

from torch import fx

from archc.codegen.cpu.calls import BAD_ID, allocate, parallel, release
from archc.codegen.cpu.dialect import Call, Ptr, routine
from archc.codegen.cpu.launch import Absent, Field, Launch, Machine, Packed, Result, Scratch, Words
from archc.codegen.cpu.matrices import (
    block_rows,
    padded_depth,
    panels_for_task,
    project,
    read_in_huge_pages,
    stage_row,
    staged_stride,
)
from archc.codegen.cpu.memory import LINE, address, cast, cdiv, copy_bytes, fetch, itemsize, load, round_up, store
from archc.codegen.cpu.panels import PANEL
from archc.codegen.cpu.processors import LANES
from archc.codegen.cpu.vectors import full
from archc.ir.value import Value
from archc.plugins.tokenwise import cpu_machine as machine
from archc.plugins.tokenwise.cpu_program import assemble

ROWS_FOR_TASK = 16
PADDING = 128  # staged rows suit a matrix of any storage


class Work(NamedTuple):
    """A *choice* is one of a token's experts. Sorted by expert, choices are the rows of `left` and `products`."""

    rows: Ptr  # the row of each choice, or -1 if its share is 0
    owners: Ptr  # the expert of each row
    blocks: Ptr  # (expert, first row, rows) of each
    left: Ptr  # staged inputs, and later activations
    stride: int
    products: Ptr  # gate and up, and later down


def experts(
    on: Machine,
    *,
    x: Value,
    ids: Value,
    gate: Value | None,
    up: Value,
    down: Value,
    activation: fx.Graph,
    weigh_input: bool,
    order: Value | None,
    hidden_order: Value | None,
    **others: Value | None,
) -> Launch:
    count, hidden, width = up.shape
    fields: dict[str, Field] = {name: value or Absent() for name, value in others.items()}
    fields |= {"order": order or Absent("int32"), "hidden_order": hidden_order or Absent("int32")}
    operand = on.operand(up, down)
    fields |= {"x": x, "ids": ids, "out": Result(), "operand": operand, "weigh_input": weigh_input}
    fields |= {
        "gate": Packed(gate, operand.element) if gate else Absent(up.node.meta["storage"]),
        "up": Packed(up, operand.element),
        "down": Packed(down, operand.element),
    }
    active = ids.shape[0]
    longest = _staged_size(max(width, hidden))
    fields |= {"experts": count, "active": active, "hidden": hidden, "width": width}
    fields |= {"staged": Scratch(x, active * longest), "products": Scratch(x, active * max(2 * hidden, width))}
    return Launch(experts_kernel, fields | {"gated": gate is not None, "activation": Words(assemble(activation))})


@routine
def experts_kernel(c: Call) -> None:
    tokens = c.batch * c.entries
    choices, stride = tokens * c.active, staged_stride(c.operand, round_up(max(c.width, c.hidden), PADDING))
    read_in_huge_pages(c, c.gate, c.experts, c.hidden, c.width)
    read_in_huge_pages(c, c.up, c.experts, c.hidden, c.width)
    read_in_huge_pages(c, c.down, c.experts, c.width, c.hidden)
    memory = allocate(c, 8 * (5 * choices + c.experts))
    if not address(memory):
        return
    rows = cast(memory, "int64")
    work = Work(rows, rows + choices, rows + 2 * choices, cast(c.staged, c.operand), stride, c.products)
    blocks = _sort(c, work, rows + 5 * choices)
    if blocks > 0:
        used = work.blocks[3 * blocks - 2] + work.blocks[3 * blocks - 1]  # rows, up to the end of the last block
        parallel(_gather, cdiv(choices, ROWS_FOR_TASK), True, (c, work))
        panels = panels_for_task(used // blocks, c.width)
        strips = cdiv(c.hidden, panels * PANEL)
        parallel(_expand, blocks * (1 + c.gated) * strips, True, (c, work, panels, strips))
        parallel(_activate, cdiv(used, ROWS_FOR_TASK), True, (c, work, used))
        panels = panels_for_task(used // blocks, c.hidden)
        strips = cdiv(c.width, panels * PANEL)
        parallel(_contract, blocks * strips, True, (c, work, panels, strips))
    if blocks >= 0:
        parallel(_combine, tokens, tokens > ROWS_FOR_TASK, (c, work))
    release(memory)


@routine
def _adds_nothing(c: Call, choice: int) -> bool:
    return address(c.shares) != 0 and not c.weigh_input and c.shares[choice] == 0.0


@routine
def _sort(c: Call, work: Work, counts: Ptr) -> int:
    """A counting sort. Returns the number of blocks, or -1 for an id out of range."""
    choices, rows, blocks = c.batch * c.entries * c.active, work.rows, work.blocks
    for expert in range(c.experts):
        counts[expert] = 0
    for choice in range(choices):
        if not 0 <= c.ids[choice] < c.experts:
            c.failure[0] = BAD_ID
            return -1
        if not _adds_nothing(c, choice):
            counts[c.ids[choice]] += 1
    made = row = 0
    for expert in range(c.experts):
        left, counts[expert] = counts[expert], row
        while left:
            height = block_rows(left)
            blocks[3 * made], blocks[3 * made + 1], blocks[3 * made + 2] = expert, row, height
            made, row, left = made + 1, row + height, left - height
    for choice in range(choices):
        if _adds_nothing(c, choice):
            rows[choice] = -1
        else:
            rows[choice] = counts[c.ids[choice]]
            work.owners[rows[choice]] = c.ids[choice]
            counts[c.ids[choice]] += 1
    return made


@routine
def _stage_in_order(to: Ptr, row: Ptr, orders: Ptr, expert: int, size: int, padded: int, factor: float) -> None:
    if address(orders):  # only a checkpoint's own formats have one, and their operands are never integers
        for i in range(padded):
            to[i] = row[orders[expert * size + i]] * factor if i < size else 0.0
    else:
        stage_row(to, row, size, padded, factor)


@routine
def _gather(task: int, c: Call, work: Work) -> None:
    depth, first = max(padded_depth(c.gate, c.width), padded_depth(c.up, c.width)), task * ROWS_FOR_TASK
    for choice in range(first, min(first + ROWS_FOR_TASK, c.batch * c.entries * c.active)):
        if work.rows[choice] < 0:
            continue
        to, x = work.left + work.rows[choice] * work.stride, c.x + choice // c.active * c.width
        follows = choice > first and choice % c.active != 0 and work.rows[choice - 1] >= 0
        if follows and not c.weigh_input and not address(c.order):
            staged = work.left + work.rows[choice - 1] * work.stride  # the same token, for another expert
            copy_bytes(to, staged, staged_stride(to, depth) * itemsize(to))
        else:
            _stage_in_order(to, x, c.order, c.ids[choice], c.width, depth, c.shares[choice] if c.weigh_input else 1.0)


@routine
def _expand(task: int, c: Call, work: Work, panels: int, strips: int) -> None:
    _, _, blocks, left, stride, products = work
    entry, part = blocks + 3 * (task // strips // (1 + c.gated)), task // strips % (1 + c.gated)
    expert, row, first = entry[0], entry[1], task % strips * panels
    out, block = (products + (2 * row + part) * c.hidden, 2 * c.hidden), (left + row * stride, stride, entry[2])
    if part < c.gated:
        project(c, out, block, (c.gate, expert, c.hidden, c.width), first, panels)
    else:
        project(c, out, block, (c.up, expert, c.hidden, c.width), first, panels)


@routine
def _add_bias(products: Ptr, biases: Ptr, expert: int, size: int) -> None:
    if address(biases):
        for i in range(0, size, LANES):
            store(products + i, load(products + i, size - i) + load(biases + expert * size + i, size - i), size - i)


@routine
def _activate(task: int, c: Call, work: Work, used: int) -> None:
    size = round_up(machine.memory_bytes(c.activation), LINE)
    memory = allocate(c, size + 4 * c.hidden)
    if address(memory):
        tensors, result = machine.tensors_in(c.activation, memory), cast(memory + size, "float32")
        tensors[1 + c.gated] = address(result)
        for row in range(task * ROWS_FOR_TASK, min((task + 1) * ROWS_FOR_TASK, used)):
            for part in range(1 + c.gated):
                products = work.products + (2 * row + part) * c.hidden
                _add_bias(products, c.gate_bias if part < c.gated else c.up_bias, work.owners[row], c.hidden)
                tensors[part] = address(products)
            machine.run(c.activation, memory, 2 if c.batch * c.entries > 1 else 0)
            to, depth = work.left + row * work.stride, padded_depth(c.down, c.hidden)
            _stage_in_order(to, result, c.hidden_order, work.owners[row], c.hidden, depth, 1.0)
        release(memory)


@routine
def _contract(task: int, c: Call, work: Work, panels: int, strips: int) -> None:
    _, _, blocks, left, stride, products = work
    entry = blocks + 3 * (task // strips)
    out, block = (products + entry[1] * c.width, c.width), (left + entry[1] * stride, stride, entry[2])
    project(c, out, block, (c.down, entry[0], c.width, c.hidden), task % strips * panels, panels)


@routine
def _combine(token: int, c: Call, work: Work) -> None:
    rows, products = work.rows, work.products
    for choice in range(token * c.active, (token + 1) * c.active):
        if rows[choice] >= 0:
            _add_bias(products + rows[choice] * c.width, c.down_bias, c.ids[choice], c.width)
    for i in range(0, c.width, LANES):
        total = full(0.0)
        for choice in range(token * c.active, (token + 1) * c.active):
            if token + 1 < c.batch * c.entries:
                fetch(products + rows[choice + c.active] * c.width + i, LANES)
            if rows[choice] >= 0:
                share = 1.0 if c.weigh_input else c.shares[choice]
                total += load(products + rows[choice] * c.width + i, c.width - i) * share
        store(c.out + token * c.width + i, total, c.width - i)


def expert_linear(on: Machine, x: Value, ids: Value, weight: Value, order: Value | None) -> Launch:
    (count, outputs, inputs), (active,), operand = weight.shape, ids.shape, on.operand(weight)
    fields: dict[str, Field] = {"x": x, "ids": ids, "weight": Packed(weight, operand.element), "out": Result()}
    fields |= {"order": order or Absent("int32"), "operand": operand, "repeat": active * inputs // x.type.size}
    fields |= {"experts": count, "active": active, "outputs": outputs, "inputs": inputs}
    fields |= {"shares": Absent(), "weigh_input": False}
    fields |= {"staged": Scratch(x, active * _staged_size(inputs)), "products": Scratch(x, active * outputs)}
    return Launch(expert_linear_kernel, fields)


def _staged_size(inputs: int) -> int:
    """Of a row, in float32, since a staged input takes under 5 bytes."""
    return (inputs + 2 * PADDING) * 5 // 4


@routine
def expert_linear_kernel(c: Call) -> None:
    choices, stride = c.batch * c.entries * c.active, staged_stride(c.operand, round_up(c.inputs, PADDING))
    read_in_huge_pages(c, c.weight, c.experts, c.outputs, c.inputs)
    memory = allocate(c, 8 * (5 * choices + c.experts))
    if not address(memory):
        return
    rows = cast(memory, "int64")
    work = Work(rows, rows + choices, rows + 2 * choices, cast(c.staged, c.operand), stride, c.products)
    blocks = _sort(c, work, rows + 5 * choices)
    if blocks > 0:
        parallel(_stage_choices, cdiv(choices, ROWS_FOR_TASK), True, (c, work))
        panels = panels_for_task(choices // blocks, c.inputs)
        strips = cdiv(c.outputs, panels * PANEL)
        parallel(_multiply, blocks * strips, True, (c, work, panels, strips))
        parallel(_unsort, cdiv(choices, ROWS_FOR_TASK), True, (c, work))
    release(memory)


@routine
def _stage_choices(task: int, c: Call, work: Work) -> None:
    depth = padded_depth(c.weight, c.inputs)
    for choice in range(task * ROWS_FOR_TASK, min((task + 1) * ROWS_FOR_TASK, c.batch * c.entries * c.active)):
        to, x = work.left + work.rows[choice] * work.stride, c.x + choice // c.repeat * c.inputs
        _stage_in_order(to, x, c.order, c.ids[choice], c.inputs, depth, 1.0)


@routine
def _multiply(task: int, c: Call, work: Work, panels: int, strips: int) -> None:
    _, _, blocks, left, stride, products = work
    entry = blocks + 3 * (task // strips)
    out, block = (products + entry[1] * c.outputs, c.outputs), (left + entry[1] * stride, stride, entry[2])
    project(c, out, block, (c.weight, entry[0], c.outputs, c.inputs), task % strips * panels, panels)


@routine
def _unsort(task: int, c: Call, work: Work) -> None:
    for choice in range(task * ROWS_FOR_TASK, min((task + 1) * ROWS_FOR_TASK, c.batch * c.entries * c.active)):
        copy_bytes(c.out + choice * c.outputs, work.products + work.rows[choice] * c.outputs, 4 * c.outputs)
