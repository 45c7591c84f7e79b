"""The thread that runs the scheduler, between the event loop and the model."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from queue import SimpleQueue
from threading import Thread

from archc.errors import LostRankError
from archc.runtime.generation.job import Job, Piece
from archc.runtime.generation.scheduler import Scheduler
from archc.server.schemas import RequestError

Pieces = asyncio.Queue[Piece | None]  # None says that the client has left


def busy() -> RequestError:
    return RequestError("the server's queue is full; try again later", status=429)


class Worker:
    """Holds at most `capacity` jobs, running or waiting. Its methods are called on the event loop."""

    def __init__(self, scheduler: Scheduler, capacity: int) -> None:
        self.scheduler, self.capacity = scheduler, capacity
        self._inbox = SimpleQueue[Job | None]()
        self._listeners: dict[Job, Pieces] = {}
        self._lost = ""  # under torchrun, why the job has ended

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._thread = Thread(target=self._run, args=[loop], name="scheduler", daemon=True)
        self._thread.start()
        if ended := self.scheduler.model.runner.ended:
            ended.add_done_callback(
                lambda _: ended.result() and loop.call_soon_threadsafe(self._give_up, ended.result())
            )

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def is_alive(self) -> bool:
        return self._thread.is_alive() and not self._lost

    def held(self) -> int:
        """The number of jobs that are running or waiting."""
        return len(self._listeners)

    def holds(self, job: Job) -> bool:
        return job in self._listeners

    def submit(self, jobs: Sequence[Job]) -> Pieces:
        if self._lost:
            raise self._unavailable()
        if self.held() + len(jobs) > self.capacity:
            raise busy()
        pieces = Pieces()
        for job in jobs:
            self._listeners[job] = pieces
            self._inbox.put(job)
        return pieces

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Free the rows of those that have not ended."""
        for job in jobs:
            if pieces := self._listeners.pop(job, None):
                job.cancelled = True
                pieces.put_nowait(None)

    def _give_up(self, cause: str) -> None:
        """A rank is lost. Every client is told at once, though the scheduler may still be in the middle of a step."""
        self._lost = cause
        self._deliver([Piece(job, finish="error", error=self._unavailable()) for job in self._listeners])

    def _unavailable(self) -> RequestError:
        return RequestError(f"the server is stopping: {self._lost}", status=503)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while self._receive():
            before = self.scheduler.jobs()
            try:
                pieces = self.scheduler.step()
            except LostRankError:  # `_give_up` tells the clients
                return
            except Exception as error:
                logging.getLogger(__name__).exception("a step of the model failed")
                pieces = [
                    Piece(job, finish="error", error=error) for job in before if job not in self.scheduler.waiting
                ]
            if pieces:
                loop.call_soon_threadsafe(self._deliver, pieces)

    def _receive(self) -> bool:
        """Take in the new jobs, waiting for one if there is nothing else to do. False says to stop."""
        while not (self._inbox.empty() and self.scheduler.jobs()):
            if (job := self._inbox.get()) is None:
                return False
            self.scheduler.waiting.append(job)
        return True

    def _deliver(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if listener := self._listeners.get(piece.job):
                listener.put_nowait(piece)
                if piece.finish:
                    del self._listeners[piece.job]
