"""The matrix product that every kernel uses, and the layout of its right operand.

The left operand is plain rows. The right is a *panel* of PANEL columns, stored [depth][PANEL], or for bfloat16
products [depth / 2][PANEL][2], so that a 32-bit word holds the pair that one lane of `vdpbf16ps` or `bfdot`
takes.
"""

from typing import Any

from llvmlite import ir
from numba import types

from archc.codegen.cpu import neon
from archc.codegen.cpu.dialect import (
    I64,
    VECTOR,
    PointerType,
    Ptr,
    Tile,
    TileType,
    external,
    inlined,
    never_inline,
    primitive,
    routine,
    rows_of,
    shuffle,
    tile_of,
)
from archc.codegen.cpu.formats import BF16, at, convert, narrow, read, widen, write
from archc.codegen.cpu.memory import LINE, cast, cdiv, fetch, itemsize, load, load_tile, prefetch, store, store_tile
from archc.codegen.cpu.processors import DEPTH, LANES, TARGET
from archc.codegen.cpu.vectors import zeros

PANEL = TARGET.panel
VECTORS = PANEL // LANES
ROWS = 6  # of a tile
LONG = 512  # the least depth at which fetching a result ahead costs nothing beside its product
Rows = tuple[Ptr, int, int]
DOT_PAIRS = "llvm.x86.avx512bf16.dpbf16ps.512"
FLOATS = PointerType("float32")


def add_products(
    b: ir.IRBuilder, sums: list[ir.Value], left: ir.Value, kind: PointerType, pairs: bool, words: list[ir.Value]
) -> list[ir.Value]:
    """sums + left[0] * words, lane by lane. With `pairs`, words hold two bfloat16, for left[0] and left[1]."""
    kind = FLOATS if pairs else kind  # a pair moves as a raw word
    one = widen(b, read(b, left, kind, 1), kind.element)
    x = shuffle(b, one, one, [0] * LANES)
    if not pairs:
        return [external(b, f"llvm.fma.v{LANES}f32", VECTOR, x, y, total) for total, y in zip(sums, words, strict=True)]
    if TARGET.arm:
        return [neon.dot_pairs(b, total, y, x) for total, y in zip(sums, words, strict=True)]
    x, *ys = (b.bitcast(vector, ir.VectorType(BF16, 2 * LANES)) for vector in (x, *words))
    return [external(b, DOT_PAIRS, VECTOR, total, x, y) for total, y in zip(sums, ys, strict=True)]


@primitive
def _outer(sums: Any, left: Any, stride: Any, right: Any) -> Any:
    """sums + (a word of each left row) x (a row of words of a panel)."""
    pairs = left.element == "bfloat16"
    kind = FLOATS if pairs else right

    def emit(b: ir.IRBuilder, tile: ir.Value, a: ir.Value, step: ir.Value, panel: ir.Value) -> ir.Value:
        words = [widen(b, read(b, at(b, panel, kind, i), kind, LANES), kind.element) for i in range(0, PANEL, LANES)]
        result = []
        for i, row in enumerate(rows_of(b, tile, sums)):
            result += add_products(b, row, at(b, a, left, b.mul(step, I64(i))), left, pairs, words)
        return tile_of(b, result)

    return sums, emit


@inlined
def _tile(
    sums: Tile, result: Rows, left: Ptr, stride: int, panel: Ptr, depth: int, add: bool, ahead: int, pace: int
) -> None:
    out, out_stride, columns = result
    if add:
        sums = load_tile(sums, out, out_stride, columns)
    for k in range(0, depth, 4 // itemsize(left)):
        for line in range(VECTORS):  # first: after the loads, these make LLVM hold them all and spill
            prefetch(ahead + line * pace)
        ahead += VECTORS * pace
        sums = _outer(sums, left + k, stride, panel + k * PANEL)
    store_tile(sums, out, out_stride, columns)


@inlined
def tile_height(rows: int, tiles: int) -> int:
    """Of the first of some tiles. Rows are shared evenly, since short tiles wait on latency."""
    return ROWS if rows >= ROWS * tiles else cdiv(rows, tiles)


@inlined
def fetch_rows(out: Ptr, stride: int, rows: int) -> None:
    """Start to fetch where a tile will be written, so that its stores do not wait."""
    for row in range(rows):
        fetch(out + row * stride, PANEL)


@routine
def multiply(result: Rows, block: Rows, panel: Ptr, depth: int, add: bool, ahead: int) -> None:
    """result = block @ panel, or += if `add`. `result` is (pointer, stride, columns), `block` (pointer, stride, rows).

    Meanwhile as many bytes as the panel has are fetched from the address `ahead`, at an even pace.
    """
    never_inline()
    (out, out_stride, columns), (left, stride, rows) = result, block
    step = 4 // itemsize(left)
    tiles = cdiv(rows, ROWS)
    pace = cdiv(LANES * step * itemsize(panel), tiles)
    for remaining in range(tiles, 0, -1):
        height = tile_height(rows, remaining)
        if depth >= LONG:
            fetch_rows(out, out_stride, height)
        rest = (out, out_stride, columns), left, stride, panel, depth, add, ahead, pace
        if height == 6:
            _tile(zeros(6, VECTORS), *rest)
        elif height == 5:
            _tile(zeros(5, VECTORS), *rest)
        elif height == 4:
            _tile(zeros(4, VECTORS), *rest)
        elif height == 3:
            _tile(zeros(3, VECTORS), *rest)
        elif height == 2:
            _tile(zeros(2, VECTORS), *rest)
        else:
            _tile(zeros(1, VECTORS), *rest)
        out, left, rows = out + height * out_stride, left + height * stride, rows - height
        ahead += depth // step * VECTORS * pace


@inlined
def left_stride(depth: int) -> int:
    """Room for a padded row, in an odd number of DEPTHs so that the rows of a tile use different cache sets."""
    return (cdiv(depth, DEPTH) | 1) * DEPTH


@inlined
def stage(to: Ptr, row: Ptr, depth: int, padded: int, factor: float) -> None:
    """Write factor * row as a row of a left operand, with zeros from `depth` to `padded`, and fetch the next row."""
    for i in range(0, padded, LANES):
        fetch(row + depth + i, LANES)
        store(to + i, load(row + i, depth - i) * factor)


def _write_two(b: ir.IRBuilder, panel: ir.Value, type: PointerType, column: ir.Value, x: ir.Value, y: ir.Value) -> None:
    if type.element == "bfloat16":
        woven = shuffle(b, x, y, (lane + side for lane in range(x.type.count) for side in (0, x.type.count)))
        write(b, at(b, panel, FLOATS, column), woven)
    else:
        write(b, at(b, panel, type, column), x)
        write(b, at(b, panel, type, b.add(column, I64(PANEL))), y)


@primitive
def store_panel_rows(panel: Any, x: Any) -> Any:
    """Write a tile of an even number of whole panel rows."""

    def emit(b: ir.IRBuilder, pointer: ir.Value, tile: ir.Value) -> None:
        rows = [[narrow(b, vector, panel.element) for vector in row] for row in rows_of(b, tile, x)]
        for k in range(0, x.rows, 2):
            for i, pair in enumerate(zip(rows[k], rows[k + 1], strict=True)):
                _write_two(b, at(b, pointer, panel, k * PANEL), panel, I64(i * LANES), *pair)

    return types.none, emit


@primitive
def _copy_two_rows(panel: Any, first: Any, second: Any, columns: Any) -> Any:
    lanes = min(PANEL, LINE // panel.bytes)

    def emit(b: ir.IRBuilder, to: ir.Value, x: ir.Value, y: ir.Value, count: ir.Value) -> None:
        for i in range(0, PANEL, lanes):
            pair = (read(b, at(b, row, first, i), first, lanes, b.sub(count, I64(i))) for row in (x, y))
            _write_two(b, to, panel, I64(i), *(convert(b, part, first, panel) for part in pair))

    return types.none, emit


@inlined
def _fetch_on(ahead: int, size: int) -> int:
    if not ahead:
        return 0
    for offset in range(0, size, LINE):
        prefetch(ahead + offset)
    return ahead + size


@routine
def panels_of_rows(panels: Ptr, panel_stride: int, rows: Ptr, kind: Ptr, count: int, width: int, ahead: int) -> None:
    """Lay out `count` vectors, at the addresses in `rows`, as the rows of panels. An odd last one is repeated.

    Meanwhile about as many bytes are fetched from the address `ahead`, unless it is 0.
    """
    for k in range(0, count, 2):
        first, second = cast(rows[k], kind), cast(rows[min(k + 1, count - 1)], kind)
        to = panels + k * PANEL
        for i in range(0, width, PANEL):
            ahead = _fetch_on(ahead, 2 * PANEL * itemsize(kind))
            _copy_two_rows(to, first + i, second + i, width - i)
            to = to + panel_stride


@primitive
def _transposed_words(rows: Any, kind: Any, start: Any, count: Any, operand: Any) -> Any:
    """LANES words from each of LANES vectors, transposed."""

    def emit(b: ir.IRBuilder, table: ir.Value, _: ir.Value, offset: ir.Value, n: ir.Value, __: ir.Value) -> ir.Value:
        vectors = []
        for i in range(LANES):
            row = b.load(b.bitcast(at(b, table, rows, i), table.type.as_pointer()))
            stored = read(b, at(b, row, kind, offset), kind, LINE // operand.bytes, n)
            vectors.append(b.bitcast(convert(b, stored, kind, operand), VECTOR))
        for bit in (1, 2, 4, 8):  # swap this bit of the row's number with the same bit of the lane's
            for low in (i for i in range(LANES) if not i & bit):
                x, y = vectors[low], vectors[low + bit]
                vectors[low] = shuffle(b, x, y, (LANES + j - bit if j & bit else j for j in range(LANES)))
                vectors[low + bit] = shuffle(b, x, y, (LANES + j if j & bit else j + bit for j in range(LANES)))
        return tile_of(b, vectors)

    return TileType(LANES, 1), emit


@routine
def panel_of_columns(panel: Ptr, rows: Ptr, kind: Ptr, count: int, width: int, ahead: int) -> None:
    """Lay out up to PANEL vectors, at the addresses in `rows`, as the columns of a panel.

    `rows` has room for PANEL addresses. The columns past `count` get the first vector. `ahead` is as above.
    """
    for n in range(count, PANEL):
        rows[n] = rows[0]
    for n in range(0, PANEL, LANES):
        for k in range(0, width, LINE // itemsize(panel)):
            ahead = _fetch_on(ahead, LANES * LINE // itemsize(panel) * itemsize(kind))
            words = _transposed_words(rows + n, kind, k, width - k, panel)
            store_tile(words, cast(panel + k * PANEL, "float32") + n, PANEL)
