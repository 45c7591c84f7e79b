"""Products with a weight matrix in any storage: what `linear` and `experts` are made of."""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from archc.codegen.gpu.numerics import dot, widen
from archc.codegen.gpu.planner import Buffer, Planner, element
from archc.codegen.gpu.sizes import Size, blocks, padded
from archc.weights.formats import FORMATS, element_bits
from archc.weights.packing import RowLayout


@dataclass(frozen=True)
class Matrix:
    storage: str
    dtype: tl.dtype  # of the operands of its products
    outputs: int
    inputs: int
    stride: int  # between rows, in stored elements
    # The rest describe a quantised row, as `Format` and `RowLayout` do. A part that it lacks is at 0.
    code: str = ""
    scale: tl.dtype = tl.float32
    group: int = 0
    run: int = 0  # inputs that share a scale and lie in one tile
    code_bytes: int = 0
    zeros_at: int = 0
    global_at: int = 0

    @classmethod
    def of(cls, plan: Planner, weight: Buffer) -> "Matrix":
        outputs, inputs = weight.shape[-2:]
        if not (format := FORMATS.get(weight.dtype)):
            return cls(weight.dtype, element(weight.dtype), outputs, inputs, inputs)
        row = RowLayout(weight.dtype, inputs)
        groups = format.code, element(format.scale), format.group, min(format.group, 32)
        offsets = row.code_bytes, row.zeros_at * format.zero_point, row.global_at * format.global_scale
        return cls(weight.dtype, element(plan.dtype), outputs, inputs, row.bytes, *groups, *offsets)


@dataclass(frozen=True)
class ProductTile:
    """With one row, products are sums of float32 terms and use no tensor core."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def vector_tile(matrix: Matrix) -> ProductTile:
    """Few outputs and many inputs, so that many programs each have much of the matrix on its way at once."""
    inputs = min(padded(matrix.inputs, 32), 2048)
    return ProductTile(
        1, min(padded(matrix.outputs), max(2, 2**16 // element_bits(matrix.storage) // inputs)), inputs, 4, 1
    )


def matrix_tile(plan: Planner, matrix: Matrix, rows: int, outputs: int, matrices: int = 1) -> ProductTile:
    """At most these sides, for products with this many matrices at once."""
    outputs = min(outputs, padded(matrix.outputs, 16))
    if matrix.dtype == tl.float32:
        return ProductTile(min(rows, 32), min(outputs, 32), 32, 4, 2)
    # A short product takes small steps: stages that it cannot fill would only keep other programs off its processor.
    inputs = min(padded(matrix.inputs, 32), 64 if rows > 32 else min(max(padded(matrix.inputs) // 8, 64), 256))
    while (stages := plan.shared // (2 * inputs * (rows + matrices * outputs))) < 3 and inputs > 32:
        inputs //= 2
    return ProductTile(rows, outputs, inputs, 8 if rows * outputs * matrices > 2**14 else 4, max(1, min(stages, 4)))


@triton.jit
def _signed(codes: tensor, shift: constexpr, bits: constexpr) -> tensor:
    """The signed number in these bits of each code, as float32.

    It is put in the mantissa of a power of two, which is then taken away. That is exact, and a GPU converts an
    integer to a float at a fraction of the rate at which it adds.
    """
    half: constexpr = 1 << bits - 1
    biased = codes & ((1 << bits) - 1 << shift) ^ (150 - shift << 23 | half << shift)
    return biased.to(tl.float32, bitcast=True) - (2.0 ** (23 - shift) + half)


@triton.jit
def _load_runs(weight: tensor, output: tensor, first: tensor, m: constexpr, t: constexpr) -> tl.tuple:
    """A quantised tile as levels [outputs, runs, run] and their scales [outputs, runs], which are 0 past the end."""
    weight += (output % m.outputs).to(tl.int64)[:, None] * m.stride
    if m.code == "int8" or m.code == "fp8":
        column = first + tl.arange(0, t.inputs)[None, :]
        codes = tl.load(weight + column, column < m.code_bytes, 0)
        levels = widen(codes, tl.float32) if m.code == "fp8" else _signed(codes.to(tl.int32), 0, 8)
    else:
        column = tl.multiple_of(first // 2, 16) + tl.arange(0, t.inputs // 2)[None, :]
        codes = tl.load(weight + column, column < m.code_bytes, 0).to(tl.int32)
        if m.code == "int4":
            levels = tl.interleave(_signed(codes, 0, 4), _signed(codes, 4, 4))
        else:  # E2M1 has the bits of a small float16
            codes = tl.interleave(codes & 15, codes >> 4)
            levels = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True) * 16384.0
    start = first + tl.arange(0, t.inputs // m.run)[None, :] * m.run
    scales = (weight + m.code_bytes).to(tl.pointer_type(m.scale))
    scale = widen(tl.load(scales + start // m.group, start < m.inputs, 0), tl.float32)
    if m.global_at != 0:
        scale *= tl.load((weight + m.global_at).to(tl.pointer_type(tl.float32)))
    runs = tl.reshape(levels, [t.outputs, t.inputs // m.run, m.run])
    if m.zeros_at != 0:
        zero = tl.load(weight + m.zeros_at + start // m.group, start < m.inputs, 0)
        runs -= zero.to(tl.int8, bitcast=True).to(tl.float32)[:, :, None]
    return runs, scale


@triton.jit
def load_weights(weight: tensor, output: tensor, first: tensor, m: constexpr, t: constexpr) -> tensor:
    """[outputs, inputs] from input `first` on, with zeros past the last input."""
    if m.group == 0:
        weight += (output % m.outputs).to(tl.int64)[:, None] * m.stride
        column = first + tl.arange(0, t.inputs)[None, :]
        return tl.load(weight + column, column < m.inputs, 0.0)
    else:
        runs, scale = _load_runs(weight, output, first, m, t)
        return tl.reshape(runs * scale[:, :, None], [t.outputs, t.inputs])


@triton.jit
def _add_product(
    total: tensor, x: tensor, weight: tensor, output: tensor, first: tensor, m: constexpr, t: constexpr
) -> tensor:
    if t.rows > 1:
        return dot(widen(x, m.dtype), tl.trans(load_weights(weight, output, first, m, t).to(m.dtype)), total)
    elif m.group == 0:
        return (
            total + tl.sum(widen(x, tl.float32) * load_weights(weight, output, first, m, t).to(tl.float32), 1)[None, :]
        )
    else:  # each run's sum is scaled, and not each weight
        runs, scale = _load_runs(weight, output, first, m, t)
        terms = runs * tl.reshape(widen(x, tl.float32), [1, t.inputs // m.run, m.run])
        return total + tl.sum(tl.sum(terms, 2) * scale, 1)[None, :]


@triton.jit
def products(
    x: tensor,
    live: tensor,
    one: tensor,
    other: tensor,
    output: tensor,
    m: constexpr,
    t: constexpr,
    split: tensor = 0,
    splits: tensor = 1,
) -> tl.tuple:
    """Some outputs of one matrix, and of another alike if given, for the vectors that `x` [rows] points at.

    The sums are over one of `splits` nearly equal parts of the inputs.
    """
    total, second = tl.zeros([t.rows, t.outputs], tl.float32), tl.zeros([t.rows, t.outputs], tl.float32)
    steps: constexpr = (m.inputs + t.inputs - 1) // t.inputs
    for first in range(split * steps // splits * t.inputs, (split + 1) * steps // splits * t.inputs, t.inputs):
        column = first + tl.arange(0, t.inputs)[None, :]
        vectors = tl.load(x[:, None] + column, live[:, None] & (column < m.inputs), 0)
        total = _add_product(total, vectors, one, output, first, m, t)
        if other is not None:
            second = _add_product(second, vectors, other, output, first, m, t)
    return total, second


def gather_inputs(
    plan: Planner, out: Buffer, x: Buffer, orders: Buffer, rows: Size, ids: Buffer | None = None, repeat: int = 1
) -> None:
    """out[row] = x[row // repeat] in one of the `orders`: number ids[row], or without `ids` each in turn."""
    inputs = orders.shape[-1]
    span = min(padded(inputs), 1024)
    plan.launch(_gather, (rows, blocks(inputs, span)), out, x, orders, ids, repeat, orders.size // inputs, inputs, span)


@triton.jit
def _gather(
    out: tensor,
    x: tensor,
    orders: tensor,
    ids: tensor,
    repeat: constexpr,
    count: constexpr,
    inputs: constexpr,
    span: constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * span + tl.arange(0, span)
    which = row % count if ids is None else tl.load(ids + row).to(tl.int64)
    which = tl.minimum(tl.maximum(which, 0), count - 1)  # so that a bad id reads nothing out of bounds
    source = tl.load(orders + which * inputs + column, column < inputs, 0)
    found = tl.load(x + row // repeat * inputs + source, (source >= 0) & (source < inputs), 0)
    tl.store(out + row * inputs + column, found, column < inputs)
