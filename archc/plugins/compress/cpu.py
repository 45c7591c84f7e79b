"""Pooling on the CPU."""

from archc.codegen.cpu.calls import parallel
from archc.codegen.cpu.dialect import Call, routine
from archc.codegen.cpu.launch import Absent, Launch, Machine, Result
from archc.codegen.cpu.memory import address, load, store
from archc.codegen.cpu.processors import LANES
from archc.codegen.cpu.vectors import INFINITY, exp, full, maximum
from archc.ir.value import Value
from archc.plugins.cache.cpu import token_at


def compress(on: Machine, ring: Value, bias: Value | None, **operands: Value | int) -> Launch:
    sizes = {"ring_size": ring.shape[1], "token_size": ring.shape[2], "wide": (bias or ring).shape[-1]}
    return Launch(compress_kernel, {**operands, "ring": ring, "bias": bias or Absent(), "out": Result(), **sizes})


@routine
def compress_kernel(c: Call) -> None:
    parallel(_pool, c.batch * c.entries, c.tokens > 1, (c,))


@routine
def _pool(task: int, c: Call) -> None:
    """A running softmax for each channel. Without gates, all count equally."""
    row, width = task // c.entries, c.wide // (1 + c.overlap)
    group = c.past[row] // c.rate + task % c.entries
    first, end = max(0, group - c.overlap) * c.rate, (group + 1) * c.rate
    if end > c.past[row] + c.lengths[row]:  # an unfinished group gives zeros
        end = first
    for i in range(0, width, LANES):
        n, peak, mass, total = width - i, full(-INFINITY), full(1.0), full(0.0)
        for position in range(first, end):
            channel = i + width if c.overlap and position >= group * c.rate else i
            token = token_at(c, row, position, c.ring_size, c.token_size) + channel
            gate = full(0.0)
            if address(c.bias):
                gate = load(token + c.wide, n) + load(c.bias + position % c.rate * c.wide + channel, n)
            higher = maximum(peak, gate)
            old, new = exp(peak - higher), exp(gate - higher)
            peak, mass, total = higher, mass * old + new, total * old + load(token, n) * new
        store(c.out + task * width + i, total / mass, n)
