"""Rank 0's end of each lane: it sends requests down, and reads the replies in the same order."""

import signal
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from threading import Lock, RLock, current_thread, main_thread
from typing import Any

from archc.errors import ArchcError, UnavailableError
from archc.runtime.distributed.links import Message, Network, Receiver, Sender, Values
from archc.runtime.distributed.share import Share, reason_of


class Lanes:
    """Threads may share them."""

    def __init__(self, share: Share, network: Network) -> None:
        self.share, self.watch = share, network.watch
        self.all = [Lane(self, network, index) for index in range(share.grid.lanes)]
        self.numbers = count()  # for what the ranks make and hold
        self._lock = RLock()

    @contextmanager
    def sending(self) -> Iterator[None]:
        """What is sent meanwhile comes to every rank whole, and in one order with other threads' requests."""
        self.watch.require_running()
        with self._lock, _interrupts_put_off():
            yield

    @contextmanager
    def together(self) -> Iterator[None]:
        """As `sending`, for work in which the lanes wait for one another. If it fails here, the job has to end."""
        with self.sending():
            try:
                yield
            except BaseException as error:
                if len(self.all) > 1:
                    self.watch.end(f"{self.share.name} failed: {reason_of(error)}")
                    self.watch.require_running()
                raise

    def ask_all(self, do: str, values: Values, *, reply: bool, **request: Any) -> list["Reply"]:
        """Rank 0 does its own part last, so that the other lanes work at the same time."""
        with self.sending():
            return [lane.ask(do, values, reply=reply, **request) for lane in reversed(self.all)][::-1]


class Lane:
    def __init__(self, lanes: Lanes, network: Network, index: int) -> None:
        grid = lanes.share.grid
        self.lanes, self.index = lanes, index
        self.freed = deque[int]()  # what the next request tells the ranks to let go of
        self._pending, self._reading = deque[Reply](), Lock()
        self._sender = self._receiver = None
        if first := index or grid.after(0):  # a lane may have no rank but this one
            self._sender = Sender(network, first)
            # A rank that waited for its reply to be read would be missing from the next step's collectives.
            self._receiver = Receiver(network, grid.size - grid.lanes + index, ahead=True)

    def tell(self, do: str, values: Values, **request: Any) -> None:
        """Nothing waits for it, so the stages stay busy. If it fails on another rank, the job ends."""
        with self.lanes.sending():
            self.ask(do, values, reply=False, **request)

    def call(self, do: str, **request: Any) -> Values:
        with self.lanes.sending():
            reply = self.ask(do, {}, reply=True, **request)
        return reply.result()

    def ask(self, do: str, values: Values, *, reply: bool, **request: Any) -> "Reply":
        """Call it within `Lanes.sending`."""
        freed, answer = [self.freed[index] for index in range(len(self.freed))], Reply(self)
        request |= {"do": do, "reply": reply, "freed": freed}
        if not self._sender:
            answer.message = request, self.lanes.share.apply(request, values)
        elif self.index:
            self._sender.send(request, values)
        else:
            self.lanes.share.relay(request, values, self._sender)
        for _ in freed:
            self.freed.popleft()
        if reply and self._sender:
            self._pending.append(answer)
        return answer

    def read_until(self, reply: "Reply") -> Message:
        while reply.message is None:
            assert self._receiver
            with self._reading:
                if reply.message is None:
                    self._pending[0].message = self._receiver.receive()
                    self._pending.popleft()
        return reply.message


class Reply:
    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self.message: Message | None = None

    def result(self) -> Values:
        request, values = self._lane.read_until(self)
        if error := request.get("error"):
            raise (UnavailableError if request["status"] == UnavailableError.exit_status else ArchcError)(error)
        return values


@contextmanager
def _interrupts_put_off() -> Iterator[None]:
    """Ctrl-C in the middle of a message or between two collectives would leave the ranks out of step."""
    if current_thread() is not main_thread():
        yield
        return
    pressed = []
    previous = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if pressed:
            signal.raise_signal(signal.SIGINT)
