"""Telling a rank that is gone from one that is slow.

Every rank asks every other for a pulse each second. The answers are posted long beforehand, so gloo's own thread sends
them, whatever Python is doing: a rank answers during a long step, and during a load that holds the interpreter's lock.
A process that is stopped, or a link that is cut, does not. A process that dies closes its connections, which is seen
at once.

A rank that leaves the job first says why to all the others, so that each names the first cause and not its neighbour.
"""

import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from threading import Event, Thread
from time import monotonic
from typing import Any, NoReturn

import numpy as np
import torch

from archc.errors import LostRankError
from archc.runtime.distributed.groups import FOREVER, Grid, Groups

INTERVAL = 1.0  # seconds between pulses
# Pulses that a rank may miss. torchrun takes 30 seconds more to kill a stopped process, and a job has a minute to end.
MOST_MISSED = 20
POSTED = 1200  # answers that wait to be asked for
PARTING = 2.0  # seconds for which a rank that leaves waits to hear the others
FAREWELL_BYTES = 2048
PULSE, FAREWELL = 0, 1  # tags


class Watch:
    def __init__(self, groups: Groups, grid: Grid) -> None:
        self.ended = Future[str]()  # with the first cause, or with "" when rank 0's program has simply ended
        self._groups, self._grid = groups, grid
        self._group = groups.gloo("watch", range(grid.size))
        self._peers = [rank for rank in range(grid.size) if rank != groups.rank]
        self._stopping, self._gone = Event(), Event()
        self._listeners = [start(self._listen, peer) for peer in self._peers]
        self._threads = [*(start(self._answer, peer) for peer in self._peers), start(self._ask)]
        self._leaver = start(self._leave)

    def start(self, target: Callable[[], None]) -> None:
        """Start a thread that waits on the job's groups. `join` waits for it too."""
        self._threads.append(start(target))

    def end(self, cause: str = "") -> None:
        """Take this rank out of the job, and so end the job. Only the first cause counts."""
        with suppress(InvalidStateError):
            self.ended.set_result(cause)
        self._stopping.set()

    def join(self) -> None:
        """Wait until the job has ended, and this rank has closed its connections."""
        self._leaver.join()

    def require_running(self) -> None:
        if self.ended.done():
            raise LostRankError(self.ended.result() or "the torchrun job has ended")

    def blame(self, peer: int | None) -> NoReturn:
        """For a message to or from `peer` that failed. The reason for that is usually on its way."""
        if not self._stopping.wait(PARTING):
            self.end(self._closed(peer) if peer is not None else f"a collective failed on rank {self._groups.rank}")
        raise LostRankError(self.ended.result() or "the torchrun job has ended") from None

    def _closed(self, peer: int) -> str:
        return f"lost {self._grid.name(peer)}: its process has ended or cannot be reached"

    def _listen(self, peer: int) -> None:
        words = np.zeros(FAREWELL_BYTES, np.uint8)
        try:
            self._group.recv([torch.from_numpy(words)], peer, FAREWELL).wait(FOREVER)
        except RuntimeError:
            return self.end(self._closed(peer))
        self.end(words.tobytes().rstrip(b"\0").decode(errors="ignore"))

    def _answer(self, peer: int) -> None:
        pulse, posted = torch.ones(1), deque[Any]()
        with suppress(RuntimeError):  # `_listen` reports it
            while True:
                posted.append(self._group.send([pulse], peer, PULSE))
                if len(posted) == POSTED:
                    posted.popleft().wait(FOREVER)

    def _ask(self) -> None:
        """It counts its own turns and not the clock's, so that a pause of this rank is not held against the others."""
        pulses = {peer: torch.ones(1) for peer in self._peers}
        asked, missed = dict[int, Any](), dict.fromkeys(self._peers, 0)
        while not self._stopping.wait(INTERVAL):
            for peer, pulse in pulses.items():
                missed[peer] = 0 if pulse.item() else missed[peer] + 1
                if missed[peer] >= MOST_MISSED:
                    silence = f"it has been silent for {MOST_MISSED * INTERVAL:.0f} seconds"
                    self.end(f"lost {self._grid.name(peer)}: {silence}; it has stopped, or the link to it is cut")
                elif not missed[peer]:
                    with suppress(RuntimeError):  # `_listen` reports it
                        if peer in asked:
                            asked[peer].wait(FOREVER)
                        asked[peer] = self._group.recv([pulse.zero_()], peer, PULSE)
        self._gone.wait()  # gloo must not lose a buffer that it may still write to

    def _leave(self) -> None:
        self._stopping.wait()
        if self.ended.result():  # here and now, since torchrun may kill this rank before its program learns of it
            with suppress(OSError, ValueError):
                print(f"error: {self.ended.result()}\n", end="", file=sys.stderr, flush=True)
        cause = self.ended.result().encode()[:FAREWELL_BYTES].ljust(FAREWELL_BYTES, b"\0")
        words, sent = torch.frombuffer(bytearray(cause), dtype=torch.uint8), []
        for peer in self._peers:
            with suppress(RuntimeError):
                sent.append(self._group.send([words], peer, FAREWELL))
        deadline = monotonic() + PARTING
        for listener in self._listeners:
            listener.join(max(deadline - monotonic(), 0))
        self._groups.abort()
        self._gone.set()
        for thread in (*self._listeners, *self._threads):
            thread.join()


def start(target: Callable[..., Any], *arguments: Any) -> Thread:
    thread = Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread
