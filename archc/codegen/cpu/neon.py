"""LLVM code for the AArch64 instructions that LLVM does not choose by itself.

A NEON register holds 16 bytes, so each of these runs once for every quarter of a vector.
"""

from collections.abc import Callable

from llvmlite import ir

from archc.codegen.cpu.dialect import BYTES, HALVES, I8, external, shuffle
from archc.codegen.cpu.formats import BF16
from archc.codegen.cpu.processors import LANES

QUARTERS = 4
REGISTER = ir.VectorType(I8, BYTES.count // QUARTERS)


def _by_quarters(b: ir.IRBuilder, instruction: Callable[..., ir.Value], *vectors: ir.Value) -> ir.Value:
    def quarter(vector: ir.Value, index: int) -> ir.Value:
        lanes = vector.type.count // QUARTERS
        return shuffle(b, vector, vector, range(index * lanes, (index + 1) * lanes))

    def joined(low: ir.Value, high: ir.Value) -> ir.Value:
        return shuffle(b, low, high, range(2 * low.type.count))

    results = [instruction(*(quarter(vector, index) for vector in vectors)) for index in range(QUARTERS)]
    return joined(joined(*results[:2]), joined(*results[2:]))


def _dot(b: ir.IRBuilder, name: str, kind: ir.VectorType, sums: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    def instruction(totals: ir.Value, *factors: ir.Value) -> ir.Value:
        return external(b, f"llvm.aarch64.neon.{name}", totals.type, totals, *factors)

    return _by_quarters(b, instruction, sums, b.bitcast(x, kind), b.bitcast(y, kind))


def dot_quads(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """sums + the four products of signed bytes in each lane."""
    return _dot(b, "sdot.v4i32.v16i8", BYTES, sums, x, y)


def dot_pairs(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """sums + the two products of bfloat16 in each lane."""
    return _dot(b, "bfdot.v4f32.v8bf16", ir.VectorType(BF16, 2 * LANES), sums, x, y)


def look_up_halves(b: ir.IRBuilder, table: list[int], indices: ir.Value) -> ir.Value:
    """Replace each 16 bits by the one of a table's 16 entries that their low four bits name."""
    data = [I8(byte) for entry in table for byte in entry.to_bytes(2, "little")]
    registers = REGISTER(data[: REGISTER.count]), REGISTER(data[REGISTER.count :])
    # `tbl` looks up bytes, and entry n is bytes 2n and 2n + 1.
    places = b.bitcast(b.add(b.mul(b.and_(indices, HALVES(15)), HALVES(0x0202)), HALVES(0x0100)), BYTES)
    return _by_quarters(b, lambda part: external(b, "llvm.aarch64.neon.tbl2.v16i8", REGISTER, *registers, part), places)
