"""Cache and ring writes on the CPU."""

from archc.codegen.cpu.calls import parallel
from archc.codegen.cpu.dialect import Call, Ptr, inlined, routine
from archc.codegen.cpu.launch import Field, Launch, Machine, Result
from archc.codegen.cpu.memory import address, copy, fetch
from archc.ir.value import Value

AHEAD = 3  # tokens; a head's operands are too far apart for the processor to foresee
FEW_TOKENS = 8  # more are worth sharing, since they often meet pages that the system has yet to provide


def append(on: Machine, cache: Value, **operands: Value | int) -> Launch:
    return Launch(append_kernel, {**operands, **_state(cache)})


def write_ring(on: Machine, ring: Value, after: Value, **operands: Value) -> Launch:
    return Launch(write_ring_kernel, {**operands, **_state(ring)}, unnamed=[after])


def _state(state: Value) -> dict[str, Field]:
    return {"state": Result(updates=state), **dict(zip(("heads", "size", "width"), state.shape, strict=True))}


@inlined
def state_row(c: Call, row: int) -> int:
    """The row of the state that belongs to a row of the batch. Every node that has state is given `state_rows`."""
    return c.state_rows[row] if address(c.state_rows) else row


@inlined
def any_wanted(c: Call, row: int, first: int, end: int) -> bool:
    """Whether any of these tokens' results is read, in a call that was given `Machine.wanted`."""
    if not address(c.wanted):
        return True
    found = False
    for i in range(row * c.entries, (row + 1) * c.entries):
        found |= first <= c.wanted[i] < end
    return found


@inlined
def _write(c: Call, row: int, head: int, place: int, token: int) -> None:
    to = c.state + ((state_row(c, row) * c.heads + head) * c.size + place) * c.width
    new = c.new + (token * c.heads + head) * c.width
    fetch(new + AHEAD * c.heads * c.width, c.width if c.entries > AHEAD else 0)
    copy(to, new, c.width)


@routine
def append_kernel(c: Call) -> None:
    parallel(_append_head, c.batch * c.heads, c.batch * c.entries > FEW_TOKENS, (c,))


@routine
def _append_head(task: int, c: Call) -> None:
    row = task // c.heads
    first = c.past[row] // c.rate
    for i in range((c.past[row] + c.lengths[row]) // c.rate - first):
        _write(c, row, task % c.heads, first + i, row * c.entries + i)


@routine
def write_ring_kernel(c: Call) -> None:
    parallel(_write_ring_head, c.batch * c.heads, c.batch * c.tokens > FEW_TOKENS, (c,))


@routine
def _write_ring_head(task: int, c: Call) -> None:
    row = task // c.heads
    for t in range(max(0, c.lengths[row] - c.size), c.lengths[row]):
        _write(c, row, task % c.heads, (c.past[row] + t) % c.size, row * c.tokens + t)


@inlined
def token_at(c: Call, row: int, position: int, ring_size: int, width: int) -> Ptr:
    """A token of a one-headed float32 sequence, in `c.ring` or `c.new`."""
    if position < c.past[row]:
        return c.ring + (state_row(c, row) * ring_size + position % ring_size) * width
    return c.new + (row * c.tokens + position - c.past[row]) * width
