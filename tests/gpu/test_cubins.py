"""Compiling kernels on several threads, from an empty cache."""

import ast
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Lock

import triton.language as tl
from triton.backends.nvidia.compiler import CUDABackend

from archc.codegen.gpu import cubins, source
from archc.codegen.gpu.planner import Kernel


def test_one_thread_parses_at_a_time_while_several_assemble(tmp_path, monkeypatch):
    parse, parsing, overlaps = ast.parse, Lock(), []
    assemble, both_assembling = CUDABackend.make_cubin, Barrier(2, timeout=60)

    def slow_parse(*arguments, **named):
        overlaps.append(parsing.locked())
        with parsing:
            time.sleep(0.05)
            return parse(*arguments, **named)

    def assemble_together(*arguments):
        both_assembling.wait()
        return assemble(*arguments)

    lines = ([f"tl.store(x, numerics.silu(tl.load(x) + {number}))"] for number in range(4))
    kernels = [Kernel(source.function("shift", ["x"], body), (("x", tl.float32),), (), (), 1, 1) for body in lines]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cubins, "_COMPILERS", ThreadPoolExecutor(2))
    monkeypatch.setattr(ast, "parse", slow_parse)
    monkeypatch.setattr(CUDABackend, "make_cubin", assemble_together)
    images = {future.result().image for future in cubins.start_compiling(kernels, 89)}
    assert len(images) == len(kernels) < len(overlaps) and not any(overlaps)
