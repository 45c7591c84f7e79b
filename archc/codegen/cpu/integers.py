"""Products of 8-bit activations with int8 or int4 weights, for `--activations int8`.

A row of activations has one float32 scale, and each of its groups a *step*, which is a power of two. Sums within a group
are exact, and two facts make them cheap to add up:

- The float32 ROUNDER * step, the group's *base*, has `step` as its last bit. Adding an integer sum to its bits, and then
  subtracting the base, gives sum * step with no conversion or multiplication.
- The instruction that multiplies bytes wants one side unsigned, so weights are stored with OFFSET added. A sum makes up
  for that by beginning at the group's *start*: its base, less OFFSET times the sum of the activations' codes.

A staged group is its codes, its start, its base and the row's scale.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from archc.codegen.cpu import vectors as v
from archc.codegen.cpu.dialect import (
    I8,
    I16,
    I32,
    I64,
    VECTOR,
    PointerType,
    Ptr,
    Tile,
    external,
    inlined,
    never_inline,
    primitive,
    routine,
    rows_of,
    shuffle,
    splat,
    tile_of,
)
from archc.codegen.cpu.formats import at, like, read, widen, write
from archc.codegen.cpu.memory import LINE, cast, cdiv, fetch, load, load_tile, prefetch, store_tile
from archc.codegen.cpu.panels import FLOATS, PANEL, ROWS, VECTORS, Rows, fetch_rows, tile_height
from archc.codegen.cpu.processors import LANES, OFFSET, QUAD, TARGET
from archc.weights.formats import ACTIVATION_GROUP, FORMATS, LEAST_PEAK, LEAST_STEP

GROUP = ACTIVATION_GROUP
# Without VNNI, codes are staged in 16 bits, and each four in the order 0, 2, 1, 3.
CODE_BYTES = 1 if TARGET.vnni else 2
START, BASE, SCALE, STAGED_BYTES = (GROUP * CODE_BYTES + offset for offset in (0, 4, 8, 12))
BYTES, HALVES, WORDS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES), v.WORDS
INTEGERS, SCALES = PointerType("int32"), PointerType("bfloat16")
ROUNDER = 1.5 * 2**23  # added to a small whole number, it leaves the number in the low bits
# A tile holds a group's sums and the totals in registers, so one of over three rows takes half a panel at a time.
NARROW = max(1, VECTORS // 2)
WIDE_ROWS = ROWS // 2


class Part(NamedTuple):
    """Where a run of inputs lies in the depth of a product. Until the last, the result lacks the rows' scales."""

    first: bool
    last: bool


@primitive
def _store_codes(to: Any, codes: Any) -> Any:
    def emit(b: ir.IRBuilder, pointer: ir.Value, tile: ir.Value) -> None:
        words = b.bitcast(b.fadd(b.extract_value(tile, 0), VECTOR(ROUNDER)), WORDS)
        if not TARGET.vnni:
            words = shuffle(b, words, words, (first + i for first in range(0, LANES, QUAD) for i in (0, 2, 1, 3)))
        write(b, pointer, b.trunc(words, like(words, ir.IntType(8 * CODE_BYTES))))

    return types.none, emit


@inlined
def _group(row: Ptr, count: int, factor: float) -> tuple[Tile, Tile, Tile]:
    """Its two vectors, and the larger size in each lane."""
    low, high = load(row, count) * factor, load(row + LANES, count - LANES) * factor
    return low, high, v.maximum(v.absolute(low), v.absolute(high))


@routine
def stage_integers(to: Ptr, row: Ptr, depth: int, padded: int, factor: float) -> None:
    """As `panels.stage`, and as `weights.quantize.round_activations` rounds."""
    sizes = v.full(LEAST_PEAK)
    for i in range(0, depth, GROUP):
        sizes = v.maximum(_group(row + i, depth - i, factor)[2], sizes)
    peak = v.full(v.lane_max(sizes))
    unit = 127.0 / peak
    for i in range(0, padded, GROUP):
        fetch(row + depth + i, GROUP)
        low, high, sizes = _group(row + i, depth - i, factor)
        step = v.next_power_of_two(v.maximum(LEAST_STEP, v.lane_max(sizes) / peak))
        low, high = v.rounded(low * unit * (1.0 / step)), v.rounded(high * unit * (1.0 / step))
        _store_codes(to, low)
        _store_codes(to + LANES * CODE_BYTES, high)
        total = v.full(v.lane_sum(low + high))
        cast(to + START, "float32")[0] = v.first_lane((ROUNDER - total * float(OFFSET)) * step)
        cast(to + BASE, "float32")[0] = v.first_lane(step * ROUNDER + total * 0.0)  # a NaN comes through the total
        cast(to + SCALE, "float32")[0] = v.first_lane(peak * (1 / 127))
        to = to + STAGED_BYTES


def _repeated(b: ir.IRBuilder, row: ir.Value, offset: int, kind: PointerType = INTEGERS) -> ir.Value:
    """The word at this byte of a staged group, in every lane."""
    return splat(b, b.extract_element(read(b, b.gep(row, [I64(offset)]), kind, 1), I32(0)))


def _quads(b: ir.IRBuilder, codes: ir.Value, bits: int, index: int) -> ir.Value:
    """A group's vector of this number, with the unsigned bytes of four inputs in each lane."""
    words = read(b, b.gep(codes, [I64(index * bits // 8 * 4 * LANES)]), INTEGERS, LANES)
    if bits == 8:
        return words
    return b.and_(b.shl(words, WORDS(4)) if index % 2 else words, WORDS(0xF0F0F0F0))


def _add_pairs(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """sums + the two products of 16-bit halves in each lane. LLVM makes it `pmaddwd`, or `smull` and `addp`."""
    wide = ir.VectorType(I32, 2 * LANES)
    products = b.mul(b.sext(b.bitcast(x, HALVES), wide), b.sext(b.bitcast(y, HALVES), wide))
    return b.add(sums, b.add(*(shuffle(b, products, products, range(side, 2 * LANES, 2)) for side in (0, 1))))


def _add_quads(b: ir.IRBuilder, sums: ir.Value, weights: ir.Value, row: ir.Value, quad: int) -> ir.Value:
    x = _repeated(b, row, quad * QUAD * CODE_BYTES)
    if TARGET.vnni:
        return external(b, "llvm.x86.avx512.vpdpbusd.512", WORDS, sums, b.bitcast(weights, BYTES), b.bitcast(x, BYTES))
    even, odd = b.and_(weights, WORDS(0x00FF00FF)), b.lshr(b.bitcast(weights, HALVES), HALVES(8))
    return _add_pairs(b, _add_pairs(b, sums, even, x), odd, _repeated(b, row, (quad * QUAD + 2) * CODE_BYTES))


def _staged_rows(b: ir.IRBuilder, first: ir.Value, stride: ir.Value, count: int) -> list[ir.Value]:
    return [b.gep(first, [b.mul(stride, I64(i))]) for i in range(count)]


@primitive
def _add_group(totals: Any, left: Any, stride: Any, group: Any, first_column: Any) -> Any:
    """totals + one group's sums, times their steps and the weights' scales."""
    bits, vectors = FORMATS[group.element].bits, range(totals.vectors)

    def emit(
        b: ir.IRBuilder, tile: ir.Value, first: ir.Value, step: ir.Value, panel: ir.Value, column: ir.Value
    ) -> Any:
        rows = _staged_rows(b, first, step, totals.rows)
        sums = [[_repeated(b, row, START)] * len(vectors) for row in rows]
        codes = b.gep(at(b, panel, SCALES, PANEL), [b.mul(column, I64(QUAD * bits // 8))])
        for quad in range(GROUP // QUAD):
            weights = [_quads(b, codes, bits, quad * VECTORS + i) for i in vectors]
            for row, own in zip(rows, sums, strict=True):
                own[:] = [_add_quads(b, total, it, row, quad) for total, it in zip(own, weights, strict=True)]
        places = (at(b, panel, SCALES, b.add(column, I64(i * LANES))) for i in vectors)
        scales = [widen(b, read(b, place, SCALES, LANES), "bfloat16") for place in places]
        result = []
        for row, own, earlier in zip(rows, sums, rows_of(b, tile, totals), strict=True):
            for bits_of_sum, scale, total in zip(own, scales, earlier, strict=True):
                value = b.fsub(b.bitcast(bits_of_sum, VECTOR), _repeated(b, row, BASE, FLOATS))
                result.append(external(b, f"llvm.fma.v{LANES}f32", VECTOR, value, scale, total))
        return tile_of(b, result)

    return totals, emit


@primitive
def _scaled(totals: Any, left: Any, stride: Any) -> Any:
    def emit(b: ir.IRBuilder, tile: ir.Value, first: ir.Value, step: ir.Value) -> ir.Value:
        rows = zip(_staged_rows(b, first, step, totals.rows), rows_of(b, tile, totals), strict=True)
        return tile_of(b, (b.fmul(it, _repeated(b, row, SCALE, FLOATS)) for row, own in rows for it in own))

    return totals, emit


@primitive
def group_bytes(panel: Any) -> Any:
    return types.int64, lambda b, _: I64(PANEL * (SCALES.bytes + GROUP * FORMATS[panel.element].bits // 8))


@inlined
def _tiles(shape: Tile, result: Rows, block: Rows, panel: Ptr, depth: int, part: Part, ahead: int, pace: int) -> None:
    """Across the panel. `pace` bytes are fetched for each of its groups."""
    (out, out_stride, columns), (left, stride, _), width = result, block, v.columns_of(shape)
    share = cdiv(pace, PANEL // width)
    for column in range(0, PANEL, width):
        totals = shape if part.first else load_tile(shape, out + column, out_stride, columns - column)
        for group in range(depth // GROUP):
            for offset in range(0, share, LINE):
                prefetch(ahead + offset)
            ahead += share
            totals = _add_group(totals, left + group * STAGED_BYTES, stride, panel + group * group_bytes(panel), column)
        store_tile(_scaled(totals, left, stride) if part.last else totals, out + column, out_stride, columns - column)


@routine
def multiply_integers(result: Rows, block: Rows, panel: Ptr, depth: int, part: Part, ahead: int) -> None:
    """As `panels.multiply`. A row's result is the same whatever rows come with it, and however the depth is cut."""
    never_inline()
    (out, out_stride, columns), (left, stride, rows) = result, block
    tiles = cdiv(rows, ROWS)
    pace = cdiv(group_bytes(panel), tiles)
    for remaining in range(tiles, 0, -1):
        height = tile_height(rows, remaining)
        fetch_rows(out + height * out_stride, out_stride, min(ROWS, rows - height))
        rest = (out, out_stride, columns), (left, stride, height), panel, depth, part, ahead, pace
        if height == 6:
            _tiles(v.zeros(6, NARROW), *rest)
        elif height == 5:
            _tiles(v.zeros(5, NARROW), *rest)
        elif height == 4:
            _tiles(v.zeros(4, NARROW), *rest)
        elif height == 3:
            _tiles(v.zeros(3, VECTORS), *rest)
        elif height == 2:
            _tiles(v.zeros(2, VECTORS), *rest)
        else:
            _tiles(v.zeros(1, VECTORS), *rest)
        out, left, rows = out + height * out_stride, left + height * stride, rows - height
        ahead += depth // GROUP * pace
