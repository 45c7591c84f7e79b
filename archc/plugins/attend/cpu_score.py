"""The relative bias and the score function on the CPU. Both change a span's scores while those are in the cache.

A score function is a program for a small interpreter, so a new one needs no new kernel. An instruction works on
*registers*, each of which holds a number for every key of the span, or one vector of copies of a number that no
key changes.
"""

from typing import Any, NamedTuple

from torch import fx

from archc.codegen.cpu import vectors as v
from archc.codegen.cpu.dialect import Call, Ptr, Tile, inlined, primitive, routine, shuffle, tile_of
from archc.codegen.cpu.launch import float_bits
from archc.codegen.cpu.memory import address, cast, copy, load, load_tile, round_up, store, store_tile
from archc.codegen.cpu.panels import PANEL, VECTORS, left_stride, multiply, stage
from archc.codegen.cpu.processors import DEPTH, LANES
from archc.plugins.attend import score as inputs
from archc.plugins.tokenwise.cpu_machine import ADD, COPY, MUL, SUB, Row, binary, unary
from archc.plugins.tokenwise.cpu_program import OPCODES

# A program: these two words, the bits of each register's first value, and the instructions.
INSTRUCTIONS, REGISTERS, VALUES = range(3)
OPCODE, OUT, X, Y, OUT_VARIES, X_VARIES, Y_VARIES, WIDTH = range(8)  # an instruction
# The first registers. The distance is the key's AGE at the tile's first token, plus the query's TOKEN in the tile.
SCORE, POSITION, HEAD, AGE, TOKEN, TERMS = range(6)


def assemble(function: fx.Graph, query_terms: int) -> list[int]:
    given, result = function.find_nodes(op="placeholder"), function.output_node().all_input_nodes[0]
    terms = given[inputs.TERMS :]
    registers = {given[inputs.SCORE]: SCORE, given[inputs.POSITION]: POSITION, given[inputs.HEAD]: HEAD}
    registers |= {node: TERMS + index for index, node in enumerate(terms)}
    values, code = [0.0] * (TERMS + len(terms)), list[int]()
    varying = {SCORE, AGE, *range(TERMS + query_terms, len(values))}

    def fresh(value: float = 0.0) -> int:
        values.append(value)
        return len(values) - 1

    def emit(name: str, out: int, x: int, y: int) -> int:
        if {x, y} & varying:
            varying.add(out)
        code.extend([OPCODES.index(name), out, x, y, *(int(register in varying) for register in (out, x, y))])
        return out

    if given[inputs.DISTANCE].users:
        registers[given[inputs.DISTANCE]] = emit("add", fresh(), AGE, TOKEN)
    for node in function.nodes:
        if node.op == "call_function" and node.users:
            x, y = node.kwargs["x"], node.kwargs.get("y", node.kwargs["x"])
            other = registers[y] if isinstance(y, fx.Node) else fresh(y)
            registers[node] = emit(node.kwargs["fn"], fresh(), registers[x], other)
    if code and code[OUT - WIDTH] == registers[result] and code[OUT_VARIES - WIDTH]:
        code[OUT - WIDTH] = SCORE
    else:
        emit("copy", SCORE, registers[result], registers[result])
    return [len(code) // WIDTH, len(values), *map(float_bits, values), *code]


class Scoring(NamedTuple):
    """The part of a `QueryTile` that the bias and the function work in."""

    token: int  # the first one's number among all the call's
    position: int
    head: int  # of the first query
    span: int
    addresses: Ptr  # of the registers
    registers: Ptr
    key_terms: Ptr  # [heads of the group that have their own, terms, span]
    relative: Ptr  # each query's, as the left operand of a product
    biases: Ptr  # of the queries that are scored together, by distance


@inlined
def registers_of(c: Call) -> int:
    return c.score[REGISTERS] if address(c.score) else 0


@inlined
def biases_stride(span: int, tokens: int) -> int:
    """Room for the distances between `tokens` tokens and a span of keys, in whole panels, and a vector at each end."""
    return round_up(span + tokens, PANEL) + PANEL + 2 * LANES


@routine
def begin(c: Call, s: Scoring, tokens: int) -> None:
    for i in range(registers_of(c)):
        s.addresses[i] = address(s.registers + i * s.span)
        store(s.registers + i * s.span, v.full(v.float_of_bits(c.score[VALUES + i])))
    for i in range(tokens * c.group if c.extent else 0):
        given = c.relative + ((s.token + i // c.group) * c.heads + s.head + i % c.group) * c.rank
        stage(s.relative + i * left_stride(c.rank), given, c.rank, round_up(c.rank, DEPTH), c.bias_scale)


@routine
def list_keys(
    c: Call, s: Scoring, at: int, count: int, positions: tuple[int, int], terms: tuple[Ptr, int, int]
) -> None:
    """Give the score function `count` keys, from place `at` of the span on.

    `positions` has the first one's and the step to the next. `terms` has the first one's in row 0, the step to the next
    row, and the step to the next key.
    """
    (position, rate), (first, row_step, key_step) = positions, terms
    ages = s.registers + (AGE * s.span + at)
    for i in range(count):
        ages[i] = float(s.position - position - i * rate)
    first_row = s.head // c.group * c.term_group
    for member in range(c.term_group):
        for term in range(c.terms_of_key):
            source = first + (term * c.key_heads * c.term_group + first_row + member) * row_step
            target = s.key_terms + ((member * c.terms_of_key + term) * s.span + at)
            if key_step == 1:
                copy(target, source, count)
            else:
                for i in range(count):
                    target[i] = source[i * key_step]


@primitive
def _reversed(x: Any) -> Any:
    def emit(b: Any, tile: Any) -> Any:
        vector = b.extract_value(tile, 0)
        return tile_of(b, [shuffle(b, vector, vector, reversed(range(LANES)))])

    return x, emit


@routine
def add_biases(c: Call, s: Scoring, scores: Ptr, first: int, height: int, at: int, count: int) -> None:
    """For `height` queries from `first` on, and `count` keys from position `at` on.

    One product gives the queries' biases at all the distances between them and those keys. Each query then reads its
    own run of them, backwards.
    """
    t, member = first // c.group, first % c.group
    nearest = max(0, s.position + t - (at + count - 1)) // PANEL * PANEL
    end = min(c.extent, s.position + (first + height - 1) // c.group - at + 1)
    if nearest >= end:
        return
    stride, biases = biases_stride(s.span, height), s.biases + LANES
    queries = s.relative + first * left_stride(c.rank), left_stride(c.rank), height
    for distance in range(nearest, end, PANEL):
        panel = c.profiles + distance * round_up(c.rank, DEPTH)
        multiply((biases + (distance - nearest), stride, PANEL), queries, panel, c.rank, False, address(panel))
    for i in range(height):
        farthest, own, row = s.position + t - at, biases + (i * stride - nearest), scores + i * s.span
        if end == c.extent:
            store(own + end, v.full(0.0))
        # Keys past the query get some other number, which the mask then discards.
        for n in range(max(0, farthest - c.extent + 1) // LANES * LANES, min(count, farthest + 1), LANES):
            store(row + n, load(row + n) + _reversed(load(own + (farthest - n - (LANES - 1)))))
        t, member = (t, member + 1) if member + 1 < c.group else (t + 1, 0)


@routine
def rescore(c: Call, s: Scoring, scores: Ptr, first: int, height: int, count: int) -> None:
    """Apply the score function for `height` queries from `first` on, and `count` keys."""
    t, member = first // c.group, first % c.group
    for i in range(height):
        s.addresses[SCORE] = address(scores + i * s.span)
        store(s.registers + POSITION * s.span, v.full(float(s.position + t)))
        store(s.registers + HEAD * s.span, v.full(float(s.head + member)))
        store(s.registers + TOKEN * s.span, v.full(float(t)))
        given = c.query_terms + ((s.token + t) * c.query_terms_step + s.head + member)
        for term in range(c.terms_of_query):
            store(s.registers + (TERMS + term) * s.span, v.full(given[term * c.heads]))
        own = s.key_terms + min(member, c.term_group - 1) * c.terms_of_key * s.span
        for term in range(c.terms_of_key):
            s.addresses[TERMS + c.terms_of_query + term] = address(own + term * s.span)
        _run(c.score, s.addresses, count)
        t, member = (t, member + 1) if member + 1 < c.group else (t + 1, 0)


@inlined
def _run(program: Ptr, addresses: Ptr, count: int) -> None:
    code = program + (VALUES + program[REGISTERS])
    for _ in range(program[INSTRUCTIONS]):
        opcode = code[OPCODE]
        out = Row(cast(addresses[code[OUT]], "float32"), code[OUT_VARIES], 0)
        x = Row(cast(addresses[code[X]], "float32"), code[X_VARIES], 0)
        y = Row(cast(addresses[code[Y]], "float32"), code[Y_VARIES], 0)
        n = count if out.step else LANES
        if opcode == ADD:
            _arithmetic(ADD, out, x, y, n)
        elif opcode == SUB:
            _arithmetic(SUB, out, x, y, n)
        elif opcode == MUL:
            _arithmetic(MUL, out, x, y, n)
        elif opcode <= COPY:
            binary(opcode, out, x, y, n)
        else:
            unary(opcode, out, x, n)
        code = code + WIDTH


@inlined
def _panel_of(row: Row, i: int) -> Tile:
    return load_tile(v.zeros(VECTORS, 1), row.start + i * row.step, LANES * row.step)


@inlined
def _arithmetic(opcode: int, out: Row, x: Row, y: Row, n: int) -> None:
    """A panel at a time and with no masks, which makes it several times as fast as the token-wise interpreter's."""
    for i in range(0, n, PANEL):
        a, b = _panel_of(x, i), _panel_of(y, i)
        store_tile(a + b if opcode == ADD else a - b if opcode == SUB else a * b, out.start + i, LANES)
