"""Kernels to object files. Run as a process of its own, with its target in the environment.

Numba's settings are global, and LLVM ends the process on an instruction that the target lacks.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.extending import intrinsic

from archc.codegen.cpu.calls import CallType, c_function, call_routine
from archc.codegen.cpu.dialect import PointerType, routine
from archc.codegen.cpu.objects import emit_object
from archc.codegen.cpu.processors import TARGET


def compile_routine(function: Any, kinds: tuple[types.Type, ...], symbol: str) -> bytes:
    """An object file that exports a routine as a C function, and needs only the C library."""

    def export(typing: Any) -> Any:
        def emit(context: Any, b: ir.IRBuilder, signature: Any, values: Any) -> Any:
            function.compile(kinds)
            result = context.get_value_type(function.overloads[kinds].signature.return_type)
            inner, operands = c_function(b.module, symbol, result, *map(context.get_value_type, kinds))
            inner.ret(call_routine(context, inner, function, kinds, operands))
            return context.get_dummy_value()

        return types.none(), emit

    exported: Any = intrinsic(export)
    holder = routine(lambda: exported())
    holder.compile(())
    module = binding.parse_assembly(holder.inspect_llvm(()))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    return emit_object(module, TARGET)


def _stop_at_llvm_code() -> None:
    """Numba would also make machine code for this process, which never runs it and may lack the instructions."""
    for owner, step in (JITCodeLibrary, "_finalize_specific"), (JITCPUCodegen, "set_env"):
        setattr(owner, step, lambda *_: None)


def main() -> None:
    _stop_at_llvm_code()
    for job in json.load(sys.stdin):
        function = getattr(import_module(job["module"]), job["name"])
        if job["fields"]:
            kinds: tuple[types.Type, ...] = (CallType(tuple(map(tuple, job["fields"]))),)
        else:
            kinds = PointerType("int64"), types.int64, types.int64, types.int64  # host.compute
        partial, path = Path(job["partial"]), Path(job["path"])
        partial.write_bytes(compile_routine(function, kinds, path.stem))
        partial.replace(path)


if __name__ == "__main__":
    main()
