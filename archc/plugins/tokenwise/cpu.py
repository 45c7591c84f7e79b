"""Token-wise programs and look-ups on the CPU."""

from dataclasses import replace

from torch import fx

from archc.codegen.cpu.calls import BAD_ID, BAD_POSITION, allocate, parallel, release
from archc.codegen.cpu.dialect import Call, routine
from archc.codegen.cpu.launch import Absent, Field, Launch, Machine, Packed, Result, Words
from archc.codegen.cpu.memory import address, cast, cdiv, copy, copy_bytes, round_up
from archc.codegen.cpu.panels import PANEL
from archc.codegen.cpu.processors import DEPTH, OFFSET, QUAD
from archc.ir.value import Value
from archc.plugins.linear import linear
from archc.plugins.tokenwise import cpu_machine as machine
from archc.plugins.tokenwise.cpu_program import SIZES, TENSORS, assemble
from archc.weights.formats import FORMATS

TOKENS_FOR_TASK = 8


def tokenwise(on: Machine, operands: tuple[Value, ...], body: fx.Graph) -> Launch:
    return Launch(tokenwise_kernel, {"program": Words(assemble(body))}, unnamed=list(operands))


@routine
def tokenwise_kernel(c: Call) -> None:
    parallel(_run_tokens, cdiv(c.batch * c.entries, TOKENS_FOR_TASK), True, (c,))


@routine
def _run_tokens(task: int, c: Call) -> None:
    memory = allocate(c, machine.memory_bytes(c.program))
    if address(memory):
        tensors = machine.tensors_in(c.program, memory)
        for token in range(task * TOKENS_FOR_TASK, min((task + 1) * TOKENS_FOR_TASK, c.batch * c.entries)):
            for i in range(c.program[TENSORS]):
                tensors[i] = c.tensors[i] + 4 * token * c.program[SIZES + i]
            machine.run(c.program, memory, int(token + 1 < c.batch * c.entries))
        release(memory)


def embed(on: Machine, ids: Value, table: Value) -> Launch:
    """A table that is also the head is read from the head's panels, so that the bundle holds it once."""
    fields: dict[str, Field] = {"ids": ids, "out": Result(), "rows": table.shape[0], "width": table.shape[1]}
    fields["each"] = ids.type.size
    heads = [user for user in table.node.users if user.target is linear]
    if table.node.meta["storage"] in FORMATS:
        reader = replace(on, options=heads[0].meta["place"].within(on.options)) if heads else on
        return Launch(embed_from_codes_kernel, fields | _int8_panels(table, reader.operand(table).element))
    if not heads:
        return Launch(embed_kernel, fields | {"table": table})
    operand = on.processor.operand(table.node.meta["storage"])
    return Launch(embed_from_panels_kernel, fields | {"table": Packed(table, operand), "paired": operand == "bfloat16"})


def _int8_panels(table: Value, operand: str) -> dict[str, Field]:
    """The table in the panels that products with this operand read, and the layout of those."""
    format, integers = FORMATS[table.node.meta["storage"]], operand.startswith("int")
    assert format.code == "int8", format.name
    return {
        "table": Packed(table, operand),
        "scale_type": Absent(format.scale),
        "group": format.group,
        "header": format.scale_bytes + format.zero_point,  # bytes before a column's codes in a group
        "zero_point": format.zero_point,
        "global_scale": format.global_scale,
        "adjacent": QUAD if integers else 1,  # codes of a column that lie side by side
        "top_bits": -OFFSET if integers else 0,  # flipping these takes the offset off a code
    }


@routine
def _has_bad_id(c: Call) -> bool:
    for token in range(c.batch * c.entries * c.each):
        if not 0 <= c.ids[token] < c.rows:
            c.failure[0] = BAD_ID
            return True
    return False


@routine
def embed_kernel(c: Call) -> None:
    if not _has_bad_id(c):
        for token in range(c.batch * c.entries * c.each):
            copy(c.out + token * c.width, c.table + c.ids[token] * c.width, c.width)


@routine
def embed_from_panels_kernel(c: Call) -> None:
    if not _has_bad_id(c):
        parallel(_copy_column, c.batch * c.entries * c.each, c.batch * c.entries * c.each > TOKENS_FOR_TASK, (c,))


@routine
def _copy_column(token: int, c: Call) -> None:
    panel = c.table + c.ids[token] // PANEL * PANEL * round_up(c.width, DEPTH)
    column, out = panel + (c.ids[token] % PANEL << c.paired), c.out + token * c.width
    for k in range(c.width):
        second = k & c.paired  # of a pair of inputs, which lie side by side
        out[k] = column[(k - second) * PANEL + second]


@routine
def embed_from_codes_kernel(c: Call) -> None:
    if not _has_bad_id(c):
        parallel(_decode_column, c.batch * c.entries * c.each, c.batch * c.entries * c.each > TOKENS_FOR_TASK, (c,))


@routine
def _decode_column(token: int, c: Call) -> None:
    group_bytes, column = PANEL * (c.header + c.group), c.ids[token] % PANEL
    groups_bytes, out = cdiv(c.width, c.group) * group_bytes, c.out + token * c.width
    group = cast(c.table, "int8") + c.ids[token] // PANEL * (groups_bytes + 4 * PANEL * c.global_scale)
    shared = cast(group + groups_bytes, "float32") + column
    for start in range(0, c.width, c.group):
        scale, codes = cast(group, c.scale_type)[column], group + (PANEL * c.header + column * c.adjacent)
        zero = group[PANEL * (c.header - 1) + column] if c.zero_point else 0
        if c.global_scale:
            scale *= shared[0]
        for k in range(min(c.group, c.width - start)):
            within = k & (c.adjacent - 1)
            out[start + k] = ((codes[(k - within) * PANEL + within] ^ c.top_bits) - zero) * scale
        group = group + group_bytes


def positions(on: Machine, **operands: Value | int) -> Launch:
    return Launch(positions_kernel, {**operands, "out": Result()})


@routine
def positions_kernel(c: Call) -> None:
    for row in range(c.batch):
        for i in range(c.entries):
            c.out[row * c.entries + i] = ((c.past[row] // c.rate + i) * c.rate + c.offset) // c.step % c.modulus


def pick(on: Machine, x: Value, wanted: Value) -> Launch:
    return Launch(pick_kernel, {"x": x, "wanted": wanted, "out": Result(), "size": x.type.size})


@routine
def pick_kernel(c: Call) -> None:
    for i in range(c.batch * c.entries):
        if not 0 <= c.wanted[i] < c.tokens:
            c.failure[0] = BAD_POSITION
            return
        copy_bytes(c.out + i * c.size, c.x + (i // c.entries * c.tokens + c.wanted[i]) * c.size, 4 * c.size)
