"""Compiling Triton kernels on every core. It needs no GPU, and Triton keeps the results on disk."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import is_dataclass, replace
from functools import cache
from os import cpu_count
from threading import Lock
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from archc.codegen.gpu.launch_plan import Cubin
from archc.codegen.gpu.planner import Kernel

# Triton parses a function's source both to hash it and to lower it, and Python 3.11's `ast.parse` fails if two threads
# are in it at once. So whatever defines, hashes or lowers a Triton function holds this lock. That work is Python, which
# runs on one core anyway. LLVM and ptxas, which take most of the time, run outside the lock.
FRONT_END = Lock()

_COMPILERS = ThreadPoolExecutor(cpu_count())


class _Source(ASTSource):
    def hash(self) -> str:
        with FRONT_END:
            return super().hash()

    def make_ir(self, *arguments: Any, **named: Any) -> Any:
        with FRONT_END:
            return super().make_ir(*arguments, **named)


def start_compiling(kernels: Iterable[Kernel], sm: int) -> list[Future[Cubin]]:
    """Each kernel is compiled once in a process, however often it is asked for."""
    with FRONT_END:
        return [_submitted(kernel, sm) for kernel in kernels]


@cache
def _submitted(kernel: Kernel, sm: int) -> Future[Cubin]:
    return _COMPILERS.submit(_compile, kernel, sm)


def _compile(kernel: Kernel, sm: int) -> Cubin:
    names = kernel.function.arg_names
    signature = dict.fromkeys(names, "constexpr") | kernel.arguments(_pointer_to, lambda: "i32")
    # Triton finds a parameter by its argument's position, and in a tuple by its own too. There the pointer is first.
    paths = [
        (names.index(name), 0) if name == kernel.state_rows else (names.index(name),) for name, _ in kernel.pointers
    ]
    aligned = {path: [["tt.divisibility", 16]] for path in paths}
    compiled = triton.compile(
        _Source(kernel.function, signature, {name: _constant(value) for name, value in kernel.constants}, aligned),
        target=GPUTarget("cuda", sm, 32),
        options={"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": True},
    )
    about = compiled.metadata
    assert not about.global_scratch_size and not about.profile_scratch_size
    return Cubin(about.name, compiled.asm["cubin"], 32 * about.num_warps, about.shared, about.tmem_size or 0)


def _pointer_to(dtype: triton.language.dtype) -> str:
    return f"*{'u8' if dtype.is_uint8() else 'i32' if dtype.is_int32() else dtype}"


def _constant(value: Any) -> Any:
    """Kernels take their static sizes in dataclasses, whose fields Triton needs marked as constant too."""
    if is_dataclass(type(value)):
        return replace(value, **{name: triton.language.constexpr(field) for name, field in vars(value).items()})
    return value
