"""Listening for requests until a signal says to stop."""

import signal
import socket
from ipaddress import ip_address

import uvicorn
from fastapi import FastAPI

from archc.errors import ArchcError, describe

DRAIN_SECONDS = 300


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


def run(app: FastAPI, listener: socket.socket) -> None:
    """On SIGTERM or SIGINT, take no more connections, finish the requests that are in, and return."""
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=DRAIN_SECONDS)
    server = uvicorn.Server(config)
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises the signal again once it has drained
    server.run([listener])
