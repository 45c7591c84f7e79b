"""What a kernel is given: its operands and settings by name, threads, and memory.

A kernel is a routine of one `Call`. Besides the names of its own variant, `c.NAME` is one of HEADER.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, register_model

from archc.codegen.cpu.dialect import (
    ADDRESS,
    F32,
    I8,
    I32,
    I64,
    AddressModel,
    PointerType,
    external,
    primitive,
)
from archc.codegen.cpu.memory import LINE

# `entries` is how many values the node has for each row: one for each token, wanted token, or group of tokens.
HEADER = {
    "batch": "int",
    "tokens": "int",
    "entries": "int",
    "failure": "int64",  # where a kernel leaves one of the codes below
    "tensors": "int64",  # the address of every input and then of every output
    "team": "uint8",
    "share": "uint8",  # `team.share`, which is compiled once and not into every kernel
}
FAILURES = (
    None,
    "archc: out of memory",
    "archc: inputs disagree on the batch size or the number of tokens, or one is empty",
    "archc: `lengths` must be from 0 to the number of tokens, and `past` must not be negative",
    "archc: the context is full: `past` + `lengths` exceeds the bundle's max_context",
    "archc: a token id is out of range",
    "archc: a position in `wanted` is out of range",
    "archc: `slots` must name a different row of the state for each row of the batch",
)
NO_MEMORY, BAD_SHAPE, BAD_LENGTH, CONTEXT_FULL, BAD_ID, BAD_POSITION, BAD_SLOT = range(1, len(FAILURES))
STACK_BYTES = 2**16
HUGE_PAGE, MADV_HUGEPAGE = 2**21, 14


@dataclass(frozen=True)
class Variant:
    """A kernel for given types. Each field is "int", "float", or the element of a pointer."""

    module: str
    name: str
    fields: tuple[tuple[str, str], ...]


class CallType(types.Type):
    """A pointer to one 64-bit word for each field."""

    def __init__(self, fields: tuple[tuple[str, str], ...]) -> None:
        self.fields = HEADER | dict(fields)
        super().__init__(f"call({', '.join(f'{name}: {kind}' for name, kind in fields)})")

    def type_of(self, name: str) -> types.Type:
        return {"int": types.int64, "float": types.float32}.get(self.fields[name]) or PointerType(self.fields[name])

    @property
    def mangling_args(self) -> tuple[str, tuple[int, ...]]:
        return "call", (vars(self)["_code"],)


register_model(CallType)(AddressModel)


@infer_getattr
class _Fields(AttributeTemplate):
    key = CallType

    def generic_resolve(self, call: CallType, name: str) -> types.Type | None:  # type: ignore[override]
        return call.type_of(name) if name in call.fields else None


@lower_getattr_generic(CallType)
def _field(context: Any, b: ir.IRBuilder, call: CallType, words: ir.Value, name: str) -> ir.Value:
    held = {"int": I64, "float": F32}.get(call.fields[name], ADDRESS)
    value = b.load(b.bitcast(b.gep(words, [I64(8 * list(call.fields).index(name))]), held.as_pointer()))
    value.set_metadata("invariant.load", b.module.add_metadata([]))
    return value


def _advise(b: ir.IRBuilder, start: ir.Value, size: ir.Value) -> None:
    first = b.and_(b.add(start, I64(HUGE_PAGE - 1)), I64(-HUGE_PAGE))
    end = b.and_(b.add(start, size), I64(-HUGE_PAGE))
    with b.if_then(b.icmp_unsigned("<", first, end), likely=False):
        external(b, "madvise", I32, first, b.sub(end, first), I32(MADV_HUGEPAGE))


@primitive
def prefer_huge_pages(start: Any, size: Any) -> Any:
    """For those that lie wholly in a range. With small ones, each row of a large activation misses the TLB."""
    return types.none, _advise


@primitive
def allocate(c: Any, size: Any) -> Any:
    """Aligned bytes, to `release` before the routine returns. On failure the address is zero and the call has failed.

    A few come from the stack, so that decoding seldom meets `malloc`. The word before them says what to free.
    """

    def emit(b: ir.IRBuilder, call: ir.Value, count: ir.Value) -> ir.Value:
        with b.goto_entry_block():
            stack = b.alloca(I8, STACK_BYTES + 2 * LINE)
        large, before = b.icmp_unsigned(">", count, I64(STACK_BYTES)), b.block
        with b.if_then(large, likely=False):
            fresh = external(b, "malloc", ADDRESS, b.add(count, I64(2 * LINE)))
            _advise(b, b.ptrtoint(fresh, I64), b.select(cgutils.is_null(b, fresh), I64(0), count))
            taken = b.block
        heap = b.phi(ADDRESS)
        heap.add_incoming(ADDRESS(None), before)
        heap.add_incoming(fresh, taken)
        failed = b.and_(large, cgutils.is_null(b, heap))
        with b.if_then(failed, likely=False):
            b.store(I64(NO_MEMORY), b.bitcast(_field(None, b, c, call, "failure"), I64.as_pointer()))
        block = b.select(cgutils.is_null(b, heap), stack, heap)
        start = b.gep(block, [b.sub(I64(2 * LINE), b.urem(b.ptrtoint(block, I64), I64(LINE)))])
        b.store(heap, _word_before(b, start))
        return b.select(failed, ADDRESS(None), start)

    return PointerType("uint8"), emit


@primitive
def release(memory: Any) -> Any:
    return types.none, lambda b, start: external(b, "free", ir.VoidType(), b.load(_word_before(b, start)))


def _word_before(b: ir.IRBuilder, start: ir.Value) -> ir.Value:
    return b.gep(b.bitcast(start, ADDRESS.as_pointer()), [I64(-1)])


def call_routine(context: Any, b: ir.IRBuilder, routine: Any, kinds: Any, values: Any) -> ir.Value:
    """Call a routine from a function that is not Numba's own."""
    routine.compile(tuple(kinds))
    compiled = routine.overloads[tuple(kinds)]
    context.add_linking_libs([compiled.library])
    function = context.declare_function(b.module, compiled.fndesc)
    return context.call_conv.call_function(b, function, compiled.signature.return_type, kinds, values)[1]


def c_function(module: ir.Module, name: str, result: ir.Type, *operands: ir.Type) -> tuple[ir.IRBuilder, Any]:
    function = ir.Function(module, ir.FunctionType(result, operands), module.get_unique_name(name))
    return ir.IRBuilder(function.append_basic_block()), function.args


@primitive
def call_address(function: Any, *operands: Any) -> Any:
    """Call the C function at an address. It takes pointers and sizes, and returns a status or nothing."""

    def emit(b: ir.IRBuilder, target: ir.Value, *values: ir.Value) -> ir.Value:
        kind = ir.FunctionType(I64, [value.type for value in values])
        return b.call(b.inttoptr(target, kind.as_pointer()), values)

    return types.int64, emit


def _address_of(typing: Any, routine: Any) -> Any:
    """A routine that takes and returns integers, as a C function."""
    function = routine.dispatcher
    kinds = (types.int64,) * function.py_func.__code__.co_argcount

    def emit(context: Any, b: ir.IRBuilder, signature: Any, values: Any) -> Any:
        inner, operands = c_function(b.module, function.__name__, I64, *[I64] * len(kinds))
        inner.function.linkage = "internal"
        inner.ret(call_routine(context, inner, function, kinds, operands))
        return b.ptrtoint(inner.function, I64)

    return types.int64(routine), emit


def _parallel(typing: Any, task: Any, count: Any, threaded: Any, shared: Any) -> Any:
    """task(index, *shared) for each index below `count`: on the node's threads if `threaded`, else on this one.

    `shared` is a tuple that starts with the call.
    """
    shared = types.unliteral(shared)
    kinds = types.int64, *shared

    def emit(context: Any, b: ir.IRBuilder, signature: Any, values: Any) -> Any:
        packed = cgutils.alloca_once_value(b, values[3])
        inner, (data, index) = c_function(b.module, task.dispatcher.__name__, ir.VoidType(), packed.type, I64)
        inner.function.linkage = "internal"
        call_routine(context, inner, task.dispatcher, kinds, [index, *cgutils.unpack_tuple(inner, inner.load(data))])
        inner.ret_void()
        call = b.extract_value(values[3], 0)
        team, share = (_field(context, b, shared[0], call, name) for name in ("team", "share"))
        operands = team, inner.function, values[1], packed
        kind = ir.FunctionType(I64, [operand.type for operand in operands])
        with b.if_else(b.and_(values[2], b.icmp_signed(">", values[1], I64(1)))) as (threads, here):
            with threads:
                b.call(b.bitcast(share, kind.as_pointer()), operands)
            with here, cgutils.for_range(b, values[1]) as loop:
                b.call(inner.function, [packed, loop.index])
        return context.get_dummy_value()

    return types.none(task, types.int64, types.boolean, shared), emit


address_of: Any = intrinsic(_address_of)
parallel: Any = intrinsic(_parallel)
