"""What stands between ONNX Runtime and the kernels: it checks a node's inputs, makes its outputs and runs its steps.

After the outputs that its descriptor lists, a node has two more: the processor's ticks that each step took, and the
memory of its temporaries.
"""

from typing import Any

from numba import types

from archc.codegen.cpu import descriptor as d
from archc.codegen.cpu import team as threads
from archc.codegen.cpu.calls import (
    BAD_LENGTH,
    BAD_SHAPE,
    BAD_SLOT,
    CONTEXT_FULL,
    HEADER,
    address_of,
    call_address,
    prefer_huge_pages,
)
from archc.codegen.cpu.dialect import I64, Ptr, external, inlined, primitive, routine
from archc.codegen.cpu.memory import LINE, address, cast, cdiv, copy_bytes, on_stack, round_up

# Indices in the OrtApi table.
API_VERSION = 17
GET_DATA, GET_RANK, GET_SHAPE, GET_INFO, RELEASE_INFO = 51, 61, 62, 65, 99
GET_INPUT, GET_OUTPUT, PARALLEL_FOR = 90, 91, 274

BATCH_SIZE, TOKEN_COUNT, WANTED_COUNT, STATE_ROWS, SIZES = range(5)  # of the leading axes in one call
TEAM, DESCRIPTOR, KERNELS, ADDRESSES, CALL_SIZES, TICKS, AHEAD, FAILURE, RUN = range(9)  # what every thread is given
HEADER_WORDS = len(HEADER)
MOST_TOKENS = 2**31 - 1
GAP = 5 * LINE  # between buffers, so that the same token of each falls in a different cache set


@primitive
def _ticks() -> Any:
    return types.int64, lambda b: external(b, "llvm.readcyclecounter", I64)


@inlined
def _data(api: Ptr, value: int, result: Ptr) -> int:
    call_address(api[GET_DATA], value, result)
    return result[0]


@routine
def _leading(api: Ptr, value: int, shape: Ptr) -> int:
    """Write a tensor's first two sizes, and return its rank."""
    info = on_stack(2)
    call_address(api[GET_INFO], value, info)
    call_address(api[GET_RANK], info[0], info + 1)
    call_address(api[GET_SHAPE], info[0], shape, min(info[1], 2))
    call_address(api[RELEASE_INFO], info[0])
    return info[1]


@inlined
def _record(descriptor: Ptr, tensor: int) -> Ptr:
    return descriptor + d.RECORDS + tensor * d.RECORD


@inlined
def _count_axes(record: Ptr) -> int:
    return 1 if record[d.AXES] == d.BY_ROW else min(record[d.AXES], 2)


@inlined
def _which_size(record: Ptr, axis: int) -> int:
    if axis == 0:
        return STATE_ROWS if record[d.AXES] == d.BY_ROW else BATCH_SIZE
    return TOKEN_COUNT if record[d.AXES] == d.BY_TOKEN else WANTED_COUNT


@inlined
def _size(record: Ptr, axis: int, sizes: Ptr) -> int:
    size = sizes[_which_size(record, axis)]
    return cdiv(size, record[d.RATE]) if axis and record[d.RATE] > 1 else size


@routine
def _measure(api: Ptr, value: int, record: Ptr, sizes: Ptr) -> bool:
    """Check an input's leading axes against those seen so far. ONNX Runtime has checked the static ones."""
    shape = on_stack(2)
    rank = _leading(api, value, shape)
    for axis in range(_count_axes(record)):
        if axis >= rank or not 0 < shape[axis] <= MOST_TOKENS:
            return False
        if not sizes[_which_size(record, axis)]:
            sizes[_which_size(record, axis)] = shape[axis] * (record[d.RATE] if axis else 1)
        if shape[axis] != _size(record, axis, sizes):
            return False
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
        length = cast(tensors[descriptor[d.LENGTHS]], "int32")[row]
        past = cast(tensors[descriptor[d.PAST]], "int32")[row]
        if not 0 <= length <= sizes[TOKEN_COUNT] or past < 0:
            return BAD_LENGTH
        if past + length > descriptor[d.CONTEXT]:
            return CONTEXT_FULL
    return 0


@routine
def _take_inputs(api: Ptr, context: int, descriptor: Ptr, tensors: Ptr, sizes: Ptr) -> int:
    """Find their addresses and the call's sizes. Inputs with an entry for several tokens come last."""
    result, shape, slot_count = on_stack(1), on_stack(2), 0
    sizes[BATCH_SIZE] = sizes[TOKEN_COUNT] = sizes[WANTED_COUNT] = sizes[STATE_ROWS] = 0
    for i in range(descriptor[d.INPUTS]):
        record = _record(descriptor, i)
        call_address(api[GET_INPUT], context, 1 + i, result)
        if i == descriptor[d.SLOTS]:
            slot_count = shape[0] if _leading(api, result[0], shape) == 1 else -1
        elif record[d.AXES] != d.STATIC and not _measure(api, result[0], record, sizes):
            return BAD_SHAPE
        tensors[i] = _data(api, result[0], result) if i != descriptor[d.SLOTS] or slot_count else 0
    failure = _check_rows(descriptor, tensors, sizes) if descriptor[d.LENGTHS] >= 0 else 0
    if not failure and descriptor[d.SLOTS] >= 0:
        return _check_slots(cast(tensors[descriptor[d.SLOTS]], "int32"), slot_count, sizes)
    return failure


@routine
def _ahead(api: Ptr, context: int, descriptor: Ptr, tensors: Ptr) -> int:
    """That input's one number, or 0 where the node lacks it or it is empty."""
    if descriptor[d.AHEAD] < 0:
        return 0
    value, shape = on_stack(1), on_stack(2)
    call_address(api[GET_INPUT], context, 1 + descriptor[d.AHEAD], value)
    if _leading(api, value[0], shape) != 1 or shape[0] != 1:
        return 0
    return cast(tensors[descriptor[d.AHEAD]], "int32")[0]


@inlined
def _make_output(api: Ptr, context: int, index: int, shape: Ptr, rank: int, result: Ptr) -> int:
    """Leaves its address in `result`, and returns a status."""
    status = call_address(api[GET_OUTPUT], context, index, shape, rank, result)
    if not status:
        call_address(api[GET_DATA], result[0], result)
    return status


@routine
def _make_outputs(api: Ptr, context: int, descriptor: Ptr, tensors: Ptr, sizes: Ptr) -> int:
    shape = on_stack(d.RECORD)
    for i in range(descriptor[d.OUTPUTS]):
        record, made = _record(descriptor, descriptor[d.INPUTS] + i), tensors + descriptor[d.INPUTS] + i
        leading = _count_axes(record)
        for axis in range(leading):
            shape[axis] = _size(record, axis, sizes)
        for axis in range(record[d.RANK]):
            shape[leading + axis] = record[d.SHAPE + axis]
        status = _make_output(api, context, i, shape, leading + record[d.RANK], made)
        if status:
            return status
        _copy_state(record, tensors, made[0], sizes[STATE_ROWS])
    return 0


@routine
def _copy_state(record: Ptr, tensors: Ptr, output: int, rows: int) -> None:
    """If the host bound two buffers for a state, the output starts as a copy of the input."""
    old = tensors[record[d.HOME]] if record[d.HOME] >= 0 else output
    if old != output:
        copy_bytes(cast(output, "uint8"), cast(old, "uint8"), rows * record[d.ROW_BYTES])


@routine
def _make_temporaries(api: Ptr, context: int, descriptor: Ptr, tensors: Ptr, sizes: Ptr) -> int:
    buffers, first = descriptor[d.BUFFERS], descriptor[d.INPUTS] + descriptor[d.OUTPUTS]
    starts, memory = on_stack(buffers + 1), on_stack(1)
    for buffer in range(buffers + 1):
        starts[buffer] = 0
    for i in range(first, descriptor[d.TENSORS]):
        record = _record(descriptor, i)
        size = sizes[BATCH_SIZE] * _size(record, 1, sizes) * record[d.ROW_BYTES]
        starts[record[d.HOME] + 1] = max(starts[record[d.HOME] + 1], round_up(size, LINE) + GAP)
    for buffer in range(buffers):
        starts[buffer + 1] += starts[buffer]
    status = _make_output(api, context, descriptor[d.OUTPUTS] + 1, starts + buffers, 1, memory)
    if status:
        return status
    prefer_huge_pages(memory[0], starts[buffers])
    for i in range(first, descriptor[d.TENSORS]):
        tensors[i] = memory[0] + starts[_record(descriptor, i)[d.HOME]]
    return 0


@routine
def _run_step(run: Ptr, step: Ptr) -> None:
    tensors, sizes = cast(run[ADDRESSES], "int64"), cast(run[CALL_SIZES], "int64")
    operands, call = on_stack(step[d.OPERANDS]), on_stack(HEADER_WORDS + step[d.FIELDS])
    coming = tensors[step[d.COMING]] if step[d.COMING] >= 0 else 0
    threads.announce(cast(run[TEAM], "int64"), coming, step[d.PANELS], step[d.PANEL_BYTES])
    for i in range(step[d.OPERANDS]):
        operands[i] = tensors[step[d.STEP_HEADER + i]]
    fields = step + d.STEP_HEADER + step[d.OPERANDS]
    for i in range(step[d.FIELDS]):
        source, value = fields[2 * i], fields[2 * i + 1]
        if source == d.EXTRA:
            value = address(fields + 2 * step[d.FIELDS] + value)
        call[HEADER_WORDS + i] = operands[value] if source == d.TENSOR else value
    call[0], call[1] = sizes[BATCH_SIZE], sizes[TOKEN_COUNT]
    call[2] = cdiv(sizes[TOKEN_COUNT], step[d.STEP_RATE]) if step[d.STEP_RATE] else sizes[WANTED_COUNT]
    call[3], call[4], call[5] = address(run + FAILURE), address(operands), run[TEAM]
    call[6] = address_of(threads.share)
    call_address(cast(run[KERNELS], "int64")[step[d.KERNEL]], call)


@routine
def _arrive(run_address: int, _: int) -> int:
    """What each of ONNX Runtime's threads does."""
    run = cast(run_address, "int64")
    team, descriptor, ticks = cast(run[TEAM], "int64"), cast(run[DESCRIPTOR], "int64"), cast(run[TICKS], "int64")
    number = threads.join(team)
    if number:
        threads.serve(team, number)
        return 0
    step, start = _record(descriptor, descriptor[d.TENSORS]), _ticks()
    for i in range(descriptor[d.STEPS]):
        if not run[FAILURE] and step[d.REACH] > run[AHEAD]:
            _run_step(run, step)
        step, end = step + step[d.WORDS], _ticks()
        ticks[i], start = end - start, end
    threads.finish(team)
    return 0


@routine
def compute(api: Ptr, context: int, kernels: int, processors: int) -> int:
    """Run a node. Returns 0, one of `calls.FAILURES`, or a status from ONNX Runtime."""
    run, sizes, size = on_stack(RUN), on_stack(SIZES), max(1, min(processors, threads.MOST_MEMBERS))
    call_address(api[GET_INPUT], context, 0, run + DESCRIPTOR)
    descriptor = cast(_data(api, run[DESCRIPTOR], run + DESCRIPTOR), "int64")
    tensors = on_stack(descriptor[d.TENSORS])
    failure = (
        _take_inputs(api, context, descriptor, tensors, sizes)
        or _make_outputs(api, context, descriptor, tensors, sizes)
        or _make_output(api, context, descriptor[d.OUTPUTS], descriptor + d.STEPS, 1, run + TICKS)
        or _make_temporaries(api, context, descriptor, tensors, sizes)
    )
    if failure:
        return failure
    run[AHEAD] = _ahead(api, context, descriptor, tensors)
    run[TEAM] = address(threads.new_team(on_stack(threads.team_words(size)), size))
    run[KERNELS], run[ADDRESSES], run[CALL_SIZES], run[FAILURE] = kernels, address(tensors), address(sizes), 0
    return call_address(api[PARALLEL_FOR], context, address_of(_arrive), size, 0, run) or run[FAILURE]
