"""Joining a torchrun job, the life of a rank that follows rank 0, and leaving."""

import atexit
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Timer, current_thread, main_thread
from types import TracebackType
from typing import Any, NoReturn

from archc.bundle import Bundle
from archc.errors import ArchcError, LostRankError, UnavailableError
from archc.ir.signature import PREVIOUS
from archc.runtime.distributed.collectives import GroupExchange
from archc.runtime.distributed.groups import Grid, Groups
from archc.runtime.distributed.lanes import Lanes
from archc.runtime.distributed.links import Network, Receiver, Sender
from archc.runtime.distributed.runner import JobRunner
from archc.runtime.distributed.share import Share, reason_of
from archc.runtime.distributed.watch import Watch, start
from archc.runtime.runners.base import Runner

LAST_WORK = 5  # seconds that rank 0's program has left once a rank is lost, to tell its own clients
DRAINING = 25  # seconds for which another rank goes on after a signal to stop. torchrun kills it after 30.

_joined: list[Lanes] = []  # on rank 0, once it has joined


def join(bundle: Bundle, open_graph: Callable[..., Runner]) -> None:
    """Connect to the other ranks. Returns on rank 0; the others serve until it ends, and then exit."""
    if _joined:
        whole = _joined[0].share.whole
        if bundle.checksum not in [own.checksum for own in (whole, whole.head()) if own]:
            raise ArchcError("a torchrun job can run only one bundle that has stages or tensor-parallel ranks")
        return
    grid = Grid(len(bundle.stages) or 1, bundle.options.tensor_parallel)
    if (ranks := int(os.environ["WORLD_SIZE"])) != grid.size:
        needed = f", and so needs {grid.size}," * (grid.stages > 1 < grid.lanes) or ","
        raise ArchcError(f"{bundle.path} has {grid.describe()}{needed} but torchrun started {ranks} ranks")
    groups = Groups()
    groups.gather(grid)
    watch = Watch(groups, grid)
    atexit.register(_leave, watch)
    network = Network(groups, watch)
    exchange = GroupExchange(groups, grid, watch) if grid.lanes > 1 else None
    share = Share(bundle, grid, groups.rank, exchange, open_graph)
    if groups.rank:
        _follow(share, network)
    _joined.append(Lanes(share, network))
    watch.ended.add_done_callback(lambda ended: _later(LAST_WORK, _exit_lost) if ended.result() else None)
    _print_no_traceback_when_lost()


def open_runner(bundle: Bundle, open_graph: Callable[..., Runner], **options: Any) -> Runner:
    join(bundle, open_graph)
    return JobRunner(_joined[0], bundle.signature, head=PREVIOUS in bundle.signature.inputs, **options)


def withdraw(error: Exception) -> None:
    """For a rank that cannot open a bundle. If it exits before it has joined, it tells those that wait for it."""

    def tell() -> None:
        if not _joined and os.getenv("RANK", "0") != "0":  # the others see rank 0 go, since its torchrun goes too
            with suppress(UnavailableError, RuntimeError):
                Groups(patience=LAST_WORK).withdraw(reason_of(error))

    atexit.register(tell)


def _follow(share: Share, network: Network) -> NoReturn:
    """Requests have a thread of their own, since Python handles no signal in a thread that waits in gloo."""
    watch = network.watch
    if current_thread() is main_thread():
        # torchrun signals every rank, and rank 0 needs the others to finish the answers that it has begun.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: _later(DRAINING, watch.end, f"{share.name} was told to stop"))
    server = start(_serve, share, network)
    watch.join()
    if watch.ended.result():
        _exit_lost()
    server.join()
    sys.exit(0)


def _serve(share: Share, network: Network) -> None:
    grid = share.grid
    receiver = Receiver(network, grid.before(share.rank), ahead=grid.stages > 1)
    sender = Sender(network, grid.after(share.rank))
    try:
        while True:
            request, values = receiver.receive()
            try:
                share.relay(request, values, sender)
            except (ArchcError, OSError, MemoryError) as error:
                if not request["reply"] or (request["do"] == "step" and grid.lanes > 1):
                    raise  # rank 0 would not hear of it, or other ranks wait for this one in a collective
                status = getattr(error, "exit_status", UnavailableError.exit_status)
                sender.send(request | {"error": f"on {share.name}, {reason_of(error)}", "status": status}, {})
    except BaseException as error:
        network.watch.end(f"{share.name} failed: {reason_of(error)}")


def _leave(watch: Watch) -> None:
    """A thread that is still in gloo when Python shuts down would abort the process."""
    watch.end()
    watch.join()


def _exit_lost() -> NoReturn:
    """At once, since a step may be under way. `Watch` has printed the cause."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(LostRankError.exit_status)


def _later(seconds: float, function: Callable[..., Any], *arguments: Any) -> None:
    timer = Timer(seconds, function, arguments)
    timer.daemon = True
    timer.start()


def _print_no_traceback_when_lost() -> None:
    usual = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if not isinstance(error, LostRankError):
            usual(kind, error, traceback)

    sys.excepthook = hook
