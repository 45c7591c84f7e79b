"""Sharing a machine's cores among its ranks."""

import os
from contextlib import suppress
from pathlib import Path


def own_cores() -> list[list[int]]:
    """This rank's share of the physical cores, each as the CPUs that it has.

    A rank that was bound to other CPUs than its torchrun has, as by numactl, has its share already.
    """
    allowed, cores = os.sched_getaffinity(0), dict[tuple[int, int], list[int]]()
    for cpu in sorted(allowed):
        cores.setdefault(_place(cpu), []).append(cpu)
    ordered = [cores[place] for place in sorted(cores)]
    if allowed != os.sched_getaffinity(os.getppid()):
        return ordered
    rank, ranks = int(os.getenv("LOCAL_RANK", "0")), int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    size = len(ordered) // ranks
    return ordered[rank * size : (rank + 1) * size]


def bind_to(cores: list[list[int]]) -> None:
    """Keep every thread of this process on these cores.

    Tensor-parallel ranks wake one another at each collective, and Linux would often move them both to the waker's core.
    """
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has just ended
            os.sched_setaffinity(int(thread.name), [cpu for core in cores for cpu in core])


def _place(cpu: int) -> tuple[int, int]:
    """Its socket and core."""
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        return int((topology / "physical_package_id").read_text()), int((topology / "core_id").read_text())
    except OSError:  # a sandbox may hide it
        return 0, cpu
