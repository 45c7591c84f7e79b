"""The threads that run a node. They enter ONNX Runtime's thread pool once, and stay until its last step has ended.

The first to arrive is the *leader*, which runs the steps. When a kernel calls `parallel`, the leader gives each member
a range of the tasks. A member takes its own from the front, so that it reads memory in order, and then takes what the
others have left from the back. The leader waits only for tasks that have begun, so any number of threads may arrive.

Arm reorders plain reads and writes, so two handovers order everything else. What the leader wrote reaches a member
through RANGE, which the leader releases and the member acquires as it takes a task. What a task wrote reaches the
leader through DONE in the same way, and reaches later tasks through the leader.
"""

from typing import Any

from llvmlite import ir
from numba import types

from archc.codegen.cpu.calls import call_address
from archc.codegen.cpu.dialect import I32, I64, Ptr, external, inlined, primitive, routine
from archc.codegen.cpu.memory import LINE, address, cast, prefetch_far, round_up
from archc.codegen.cpu.processors import TARGET

MOST_MEMBERS = 256
APART = 2 * LINE // 8  # words between things that different threads write; processors fetch lines in pairs
# A team's words. The leader alone reads AWAITED, the number of tasks that it has left to others so far.
JOINED, DONE, AWAITED, FINISHED, MEMBERS = (APART * i for i in range(5))
COMING, PANELS, PANEL_BYTES = FINISHED + 1, FINISHED + 2, FINISHED + 3  # the matrix that is multiplied next
# A member's words. RANGE has the first task in its low half and the end in its high half.
RANGE, TASK, SHARED = range(3)
HALF = 32
EARLY_BYTES = 2**19  # of the coming matrix, which an idle member fetches into its second-level cache
FETCHED_AT_ONCE = 1024  # bytes, between two looks for work
PATIENCE = 1024  # looks, before a waiting thread offers its core to another


def _word(b: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return b.bitcast(pointer, I64.as_pointer())


@primitive
def _read(word: Any) -> Any:
    return types.int64, lambda b, pointer: b.load_atomic(_word(b, pointer), "acquire", 8)


@primitive
def _write(word: Any, value: Any) -> Any:
    return types.none, lambda b, pointer, x: b.store_atomic(x, _word(b, pointer), "release", 8)


@primitive
def _add(word: Any, value: Any) -> Any:
    """Returns what the word held."""
    return types.int64, lambda b, pointer, x: b.atomic_rmw("add", _word(b, pointer), x, "acq_rel")


@primitive
def _exchange(word: Any, old: Any, new: Any) -> Any:
    """Write `new` if the word still holds `old`, and return whether it did."""

    def emit(b: ir.IRBuilder, pointer: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
        return b.extract_value(b.cmpxchg(_word(b, pointer), x, y, "acq_rel", "acquire"), 1)

    return types.boolean, emit


@primitive
def _pause() -> Any:
    """A short delay. Arm's `yield` takes no time on most cores, whereas `isb` waits for the pipeline to empty."""
    if TARGET.arm:
        return types.none, lambda b: external(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))  # 15 is its only option
    return types.none, lambda b: external(b, "llvm.x86.sse2.pause", ir.VoidType())


@primitive
def _yield_core() -> Any:
    return types.none, lambda b: external(b, "sched_yield", I32)


@inlined
def _wait(looks: int) -> int:
    if looks % PATIENCE == PATIENCE - 1:
        _yield_core()
    else:
        _pause()
    return looks + 1


@inlined
def team_words(size: int) -> int:
    """For `new_team`, with room to align."""
    return MEMBERS + APART * (size + 1)


@routine
def new_team(memory: Ptr, size: int) -> Ptr:
    team = cast(round_up(address(memory), 8 * APART), "int64")
    for i in range(0, MEMBERS + APART * size, APART):
        team[i] = 0
    team[COMING] = team[PANELS] = team[PANEL_BYTES] = 0
    return team


@inlined
def join(team: Ptr) -> int:
    """This thread's number. The leader's is 0."""
    return _add(team + JOINED, 1)


@inlined
def announce(team: Ptr, weights: int, panels: int, panel_bytes: int) -> None:
    """Name the matrix that is multiplied next. Members only prefetch by this, so a torn read does no harm."""
    if team[COMING] != weights:
        _write(team + PANELS, panels)
        _write(team + PANEL_BYTES, panel_bytes)
        _write(team + COMING, weights)


@inlined
def finish(team: Ptr) -> None:
    _write(team + FINISHED, 1)


@inlined
def _has_tasks(tasks: int) -> bool:
    return tasks & (2**HALF - 1) < tasks >> HALF


@routine
def _work(team: Ptr, me: int) -> int:
    """Run tasks until none is left to begin, and return how many."""
    members, count = _read(team + JOINED), 0
    for offset in range(members):
        member = team + MEMBERS + APART * ((me + offset) % members)
        tasks = _read(member + RANGE)
        while _has_tasks(tasks):
            if _exchange(member + RANGE, tasks, tasks - 2**HALF if offset else tasks + 1):
                # Read only now: the leader cannot move on to other tasks until this one is done.
                call_address(member[TASK], member[SHARED], (tasks >> HALF) - 1 if offset else tasks & (2**HALF - 1))
                count += 1
            tasks = _read(member + RANGE)
    return count


@routine
def share(team_address: int, task: int, count: int, shared: int) -> int:
    """The leader's side of `parallel`: task(shared, index) for each index below `count`."""
    team = cast(team_address, "int64")
    members = _read(team + JOINED)
    for number in range(members - 1, -1, -1):
        member = team + MEMBERS + APART * number
        member[TASK], member[SHARED] = task, shared
        _write(member + RANGE, count * number // members + (count * (number + 1) // members << HALF))
    team[AWAITED] += count - _work(team, 0)
    looks = 0
    while _read(team + DONE) != team[AWAITED]:
        looks = _wait(looks)
    return 0


@routine
def serve(team: Ptr, me: int) -> None:
    """The life of a member that is not the leader. While the leader works alone, it keeps memory busy."""
    own, looks = team + MEMBERS + APART * me + RANGE, 0
    known = fetched = end = 0
    while not _read(team + FINISHED):
        # A member that joined late has no range of its own, so now and then it looks at the others'.
        if _has_tasks(_read(own)) or looks % PATIENCE == 0:
            count = _work(team, me)
            if count:
                _add(team + DONE, count)
            looks = 1
        elif _read(team + COMING) != known:
            known, panels, members = _read(team + COMING), _read(team + PANELS), _read(team + JOINED)
            fetched = known + panels * me // members * _read(team + PANEL_BYTES)
            end = min(fetched + EARLY_BYTES, known + panels * (me + 1) // members * _read(team + PANEL_BYTES))
        elif fetched < end:
            for offset in range(0, FETCHED_AT_ONCE, LINE):
                prefetch_far(fetched + offset)
            fetched += FETCHED_AT_ONCE
        else:
            looks = _wait(looks)
