"""The servers under test, each on a free port of loopback. Both take and stream token ids."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any


@dataclass
class Server:
    port: int
    pid: int
    is_peer: bool

    def send(self, path: str, body: Any = None) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=600)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json"})
        return connection

    def complete(self, prompt: list[int], count: int) -> tuple[list[int], float]:
        """Exactly `count` greedy tokens, and the seconds to the first."""
        body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, "stream": True}
        if self.is_peer:
            path, body = "/completion", body | {"n_predict": count, "return_tokens": True, "cache_prompt": True}
        else:
            path, body = "/v1/completions", body | {"max_tokens": count, "return_token_ids": True}
        tokens, start, first = [], time.perf_counter(), 0.0
        with closing(self.send(path, body)) as connection:
            for event in events(connection.getresponse()):
                first = first or time.perf_counter() - start
                tokens += event["tokens"] if self.is_peer else event["choices"][0]["token_ids"]
        if len(tokens) != count:
            raise RuntimeError(f"asked for {count} tokens, and got {len(tokens)}")
        return tokens, first


def events(lines: Any) -> Iterator[dict[str, Any]]:
    return (json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {"))


def archc_server(bundle: Path, threads: int, *flags: object) -> Any:
    return _running([sys.executable, "-m", "archc", "serve", bundle, "--threads", threads, *flags], is_peer=False)


def llama_server(program: Path, gguf: Path, threads: int, rows: int, context: int, *flags: object) -> Any:
    return _running([program, "-m", gguf, "-t", threads, "-np", rows, "-c", rows * context, *flags], is_peer=True)


@contextmanager
def _running(command: list[object], *, is_peer: bool) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    arguments = list(map(str, [*command, "--host", "127.0.0.1", "--port", port]))
    with TemporaryFile() as log, subprocess.Popen(arguments, stdout=log, stderr=log) as process:
        try:
            server, deadline = Server(port, process.pid, is_peer), time.monotonic() + 300
            while not _is_ready(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{' '.join(arguments)} did not start:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()


def _is_ready(server: Server) -> bool:
    with suppress(OSError), closing(server.send("/health")) as connection:
        return connection.getresponse().status == 200
    return False
