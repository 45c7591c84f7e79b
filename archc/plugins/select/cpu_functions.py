"""A selection's traced functions on the CPU. The token-wise interpreter runs them on a chunk of entries at a time."""

from torch import fx

from archc.codegen.cpu import vectors as v
from archc.codegen.cpu.calls import allocate, release
from archc.codegen.cpu.dialect import Call, Ptr, inlined, routine
from archc.codegen.cpu.launch import Words
from archc.codegen.cpu.memory import LINE, address, cast, cdiv, load, round_up, store
from archc.codegen.cpu.processors import LANES
from archc.ir import ops
from archc.ir.value import Value
from archc.plugins.select import LARGEST
from archc.plugins.tokenwise import cpu_machine as machine
from archc.plugins.tokenwise.cpu_program import assemble
from archc.plugins.tokenwise.definition import tokenwise

CHUNK = 256


def programs(q: Value, weighted: bool, score: fx.Graph | None, pool: fx.Graph | None) -> dict[str, Words]:
    """The fields that `apply_functions` needs."""

    def add_term(total: Value, product: Value, weight: Value) -> Value:
        if score:
            return total + tokenwise((product, weight) if weighted else (product,), score)[0]  # type: ignore
        return total + (product.clip(0.0) * weight if weighted else product)

    def join(so_far: Value, entry: Value) -> Value:
        joined = tokenwise((so_far, entry), pool)[0] if pool else ops.binary(so_far, entry, "max")  # type: ignore
        return ops.binary(joined, 1.0, "mul")  # a program's result cannot be one of its operands

    chunk, number = q.type.shaped(CHUNK), q.type.shaped(1)
    graphs = {"add_term": q.builder.trace(add_term, chunk, chunk, number), "join": q.builder.trace(join, chunk, chunk)}
    return {name: Words(assemble(graph)) for name, graph in graphs.items()}


@routine
def apply_functions(c: Call, rows: Ptr, stride: int, count: int, weights: Ptr) -> None:
    """Each head of a list has a row of `count` products. Leave the runs' scores in the first."""
    size = round_up(max(machine.memory_bytes(c.add_term), machine.memory_bytes(c.join)), LINE)
    memory = allocate(c, size + 4 * 2 * CHUNK)
    if not address(memory):
        return
    chunks = cast(memory + size, "float32")
    for head in range(c.heads // c.lists if c.softmax else 0):
        _softmax(rows + head * stride, count)
    _sum_terms(c, rows, stride, count, weights, memory, chunks)
    if c.block > 1:
        _pool(c, rows, count, memory, chunks, chunks + CHUNK)
    for i in range(0, cdiv(count, c.block), LANES):
        store(rows + i, v.minimum(LARGEST, v.maximum(-LARGEST, load(rows + i))))
    release(memory)


@inlined
def _softmax(row: Ptr, count: int) -> None:
    store(row + count, v.full(-v.INFINITY))
    peaks, masses = v.full(-v.INFINITY), v.full(0.0)
    for i in range(0, count, LANES):
        peaks = v.maximum(peaks, load(row + i))
    peak = v.lane_max(peaks)
    for i in range(0, count, LANES):
        shares = v.exp(load(row + i) - peak)
        masses += shares
        store(row + i, shares)
    factor = 1.0 / v.full(v.lane_sum(masses))
    for i in range(0, count, LANES):
        store(row + i, load(row + i) * factor)


@routine
def _sum_terms(c: Call, rows: Ptr, stride: int, count: int, weights: Ptr, memory: Ptr, zeros: Ptr) -> None:
    """The first row becomes the entries' scores."""
    for i in range(0, CHUNK, LANES):
        store(zeros + i, v.full(0.0))
    tensors = machine.tensors_in(c.add_term, memory)
    for start in range(0, count, CHUNK):
        for head in range(c.heads // c.lists):
            tensors[0], tensors[1] = address(rows + start if head else zeros), address(rows + head * stride + start)
            tensors[2], tensors[3] = address(weights + head), address(rows + start)
            machine.run(c.add_term, memory, 0)


@routine
def _pool(c: Call, scores: Ptr, count: int, memory: Ptr, so_far: Ptr, entries: Ptr) -> None:
    """The entries' scores become the runs'. Each step takes one more entry into each of a chunk of runs."""
    tensors = machine.tensors_in(c.join, memory)
    tensors[0], tensors[1], tensors[2] = address(so_far), address(entries), address(entries)
    for first in range(0, cdiv(count, c.block), CHUNK):
        for member in range(min(c.block, count - first * c.block)):
            runs = min(CHUNK, cdiv(count - member, c.block) - first)  # those that have this member
            for run in range(runs):
                entries[run] = scores[(first + run) * c.block + member]
            if member:
                machine.run(c.join, memory, 0)
            for run in range(0, runs, LANES):
                store(so_far + run, load(entries + run), runs - run)
        for run in range(min(CHUNK, cdiv(count, c.block) - first)):
            scores[first + run] = so_far[run]
