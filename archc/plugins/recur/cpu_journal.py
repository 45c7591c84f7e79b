"""The CPU kernels' side of the journal, which `runtime/state/journal.py` explains.

A kernel that uses it has the fields that `backends/onnxruntime/journal.py` adds. Each operand that it records has a
column, which is where its values begin in an entry.
"""

from archc.codegen.cpu.calls import BAD_LENGTH, BAD_SHAPE, parallel
from archc.codegen.cpu.dialect import Call, Ptr, inlined, routine
from archc.codegen.cpu.memory import copy
from archc.plugins.cache.cpu import state_row, write_ring_kernel


@inlined
def rewindable(c: Call) -> bool:
    return c.replay_size[0] > 0 and c.replay[0] != 0


@inlined
def replayed(c: Call, row: int) -> int:
    """How many entries a row applies before its new tokens."""
    return c.replay[1 + row] if c.replay_size[0] else 0


@inlined
def _entry(c: Call, row: int, index: int) -> Ptr:
    return c.journal + (state_row(c, row) * c.journal_entries + index) * c.journal_width


@inlined
def operand(c: Call, row: int, t: int, values: Ptr, column: int, size: int) -> Ptr:
    """A token's `size` values. The tokens that are replayed come before the first new one, so their t is negative."""
    if t < 0:
        return _entry(c, row, replayed(c, row) + t) + column
    return values + (row * c.tokens + t) * size


@routine
def journal_fits(c: Call) -> bool:
    """Whether the call stays within its journal. If not, it has failed."""
    if c.replay_size[0] not in (0, 1 + c.batch):
        c.failure[0] = BAD_SHAPE
        return False
    for row in range(c.batch if c.replay_size[0] else 0):
        used = max(replayed(c, row), c.lengths[row] if rewindable(c) else 0)
        if used and (state_row(c, row) + 1) * c.journal_entries * c.journal_width > c.journal_size[0]:
            c.failure[0] = BAD_SHAPE
        elif used > c.journal_entries or not 0 <= replayed(c, row) <= c.past[row]:
            c.failure[0] = BAD_LENGTH
    return not c.failure[0]


@inlined
def record(c: Call, values: Ptr, column: int, size: int) -> None:
    """Write an operand of the new tokens over the old entries, which every task must have finished reading."""
    if size:
        parallel(_record_token, c.batch * c.tokens, True, (c, values, column, size))


@routine
def _record_token(token: int, c: Call, values: Ptr, column: int, size: int) -> None:
    row, t = token // c.tokens, token % c.tokens
    if t < c.lengths[row]:
        copy(_entry(c, row, t) + column, values + token * size, size)


@routine
def write_or_record_kernel(c: Call) -> None:
    """Takes the place of a ring's write."""
    if not rewindable(c):
        write_ring_kernel(c)
    elif journal_fits(c):
        record(c, c.new, c.new_column, c.heads * c.width)


@routine
def replay_ring_kernel(c: Call) -> None:
    """Runs before a ring's first reader."""
    if c.replay_size[0] and journal_fits(c):
        for row in range(c.batch):
            kept = min(replayed(c, row), c.size)
            parallel(_replay_token, kept, True, (c, row, kept))


@routine
def _replay_token(index: int, c: Call, row: int, kept: int) -> None:
    new = _entry(c, row, replayed(c, row) - kept + index) + c.new_column
    place = (c.past[row] - kept + index) % c.size
    for head in range(c.heads):
        to = c.ring + ((state_row(c, row) * c.heads + head) * c.size + place) * c.width
        copy(to, new + head * c.width, c.width)
