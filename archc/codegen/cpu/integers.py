"""Products of 8-bit activations with int8 or int4 weights, for `--activations int8`.

A row of activations is staged a group at a time. A *piece* is a group's codes, their float32 scale, and an int32
*correction*. x86's instruction for bytes wants one side unsigned, so weights are stored with OFFSET added, and each sum
starts at the correction, which is -OFFSET times the sum of the codes. Arm's `sdot` wants both sides signed, so there
the weights lose their OFFSET as they are read, and sums start at zero. Sums within a group are exact.

An int8 group is one piece. An int16 group has a second, with a finer scale, for what the first one's rounding left.
"""

from typing import Any

from llvmlite import ir
from numba import types

from archc.codegen.cpu import neon
from archc.codegen.cpu import vectors as v
from archc.codegen.cpu.dialect import (
    BYTES,
    HALVES,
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
from archc.codegen.cpu.memory import (
    LINE,
    address,
    cast,
    cdiv,
    fetch,
    load,
    load_tile,
    on_stack,
    prefetch,
    round_up,
    store,
    store_tile,
)
from archc.codegen.cpu.panels import FLOATS, PANEL, ROWS, VECTORS, Rows, fetch_rows, tile_height
from archc.codegen.cpu.processors import LANES, OFFSET, QUAD, TARGET
from archc.weights.formats import ACTIVATION_GROUP, FORMATS, FRACTIONS, LEAST_PEAK

GROUP = ACTIVATION_GROUP
SIGNED = TARGET.arm and TARGET.quads  # whether weights are multiplied without their OFFSET
# Without an instruction for bytes, codes are staged in 16 bits, and each four in the order 0, 2, 1, 3.
CODE_BYTES = 1 if TARGET.quads else 2
SCALE, CORRECTION, PIECE_BYTES = (GROUP * CODE_BYTES + offset for offset in (0, 4, 8))
WORDS = v.WORDS
INTEGERS, SCALES = PointerType("int32"), PointerType("bfloat16")
ROUNDER = 1.5 * 2**23  # added to a small whole number, it leaves the number in the low bits
# A tile holds a group's sums and the totals in registers, so one of over three rows takes half a panel at a time.
NARROW = max(1, VECTORS // 2)
WIDE_ROWS = ROWS // 2
Inputs = tuple[Ptr, int, float]  # where some groups begin, how many inputs are left, and a factor for them


@primitive
def staged_bytes(left: Any) -> Any:
    """Of a group; 0 for a floating-point operand."""
    return types.int64, lambda b, _: I64({"int8": 1, "int16": 2}.get(left.element, 0) * PIECE_BYTES)


@primitive
def _store_codes(to: Any, codes: Any) -> Any:
    def emit(b: ir.IRBuilder, pointer: ir.Value, tile: ir.Value) -> None:
        words = b.bitcast(b.fadd(b.extract_value(tile, 0), VECTOR(ROUNDER)), WORDS)
        if not TARGET.quads:
            words = shuffle(b, words, words, (first + i for first in range(0, LANES, QUAD) for i in (0, 2, 1, 3)))
        write(b, pointer, b.trunc(words, like(words, ir.IntType(8 * CODE_BYTES))))

    return types.none, emit


@inlined
def _group(inputs: Inputs, group: int) -> tuple[Tile, Tile]:
    row, count, factor = inputs
    i = group * GROUP
    return load(row + i, count - i) * factor, load(row + i + LANES, count - i - LANES) * factor


@inlined
def _codes(x: Tile, second: bool) -> Tile:
    return v.rounded((x - v.rounded(x)) * float(FRACTIONS) if second else x)


@inlined
def _stage_pieces(to: Ptr, inputs: Inputs, groups: int, peaks: Tile, second: bool, each: Ptr) -> None:
    """The first or second pieces of some groups, whose peaks are the lanes of `peaks`."""
    store(each, 127.0 / peaks)
    for group in range(groups - 1, -1, -1):  # the first group's codes go last, since they replace those factors
        (low, high), piece = _group(inputs, group), to + group * staged_bytes(to)
        low, high = _codes(low * each[group], second), _codes(high * each[group], second)
        _store_codes(piece, low)
        _store_codes(piece + LANES * CODE_BYTES, high)
        store(each + group * LANES, low + high)
    totals = v.lane_sums(load_tile(v.zeros(LANES, 1), each, LANES))
    store(each, peaks * (1 / 127) * (1 / FRACTIONS if second else 1.0) + totals * 0.0)  # a NaN comes through the total
    store(each + LANES, totals)
    for group in range(groups):
        piece, total = to + group * staged_bytes(to), each[LANES + group]
        cast(piece + SCALE, "float32")[0] = each[group]
        cast(piece + CORRECTION, "int32")[0] = -OFFSET * int(total) if total == total else 0


@routine
def stage_integers(to: Ptr, row: Ptr, depth: int, padded: int, factor: float) -> None:
    """As `panels.stage`, and as `weights.quantize.round_activations` rounds. Each of LANES groups takes a lane."""
    each = cast(round_up(address(on_stack((4 * LANES * LANES + LINE) // 8)), LINE), "float32")  # a vector for each
    groups = padded // GROUP
    for first in range(0, groups, LANES):
        inputs, count = (row + first * GROUP, depth - first * GROUP, factor), min(LANES, groups - first)
        for group in range(LANES):
            fetch(row + depth + (first + group) * GROUP, GROUP)
            low, high = _group(inputs, group)
            store(each + group * LANES, v.maximum(v.absolute(low), v.absolute(high)))
        peaks = v.maximum(LEAST_PEAK, v.lane_maxima(load_tile(v.zeros(LANES, 1), each, LANES)))
        for piece in range(0, staged_bytes(to), PIECE_BYTES):
            _stage_pieces(to + (first * staged_bytes(to) + piece), inputs, count, peaks, piece > 0, each)


def _repeated(b: ir.IRBuilder, row: ir.Value, offset: int, kind: PointerType = INTEGERS) -> ir.Value:
    """The word at this byte of a staged group, in every lane."""
    return splat(b, b.extract_element(read(b, b.gep(row, [I64(offset)]), kind, 1), I32(0)))


def _quads(b: ir.IRBuilder, codes: ir.Value, bits: int, index: int) -> ir.Value:
    """A group's vector of this number, with the bytes of four inputs in each lane."""
    words = read(b, b.gep(codes, [I64(index * bits // 8 * 4 * LANES)]), INTEGERS, LANES)
    if bits == 4:
        words = b.and_(b.shl(words, WORDS(4)) if index % 2 else words, WORDS(0xF0F0F0F0))
    return b.xor(words, WORDS(OFFSET * 0x01010101)) if SIGNED else words


def _add_pairs(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """sums + the two products of 16-bit halves in each lane. LLVM makes it `pmaddwd`, or `smull` and `addp`."""
    wide = ir.VectorType(I32, 2 * LANES)
    products = b.mul(b.sext(b.bitcast(x, HALVES), wide), b.sext(b.bitcast(y, HALVES), wide))
    return b.add(sums, b.add(*(shuffle(b, products, products, range(side, 2 * LANES, 2)) for side in (0, 1))))


def _add_quads(b: ir.IRBuilder, sums: ir.Value, weights: ir.Value, row: ir.Value, quad: int) -> ir.Value:
    x = _repeated(b, row, quad * QUAD * CODE_BYTES)
    if SIGNED:
        return neon.dot_quads(b, sums, weights, x)
    if TARGET.vnni:
        return external(b, "llvm.x86.avx512.vpdpbusd.512", WORDS, sums, b.bitcast(weights, BYTES), b.bitcast(x, BYTES))
    even, odd = b.and_(weights, WORDS(0x00FF00FF)), b.lshr(b.bitcast(weights, HALVES), HALVES(8))
    return _add_pairs(b, _add_pairs(b, sums, even, x), odd, _repeated(b, row, (quad * QUAD + 2) * CODE_BYTES))


@primitive
def _add_group(totals: Any, left: Any, stride: Any, group: Any, first_column: Any) -> Any:
    """totals + one group's sums, times the scales of both sides."""
    bits, vectors = FORMATS[group.element].bits, range(totals.vectors)

    def emit(
        b: ir.IRBuilder, tile: ir.Value, first: ir.Value, step: ir.Value, panel: ir.Value, column: ir.Value
    ) -> Any:
        rows = [b.gep(first, [b.mul(step, I64(i))]) for i in range(totals.rows)]
        sums = [[WORDS(0) if SIGNED else _repeated(b, row, CORRECTION)] * len(vectors) for row in rows]
        codes = b.gep(at(b, panel, SCALES, PANEL), [b.mul(column, I64(QUAD * bits // 8))])
        for quad in range(GROUP // QUAD):
            weights = [_quads(b, codes, bits, quad * VECTORS + i) for i in vectors]
            for row, own in zip(rows, sums, strict=True):
                own[:] = [_add_quads(b, total, four, row, quad) for total, four in zip(own, weights, strict=True)]
        places = (at(b, panel, SCALES, b.add(column, I64(i * LANES))) for i in vectors)
        scales = [widen(b, read(b, place, SCALES, LANES), "bfloat16") for place in places]
        result = []
        for row, own, earlier in zip(rows, sums, rows_of(b, tile, totals), strict=True):
            for whole, scale, total in zip(own, scales, earlier, strict=True):
                value = b.fmul(b.sitofp(whole, VECTOR), _repeated(b, row, SCALE, FLOATS))
                result.append(external(b, f"llvm.fma.v{LANES}f32", VECTOR, value, scale, total))
        return tile_of(b, result)

    return totals, emit


@primitive
def group_bytes(panel: Any) -> Any:
    return types.int64, lambda b, _: I64(PANEL * (SCALES.bytes + GROUP * FORMATS[panel.element].bits // 8))


@inlined
def _tiles(shape: Tile, result: Rows, block: Rows, panel: Ptr, depth: int, add: bool, ahead: int, pace: int) -> None:
    """Across the panel. `pace` bytes are fetched for each of its groups."""
    (out, out_stride, columns), (left, stride, _), width = result, block, v.columns_of(shape)
    share = cdiv(pace, PANEL // width)
    for column in range(0, PANEL, width):
        totals = load_tile(shape, out + column, out_stride, columns - column) if add else shape
        for group in range(depth // GROUP):
            prefetch(ahead)  # which is all that a tall block needs
            if share > LINE:
                for offset in range(LINE, share, LINE):
                    prefetch(ahead + offset)
            ahead += share
            for piece in range(0, staged_bytes(left), PIECE_BYTES):
                staged = left + (group * staged_bytes(left) + piece)
                totals = _add_group(totals, staged, stride, panel + group * group_bytes(panel), column)
        store_tile(totals, out + column, out_stride, columns - column)


@routine
def multiply_integers(result: Rows, block: Rows, panel: Ptr, depth: int, add: bool, ahead: int) -> None:
    """As `panels.multiply`. A row's result is the same whatever rows come with it."""
    never_inline()
    (out, out_stride, columns), (left, stride, rows) = result, block
    tiles = cdiv(rows, ROWS)
    pace = cdiv(group_bytes(panel), tiles)
    for remaining in range(tiles, 0, -1):
        height = tile_height(rows, remaining)
        fetch_rows(out + height * out_stride, out_stride, min(ROWS, rows - height))
        rest = (out, out_stride, columns), (left, stride, height), panel, depth, add, ahead, pace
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
