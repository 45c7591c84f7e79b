"""What the server is doing and has done: the places that requests hold, the metrics, and the log of requests."""

import logging
import time
from dataclasses import dataclass, field
from functools import partial
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from archc.server.service import Exchange
from archc.server.worker import Worker

LOG = logging.getLogger("archc.requests")
CLIENT_LEFT = 499  # nginx's status for a client that did not wait for the end of its response
STAGES = ("receiving", "preparing", "generating", "sending")
BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)  # seconds


@dataclass(eq=False)
class Record:
    """One request. Nothing that its client wrote is logged, so even its path is only the route that it matched."""

    method: str
    route: str
    client: str
    status: int | None = None
    has_body: bool = False
    exchange: Exchange | None = None  # once the worker has its jobs
    first_token: float | None = None  # seconds
    _start: float = field(default_factory=time.monotonic)

    def age(self) -> float:
        return time.monotonic() - self._start


class Activity:
    """Its methods are called on the event loop."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.admitted = set[Record]()  # the requests that hold a place
        self.metrics = CollectorRegistry()
        ProcessCollector(registry=self.metrics)
        counter = partial(Counter, namespace="archc", registry=self.metrics)
        gauge = partial(Gauge, namespace="archc", registry=self.metrics)
        histogram = partial(Histogram, namespace="archc", registry=self.metrics, buckets=BUCKETS)
        self._requests = counter("requests", "Requests that have ended.", ["route", "status"])
        self._seconds = histogram("request_duration_seconds", "From a request's header to its end.", ["route"])
        self._first_token = histogram("time_to_first_token_seconds", "From a request's header to its first token.")
        self._tokens = {
            "prompt": counter("prompt_tokens", "Tokens of prompts."),
            "cached": counter("cached_tokens", "Tokens of prompts that were reused."),
            "completion": counter("completion_tokens", "Tokens of answers."),
            "speculated": counter("speculated_tokens", "Tokens of answers that were guessed."),
        }
        gauge("capacity", "The most requests, and the most answers, that are held at once.").set(worker.capacity)
        gauge("answers_running", "Answers that have a row.").set_function(self.running)
        gauge("answers_waiting", "Answers that wait for a row.").set_function(self._waiting_for_rows)
        in_progress = gauge("requests_in_progress", "Requests that hold a place.", ["stage"])
        for stage in STAGES:
            in_progress.labels(stage).set_function(partial(self._in_stage, stage))

    def is_full(self) -> bool:
        return max(len(self.admitted), self._worker.held()) >= self._worker.capacity

    def running(self) -> int:
        return len(self._worker.scheduler.running)

    def waiting(self) -> int:
        """All else that holds a place: answers that wait for a row, and requests that are at any other stage."""
        return self._waiting_for_rows() + len(self.admitted) - self._in_stage("generating")

    def report(self, record: Record) -> None:
        """Count and log a request that has ended."""
        seconds = record.age()
        self._requests.labels(record.route, record.status).inc()
        self._seconds.labels(record.route).observe(seconds)
        fields: dict[str, object] = {"client": record.client, "seconds": f"{seconds:.3f}"}
        if record.first_token is not None:
            self._first_token.observe(record.first_token)
            fields["first_token"] = f"{record.first_token:.3f}"
        if record.exchange:
            fields["id"], usage = record.exchange.head["id"], record.exchange.usage()
            counts = {
                "prompt": usage["prompt_tokens"],
                "cached": usage["prompt_tokens_details"]["cached_tokens"],
                "completion": usage["completion_tokens"],
                "speculated": usage["completion_tokens_details"]["accepted_prediction_tokens"],
            }
            for kind, count in counts.items():
                self._tokens[kind].inc(count)
                fields[f"{kind}_tokens"] = count
        details = " ".join(f"{name}={value}" for name, value in fields.items())
        LOG.info("%s %s %s %s", record.method, record.route, record.status, details)

    def _waiting_for_rows(self) -> int:
        return max(self._worker.held() - self.running(), 0)

    def _in_stage(self, stage: str) -> int:
        return sum(self._stage_of(record) == stage for record in self.admitted)

    def _stage_of(self, record: Record) -> str:
        if record.exchange:
            return "generating" if any(map(self._worker.holds, record.exchange.jobs)) else "sending"
        return "preparing" if record.has_body else "receiving"


@dataclass
class Recorder:
    """ASGI middleware that puts a `Record` in each request's scope, and reports it at the end."""

    app: ASGIApp
    activity: Activity

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        routes = (route.path_format for route in scope["app"].routes if route.path_regex.match(scope["path"]))
        record = scope["record"] = Record(method, next(routes, "other"), (scope.get("client") or "-")[0])
        complete = False

        async def receiving() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect" and not complete:
                record.status = CLIENT_LEFT
            return message

        async def sending(message: Message) -> None:
            nonlocal complete
            record.status = record.status or message.get("status")
            await send(message)
            complete = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            await self.app(scope, receiving, sending)
        except BaseException:
            record.status = 500
            raise
        finally:
            self.activity.report(record)
