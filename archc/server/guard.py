"""What is refused before a request is parsed: web pages, a wrong key, a full queue, and a large or late body."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from secrets import compare_digest
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from archc.server.activity import Record
from archc.server.schemas import RequestError
from archc.server.worker import busy

BODY_SECONDS = 30


@dataclass
class Guard:
    """ASGI middleware that admits requests.

    A browser lets any web page send requests to loopback, but it names the page's site in `Origin`, or in `Host` if the
    site has pointed its own name at 127.0.0.1. So a `local` server requires both headers to be local.
    """

    app: ASGIApp
    local: bool
    api_key: str | None
    capacity: int
    admitted: set[Record]  # the POST requests being served; each holds one of `capacity` places

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if refusal := self._refusal(scope):
            return await response_for(refusal)(scope, receive, send)
        if scope["method"] == "POST":
            self.admitted.add(scope["record"])
        try:
            await self.app(scope, receive, send)
        finally:
            self.admitted.discard(scope["record"])

    def _refusal(self, scope: Scope) -> RequestError | None:
        headers = Headers(scope=scope)
        urls = {"Host": f"//{headers.get('host', '')}", "Origin": headers.get("origin", "//localhost")}
        for name, url in urls.items():
            if self.local and not _is_local(url):
                return RequestError(f"this server listens on loopback, and the {name} header is not local", status=403)
        if self.api_key is not None and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and compare_digest(key.encode("latin-1"), self.api_key.encode())):
                return RequestError("send the server's API key as `Authorization: Bearer KEY`", status=401)
        return busy() if scope["method"] == "POST" and len(self.admitted) >= self.capacity else None


def _is_local(url: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(url).hostname or ""
        return name == "localhost" or ip_address(name).is_loopback
    return False


async def read_body(request: Request, most_bytes: int) -> bytes:
    too_large = RequestError(f"the body is larger than the limit of {most_bytes:,} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > most_bytes:
                    raise too_large
    except TimeoutError:
        raise RequestError(f"the body did not arrive within {BODY_SECONDS} seconds", status=408) from None
    return bytes(body)


def response_for(error: RequestError) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.body(), error.status, headers)
