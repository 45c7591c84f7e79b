"""Arithmetic on tiles. Operators work lane by lane, and repeat a number, a single row or a single column."""

import operator
from collections.abc import Callable
from functools import reduce
from math import inf, log, nan, pi
from typing import Any

from llvmlite import ir
from numba import types

from archc.codegen.cpu.dialect import (
    F32,
    I16,
    I32,
    I64,
    VECTOR,
    Tile,
    TileType,
    external,
    inlined,
    operator_rule,
    primitive,
    rows_of,
    shuffle,
    splat,
    tile_of,
)
from archc.codegen.cpu.formats import first_lanes
from archc.codegen.cpu.processors import LANES

WORDS = ir.VectorType(I32, LANES)
DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
LN2, LOG2E = log(2), 1 / log(2)
INFINITY, NAN, TURN = inf, nan, 2 * pi


def _lanewise(function: Callable[..., ir.Value], *operands: Any) -> Any:
    tiles = [type for type in operands if isinstance(type, TileType)]
    if not tiles or not all(isinstance(type, TileType | types.Float) for type in operands):
        return None
    result = TileType(max(type.rows for type in tiles), max(type.vectors for type in tiles))

    def emit(b: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        grids = [
            rows_of(b, value, type) if isinstance(type, TileType) else [[splat(b, value)]]
            for value, type in zip(values, operands, strict=True)
        ]
        places = [(row, column) for row in range(result.rows) for column in range(result.vectors)]
        return tile_of(
            b, (function(b, *(g[row % len(g)][column % len(g[0])] for g in grids)) for row, column in places)
        )

    return result, emit


def _arithmetic(instruction: str) -> Any:
    return lambda x, y: _lanewise(lambda b, *pair: getattr(b, instruction)(*pair, flags=["contract"]), x, y)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _patterns = (TileType, TileType), (TileType, types.Float), (types.Float, TileType)
        operator_rule(_operator, *_patterns)(_arithmetic(_instruction))


@primitive
def zeros(rows: Any, vectors: Any) -> Any:
    result = TileType(rows.literal_value, vectors.literal_value)
    return result, lambda b, *_: tile_of(b, [VECTOR(0.0)] * (result.rows * result.vectors))


@primitive
def full(x: Any) -> Any:
    return TileType(), lambda b, value: tile_of(b, [splat(b, value)])


@primitive
def columns_of(x: Any) -> Any:
    return types.int64, lambda b, _: I64(x.vectors * LANES)


@primitive
def add_each_product(sums: Any, x: Any, y: Any) -> Any:
    """sums[i][j] + x[i] * y[j], for tiles x and y of one column."""

    def emit(b: ir.IRBuilder, tile: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
        return tile_of(
            b,
            (
                external(b, f"llvm.fma.v{LANES}f32", VECTOR, first, second, total)
                for (first,), totals in zip(rows_of(b, left, x), rows_of(b, tile, sums), strict=True)
                for (second,), total in zip(rows_of(b, right, y), totals, strict=True)
            ),
        )

    return sums, emit


@primitive
def sum_rows(x: Any) -> Any:
    def emit(b: ir.IRBuilder, tile: ir.Value) -> ir.Value:
        return tile_of(b, (reduce(b.fadd, vectors) for vectors in zip(*rows_of(b, tile, x), strict=True)))

    return TileType(1, x.vectors), emit


@primitive
def sum_vectors(x: Any) -> Any:
    return TileType(), lambda b, tile: tile_of(b, [reduce(b.fadd, rows_of(b, tile, x)[0])])


def _greater(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@primitive
def maximum(bound: Any, x: Any) -> Any:
    """A NaN in x comes through."""
    return _lanewise(_greater, bound, x)


@primitive
def minimum(bound: Any, x: Any) -> Any:
    return _lanewise(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y), bound, x)


def _llvm(name: str) -> Any:
    def rule(*operands: Any) -> Any:
        return _lanewise(lambda b, *x: external(b, f"llvm.{name}.v{LANES}f32", VECTOR, *x), *operands)

    rule.__name__ = name
    return primitive(rule)


sqrt, absolute, rounded, floor, with_sign = map(_llvm, ("sqrt", "fabs", "roundeven", "floor", "copysign"))


def _choice(relation: str) -> Any:
    def chosen(x: Any, y: Any, yes: Any, no: Any) -> Any:
        """`yes` where x and y are in the relation, and `no` elsewhere. A NaN is in no relation."""
        return _lanewise(lambda b, x, y, *values: b.select(b.fcmp_ordered(relation, x, y), *values), x, y, yes, no)

    return primitive(chosen)


if_less, if_less_equal, if_equal = map(_choice, ("<", "<=", "=="))


@primitive
def between(x: Any, start: Any, end: Any, other: Any) -> Any:
    """Lanes start..end of a vector, and `other` in the rest."""

    def emit(b: ir.IRBuilder, tile: ir.Value, first: ir.Value, last: ir.Value, fill: ir.Value) -> ir.Value:
        inside = b.and_(first_lanes(b, last, LANES), b.not_(first_lanes(b, first, LANES)))
        return tile_of(b, [b.select(inside, b.extract_value(tile, 0), splat(b, fill))])

    return TileType(), emit


def _reduction(combine: Callable[..., ir.Value]) -> Any:
    def across_lanes(x: Any) -> Any:
        def emit(b: ir.IRBuilder, tile: ir.Value) -> ir.Value:
            vector = reduce(lambda x, y: combine(b, x, y), rows_of(b, tile, x)[0])
            while half := vector.type.count // 2:
                vector = combine(b, *(shuffle(b, vector, vector, range(i, i + half)) for i in (0, half)))
            return b.extract_element(vector, I32(0))

        return types.float32, emit

    return primitive(across_lanes)


def _reductions(combine: Callable[..., ir.Value]) -> Any:
    def across_each(x: Any) -> Any:
        """Lane i of the result is reduced from vector i of a tile, which has at most LANES."""

        def emit(b: ir.IRBuilder, tile: ir.Value) -> ir.Value:
            vectors = [vector for row in rows_of(b, tile, x) for vector in row]
            vectors += [VECTOR(0.0)] * (LANES - len(vectors))
            while len(vectors) > 1:
                pairs = zip(vectors[::2], vectors[1::2], strict=True)
                halves = [[shuffle(b, *pair, range(side, 2 * LANES, 2)) for side in (0, 1)] for pair in pairs]
                vectors = [combine(b, *pair) for pair in halves]
            return tile_of(b, vectors)

        return TileType(), emit

    return primitive(across_each)


lane_sum, lane_max = _reduction(ir.IRBuilder.fadd), _reduction(_greater)
lane_sums, lane_maxima = _reductions(ir.IRBuilder.fadd), _reductions(_greater)


@primitive
def at_least(x: Any, bound: Any) -> Any:
    """A bit for each lane in which some vector of a row reaches `bound`. NaN does not."""

    def emit(b: ir.IRBuilder, tile: ir.Value, limit: ir.Value) -> ir.Value:
        reached = (b.fcmp_ordered(">=", vector, splat(b, limit)) for vector in rows_of(b, tile, x)[0])
        return b.zext(b.bitcast(reduce(b.or_, reached), I16), I64)

    return types.int64, emit


@primitive
def count_bits(x: Any) -> Any:
    return types.int64, ir.IRBuilder.ctpop


@primitive
def lowest_bit(x: Any) -> Any:
    return types.int64, lambda b, bits: b.cttz(bits, ir.IntType(1)(0))


@primitive
def float_of_bits(x: Any) -> Any:
    return types.float32, lambda b, bits: b.bitcast(b.trunc(bits, I32), F32)


@primitive
def _power_of_two(n: Any) -> Any:
    """For whole n up to 127; -127 gives 0. Adding 2^23 leaves a whole number in the low bits."""

    def build(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        return b.bitcast(b.shl(b.bitcast(b.fadd(x, VECTOR(2.0**23 + 127)), WORDS), WORDS(23)), VECTOR)

    return _lanewise(build, n)


@primitive
def _exponent(x: Any) -> Any:
    return _lanewise(lambda b, x: b.sitofp(b.sub(b.lshr(b.bitcast(x, WORDS), WORDS(23)), WORDS(127)), VECTOR), x)


@inlined
def exp2(x: Tile) -> Tile:
    """Right to 2e-7 of its value, and exactly 0 from -126.5 down."""
    x = minimum(127.0, maximum(-127.0, x))
    whole = rounded(x)
    f = x - whole
    series = (f * 1.5403530e-4 + 1.3333558e-3) * f + 9.6181291e-3
    return ((((series * f + 5.5504109e-2) * f + 0.24022651) * f + 0.69314718) * f + 1.0) * _power_of_two(whole)


@inlined
def exp(x: Tile) -> Tile:
    return exp2(x * LOG2E)


@inlined
def _log1p(u: Tile) -> Tile:
    """For u from 0 to 1, as 2 atanh(u / (2 + u))."""
    s = u / (u + 2.0)
    t = s * s
    return s * ((((((t * (2 / 13) + 2 / 11) * t + 2 / 9) * t + 2 / 7) * t + 2 / 5) * t + 2 / 3) * t + 2.0)


@inlined
def logarithm(x: Tile) -> Tile:
    tiny = if_less(x, 2.0**-126, 1.0, 0.0)  # such a number has no exponent of its own until it is scaled up
    scaled = x * (tiny * (2.0**24 - 1.0) + 1.0)
    power = _exponent(scaled)
    finite = (power - tiny * 24.0) * LN2 + _log1p(scaled / _power_of_two(power) - 1.0)
    return if_less(0.0, x, if_less(x, INFINITY, finite, x), if_equal(x, 0.0, -INFINITY, NAN))


@primitive
def _folded_turns(x: Any, shift: Any) -> Any:
    """x / 2 pi + shift, moved into -1/4..1/4 with no change to its sine. In float64, large x keep their digits."""

    def build(b: ir.IRBuilder, x: ir.Value, shift: ir.Value) -> ir.Value:
        def call(name: str, *operands: ir.Value) -> ir.Value:
            return external(b, f"llvm.{name}.v{LANES}f64", DOUBLES, *operands)

        turns = b.fadd(b.fmul(b.fpext(x, DOUBLES), DOUBLES(1 / TURN)), b.fpext(shift, DOUBLES))
        turns = b.fsub(turns, call("roundeven", turns))
        mirrored = b.fsub(call("copysign", DOUBLES(0.5), turns), turns)
        return b.fptrunc(b.select(b.fcmp_ordered(">", call("fabs", turns), DOUBLES(0.25)), mirrored, turns), VECTOR)

    return _lanewise(build, x, shift)


@inlined
def sine(x: Tile, turns: float) -> Tile:
    """sin(x + 2 pi turns), so a quarter of a turn gives the cosine."""
    angle = _folded_turns(x, turns) * TURN
    t = angle * angle
    series = ((t * (1 / 6227020800) - 1 / 39916800) * t + 1 / 362880) * t - 1 / 5040
    return angle * (((series * t + 1 / 120) * t - 1 / 6) * t + 1.0)


@inlined
def sigmoid(x: Tile) -> Tile:
    return 1.0 / (1.0 + exp2(x * -LOG2E))


@inlined
def softplus(x: Tile) -> Tile:
    return maximum(0.0, x) + _log1p(exp2(absolute(x) * -LOG2E))


@inlined
def tanh(x: Tile) -> Tile:
    """The series takes over near zero, where 1 - exp(-2|x|) loses its digits."""
    small = minimum(0.25, absolute(x))
    t = small * small
    series = small * ((((t * (62 / 2835) - 17 / 315) * t + 2 / 15) * t - 1 / 3) * t + 1.0)
    decayed = exp((absolute(x) - small) * -2.0)
    rest = (1.0 - decayed) / (1.0 + decayed)
    return with_sign((series + rest) / (1.0 + series * rest), x)


@inlined
def erf(x: Tile) -> Tile:
    """Abramowitz and Stegun 7.1.26: right to 1.5e-7."""
    t = 1.0 / (1.0 + absolute(x) * 0.3275911)
    series = ((((t * 1.061405429 - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
    return with_sign(1.0 - series * exp(0.0 - x * x), x)


def _two_shuffles(b: ir.IRBuilder, x: ir.Value, y: ir.Value, lanes: list[int]) -> ir.Value:
    x, y = b.extract_value(x, 0), b.extract_value(y, 0)
    return tile_of(b, (tile_of(b, [shuffle(b, x, y, half)]) for half in (lanes[:LANES], lanes[LANES:])))


@primitive
def unweave(low: Any, high: Any) -> Any:
    """The even and the odd lanes of two consecutive vectors."""
    lanes = [*range(0, 2 * LANES, 2), *range(1, 2 * LANES, 2)]
    return types.UniTuple(TileType(), 2), lambda b, x, y: _two_shuffles(b, x, y, lanes)


@primitive
def weave(even: Any, odd: Any) -> Any:
    lanes = [lane + side for lane in range(LANES) for side in (0, LANES)]
    return types.UniTuple(TileType(), 2), lambda b, x, y: _two_shuffles(b, x, y, lanes)
