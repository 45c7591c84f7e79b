"""The interpreter of `cpu_program.py`'s programs.

Operands often lie in another core's cache. So while a loop works on one token, it fetches the same place of the next.
"""

from math import pi
from math import sqrt as root
from typing import NamedTuple

from archc.codegen.cpu import vectors as v
from archc.codegen.cpu.dialect import Ptr, Tile, inlined, routine
from archc.codegen.cpu.memory import address, cast, load, prefetch, round_up, store
from archc.codegen.cpu.processors import LANES
from archc.plugins.tokenwise import cpu_program as p

ADD, SUB, MUL, DIV, MIN, MAX, COPY = map(p.OPCODES.index, ("add", "sub", "mul", "div", "min", "max", "copy"))
EXP, LOG, SQRT, TANH, SIGMOID, SILU = map(p.OPCODES.index, ("exp", "log", "sqrt", "tanh", "sigmoid", "silu"))
SOFTPLUS, GELU, FLOAT, TOTAL, RMS = map(p.OPCODES.index, ("softplus", "gelu", "float", "total", "rms"))
SOFTMAX, MIX, SINKHORN, ROTATE, CHOOSE = map(p.OPCODES.index, ("softmax", "mix", "sinkhorn", "rotate", "choose"))
GELU_TANH, SIN, COS, ABS, FLOOR = map(p.OPCODES.index, ("gelu_tanh", "sin", "cos", "abs", "floor"))
RECIPROCAL, EQUAL, THEN, OTHERWISE = map(p.OPCODES.index, ("reciprocal", "equal", "then", "otherwise"))
LESS, LESS_EQUAL, GREATER, GREATER_EQUAL = map(p.OPCODES.index, ("less", "less_equal", "greater", "greater_equal"))
ROOT_HALF, ROOT_8_OVER_PI = root(0.5), root(8 / pi)


class Row(NamedTuple):
    """Of a view."""

    start: Ptr
    step: int  # 0 if one number stands for the whole row
    ahead: int  # bytes to the same place of the token to fetch


@inlined
def _at(row: Row, i: int) -> Ptr:
    prefetch(address(row.start + i) + row.ahead)
    return row.start + i


@inlined
def _compared(opcode: int, x: Tile, y: Tile) -> Tile:
    if opcode == THEN:
        return v.if_equal(x, 0.0, 0.0, y)
    if opcode == OTHERWISE:
        return v.if_equal(x, 0.0, y, 0.0)
    if opcode == LESS:
        return v.if_less(x, y, 1.0, 0.0)
    if opcode == LESS_EQUAL:
        return v.if_less_equal(x, y, 1.0, 0.0)
    if opcode == GREATER:
        return v.if_less(y, x, 1.0, 0.0)
    if opcode == GREATER_EQUAL:
        return v.if_less_equal(y, x, 1.0, 0.0)
    return v.if_equal(x, y, 1.0, 0.0)


@inlined
def _combined(opcode: int, x: Tile, y: Tile) -> Tile:
    if opcode == MUL:
        return x * y
    if opcode == ADD:
        return x + y
    if opcode == SUB:
        return x - y
    if opcode == DIV:
        return x / y
    if opcode == MIN:
        return v.minimum(y, x)
    if opcode == MAX:
        return v.maximum(y, x)
    return x if opcode == COPY else _compared(opcode, x, y)


@inlined
def _combine_rows(opcode: int, out: Row, x: Row, y: Row, n: int) -> None:
    x_all, y_all = v.full(x.start[0]), v.full(y.start[0])
    for i in range(0, n, LANES):
        a, b = load(_at(x, i), n - i) if x.step else x_all, load(_at(y, i), n - i) if y.step else y_all
        store(_at(out, i), _combined(opcode, a, b), n - i)


@routine
def binary(opcode: int, out: Row, x: Row, y: Row, n: int) -> None:
    """The commonest operations get copies of the loop that never look at the opcode."""
    if opcode == MUL:
        _combine_rows(MUL, out, x, y, n)
    elif opcode == ADD:
        _combine_rows(ADD, out, x, y, n)
    elif opcode == COPY:
        _combine_rows(COPY, out, x, Row(y.start, 0, 0), n)
    else:
        _combine_rows(opcode, out, x, y, n)


@inlined
def _function(opcode: int, x: Tile) -> Tile:
    if opcode == SILU:
        return x * v.sigmoid(x)
    if opcode == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        return x * v.sigmoid(x * (x * x * 0.044715 + 1.0) * ROOT_8_OVER_PI)
    if opcode == SIGMOID:
        return v.sigmoid(x)
    if opcode == SOFTPLUS:
        return v.softplus(x)
    if opcode == TANH:
        return v.tanh(x)
    if opcode == EXP:
        return v.exp(x)
    if opcode == LOG:
        return v.logarithm(x)
    if opcode == SIN:
        return v.sine(x, 0.0)
    if opcode == COS:
        return v.sine(x, 0.25)
    if opcode == ABS:
        return v.absolute(x)
    if opcode == FLOOR:
        return v.floor(x)
    if opcode == RECIPROCAL:
        return 1.0 / x
    return v.sqrt(x) if opcode == SQRT else x * (v.erf(x * ROOT_HALF) * 0.5 + 0.5)


@inlined
def _map_row(opcode: int, out: Row, x: Row, n: int) -> None:
    for i in range(0, n, LANES):
        store(_at(out, i), _function(opcode, load(_at(x, i), n - i)), n - i)


@routine
def unary(opcode: int, out: Row, x: Row, n: int) -> None:
    if opcode == SILU:
        _map_row(SILU, out, x, n)
    elif opcode == GELU_TANH:
        _map_row(GELU_TANH, out, x, n)
    else:
        _map_row(opcode, out, x, n)


@routine
def _total(x: Ptr, n: int) -> float:
    sums = v.full(0.0)
    for i in range(0, n, LANES):
        sums += load(x + i, n - i)
    return v.lane_sum(sums)


@inlined
def _scale(out: Ptr, x: Ptr, n: int, factor: Tile) -> None:
    for i in range(0, n, LANES):
        store(out + i, load(x + i, n - i) * factor, n - i)


@routine
def _rms(out: Ptr, x: Row, n: int, eps: float) -> None:
    even = odd = v.full(0.0)
    for i in range(0, n, 2 * LANES):
        first, second = load(_at(x, i), n - i), load(_at(x, i + LANES), n - i - LANES)
        even, odd = even + first * first, odd + second * second
    _scale(out, x.start, n, 1.0 / v.sqrt(v.full(v.lane_sum(even + odd) / n + eps)))


@routine
def _softmax(out: Ptr, x: Ptr, n: int) -> None:
    peak = x[0]
    for i in range(n):
        peak = max(peak, x[i])
    for i in range(0, n, LANES):
        store(out + i, v.exp(load(x + i, n - i) - peak), n - i)
    _scale(out, out, n, 1.0 / v.full(_total(out, n)))


@routine
def _mix(out: Row, rows: Row, stride: int, weights: Ptr, weight_stride: int, count: int, n: int) -> None:
    for i in range(0, n, 2 * LANES):
        first = second = v.full(0.0)
        for row in range(count):
            weight, at = weights[row * weight_stride], row * stride + i
            first += load(_at(rows, at), n - i) * weight
            second += load(_at(rows, at + LANES), n - i - LANES) * weight
        store(_at(out, i), first, n - i)
        store(_at(out, i + LANES), second, n - i - LANES)


@routine
def _sinkhorn(out: Ptr, x: Ptr, stride: int, n: int, eps: float, rounds: int) -> None:
    for i in range(n * n):
        out[i] = x[i // n * stride + i % n]
    for turn in range(2 * rounds - 1):
        across, along = (n, 1) if turn % 2 else (1, n)
        for line in range(n):
            first, total = out + line * across, eps
            for i in range(n):
                total += first[i * along]
            for i in range(n):
                first[i * along] = first[i * along] / total


@routine
def _rotate(out: Ptr, x: Ptr, cosines: Ptr, sines: Ptr, arguments: Ptr) -> None:
    start, stride, gap, pairs = arguments[0], arguments[1], arguments[2], arguments[3]
    sign = -1.0 if arguments[4] else 1.0
    for i in range(0, pairs, LANES):
        n, at = pairs - i, start + i * stride
        cos, sin = load(cosines + i, n), load(sines + i, n) * sign
        if stride == 1:
            a, b = load(x + at, n), load(x + at + gap, n)
        else:
            a, b = v.unweave(load(x + at, 2 * n), load(x + at + LANES, 2 * n - LANES))
        a, b = a * cos - b * sin, b * cos + a * sin
        if stride == 1:
            store(out + at, a, n)
            store(out + at + gap, b, n)
        else:
            a, b = v.weave(a, b)
            store(out + at, a, 2 * n)
            store(out + at + LANES, b, 2 * n - LANES)


@routine
def _choose(out: Ptr, scores: Ptr, n: int, among: Ptr, arguments: Ptr) -> None:
    """An insertion sort that keeps only the best. Whatever the scores are, NaN included, the ids are distinct."""
    top, run, listed = arguments[0], arguments[1], arguments[2]
    kept = 0
    for group in range(n // run):
        eligible = listed == 0
        for i in range(listed):
            eligible |= among[i] == group
        if not eligible:
            continue
        for candidate in range(group * run, (group + 1) * run):
            place = kept
            while place and scores[candidate] > scores[out[place - 1]]:
                if place < top:
                    out[place] = out[place - 1]
                place -= 1
            if place < top:
                out[place] = candidate
            kept = min(kept + 1, top)


@inlined
def _row(bases: Ptr, view: Ptr, row: int, ahead: int) -> Row:
    start = cast(bases[view[p.BASE]], "float32") + (view[p.OFFSET] + row * view[p.ROW_STRIDE])
    return Row(start, view[p.COLUMN_STRIDE], 4 * ahead * view[p.TOKEN_STRIDE])


@routine
def _execute(code: Ptr, bases: Ptr, ahead: int) -> None:
    opcode, n, arguments = code[p.OPCODE], code[p.COLUMNS], code + p.ARGUMENTS
    bases[p.IN_ARGUMENTS] = address(arguments)
    number = cast(arguments, "float32")[0]
    x_0, y_0 = _row(bases, code + p.X, 0, ahead), _row(bases, code + p.Y, 0, ahead).start
    x_stride, y_stride = code[p.X + p.ROW_STRIDE], code[p.Y + p.ROW_STRIDE]
    if opcode == SINKHORN:
        _sinkhorn(_row(bases, code + p.OUT, 0, 0).start, x_0.start, x_stride, n, number, arguments[1])
        return
    for row in range(code[p.ROWS]):
        out_row, x_row = _row(bases, code + p.OUT, row, ahead), _row(bases, code + p.X, row, ahead)
        y_row = _row(bases, code + p.Y, row, ahead)
        out, x, y = out_row.start, x_row.start, y_row.start
        if opcode <= COPY:
            binary(opcode, out_row, x_row, y_row, n)
        elif opcode < FLOAT:
            unary(opcode, out_row, x_row, n)
        elif opcode == FLOAT:
            for i in range(n):
                out[i] = float(cast(x, "int32")[i])
        elif opcode == TOTAL:
            out[0] = _total(x, n)
        elif opcode == RMS:
            _rms(out, x_row, n, number)
        elif opcode == SOFTMAX:
            _softmax(out, x, n)
        elif opcode == MIX:
            _mix(out_row, x_0, x_stride, y_0 + row, y_stride, arguments[0], n)
        elif opcode == ROTATE:
            _rotate(out, x, y_0, y_0 + y_stride, arguments)
        elif opcode == CHOOSE:
            _choose(cast(out, "int32"), x, n, cast(y, "int32"), arguments)
        else:
            for i in range(n):
                out[i] = x[min(max(cast(y, "int32")[i], 0), arguments[0] - 1)]


@inlined
def memory_bytes(program: Ptr) -> int:
    return 4 * round_up(program[p.SCRATCH], LANES) + 8 * (p.FIRST_TENSOR + program[p.TENSORS])


@inlined
def tensors_in(program: Ptr, memory: Ptr) -> Ptr:
    """Where the caller of `run` puts the address of the token's part of each operand and result."""
    return cast(memory + 4 * round_up(program[p.SCRATCH], LANES), "int64") + p.FIRST_TENSOR


@routine
def run(program: Ptr, memory: Ptr, ahead: int) -> None:
    """On one token, while fetching the one that lies `ahead` tokens further on."""
    bases = tensors_in(program, memory) + -p.FIRST_TENSOR
    bases[p.IN_SCRATCH] = address(memory)
    for i in range(program[p.INSTRUCTIONS]):
        _execute(program + p.SIZES + program[p.TENSORS] + i * p.WIDTH, bases, ahead)
