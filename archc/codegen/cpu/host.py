"""What stands between ONNX Runtime and every kernel: it checks a node's inputs, makes its outputs and fills a call.

A node's first input is its *descriptor*, int64 words that `describe` writes and `compute` reads.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from archc.codegen.cpu.calls import BAD_LENGTH, BAD_SHAPE, BAD_SLOT, CONTEXT_FULL, HEADER
from archc.codegen.cpu.dialect import I64, Ptr, inlined, primitive, routine
from archc.codegen.cpu.memory import address, cast, cdiv, copy_bytes, on_stack
from archc.ir.types import TOKENS, Type
from archc.options import BITS

# Slots in the OrtApi table.
API_VERSION = 17
GET_DATA, GET_RANK, GET_SHAPE, GET_INFO, RELEASE_INFO = 51, 61, 62, 65, 99
GET_INPUT, GET_OUTPUT, PARALLEL_FOR = 90, 91, 274

# The descriptor: these counts, a record for each tensor, a (source, value) for each field, and then extra data.
INPUTS, OUTPUTS, FIELDS, RATE, CONTEXT, LENGTHS, PAST, SLOTS, RECORDS = range(9)
AXES, ROW_BYTES, UPDATES, RANK, SHAPE, RECORD = 0, 1, 2, 3, 4, 8
STATIC, BATCH, BY_TOKEN, BY_SLOT, BY_ROW = range(5)  # leading axes; the last is the state's
BATCH_SIZE, TOKEN_COUNT, SLOT_COUNT, STATE_ROWS = range(4)  # the sizes of those axes in one call
CONSTANT, TENSOR, EXTRA = range(3)  # sources
HEADER_WORDS = len(HEADER)
MOST_TOKENS = 2**31 - 1


def describe(
    inputs: Sequence[Type],
    outputs: Sequence[tuple[Type, int]],
    fields: Sequence[tuple[int, int]],
    extra: Sequence[int],
    *,
    context: int,
    lengths: int,
    past: int,
    slots: int,
) -> np.ndarray:
    """Each output comes with the index of the input that it updates. That and the last three are -1 for none."""
    tensors = [*((type, -1) for type in inputs), *outputs]
    rate = max(type.rate for type, _ in tensors)
    words = [len(inputs), len(outputs), len(fields), rate, context, lengths, past, slots]
    for type, updates in tensors:
        axes = BY_ROW if type.is_state else len(type.lead) + (len(type.lead) == 2 and type.lead != TOKENS)
        shape = type.shape if type.lead else ()
        record = [axes, type.size * BITS.get(type.dtype, 8) // 8, updates, len(shape), *shape]
        words += record + [0] * (RECORD - len(record))
    return np.array([*words, *(word for field in fields for word in field), *extra], np.int64)


@primitive
def _call(function: Any, *operands: Any) -> Any:
    """Call the C function at an address. It takes pointers and sizes, and returns a status or nothing."""

    def emit(b: ir.IRBuilder, target: ir.Value, *values: ir.Value) -> ir.Value:
        kind = ir.FunctionType(I64, [value.type for value in values])
        return b.call(b.inttoptr(target, kind.as_pointer()), values)

    return types.int64, emit


@inlined
def _data(api: Ptr, value: int, result: Ptr) -> int:
    _call(api[GET_DATA], value, result)
    return result[0]


@routine
def _leading(api: Ptr, value: int, shape: Ptr) -> int:
    """Write a tensor's first two sizes, and return its rank."""
    info = on_stack(2)
    _call(api[GET_INFO], value, info)
    _call(api[GET_RANK], info[0], info + 1)
    _call(api[GET_SHAPE], info[0], shape, min(info[1], 2))
    _call(api[RELEASE_INFO], info[0])
    return info[1]


@inlined
def _count_axes(axes: int) -> int:
    return 1 if axes == BY_ROW else min(axes, 2)


@inlined
def _size_of(axes: int, axis: int) -> int:
    """Which of a call's sizes a leading axis has."""
    if axis == 0:
        return STATE_ROWS if axes == BY_ROW else BATCH_SIZE
    return TOKEN_COUNT if axes == BY_TOKEN else SLOT_COUNT


@routine
def _measure(api: Ptr, value: int, record: Ptr, sizes: Ptr) -> bool:
    """Check an input's leading axes against those seen so far. ONNX Runtime has checked the static ones."""
    shape = on_stack(2)
    rank = _leading(api, value, shape)
    for axis in range(_count_axes(record[AXES])):
        known = _size_of(record[AXES], axis)
        if axis >= rank or not 0 < shape[axis] <= MOST_TOKENS or sizes[known] not in (0, shape[axis]):
            return False
        sizes[known] = shape[axis]
    return True


@routine
def _check_slots(slots: Ptr, count: int, sizes: Ptr) -> int:
    """With no slots, the batch is the state's first rows."""
    if count == 0:
        return BAD_SHAPE if sizes[STATE_ROWS] < sizes[BATCH_SIZE] else 0
    if count != sizes[BATCH_SIZE]:
        return BAD_SLOT
    highest = -1
    for row in range(count):
        if not 0 <= slots[row] < sizes[STATE_ROWS]:
            return BAD_SLOT
        for other in range(row if slots[row] <= highest else 0):
            if slots[other] == slots[row]:
                return BAD_SLOT
        highest = max(highest, slots[row])
    return 0


@routine
def _check_rows(descriptor: Ptr, tensors: Ptr, sizes: Ptr) -> int:
    for row in range(sizes[BATCH_SIZE]):
        length = cast(tensors[descriptor[LENGTHS]], "int32")[row]
        past = cast(tensors[descriptor[PAST]], "int32")[row]
        if not 0 <= length <= sizes[TOKEN_COUNT] or past < 0:
            return BAD_LENGTH
        if past + length > descriptor[CONTEXT]:
            return CONTEXT_FULL
    return 0


@routine
def compute(api: Ptr, context: int, kernel: int) -> int:
    """Run a node. Returns 0, one of `calls.FAILURES`, or a status from ONNX Runtime."""
    result = on_stack(2)
    _call(api[GET_INPUT], context, 0, result)
    descriptor = cast(_data(api, result[0], result), "int64")
    inputs, outputs = descriptor[INPUTS], descriptor[OUTPUTS]
    tensors, call, shape = on_stack(inputs + outputs), on_stack(HEADER_WORDS + descriptor[FIELDS]), on_stack(RECORD)

    sizes, slot_count = on_stack(4), 0
    sizes[BATCH_SIZE] = sizes[TOKEN_COUNT] = sizes[SLOT_COUNT] = sizes[STATE_ROWS] = 0
    for i in range(inputs):
        record = descriptor + RECORDS + i * RECORD
        _call(api[GET_INPUT], context, 1 + i, result)
        if i == descriptor[SLOTS]:
            slot_count = shape[0] if _leading(api, result[0], shape) == 1 else -1
        elif record[AXES] != STATIC and not _measure(api, result[0], record, sizes):
            return BAD_SHAPE
        tensors[i] = _data(api, result[0], result) if i != descriptor[SLOTS] or slot_count else 0
    sizes[TOKEN_COUNT] = sizes[TOKEN_COUNT] or sizes[SLOT_COUNT] * descriptor[RATE]
    sizes[SLOT_COUNT] = sizes[SLOT_COUNT] or cdiv(sizes[TOKEN_COUNT], descriptor[RATE])
    failure = _check_rows(descriptor, tensors, sizes) if descriptor[LENGTHS] >= 0 else 0
    if not failure and descriptor[SLOTS] >= 0:
        failure = _check_slots(cast(tensors[descriptor[SLOTS]], "int32"), slot_count, sizes)
    if failure:
        return failure

    for i in range(outputs):
        record = descriptor + RECORDS + (inputs + i) * RECORD
        leading = _count_axes(record[AXES])
        for axis in range(leading):
            shape[axis] = sizes[_size_of(record[AXES], axis)]
        for axis in range(record[RANK]):
            shape[leading + axis] = record[SHAPE + axis]
        status = _call(api[GET_OUTPUT], context, i, shape, leading + record[RANK], result)
        if status:
            return status
        tensors[inputs + i] = _data(api, result[0], result)
        if record[UPDATES] >= 0 and tensors[record[UPDATES]] != result[0]:  # the host bound two buffers
            size = sizes[STATE_ROWS] * record[ROW_BYTES]
            copy_bytes(cast(result[0], "uint8"), cast(tensors[record[UPDATES]], "uint8"), size)

    fields = descriptor + RECORDS + (inputs + outputs) * RECORD
    for i in range(descriptor[FIELDS]):
        source, value = fields[2 * i], fields[2 * i + 1]
        if source == EXTRA:
            value = address(fields + 2 * descriptor[FIELDS] + value)
        call[HEADER_WORDS + i] = tensors[value] if source == TENSOR else value
    result[0] = 0
    call[0], call[1], call[2] = sizes[BATCH_SIZE], sizes[TOKEN_COUNT], sizes[SLOT_COUNT]
    call[3], call[4], call[5], call[6] = address(result), address(tensors), context, api[PARALLEL_FOR]
    _call(kernel, call)
    return result[0]
