"""Which rank does what, and the process groups of torch.distributed that connect them."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from archc.errors import ArchcError, UnavailableError

Group = Any  # a ProcessGroupGloo or a ProcessGroupNCCL

FOREVER = timedelta(days=36500)  # a slow or idle rank is no fault, and `Watch` finds one that is gone
CONNECTING = timedelta(seconds=30)  # for ranks that are all known to be there
ARRIVAL_NOTE, ARRIVAL_LIMIT = 30, 1800  # seconds for which a rank waits for the others' programs to load the bundle
ARRIVAL_SECONDS, REMOTE_ARRIVAL = "ARCHC_ARRIVAL_SECONDS", 50  # the limit for another machine's ranks, and its default
UNUSED_TAG = 99


@dataclass(frozen=True)
class Grid:
    """Rank `stage * lanes + lane` of the job runs that tensor-parallel rank of that stage."""

    stages: int
    lanes: int

    @property
    def size(self) -> int:
        return self.stages * self.lanes

    def before(self, rank: int) -> int:
        """Where a rank's requests come from."""
        return max(rank - self.lanes, 0)

    def after(self, rank: int) -> int:
        """Where they go on to. The end of a lane answers rank 0."""
        return rank + self.lanes if rank + self.lanes < self.size else 0

    def name(self, rank: int) -> str:
        return f"stage {rank // self.lanes} (rank {rank})" if self.stages > 1 else f"rank {rank}"

    def describe(self) -> str:
        if self.lanes == 1:
            return f"{self.stages} stages"
        return f"{self.stages} stages of " * (self.stages > 1) + f"{self.lanes} tensor-parallel ranks"


class Groups:
    """Makes this rank's groups. They are archc's own, so a program may also use torch.distributed's default group."""

    def __init__(self, patience: float = ARRIVAL_LIMIT) -> None:
        try:
            store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))
        except RuntimeError as error:
            raise UnavailableError(f"cannot reach torchrun at {os.getenv('MASTER_ADDR')}: {_reason(error)}") from None
        # The store outlives the ranks when torchrun starts them again.
        self._store: Any = dist.PrefixStore(f"archc/{os.getenv('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        self._on_host: list[Group] = []
        self._on_gpu: list[Group] = []

    def withdraw(self, reason: str) -> None:
        """Tell the ranks that wait in `gather` that this one will not come."""
        self._store.set("withdrawn", f"rank {self.rank} failed: {reason}")

    def gather(self, grid: Grid) -> None:
        """Wait until every rank's program has come as far as this one's. No rank has begun to read weights yet.

        Until a rank arrives, nothing tells a dead one from a slow one. On the first machine that does not matter: a
        death there ends its torchrun, which every rank sees. For the other machines' ranks, rank 0 sets a short limit.
        """
        remote = () if self.rank else range(int(os.getenv("LOCAL_WORLD_SIZE", "1")), self.size)
        patience = _arrival_seconds()
        limits = [patience if rank in remote else max(patience, ARRIVAL_LIMIT) for rank in range(self.size)]
        late = f"it has not reached `archc.load`, so it has ended or is slow; to wait longer, set {ARRIVAL_SECONDS}"
        try:
            self._call_roll(grid, "arrived", limits, late)
            gone = "it has ended or been cut off while it waited for the others"
            self._call_roll(grid, "stayed", [CONNECTING.total_seconds()] * self.size, gone)
        except RuntimeError:
            raise UnavailableError(f"lost {grid.name(0)}: its torchrun has ended or cannot be reached") from None

    def _call_roll(self, grid: Grid, key: str, limits: Sequence[float], cause: str) -> None:
        """Set this rank's key, and wait for every other rank's, each for its limit in seconds."""
        start, noted, missing = time.monotonic(), False, list(range(self.size))
        self._store.set(f"{key}/{self.rank}", "")
        while missing := [rank for rank in missing if not self._store.check([f"{key}/{rank}"])]:
            waited = time.monotonic() - start
            if lost := [rank for rank in missing if waited > limits[rank]]:
                names = ", ".join(map(grid.name, lost))
                self._store.set("withdrawn", f"gave up on {names} after {limits[lost[0]]:g} seconds: {cause}")
            if self._store.check(["withdrawn"]):
                raise UnavailableError(self._store.get("withdrawn").decode())
            if waited > ARRIVAL_NOTE and not noted:
                print(f"note: waiting for {', '.join(map(grid.name, missing))} to start", file=sys.stderr)
                noted = True
            time.sleep(0.05)

    def gloo(self, name: str, members: Sequence[int]) -> Group:
        """Every member must ask for it. Within the group, a rank is known by its index in `members`."""
        try:
            with _threads_that_never_preempt():
                store = dist.PrefixStore(name, self._store)
                group = dist.ProcessGroupGloo(store, members.index(self.rank), len(members), CONNECTING)
        except RuntimeError as error:
            raise UnavailableError(
                f"rank {self.rank} cannot connect to the others: {_reason(error)}; "
                "GLOO_SOCKET_IFNAME must name the interface between the machines"
            ) from None
        self._on_host.append(group)
        return group

    def nccl(self, name: str, members: Sequence[int]) -> Group:
        """As `gloo`, between this rank's GPU and the other members'."""
        if not has_own_gpu():
            raise UnavailableError("tensor-parallel ranks on GPUs need a GPU each, and a build of torch with NCCL")
        if not self._on_gpu and not self.rank:
            print(
                "note: archc's use of NCCL has not been tested on GPUs; trust it once `verify` passes", file=sys.stderr
            )
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = FOREVER
        store = dist.PrefixStore(name, self._store.clone())  # another thread may be waiting on this one
        group: Group = dist.ProcessGroupNCCL(store, members.index(self.rank), len(members), options)
        self._on_gpu.append(group)
        group.eager_connect_single_device(own_gpu())
        return group

    def abort(self) -> None:
        """Make every wait on the groups fail, in whatever thread it is."""
        for group in list(self._on_gpu):
            group.abort()
        # gloo has no call for this, but it closes all of a group's connections when one wait times out.
        for group in self._on_host:
            for peer in set(range(group.size())) - {group.rank()}:
                with suppress(RuntimeError):
                    group.recv([torch.empty(1)], peer, UNUSED_TAG).wait(timedelta(milliseconds=1))


def has_own_gpu() -> bool:
    """Whether NCCL can connect this rank. It refuses two ranks on one GPU."""
    return dist.is_nccl_available() and int(os.getenv("LOCAL_WORLD_SIZE", "1")) <= torch.cuda.device_count()


def own_gpu() -> torch.device:
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def _arrival_seconds() -> int:
    given = os.getenv(ARRIVAL_SECONDS, "").strip() or str(REMOTE_ARRIVAL)
    if not given.isdecimal() or not int(given):
        raise ArchcError(f"{ARRIVAL_SECONDS} must be a whole number of seconds above 0, not `{given}`")
    return int(given)


def _reason(error: Exception) -> str:
    """The first line of torch's message, without the place in its source."""
    return str(error).partition("\n")[0].rpartition("] ")[2]


@contextmanager
def _threads_that_never_preempt() -> Iterator[None]:
    """Threads that are started meanwhile inherit the policy SCHED_BATCH.

    gloo's network thread spins while another holds a connection's lock. If it preempts that other thread, which it does
    whenever the ranks use every core, it spins for a whole time slice, and a collective takes milliseconds.
    """
    changed = False
    if os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # a sandbox that forbids it costs only speed
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
