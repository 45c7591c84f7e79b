"""Listening for requests until a signal says to stop."""

import logging
import signal
import socket
import sys
from concurrent.futures import Future
from functools import partial
from ipaddress import ip_address
from typing import Any

import uvicorn
from fastapi import FastAPI

from archc.errors import ArchcError, LostRankError, describe
from archc.server.activity import LOG
from archc.server.connections import WatchedConnection

DRAIN_SECONDS = 300
LOST_DRAIN_SECONDS = 3  # once a rank is lost, there are only errors left to send


def bind(host: str, port: int) -> socket.socket:
    """A socket that has its address, but takes no connection yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise ArchcError(f"cannot listen on {host}, port {port}: {describe(error)}") from None
    except UnicodeError:
        raise ArchcError(f"`{host}` is not a host's name or address") from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: FastAPI) -> uvicorn.Server:
    protocol: Any = partial(WatchedConnection, is_full=app.state.activity.is_full)
    return uvicorn.Server(
        uvicorn.Config(app, http=protocol, ws="none", log_level="warning", timeout_graceful_shutdown=DRAIN_SECONDS)
    )


def run(app: FastAPI, listener: socket.socket, ended: Future[str] | None = None) -> None:
    """On SIGTERM or SIGINT, take no more connections, finish the requests that are in, and return.

    The same happens when a torchrun job has `ended`, which is then an error.
    """
    server, handler = server_for(app), logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    LOG.addHandler(handler)
    LOG.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises the signal again once it has drained

    def stop(_: Future[str]) -> None:
        server.config.timeout_graceful_shutdown, server.should_exit = LOST_DRAIN_SECONDS, True

    if ended:
        ended.add_done_callback(stop)
    server.run([listener])
    if ended and ended.done():
        raise LostRankError(ended.result())
