"""Runs a launch plan in Triton's interpreter, with the grids, arguments and workspace that the launcher would use."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.language import core
from triton.runtime import JITFunction, interpreter

ELEMENTS = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.int32: torch.int32,
    tl.uint8: torch.uint8,
}
LANGUAGE = core  # Triton patches the language modules that it finds among a function's globals


@cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


@contextmanager
def _interpreting():
    """As TRITON_INTERPRET=1, which would have to be set before any import and so rule out compiling."""
    patched = interpreter._patch_lang(_interpreted.__wrapped__)
    call = patch.object(
        JITFunction, "__call__", lambda self, *args, **named: _interpreted(self.fn).rewrite()(*args, **named)
    )
    try:
        with call, np.errstate(all="ignore"):
            yield
    finally:
        patched.restore()


def interpret(plan, inputs, outputs, **sizes):
    (schedule,) = plan.schedules.values()
    offsets = schedule.offsets(sizes)
    workspace = torch.full((offsets[-1],), 0xFF, dtype=torch.uint8)  # NaN, or -1
    buffers = [*inputs, *outputs, *workspace.tensor_split(offsets[1:-1])]
    with _interpreting():
        for launch, grid, integers in schedule.calls(sizes):
            kernel = launch.kernel
            pointers = {
                name: buffers[index].view(-1).view(ELEMENTS[dtype])
                for (name, dtype), index in zip(kernel.pointers, launch.pointers, strict=True)
            }
            arguments = pointers | dict(zip(kernel.integers, integers, strict=True)) | dict(kernel.constants)
            _interpreted(kernel.function.fn)[tuple(grid)](**arguments)


def launch_at(kernel, grid, parameters):
    """One launch on what the driver would be given: addresses, and then integers."""
    names = [name for name, _ in kernel.pointers] + list(kernel.integers)
    arguments = dict(zip(names, parameters, strict=True))
    for name, element in kernel.pointers:
        type = tl.pointer_type(element)
        arguments[name] = tl.tensor(interpreter.TensorHandle(np.array([arguments[name]], np.uint64), type), type)
    with _interpreting():
        _interpreted(kernel.function.fn)[grid](**arguments, **dict(kernel.constants))
