"""Closing the connections of clients that keep the server waiting. uvicorn alone would wait for them without end."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

TICK_SECONDS = 1.0  # between looks at a connection; the limits below count these
HEADER_TICKS = 10  # for a request's whole header
STALL_TICKS = 60  # for a client that reads none of its response
PRESSED_STALL_TICKS = 5  # the same, or for one that sends none of its body, when the server is full or stopping
SEND_BUFFER = 2**16  # the kernel would grow it to megabytes, and a slow reader would look stalled while that drains


class WatchedConnection(H11Protocol):
    def __init__(self, *args: Any, is_full: Callable[[], bool], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_full, self._stopping = is_full, False
        self._unsent = 0  # bytes, at the last tick
        self._ticks_unread = self._ticks_silent = self._ticks_idle = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER)
        self._timer = self.loop.call_later(TICK_SECONDS, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._ticks_silent = 0
        super().data_received(data)

    def resume_writing(self) -> None:
        self._ticks_unread = 0
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._ticks_idle = 0
        super().on_response_complete()

    def shutdown(self) -> None:
        self._stopping = True
        super().shutdown()

    def _tick(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        has_request = self.cycle is not None and not self.cycle.response_complete
        self._ticks_unread = self._ticks_unread + 1 if 0 < self._unsent <= unsent else 0
        self._ticks_silent = self._ticks_silent + 1 if has_request and self.cycle.more_body else 0
        self._ticks_idle = 0 if has_request or unsent else self._ticks_idle + 1
        self._unsent = unsent
        patience = PRESSED_STALL_TICKS if self._stopping or self._is_full() else STALL_TICKS
        if self._ticks_idle >= HEADER_TICKS or max(self._ticks_unread, self._ticks_silent) >= patience:
            self.transport.abort()  # `close` would wait for the client to read what is unsent
        else:
            self._timer = self.loop.call_later(TICK_SECONDS, self._tick)
