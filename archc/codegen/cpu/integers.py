"""Products of 8-bit activations with int8 or int4 weights, for `--activations int8`.

A row of activations is staged a group at a time: its codes, their float32 scale, and an int32 *correction*. The
instruction that multiplies bytes wants one side unsigned, so weights are stored with OFFSET added, and each group's sum
starts at the correction, which is -OFFSET times the sum of the activations' codes. Sums within a group are exact.
"""

from typing import Any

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
    shuffle,
    splat,
)
from archc.codegen.cpu.formats import at, like, read, widen, write
from archc.codegen.cpu.memory import (
    LINE,
    address,
    cast,
    cdiv,
    load,
    load_tile,
    on_stack,
    prefetch,
    round_up,
    store_tile,
)
from archc.codegen.cpu.panels import FLOATS, PANEL, ROWS, VECTORS, Rows, fetch_rows, tile_height
from archc.codegen.cpu.processors import LANES, OFFSET, QUAD, TARGET
from archc.weights.formats import ACTIVATION_GROUP, FORMATS, LEAST_PEAK

GROUP = ACTIVATION_GROUP
# Without VNNI, codes are staged in 16 bits, and each four in the order 0, 2, 1, 3.
CODE_BYTES = 1 if TARGET.vnni else 2
SCALE, CORRECTION, STAGED_BYTES = (GROUP * CODE_BYTES + offset for offset in (0, 4, 8))
BYTES, HALVES, WORDS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES), v.WORDS
INTEGERS, SCALES = PointerType("int32"), PointerType("bfloat16")
ROUNDER = 1.5 * 2**23  # added to a small whole number, it leaves the number in the low bits


@primitive
def _store_codes(to: Any, codes: Any) -> Any:
    def emit(b: ir.IRBuilder, pointer: ir.Value, tile: ir.Value) -> None:
        words = b.bitcast(b.fadd(b.extract_value(tile, 0), VECTOR(ROUNDER)), WORDS)
        if not TARGET.vnni:
            words = shuffle(b, words, words, (first + i for first in range(0, LANES, QUAD) for i in (0, 2, 1, 3)))
        write(b, pointer, b.trunc(words, like(words, ir.IntType(8 * CODE_BYTES))))

    return types.none, emit


@routine
def stage_integers(to: Ptr, row: Ptr, depth: int, padded: int, factor: float) -> None:
    """As `panels.stage`, and as `weights.quantize.round_activations` rounds."""
    for i in range(0, padded, GROUP):
        low, high = load(row + i, depth - i) * factor, load(row + i + LANES, depth - i - LANES) * factor
        peak = v.maximum(LEAST_PEAK, v.full(v.lane_max(v.maximum(v.absolute(low), v.absolute(high)))))
        low, high = v.rounded(low * (127.0 / peak)), v.rounded(high * (127.0 / peak))
        _store_codes(to, low)
        _store_codes(to + LANES * CODE_BYTES, high)
        total = v.lane_sum(low + high)
        store_tile(peak * (1 / 127) + total * 0.0, cast(to + SCALE, "float32"), 0, 1)  # a NaN comes through the total
        cast(to + CORRECTION, "int32")[0] = -OFFSET * int(total) if total == total else 0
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


@primitive
def _add_group(shape: Any, totals: Any, left: Any, stride: Any, group: Any) -> Any:
    """Add one group's scaled sums to `totals`, which are in memory because the integer sums fill the registers."""
    bits = FORMATS[group.element].bits

    def emit(b: ir.IRBuilder, _: ir.Value, to: ir.Value, first: ir.Value, step: ir.Value, panel: ir.Value) -> None:
        rows = [b.gep(first, [b.mul(step, I64(i))]) for i in range(shape.rows)]
        sums = [[_repeated(b, row, CORRECTION)] * VECTORS for row in rows]
        codes = at(b, panel, SCALES, PANEL)
        for quad in range(GROUP // QUAD):
            weights = [_quads(b, codes, bits, quad * VECTORS + i) for i in range(VECTORS)]
            for row, own in zip(rows, sums, strict=True):
                own[:] = [_add_quads(b, total, it, row, quad) for total, it in zip(own, weights, strict=True)]
        scales = [widen(b, read(b, at(b, panel, SCALES, i), SCALES, LANES), "bfloat16") for i in range(0, PANEL, LANES)]
        for i, (row, own) in enumerate(zip(rows, sums, strict=True)):
            factor = _repeated(b, row, SCALE, FLOATS)
            for j, (total, scale) in enumerate(zip(own, scales, strict=True)):
                place = at(b, to, FLOATS, i * PANEL + j * LANES)
                terms = b.sitofp(total, VECTOR), b.fmul(scale, factor), read(b, place, FLOATS, LANES)
                write(b, place, external(b, f"llvm.fma.v{LANES}f32", VECTOR, *terms))

    return types.none, emit


@primitive
def group_bytes(panel: Any) -> Any:
    return types.int64, lambda b, _: I64(PANEL * (SCALES.bytes + GROUP * FORMATS[panel.element].bits // 8))


@inlined
def _tile(
    shape: Tile, totals: Ptr, result: Rows, block: Rows, panel: Ptr, depth: int, add: bool, ahead: int, pace: int
) -> None:
    (out, out_stride, columns), (left, stride, _) = result, block
    store_tile(load_tile(shape, out, out_stride, columns) if add else shape, totals, PANEL)
    for _group in range(depth // GROUP):
        for offset in range(0, pace, LINE):
            prefetch(ahead + offset)
        _add_group(shape, totals, left, stride, panel)
        left, panel, ahead = left + STAGED_BYTES, panel + group_bytes(panel), ahead + pace
    store_tile(load_tile(shape, totals, PANEL), out, out_stride, columns)


@routine
def multiply_integers(result: Rows, block: Rows, panel: Ptr, depth: int, add: bool, ahead: int) -> None:
    """As `panels.multiply`. A row's result is the same whatever rows come with it."""
    never_inline()
    (out, out_stride, columns), (left, stride, rows) = result, block
    totals = cast(round_up(address(on_stack((4 * ROWS * PANEL + LINE) // 8)), LINE), "float32")
    tiles = cdiv(rows, ROWS)
    pace = cdiv(group_bytes(panel), tiles)
    for remaining in range(tiles, 0, -1):
        height = tile_height(rows, remaining)
        fetch_rows(out, out_stride, height)
        rest = totals, (out, out_stride, columns), (left, stride, height), panel, depth, add, ahead, pace
        if height == 6:
            _tile(v.zeros(6, VECTORS), *rest)
        elif height == 5:
            _tile(v.zeros(5, VECTORS), *rest)
        elif height == 4:
            _tile(v.zeros(4, VECTORS), *rest)
        elif height == 3:
            _tile(v.zeros(3, VECTORS), *rest)
        elif height == 2:
            _tile(v.zeros(2, VECTORS), *rest)
        else:
            _tile(v.zeros(1, VECTORS), *rest)
        out, left, rows = out + height * out_stride, left + height * stride, rows - height
        ahead += depth // GROUP * pace
