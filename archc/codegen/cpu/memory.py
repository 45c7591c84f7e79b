"""Pointers in kernels: `p + n` counts elements, `p[i]` reads or writes one, and `load` and `store` move tiles.

Floating-point elements of every width appear as float32.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types

from archc.codegen.cpu.dialect import (
    ADDRESS,
    I32,
    I64,
    PointerType,
    Ptr,
    TileType,
    external,
    inlined,
    operator_rule,
    primitive,
    rows_of,
    splat,
    tile_of,
)
from archc.codegen.cpu.formats import at, convert, narrow, read, widen, write
from archc.codegen.cpu.processors import LANES

LINE = 64  # bytes


@operator_rule(operator.add, (PointerType, types.Integer))
def _advance(p: Any, n: Any) -> Any:
    if isinstance(p, PointerType) and isinstance(n, types.Integer):
        return p, lambda b, pointer, offset: at(b, pointer, p, offset)


@operator_rule(operator.getitem, (PointerType, types.Integer))
def _get(p: Any, i: Any) -> Any:
    def emit(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
        x = read(b, at(b, pointer, p, index), p, 1)
        if p.element.startswith("int"):
            return b.sext(b.extract_element(x, I32(0)), I64)
        return b.extract_element(widen(b, x, p.element), I32(0))

    if isinstance(p, PointerType):
        return types.int64 if p.element.startswith("int") else types.float32, emit


@operator_rule(operator.setitem, (PointerType, types.Integer, types.Number))
def _set(p: Any, i: Any, x: Any) -> Any:
    def emit(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
        value = b.trunc(value, p.stored) if isinstance(x, types.Integer) else value
        write(b, at(b, pointer, p, index), narrow(b, splat(b, value, 1), p.element))

    if isinstance(p, PointerType):
        return types.none, emit


@primitive
def cast(p: Any, kind: Any) -> Any:
    """A pointer or an address as a pointer to `kind`: an element's name, or another pointer."""
    result = kind if isinstance(kind, PointerType) else PointerType(kind.literal_value)
    return result, lambda b, x, _: b.inttoptr(x, ADDRESS) if isinstance(p, types.Integer) else x


@primitive
def address(p: Any) -> Any:
    """Zero for an operand that is absent."""
    return types.int64, lambda b, pointer: b.ptrtoint(pointer, I64)


@primitive
def itemsize(p: Any) -> Any:
    return types.int64, lambda b, _: I64(p.bytes)


@primitive
def load(p: Any, count: Any = None) -> Any:
    """A vector. With `count`, lanes past it are zero."""

    def emit(b: ir.IRBuilder, pointer: ir.Value, n: ir.Value | None = None) -> ir.Value:
        return tile_of(b, [widen(b, read(b, pointer, p, LANES, n), p.element)])

    return TileType(), emit


@primitive
def store(p: Any, x: Any, count: Any = None) -> Any:
    """Write a vector, or its first `count` lanes."""

    def emit(b: ir.IRBuilder, pointer: ir.Value, tile: ir.Value, n: ir.Value | None = None) -> None:
        write(b, pointer, narrow(b, b.extract_value(tile, 0), p.element), n)

    return types.none, emit


def _places(b: ir.IRBuilder, x: TileType, p: PointerType, pointer: ir.Value, stride: ir.Value, count: Any) -> Any:
    for row in range(x.rows):
        for column in range(0, x.vectors * LANES, LANES):
            offset = b.add(b.mul(stride, I64(row)), I64(column))
            yield at(b, pointer, p, offset), count and b.sub(count, I64(column))


@primitive
def load_tile(shape: Any, p: Any, stride: Any, count: Any = None) -> Any:
    """A tile like `shape` from rows `stride` apart. With `count`, columns past it are zero."""

    def emit(b: ir.IRBuilder, _: ir.Value, pointer: ir.Value, step: ir.Value, n: ir.Value | None = None) -> ir.Value:
        places = _places(b, shape, p, pointer, step, n)
        return tile_of(b, [widen(b, read(b, place, p, LANES, left), p.element) for place, left in places])

    return shape, emit


@primitive
def store_tile(x: Any, p: Any, stride: Any, count: Any = None) -> Any:
    def emit(b: ir.IRBuilder, tile: ir.Value, pointer: ir.Value, step: ir.Value, n: ir.Value | None = None) -> None:
        vectors = [vector for row in rows_of(b, tile, x) for vector in row]
        for vector, (place, left) in zip(vectors, _places(b, x, p, pointer, step, n), strict=True):
            write(b, place, narrow(b, vector, p.element), left)

    return types.none, emit


def _prefetching(locality: int) -> Any:
    def start_fetch(where: Any) -> Any:
        def emit(b: ir.IRBuilder, x: ir.Value) -> None:
            external(b, "llvm.prefetch.p0", ir.VoidType(), b.inttoptr(x, ADDRESS), I32(0), I32(locality), I32(1))

        return types.none, emit

    return primitive(start_fetch)


# Start to fetch the line at an address, which need not be valid, into the first-level cache or only into the second.
prefetch, prefetch_far = _prefetching(3), _prefetching(2)


@primitive
def on_stack(count: Any) -> Any:
    """A few words, which last until the routine returns."""
    return PointerType("int64"), lambda b, n: b.bitcast(b.alloca(I64, n), ADDRESS)


@primitive
def copy_bytes(to: Any, source: Any, count: Any) -> Any:
    return types.none, lambda b, *operands: external(b, "memcpy", ADDRESS, *operands)


@primitive
def _move(to: Any, source: Any, count: Any) -> Any:
    def emit(b: ir.IRBuilder, target: ir.Value, pointer: ir.Value, n: ir.Value) -> None:
        write(b, target, convert(b, read(b, pointer, source, LANES, n), source, to), n)

    return types.none, emit


@inlined
def copy(to: Ptr, source: Ptr, count: int) -> None:
    """Copy elements, converting between floating-point types."""
    for i in range(0, count, LANES):
        _move(to + i, source + i, count - i)


@inlined
def fetch(p: Ptr, count: int) -> None:
    """Start to fetch `count` elements."""
    for offset in range(0, count * itemsize(p), LINE):
        prefetch(address(p) + offset)


@inlined
def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


@inlined
def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple
