"""The routes, and the way of a request from its body to its last token."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from archc.errors import ArchcError
from archc.runtime.generation.prompts import TooLongError
from archc.runtime.generation.scheduler import Scheduler
from archc.runtime.generation.text_model import TextModel
from archc.server.activity import CLIENT_LEFT, Activity, Record, Recorder
from archc.server.budget import Preparer
from archc.server.chat import chat
from archc.server.completions import complete
from archc.server.guard import Guard, read_body, response_for
from archc.server.responses import respond
from archc.server.schemas import RequestError
from archc.server.service import Exchange, Json, Service
from archc.server.worker import Pieces, Worker
from archc.server.writer import Writer


@dataclass(frozen=True, kw_only=True)
class Limits:
    requests: int  # running and waiting
    body_bytes: int
    api_key: str | None = None
    local: bool = True  # whether the server listens on loopback


def create_app(model: TextModel, scheduler: Scheduler, limits: Limits) -> FastAPI:
    service, worker, preparer = Service(model, limits.requests), Worker(scheduler, limits.requests), Preparer()
    activity, departures = Activity(worker), set[asyncio.Task[None]]()
    card = {"id": model.bundle.name, "object": "model", "created": int(time.time()), "owned_by": "archc"}
    card["max_model_len"] = model.max_context

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker.start()
        yield
        await asyncio.to_thread(worker.stop)
        await asyncio.to_thread(preparer.close)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.activity = activity
    app.add_middleware(
        Guard, local=limits.local, api_key=limits.api_key, capacity=limits.requests, admitted=activity.admitted
    )
    app.add_middleware(Recorder, activity=activity)  # outside the guard, so that its refusals are logged too
    for kind in (ArchcError, HTTPException, ClientDisconnect, Exception):  # only the last gets a traceback in the log
        app.add_exception_handler(kind, _refuse)

    async def answer(request: Request, prepare: Callable[[bytes], Writer], prompt_param: str) -> Response:
        record: Record = request.scope["record"]
        body, record.has_body = await read_body(request, limits.body_bytes), True
        departures.add(departure := asyncio.create_task(_departure(request)))  # the loop would not keep it alive
        departure.add_done_callback(departures.discard)
        try:
            writer = await preparer.prepare(partial(prepare, body), len(body), departure)
        except TooLongError as error:
            raise _context_exceeded(error, prompt_param) from None
        exchange = writer.exchange
        deltas, record.exchange = _deltas(exchange, worker.submit(exchange.jobs), record), exchange
        departure.add_done_callback(lambda _: worker.cancel(exchange.jobs))
        if exchange.request.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(_stream(writer, deltas, record), headers=headers, media_type="text/event-stream")
        return JSONResponse(writer.whole([delta async for delta in deltas]))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, lambda body: Writer(chat(service, body)), "messages")

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, lambda body: Writer(complete(service, body)), "prompt")

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return await answer(request, partial(respond, service), "input")

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{id:path}")
    async def one_model(id: str) -> Json:
        if id != card["id"]:
            raise RequestError(f"this server's only model is `{card['id']}`", "model", 404, "model_not_found")
        return card

    @app.get("/health")
    async def health() -> Response:
        status, code = ("ok", 200) if worker.is_alive() else ("failed", 503)
        return JSONResponse({"status": status, "running": activity.running(), "waiting": activity.waiting()}, code)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(activity.metrics), media_type=content_type)

    return app


async def _departure(request: Request) -> None:
    """ASGI reports a disconnect when the client leaves, and also once the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _context_exceeded(error: TooLongError, param: str) -> RequestError:
    """In OpenAI's words. LiteLLM searches the message for its first sentence, and LangChain for the code."""
    code = "context_length_exceeded"
    message = (
        f"This model's maximum context length is {error.limit} tokens. However, your {param} resulted in "
        f"{error.tokens.replace(',', '')} tokens. Please reduce the length of the {param}. "
        f"({code}: the limit is the bundle's --max-context)"
    )
    return RequestError(message, param, code=code)


async def _deltas(exchange: Exchange, pieces: Pieces, record: Record) -> AsyncIterator[Json]:
    unfinished = len(exchange.jobs)
    while unfinished:
        if (piece := await pieces.get()) is None:
            raise ClientDisconnect
        if isinstance(piece.error, RequestError):
            raise piece.error
        if piece.error:
            raise RequestError(f"generation failed: {piece.error}", status=500)
        record.first_token = record.first_token or record.age()
        unfinished -= piece.finish is not None
        yield exchange.delta(piece)


async def _stream(writer: Writer, deltas: AsyncIterator[Json], record: Record) -> AsyncIterator[str]:
    try:
        yield writer.opening()
        async for delta in deltas:
            yield writer.events(delta)
        yield writer.closing()
    except RequestError as error:
        record.status = error.status  # the 200 has been sent, so only the log and the metrics get this one
        yield writer.failure(error)
    except ClientDisconnect:
        return


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold the request's body, in cycles that would keep it until the next full garbage collection."""
    while error:
        error.__traceback__, error = None, error.__context__


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ArchcError | ClientDisconnect):
        _drop_tracebacks(error)
    match error:
        case RequestError():
            return response_for(error)
        case ArchcError():
            return response_for(RequestError(str(error)))
        case HTTPException():
            message = f"{request.method} {request.url.path}: {error.detail.lower()}"
            return response_for(RequestError(message, status=error.status_code))
        case ClientDisconnect():
            return Response(status_code=CLIENT_LEFT)
    return response_for(RequestError("the server failed; its log has the cause", status=500))
