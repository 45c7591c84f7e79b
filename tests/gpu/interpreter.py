"""Runs a launch plan in Triton's interpreter, with the grids, arguments and workspace that the launcher would use."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.language import core
from triton.runtime import JITFunction, interpreter

from tests.gpu import evaluator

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


def _convert_float(x, source, target, rounding):
    """Between 16 and 32 bits, to nearest even. The kernels make float8 from its bits, and so never come here."""
    return x.astype(_numpy_type(target))


_own_numpy_type = interpreter._get_np_dtype
_NUMPY_TYPES = {"bf16": np.dtype(ml_dtypes.bfloat16)}


def _numpy_type(type):
    """The interpreter holds bfloat16 as uint16, and then computes on those integers. This gives it the real type.

    It is asked at nearly every operation, so the answers are kept.
    """
    if (name := type.scalar.name) not in _NUMPY_TYPES:
        _NUMPY_TYPES[name] = _own_numpy_type(type.scalar)
    return _NUMPY_TYPES[name]


class _Memory:
    """The interpreter's native loads and stores, which know only NumPy's own types, and so are given the bits."""

    native = interpreter._interpreter

    def __getattr__(self, name):
        return getattr(self.native, name)

    def load(self, pointers, mask, other, dtype):
        bits = np.dtype(f"u{dtype.itemsize}")
        return self.native.load(pointers, mask, other.view(bits), bits).view(dtype)

    def store(self, pointers, values, mask):
        return self.native.store(pointers, values.view(f"u{values.itemsize}"), mask)


@contextmanager
def _interpreting():
    """As TRITON_INTERPRET=1, which would have to be set before any import and so rule out compiling."""
    patched = interpreter._patch_lang(_interpreted.__wrapped__)
    call = patch.object(
        JITFunction, "__call__", lambda self, *args, **named: _interpreted(self.fn).rewrite()(*args, **named)
    )
    types = patch.multiple(
        interpreter, _get_np_dtype=_numpy_type, _convert_float=_convert_float, _interpreter=_Memory()
    )
    # It checks each integer operation for overflow, which is slow, and discards the answer unless debugging.
    builder = interpreter.interpreter_builder
    unchecked = patch.object(builder, "options", replace(builder.options, sanitize_overflow=False))
    try:
        with call, types, unchecked, np.errstate(all="ignore"):
            yield
    finally:
        patched.restore()


def interpret(plan, inputs, outputs, **sizes):
    (schedule,) = plan.schedules.values()
    offsets = evaluator.offsets(schedule, **sizes)
    workspace = torch.full((offsets[-1],), 0xFF, dtype=torch.uint8)  # NaN, or -1
    buffers = [*inputs, *outputs, *workspace.tensor_split(offsets[1:-1])]
    with _interpreting():
        for launch, grid, integers in evaluator.calls(schedule, **sizes):
            kernel = launch.kernel
            pointers = {
                name: buffers[index].view(-1).view(ELEMENTS[dtype])
                for (name, dtype), index in zip(kernel.pointers, launch.pointers, strict=True)
            }
            arguments = pointers | dict(zip(kernel.integers, integers, strict=True)) | dict(kernel.constants)
            if name := kernel.state_rows:
                rows = next(len(x) for x, port in zip(inputs, plan.inputs, strict=True) if port.row_bytes)
                arguments[name] = arguments[name], len(inputs[-1]), rows
            _interpreted(kernel.function.fn)[tuple(grid)](**arguments)


def launch_at(kernel, grid, parameters):
    """One launch on what the driver would be given."""
    values = iter(parameters)

    def pointer(element):
        type = tl.pointer_type(element)
        return tl.tensor(interpreter.TensorHandle(np.array([next(values)], np.uint64), type), type)

    arguments = kernel.arguments(pointer, lambda: next(values))
    with _interpreting():
        _interpreted(kernel.function.fn)[grid](**arguments, **dict(kernel.constants))
