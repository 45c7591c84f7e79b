"""Products with packed weight matrices (see `packing.py`)."""

from typing import Any

from llvmlite import ir
from numba import types

from archc.codegen.cpu import neon
from archc.codegen.cpu.calls import allocate, prefer_huge_pages, release
from archc.codegen.cpu.dialect import (
    HALVES,
    I16,
    I32,
    I64,
    STORED,
    VECTOR,
    Call,
    PointerType,
    Ptr,
    Tile,
    TileType,
    external,
    inlined,
    primitive,
    routine,
    rows_of,
    splat,
    tile_of,
)
from archc.codegen.cpu.formats import at, like, read, widen
from archc.codegen.cpu.integers import (
    GROUP,
    WIDE_ROWS,
    group_bytes,
    multiply_integers,
    stage_integers,
    staged_bytes,
)
from archc.codegen.cpu.launch import float_bits
from archc.codegen.cpu.memory import (
    LINE,
    address,
    cast,
    cdiv,
    itemsize,
    load,
    load_tile,
    prefetch,
    round_up,
    store_tile,
)
from archc.codegen.cpu.panels import PANEL, ROWS, VECTORS, add_products, left_stride, multiply, stage, store_panel_rows
from archc.codegen.cpu.processors import DEPTH, LANES, TARGET
from archc.codegen.cpu.vectors import WORDS, full, lane_sum, sum_rows, zeros
from archc.weights.formats import FORMATS, stored_bits

CHUNK = 1024  # inputs multiplied at once, so that a panel and a block of rows share the second-level cache
STRETCH = 256  # the same, for a few rows: see `_streams`
BLOCK = 43 * ROWS  # rows multiplied at once: half a call of 512, so that each of two cores keeps its own tokens
Matrix = tuple[Ptr, int, int, int]
LEAD = 8192  # bytes by which a single pass over the weights fetches ahead


@primitive
def _layout(weights: Any) -> Any:
    """Inputs in a group, and its bytes before the codes and in all. Plain matrices have nothing before them."""
    format = FORMATS.get(weights.element)
    group, header = (format.group, format.scale_bytes + format.zero_point) if format else (DEPTH, 0)
    return _numbers(group, PANEL * header, int(PANEL * group * stored_bits(weights.element)) // 8)


@primitive
def _extras(weights: Any) -> Any:
    """The bytes of a group's zero points, and of a panel's global scales."""
    format = FORMATS.get(weights.element)
    return _numbers(PANEL * format.zero_point, 4 * PANEL * format.global_scale) if format else _numbers(0, 0)


def _numbers(*numbers: int) -> Any:
    return types.UniTuple(types.int64, len(numbers)), lambda b, _: tile_of(b, map(I64, numbers))


@primitive
def _scales_of(group: Any) -> Any:
    format = FORMATS.get(group.element)
    return PointerType(format.scale if format else "float32"), lambda b, pointer: pointer


@inlined
def _zero_points(group: Ptr) -> Tile:
    return load_tile(zeros(1, VECTORS), cast(group + (_layout(group)[1] - PANEL), "int8"), 0)


@primitive
def _plain(weights: Any, instead: Any) -> Any:
    """`weights`, typed as `instead` if they are quantised, so that the branch they never take compiles."""
    return weights if weights.element in STORED else instead, lambda b, pointer, _: pointer


def _is_packed_in_nibbles(codes: PointerType) -> bool:
    return codes.element in FORMATS and FORMATS[codes.element].bits == 4


def _takes_pairs(codes: PointerType, x: PointerType) -> bool:
    """Whether one look-up decodes two rows of codes for a product with x."""
    return x.element == "bfloat16" and _is_packed_in_nibbles(codes)


@primitive
def _few_rows(codes: Any, x: Any) -> Any:
    """Up to this many, decoding a panel in registers for each row is quicker than decoding it once into the cache."""
    return types.int64, lambda b, _, __: I64(4 if _takes_pairs(codes, x) else 2)


def _nibbles(b: ir.IRBuilder, pointer: ir.Value, row: ir.Value, start: int) -> ir.Value:
    """Words with a row's codes in their low bits. For an even row, the next row's are at bit 16."""
    words = PointerType("int32")
    place = at(b, pointer, words, b.add(b.mul(b.lshr(row, I64(3)), I64(PANEL)), I64(start)))
    shift = b.or_(b.shl(b.and_(row, I64(1)), I64(4)), b.shl(b.and_(row, I64(6)), I64(1)))
    return b.lshr(read(b, place, words, LANES), splat(b, b.trunc(shift, I32)))


def _row_levels(b: ir.IRBuilder, pointer: ir.Value, codes: PointerType, row: ir.Value, start: int) -> ir.Value:
    code = FORMATS[codes.element].code if codes.element in FORMATS else codes.element
    if not _is_packed_in_nibbles(codes):
        place = at(b, pointer, codes, b.add(b.mul(row, I64(PANEL)), I64(start)))
        return widen(b, read(b, place, codes, LANES), code)
    words = _nibbles(b, pointer, row, start)
    if TARGET.avx512:  # one instruction looks up the low four bits
        return external(b, "llvm.x86.avx512.permvar.sf.512", VECTOR, VECTOR(FORMATS[code].nibble_levels), words)
    signed = b.ashr(b.shl(words, WORDS(28)), WORDS(28))
    if code == "int4":
        return b.sitofp(signed, VECTOR)
    half = b.trunc(b.and_(b.shl(signed, WORDS(9)), WORDS(0x8E00)), like(words, I16))  # the value over 2^14
    return b.fmul(widen(b, half, "float16"), VECTOR(2.0**14))


def _paired_levels(b: ir.IRBuilder, pointer: ir.Value, codes: PointerType, row: ir.Value, start: int) -> ir.Value:
    """Two rows of 4-bit codes as pairs of bfloat16, in which every level is exact."""
    levels = [float_bits(level) >> 16 for level in FORMATS[codes.element].nibble_levels]
    indices = b.bitcast(_nibbles(b, pointer, row, start), HALVES)
    if TARGET.arm:
        return neon.look_up_halves(b, levels, indices)
    table = HALVES([I16(level) for level in levels] * 2)  # of five bits
    return external(b, "llvm.x86.avx512.permvar.hi.512", HALVES, table, indices)


@primitive
def _levels(codes: Any, first: Any) -> Any:
    """Rows `first` and `first` + 1 of a group, before scaling."""

    def emit(b: ir.IRBuilder, pointer: ir.Value, k: ir.Value) -> ir.Value:
        rows = k, b.add(k, I64(1))
        return tile_of(b, (_row_levels(b, pointer, codes, row, i) for row in rows for i in range(0, PANEL, LANES)))

    return TileType(2, VECTORS), emit


@primitive
def _add_four_rows(sums: Any, codes: Any, first: Any, x: Any) -> Any:
    """Add x[k] * (the levels of row k) for four rows from the `first`, in turn to the two rows of `sums`."""
    pairs = _takes_pairs(codes, x)
    levels = _paired_levels if pairs else _row_levels

    def emit(b: ir.IRBuilder, tile: ir.Value, pointer: ir.Value, k: ir.Value, inputs: ir.Value) -> ir.Value:
        rows = rows_of(b, tile, sums)
        for turn, offset in enumerate(range(0, 4, 1 + pairs)):
            row = b.add(k, I64(offset))
            words = [levels(b, pointer, codes, row, i) for i in range(0, PANEL, LANES)]
            rows[turn % 2] = add_products(b, rows[turn % 2], at(b, inputs, x, row), x, pairs, words)
        return tile_of(b, rows[0] + rows[1])

    return sums, emit


@inlined
def _fetch_share(codes: Ptr, k: int) -> None:
    """Fetch ahead as many lines as rows k..k+8 of a group take, and one for the scales' sake."""
    group, _, size = _layout(codes)
    share = size * 8 // group
    for offset in range(0, share, LINE):
        prefetch(address(codes) + LEAD + k // 8 * share + offset)


@routine
def _decode_times(out: Ptr, columns: int, row: Ptr, panel: Ptr, depth: int) -> None:
    """out = row @ panel. Zero points and scales apply to each group's sum: s * (x . levels - z * sum(x))."""
    (group, header, size), (zero_points, global_scales) = _layout(panel), _extras(panel)
    total = zeros(1, VECTORS)
    for start in range(0, depth, group):
        part = zeros(2, VECTORS)
        for word in range(group // 8):
            _fetch_share(panel, word * 8)
            part = _add_four_rows(part, panel + header, word * 8, row + start)
            part = _add_four_rows(part, panel + header, word * 8 + 4, row + start)
        sums = sum_rows(part)
        if zero_points:
            inputs = full(0.0)
            for k in range(0, group, LANES):
                inputs += load(row + start + k)
            sums -= _zero_points(panel) * lane_sum(inputs)
        total += sums * load_tile(total, _scales_of(panel), 0)
        panel = panel + size
    if global_scales:
        total *= load_tile(total, cast(panel, "float32"), 0)
    store_tile(total, out, 0, columns)


@routine
def _decode(to: Ptr, panel: Ptr, depth: int, after_groups: Ptr) -> None:
    (group, header, size), (zero_points, global_scales) = _layout(panel), _extras(panel)
    for start in range(0, depth, group):
        scale = load_tile(zeros(1, VECTORS), _scales_of(panel), 0)
        if global_scales:
            scale *= load_tile(scale, after_groups, 0)
        zero = _zero_points(panel) if zero_points else zeros(1, VECTORS)
        for word in range(group // 8):
            _fetch_share(panel, word * 8)
            for pair in range(4):
                k = word * 8 + pair * 2
                store_panel_rows(to + (start + k) * PANEL, (_levels(panel + header, k) - zero) * scale)
        panel = panel + size


@inlined
def padded_depth(weights: Ptr, inputs: int) -> int:
    return round_up(inputs, _layout(weights)[0])


@inlined
def _panel_bytes(weights: Ptr, inputs: int) -> int:
    group, _, size = _layout(weights)
    return cdiv(inputs, group) * size + _extras(weights)[1]


@inlined
def read_in_huge_pages(c: Call, weights: Ptr, count: int, outputs: int, inputs: int) -> None:
    """Matrices that are not in memory yet. Asking takes a system call, so a step of decoding does not."""
    if c.tokens > 1 and address(weights):
        prefer_huge_pages(address(weights), count * cdiv(outputs, PANEL) * _panel_bytes(weights, inputs))


@inlined
def block_rows(rows: int) -> int:
    """The height of the even blocks that `rows` are cut into."""
    return min(rows, round_up(cdiv(rows, cdiv(rows, BLOCK)), ROWS))


@inlined
def panels_for_task(rows: int, inputs: int) -> int:
    """Enough to outweigh the cost of a task, and few enough to balance threads."""
    return 4 if rows > 4 * ROWS else max(1, 2**16 // (inputs * PANEL))


@inlined
def _streams(rows: int, panels: int) -> bool:
    """Whether to take a panel a short stretch at a time, which every tile of rows reads from the first-level cache.

    A few tiles wait on memory, which is fastest as one steady stream. Many tiles would lose more by storing their sums.
    """
    return rows <= 4 * ROWS and panels == 1


@inlined
def _to_next(index: int, first: int, end: int, panel_bytes: int, chunk_bytes: int, last_chunk: bool) -> int:
    """Bytes from a chunk of one of the panels first..end to the chunk that is multiplied next."""
    if index + 1 < end:
        return panel_bytes
    return chunk_bytes if last_chunk else chunk_bytes - (index - first) * panel_bytes


@routine
def _project_floats(
    c: Call,
    result: tuple[Ptr, int],
    block: tuple[Ptr, int, int],
    matrix: Matrix,
    first: int,
    count: int,
) -> None:
    (out, out_stride), (left, stride, rows), (weights, which, outputs, inputs) = result, block, matrix
    group, header, size = _layout(weights)
    depth, panels = padded_depth(weights, inputs), cdiv(outputs, PANEL)
    panel_bytes = _panel_bytes(weights, inputs)
    decodes = header > 0 and rows > _few_rows(weights, left)
    decoded = cast(allocate(c, CHUNK * PANEL * itemsize(left)), left) if decodes else left
    if not address(decoded):
        return
    streams = _streams(rows, count)
    stretch = STRETCH // 2 if decodes else STRETCH  # which then shares the cache with its decoded copy
    chunk = depth if rows <= ROWS and not decodes else stretch if streams else CHUNK
    lead = chunk // group * size if streams else panel_bytes
    for start in range(0, depth, chunk):
        span = min(chunk, depth - start)
        for index in range(first, min(first + count, panels)):
            here = address(weights) + (which * panels + index) * panel_bytes + start // group * size
            panel, to = cast(here, weights), (out + index * PANEL, out_stride, outputs - index * PANEL)
            if not header:
                ahead = here + (LEAD if rows <= ROWS else lead)
                multiply(to, (left + start, stride, rows), _plain(panel, left), span, start > 0, ahead)
            elif decodes:
                _decode(decoded, panel, span, cast(here + (depth - start) // group * size, "float32"))
                multiply(to, (left + start, stride, rows), decoded, span, start > 0, here + lead)
            else:
                for row in range(rows):
                    _decode_times(to[0] + row * out_stride, to[2], left + row * stride, panel, depth)
    if decodes:
        release(decoded)


@routine
def _project_integers(
    c: Call,
    result: tuple[Ptr, int],
    block: tuple[Ptr, int, int],
    matrix: Matrix,
    first: int,
    count: int,
) -> None:
    (out, out_stride), (left, stride, rows), (weights, which, outputs, inputs) = result, block, matrix
    groups, panels = cdiv(inputs, GROUP), cdiv(outputs, PANEL)
    panel_bytes, streams = _panel_bytes(weights, inputs), _streams(rows, count)
    chunk = groups if rows <= WIDE_ROWS else (STRETCH if streams else CHUNK) // GROUP
    end = min(first + count, panels)
    for start in range(0, groups, chunk):
        span = min(chunk, groups - start)
        staged = left + start * staged_bytes(left), stride, rows
        for index in range(first, end):
            panel = weights + ((which * panels + index) * panel_bytes + start * group_bytes(weights))
            to = out + index * PANEL, out_stride, outputs - index * PANEL
            ahead = _to_next(index, first, end, panel_bytes, span * group_bytes(weights), start + span == groups)
            ahead = LEAD if rows <= WIDE_ROWS else chunk * group_bytes(weights) if streams else ahead
            multiply_integers(to, staged, panel, span * GROUP, start > 0, address(panel) + ahead)


@primitive
def _for_operand(left: Any, floats: Any, integers: Any) -> Any:
    """The one of two routines that suits the type of a left operand. The other is never compiled."""
    if left.element.startswith("int"):
        return integers, lambda b, _, __, it: it
    return floats, lambda b, _, it, __: it


@inlined
def staged_stride(left: Ptr, depth: int) -> int:
    """The elements from one staged row to the next. Pointers to integers count in bytes."""
    return left_stride(depth) // GROUP * (staged_bytes(left) or GROUP)


@routine
def stage_row(to: Ptr, row: Ptr, depth: int, padded: int, factor: float) -> None:
    """`panels.stage`, for an operand of any type."""
    _for_operand(to, stage, stage_integers)(to, row, depth, padded, factor)


@routine
def project(
    c: Call,
    result: tuple[Ptr, int],
    block: tuple[Ptr, int, int],
    matrix: Matrix,
    first: int,
    count: int,
) -> None:
    """`count` panels, from the `first`, of result = block @ matrix'.

    `result` is (pointer, stride); `block` is staged (pointer, stride, rows); `matrix` is (weights, which of them,
    outputs, inputs).
    """
    _for_operand(block[0], _project_floats, _project_integers)(c, result, block, matrix, first, count)
