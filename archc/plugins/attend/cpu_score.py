"""The relative bias and the score function on the CPU. Both change a span's scores while those are in the cache."""

from typing import Any, NamedTuple

from archc.codegen.cpu import vectors as v
from archc.codegen.cpu.dialect import VECTOR, Call, Ptr, Tile, TileType, inlined, primitive, routine, shuffle, tile_of
from archc.codegen.cpu.memory import address, copy, fetch, load, load_tile, round_up, store, store_tile
from archc.codegen.cpu.panels import PANEL, ROWS, VECTORS, left_stride, multiply, stage
from archc.codegen.cpu.processors import DEPTH, LANES
from archc.plugins.attend import cpu_program as p
from archc.plugins.tokenwise.cpu_machine import COPY, TANH, Row, binary, unary

TOGETHER = 4 * ROWS  # queries whose scores for a span are in the first-level cache at once


class Scoring(NamedTuple):
    """The part of a `QueryTile` that the bias and the function work in."""

    token: int  # the first one's number among all the call's
    position: int
    head: int  # of the first query
    span: int
    register_size: int
    registers: Ptr
    term_rows: Ptr  # for each of the queries that are scored together, where its head's terms begin in `key_terms`
    key_terms: Ptr  # [heads of the group that have their own, terms, span]
    relative: Ptr  # each query's, as the left operand of a product
    biases: Ptr  # of the queries that are scored together, by distance


@inlined
def registers_of(c: Call) -> int:
    return c.score[p.REGISTERS] if address(c.score) else 0


@inlined
def _register(s: Scoring, number: int) -> Ptr:
    return s.registers + number * s.register_size


@inlined
def biases_stride(span: int, tokens: int) -> int:
    """Room for the distances between `tokens` tokens and a span of keys, in whole panels, and a vector at each end."""
    return round_up(span + tokens, PANEL) + PANEL + 2 * LANES


@routine
def begin(c: Call, s: Scoring, tokens: int) -> None:
    for i in range(registers_of(c)):
        for query in range(0, min(tokens * c.group, TOGETHER), LANES):
            store(_register(s, i) + query, v.full(v.float_of_bits(c.score[p.VALUES + i])))
    for i in range(tokens * c.group if c.extent else 0):
        given = c.relative + ((s.token + i // c.group) * c.heads + s.head + i % c.group) * c.rank
        stage(s.relative + i * left_stride(c.rank), given, c.rank, round_up(c.rank, DEPTH), c.bias_scale)


@primitive
def _lane_numbers() -> Any:
    return TileType(), lambda b: tile_of(b, [VECTOR([float(lane) for lane in range(LANES)])])


@routine
def list_keys(
    c: Call, s: Scoring, at: int, count: int, positions: tuple[int, int], terms: tuple[Ptr, int, int]
) -> None:
    """Give the score function `count` keys, from place `at` of the span on.

    `positions` has the first one's and the step to the next. `terms` has the first one's in row 0, the step to the next
    row, and the step to the next key.
    """
    (position, rate), (first, row_step, key_step) = positions, terms
    ages = _register(s, p.AGE) + at
    for i in range(0, count, LANES):
        store(ages + i, float(s.position - position - i * rate) - _lane_numbers() * float(rate), count - i)
    first_row = s.head // c.group * c.term_group
    for member in range(c.term_group):
        for term in range(c.terms_of_key):
            source = first + (term * c.key_heads * c.term_group + first_row + member) * row_step
            target = s.key_terms + ((member * c.terms_of_key + term) * s.span + at)
            if key_step == 1:
                copy(target, source, count)
                fetch(source + count, count)  # the next span's, in a dense pass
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
        _register(s, p.POSITION)[i], _register(s, p.TOKEN)[i] = float(s.position + t), float(t)
        _register(s, p.HEAD)[i] = float(s.head + member)
        given = c.query_terms + ((s.token + t) * c.query_terms_step + s.head + member)
        for term in range(c.terms_of_query):
            _register(s, p.TERMS + term)[i] = given[term * c.heads]
        s.term_rows[i] = min(member, c.term_group - 1) * c.terms_of_key * s.span
        t, member = (t, member + 1) if member + 1 < c.group else (t + 1, 0)
    for instruction in range(c.score[p.INSTRUCTIONS]):
        code = c.score + (p.VALUES + c.score[p.REGISTERS] + instruction * p.WIDTH)
        if code[p.OPCODE] != p.DONE:
            _execute(c, s, code, scores, height, count)


class Operand(NamedTuple):
    """A register, as an instruction reads or writes it."""

    start: Ptr
    by_query: int  # the step from one query's values to the next one's
    by_head: int  # 1 for a key's term, which has a row for each head
    by_key: int


@inlined
def _operand(c: Call, s: Scoring, scores: Ptr, number: int, kind: int) -> Operand:
    if kind == p.KEY_TERM:
        return Operand(s.key_terms + (number - p.TERMS - c.terms_of_query) * s.span, 0, 1, 1)
    start = scores if number == p.SCORE else _register(s, number)
    return Operand(start, 1 if kind == p.NUMBER else s.span * (number != p.AGE), 0, int(kind != p.NUMBER))


@inlined
def _row(s: Scoring, operand: Operand, query: int) -> Row:
    return Row(operand.start + (query * operand.by_query + s.term_rows[query] * operand.by_head), operand.by_key, 0)


@inlined
def _term(s: Scoring, code: Ptr, ys: Operand, query: int) -> tuple[Ptr, float, float]:
    """The row, shift and factor of an AFFINE."""
    shift = _register(s, code[p.SHIFT])[query] * v.float_of_bits(code[p.SHIFT_SIGN])
    factor = _register(s, code[p.FACTOR])[query] * v.float_of_bits(code[p.FACTOR_SIGN])
    return _row(s, ys, query).start, shift, factor


@inlined
def _change(term: tuple[Ptr, float, float], first_key: int) -> Tile:
    row, shift, factor = term
    return (load_tile(v.zeros(VECTORS, 1), row + first_key, LANES) + shift) * factor


@inlined
def _execute(c: Call, s: Scoring, code: Ptr, scores: Ptr, height: int, count: int) -> None:
    """Biases and caps have loops of whole panels, with no masks. The token-wise interpreter does the rest."""
    opcode, panel = code[p.OPCODE], v.zeros(VECTORS, 1)
    outs = _operand(c, s, scores, code[p.OUT], code[p.OUT_KIND])
    xs, ys = _operand(c, s, scores, code[p.X], code[p.X_KIND]), _operand(c, s, scores, code[p.Y], code[p.Y_KIND])
    if opcode == p.AFFINE:
        for query in range(height):
            out, x, term = _row(s, outs, query), _row(s, xs, query), _term(s, code, ys, query)
            for i in range(0, count, PANEL):
                change = _change(term, i)
                store_tile(load_tile(panel, x.start + i, LANES) + change if x.step else change, out.start + i, LANES)
    elif opcode == p.AFFINE_TWICE:
        then = code + p.WIDTH
        zs = _operand(c, s, scores, then[p.Y], then[p.Y_KIND])
        for query in range(height):
            out, x = _row(s, outs, query), _row(s, xs, query)
            term, other = _term(s, code, ys, query), _term(s, then, zs, query)
            for i in range(0, count, PANEL):
                total = load_tile(panel, x.start + i, LANES) + _change(term, i) + _change(other, i)
                store_tile(total, out.start + i, LANES)
    elif not outs.by_key:  # the queries' numbers lie side by side, like a row
        _elementwise(opcode, Row(outs.start, 1, 0), Row(xs.start, 1, 0), Row(ys.start, 1, 0), height)
    else:
        for query in range(height):
            out, x, y = _row(s, outs, query), _row(s, xs, query), _row(s, ys, query)
            if opcode == TANH:
                for i in range(0, count, PANEL):
                    store_tile(v.tanh(load_tile(panel, x.start + i, LANES)), out.start + i, LANES)
            else:
                _elementwise(opcode, out, x, y, count)


@routine
def _elementwise(opcode: int, out: Row, x: Row, y: Row, count: int) -> None:
    if opcode <= COPY:
        binary(opcode, out, x, y, count)
    else:
        unary(opcode, out, x, count)
