"""The routes, and the way of a request from its body to its last token."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from archc.errors import ArchcError
from archc.runtime.generation.scheduler import Scheduler
from archc.runtime.generation.text_model import TextModel
from archc.server.chat import chat
from archc.server.completions import complete
from archc.server.guard import Guard, error_of, read_body, response_for
from archc.server.schemas import RequestError
from archc.server.service import Exchange, Json, Service
from archc.server.worker import Pieces, Worker


@dataclass(frozen=True, kw_only=True)
class Limits:
    requests: int  # running and waiting
    body_bytes: int
    api_key: str | None = None
    local: bool = True  # whether the server listens on loopback


def create_app(model: TextModel, scheduler: Scheduler, limits: Limits) -> FastAPI:
    service, worker = Service(model, limits.requests), Worker(scheduler, limits.requests)
    watchers, started = set[asyncio.Task[None]](), int(time.time())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker.start()
        yield
        await asyncio.to_thread(worker.stop)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(Guard, local=limits.local, api_key=limits.api_key, capacity=limits.requests)
    for kind in (ArchcError, HTTPException, ClientDisconnect, Exception):  # only the last is also logged
        app.add_exception_handler(kind, _refuse)

    async def answer(request: Request, prepare: Callable[[Service, bytes], Exchange]) -> Response:
        exchange = await asyncio.to_thread(prepare, service, await read_body(request, limits.body_bytes))
        deltas = _deltas(exchange, worker.submit(exchange.jobs))
        watchers.add(watcher := asyncio.create_task(cancel_when_gone(request, exchange)))
        watcher.add_done_callback(watchers.discard)
        if exchange.request.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(_events(exchange, deltas), headers=headers, media_type="text/event-stream")
        return JSONResponse(exchange.whole([it async for it in deltas]))

    async def cancel_when_gone(request: Request, exchange: Exchange) -> None:
        """ASGI reports a disconnect when the client leaves, and also once the response is complete."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        worker.cancel(exchange.jobs)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, chat)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, complete)

    @app.get("/v1/models")
    async def models() -> Json:
        entry = {"id": model.bundle.name, "object": "model", "created": started, "owned_by": "archc"}
        return {"object": "list", "data": [entry | {"max_model_len": model.max_context}]}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "running": len(scheduler.running), "waiting": len(scheduler.waiting)}

    return app


async def _deltas(exchange: Exchange, pieces: Pieces) -> AsyncIterator[Json]:
    unfinished = len(exchange.jobs)
    while unfinished:
        if (piece := await pieces.get()) is None:
            raise ClientDisconnect
        if isinstance(piece.error, RequestError):
            raise piece.error
        if piece.error:
            raise RequestError(f"generation failed: {piece.error}", status=500)
        unfinished -= piece.finish is not None
        yield exchange.delta(piece)


async def _events(exchange: Exchange, deltas: AsyncIterator[Json]) -> AsyncIterator[str]:
    def event(data: object) -> str:
        return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"

    try:
        async for delta in deltas:
            yield event(exchange.chunk(delta))
        if exchange.request.stream_options.include_usage:
            yield event(exchange.chunk(None))
    except RequestError as error:
        yield event(error_of(error))
    except ClientDisconnect:
        return
    yield "data: [DONE]\n\n"


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case RequestError():
            return response_for(error)
        case ArchcError():
            return response_for(RequestError(str(error)))
        case HTTPException():
            message = f"{request.method} {request.url.path}: {error.detail.lower()}"
            return response_for(RequestError(message, status=error.status_code))
        case ClientDisconnect():
            return Response(status_code=499)  # for the log; nobody reads it
    return response_for(RequestError("the server failed; its log has the cause", status=500))
