"""A node runs the kernels of several operators, its *steps*. Its first input, the *descriptor*, lists them.

The descriptor is int64 words: a header, a record for each tensor, and the steps. Tensors are numbered with the node's
inputs first, then its outputs, and then the *temporaries*, which share a few buffers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from archc.ir.types import WANTED, Type
from archc.options import BITS

# The header. LENGTHS, PAST, SLOTS and AHEAD are the numbers of those inputs, or -1.
INPUTS, OUTPUTS, TENSORS, BUFFERS, STEPS, CONTEXT, LENGTHS, PAST, SLOTS, AHEAD, RECORDS = range(11)
# A tensor's record. HOME is the input that an output updates, or a temporary's buffer, or -1.
AXES, RATE, ROW_BYTES, HOME, RANK, SHAPE, RECORD = 0, 1, 2, 3, 4, 5, 9
STATIC, BATCH, BY_TOKEN, BY_WANTED, BY_ROW = range(5)  # leading axes; the last is the state's
# A step: these words, its tensors' numbers, a (source, value) for each field of its call, and extra data.
# It is left out if its REACH is at most the input AHEAD.
KERNEL, STEP_RATE, OPERANDS, FIELDS, WORDS, REACH, COMING, PANELS, PANEL_BYTES, STEP_HEADER = range(10)
UNLIMITED = 2**62  # a reach
CONSTANT, TENSOR, EXTRA = range(3)  # sources


class Matrix(NamedTuple):
    """A packed matrix among a node's inputs."""

    tensor: int = -1
    panels: int = 0
    panel_bytes: int = 0


def step_words(
    kernel: int,
    tensors: Sequence[tuple[int, Type]],
    fields: Sequence[tuple[int, int]],
    extra: Sequence[int],
    coming: Matrix,
    reach: int = UNLIMITED,
) -> list[int]:
    """`coming` is the next matrix that a later step reads whole, or this one."""
    wanted = any(type.lead == WANTED for _, type in tensors)
    rate = 0 if wanted else max(type.rate for _, type in tensors)  # tokens for each of the call's `entries`
    body = [*(number for number, _ in tensors), *(word for field in fields for word in field), *extra]
    return [kernel, rate, len(tensors), len(fields), STEP_HEADER + len(body), reach, *coming, *body]


def describe(
    inputs: Sequence[Type],
    outputs: Sequence[tuple[Type, int]],
    temporaries: Sequence[tuple[Type, int]],
    steps: Sequence[list[int]],
    *,
    context: int,
    lengths: int,
    past: int,
    slots: int,
    ahead: int = -1,
) -> np.ndarray:
    """Outputs and temporaries come with their HOME."""
    tensors = [*((type, -1) for type in inputs), *outputs, *temporaries]
    buffers = max((buffer + 1 for _, buffer in temporaries), default=0)
    words = [len(inputs), len(outputs), len(tensors), buffers, len(steps), context, lengths, past, slots, ahead]
    for type, home in tensors:
        axes = BY_ROW if type.is_state else BY_WANTED if type.lead == WANTED else len(type.lead)
        shape = type.shape if type.lead else ()
        record = [axes, type.rate, type.size * BITS.get(type.dtype, 8) // 8, home, len(shape), *shape]
        words += record + [0] * (RECORD - len(record))
    return np.array([*words, *(word for step in steps for word in step)], np.int64)
