"""Typed pointers and register tiles for Numba, and the means to define operations on them."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from archc.codegen.cpu.processors import LANES

# What kernels annotate with. These values exist only in compiled code.
Ptr: TypeAlias = Any
Tile: TypeAlias = Any
Call: TypeAlias = Any

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
ADDRESS = I8.as_pointer()
VECTOR = ir.VectorType(F32, LANES)
BYTES, HALVES = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)  # the same bits in narrower lanes

# How each element is held. Pointers to quantised matrices count in bytes.
STORED: dict[str, ir.Type] = {"float32": F32, "bfloat16": I16, "float16": I16, "float8": I8, "int32": I32, "int64": I64}


class PointerType(types.Type):
    def __init__(self, element: str) -> None:
        self.element, self.stored = element, STORED.get(element, I8)
        self.bytes = getattr(self.stored, "width", 32) // 8
        super().__init__(f"{element}*")


class TileType(types.Type):
    """`rows` x `vectors` vectors of float32, held in registers. A plain vector is a tile of 1 x 1."""

    def __init__(self, rows: int = 1, vectors: int = 1) -> None:
        self.rows, self.vectors = rows, vectors
        super().__init__(f"tile({rows}, {vectors})")


@register_model(PointerType)
class AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, type: types.Type) -> None:
        super().__init__(manager, type, ADDRESS)


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, type: TileType) -> None:
        super().__init__(manager, type, ir.ArrayType(VECTOR, type.rows * type.vectors))


_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def routine(function: Callable[..., Any]) -> Any:
    """A function of compiled code. It cannot allocate Python objects or raise."""
    return njit(**_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A routine that is always inlined, so that its tiles stay in registers."""
    return njit(**_OPTIONS, forceinline=True)(function)


# A rule takes its operands' Numba types, and gives the result's type and `emit(builder, *operands)`, or None.
Rule = Callable[..., tuple[types.Type, Callable[..., Any]] | None]


def _widened(type: types.Type) -> types.Type:
    """Rules see every integer as int64 and every float as float32."""
    if isinstance(type, types.Integer) and not isinstance(type, types.Literal):
        return types.int64
    return types.float32 if isinstance(type, types.Float) else type


def _lowering(rule: Rule) -> Callable[..., Any]:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> Any:
        result = rule(*signature.args)[1](builder, *operands)  # type: ignore[index]
        return context.get_dummy_value() if signature.return_type == types.none else result

    return lower


def primitive(rule: Rule) -> Any:
    """A function for routines to call, whose code a rule writes."""

    def stub() -> None: ...

    stub.__name__ = stub.__qualname__ = rule.__name__
    operator_rule(stub, (types.VarArg(types.Any),))(rule)
    return stub


def operator_rule(operator: Any, *patterns: tuple[Any, ...]) -> Callable[[Rule], Rule]:
    """Let a rule implement an operator for operands that match any of the patterns."""

    def register(rule: Rule) -> Rule:
        class Template(AbstractTemplate):
            key = operator
            prefer_literal = True

            def generic(self, operands: Any, keywords: Any) -> Any:
                widened = [_widened(type) for type in operands]
                return (found := rule(*widened)) and found[0](*widened)

        infer_global(operator, types.Function(Template))
        for pattern in patterns:
            lower_builtin(operator, *pattern)(_lowering(rule))
        return rule

    return register


@primitive
def never_inline() -> Any:
    """Keeps the calling routine a function of its own, with every register to itself."""
    return types.none, lambda b: b.function.attributes.add("noinline")


def external(b: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a function of the C library."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), operands)


def shuffle(b: ir.IRBuilder, x: ir.Value, y: ir.Value, lanes: Any) -> ir.Value:
    order = [I32(lane) for lane in lanes]
    return b.shuffle_vector(x, y, ir.Constant(ir.VectorType(I32, len(order)), order))


def splat(b: ir.IRBuilder, x: ir.Value, lanes: int = LANES) -> ir.Value:
    one = b.insert_element(ir.Constant(ir.VectorType(x.type, 1), ir.Undefined), x, I32(0))
    return shuffle(b, one, one, [0] * lanes)


def rows_of(b: ir.IRBuilder, tile: ir.Value, type: TileType) -> list[list[ir.Value]]:
    return [[b.extract_value(tile, row * type.vectors + i) for i in range(type.vectors)] for row in range(type.rows)]


def tile_of(b: ir.IRBuilder, vectors: Any) -> ir.Value:
    return cgutils.pack_array(b, list(vectors))
