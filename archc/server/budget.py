"""The processor time that preparing a request may take: parsing it, rendering its prompt and compiling its grammar.

Nearly every request needs milliseconds. One that needs more is stopped and begun again in a second lane, so however
many costly requests there are, they wait for each other and the rest do not wait for them.
"""

import asyncio
import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect

from archc.runtime.text.chat import WHILE_RENDERING
from archc.server.schemas import RequestError

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Lane:
    threads: int
    prompt_seconds: float
    grammar_seconds: float


QUICK = Lane(threads=8, prompt_seconds=0.2, grammar_seconds=0.2)
SLOW = Lane(threads=2, prompt_seconds=20, grammar_seconds=5)
LARGE_BODY = 2**18  # bytes; a larger one starts in the slow lane, since parsing it cannot be stopped


class Stopped(BaseException):
    """Ends a preparation. Like KeyboardInterrupt, it must pass code that catches a template's errors and goes on."""

    def __init__(self, refusal: Exception) -> None:
        self.refusal = refusal


class Budget(Generic[T]):
    """One attempt to prepare a request, in one lane."""

    def __init__(self, lane: Lane, work: Callable[[], T] | None) -> None:
        self.lane, self._work = lane, work

    def run(self) -> T | Stopped:
        """Call it in a context of its own."""
        self._deadline = time.thread_time() + self.lane.prompt_seconds
        _CURRENT.set(self)
        WHILE_RENDERING.set(self.check)
        try:
            return work() if (work := self._work) else Stopped(ClientDisconnect())
        except Stopped as stopped:
            return stopped.with_traceback(None)

    def abandon(self) -> None:
        """Any thread may call this. It also lets go of the request's body."""
        self._work = None

    def check(self) -> None:
        if self._work is None:
            raise Stopped(ClientDisconnect())
        if time.thread_time() > self._deadline:
            seconds = self.lane.prompt_seconds
            raise Stopped(RequestError(f"the prompt takes over {seconds} seconds to prepare; send fewer messages"))


_CURRENT = ContextVar[Budget[Any] | None]("budget", default=None)


def check_budget() -> None:
    """Stop this thread's preparation if its client has left or its time is spent."""
    if budget := _CURRENT.get():
        budget.check()


def grammar_seconds() -> float:
    return (budget.lane if (budget := _CURRENT.get()) else SLOW).grammar_seconds


def overspent(refusal: RequestError) -> BaseException:
    """What to raise when time has run out. The client gets `refusal` if there is no slower lane to try."""
    return Stopped(refusal) if _CURRENT.get() else refusal


def _return_memory() -> None:
    """glibc keeps what a thread has freed, so every thread would stay as large as its costliest request."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


class Preparer:
    def __init__(self) -> None:
        self._lanes = [(lane, ThreadPoolExecutor(lane.threads, "prepare")) for lane in (QUICK, SLOW)]

    async def prepare(self, work: Callable[[], T], body_bytes: int, departure: asyncio.Future[None]) -> T:
        """The result of `work`, which may be called twice. `departure` is done once the client has left."""
        for lane, threads in self._lanes[1:] if body_bytes > LARGE_BODY else self._lanes:
            budget = Budget(lane, work)
            attempt = asyncio.wrap_future(threads.submit(Context().run, budget.run))
            try:
                await asyncio.wait(list[asyncio.Future[Any]]([attempt, departure]), return_when=asyncio.FIRST_COMPLETED)
            finally:
                budget.abandon()
                attempt.cancel()
                if lane is SLOW:
                    threads.submit(_return_memory)
            if departure.done():
                raise ClientDisconnect
            if not isinstance(result := attempt.result(), Stopped):
                return result
            refusal = result.refusal
        raise refusal

    def close(self) -> None:
        for _, threads in self._lanes:
            threads.shutdown()
