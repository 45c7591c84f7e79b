"""Token-wise programs and look-ups on the CPU."""

from torch import fx

from archc.codegen.cpu.calls import BAD_ID, BAD_POSITION, allocate, parallel, release
from archc.codegen.cpu.dialect import Call, routine
from archc.codegen.cpu.launch import Field, Launch, Machine, Packed, Result, Words
from archc.codegen.cpu.memory import address, cdiv, copy, copy_bytes, round_up
from archc.codegen.cpu.panels import PANEL
from archc.codegen.cpu.processors import DEPTH
from archc.ir.value import Value
from archc.plugins.linear import linear
from archc.plugins.tokenwise import cpu_machine as machine
from archc.plugins.tokenwise.cpu_program import SIZES, TENSORS, assemble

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
    if not any(user.target is linear for user in table.node.users):
        return Launch(embed_kernel, fields | {"table": table})
    operand = on.processor.operand(table.node.meta["storage"])
    return Launch(embed_from_panels_kernel, fields | {"table": Packed(table, operand), "paired": operand == "bfloat16"})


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
