"""Many mixed requests, some bad, costly, abandoned or read slowly.

No answer may be lost or changed, and memory must stay flat. It needs a float32 bundle with a chat template. Linux only.
"""

import json
import random
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from benchmarks.serving.servers import Server, events

CHAT, CLIENTS, PARTS, MOST_GROWTH = "/v1/chat/completions", 12, 5, 1.05
MIX = {  # percentages
    "answered": 65.5,
    "malformed": 15,
    "abandoned": 15,
    "costly": 0.5,
    "costly and abandoned": 2,
    "read slowly": 0.5,
    "never read": 0.5,
    "half a header": 1,
}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "boolean"}}}}}
CUBE = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}}}
PATTERNS = {f"^a{number}b\\p{{L}}{{20}}$": {} for number in range(2000)}  # llguidance would take minutes over these
COSTLY = {"type": "json_schema", "json_schema": {"schema": {"type": "object", "patternProperties": PATTERNS}}}
VERBOSE = {"max_tokens": 200, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}  # fills a socket's buffers
DRAIN_SECONDS = 90  # in which the server must drop the clients that have stalled
BAD = [b"{", b"[]", {"messages": []}, {"messages": [{"role": "user", "content": "word " * 10**5}]}]
EXTRAS = [{}, {}, {"stop": "e"}, {"temperature": 1, "seed": 1}, {"response_format": SCHEMA}, {"tools": [TOOL]}]
EXTRAS += [{"response_format": CUBE}]


def request(number: int) -> dict[str, Any]:
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Count to {number}. " * 2}]
    return {"messages": messages, "max_tokens": 4 + number % 5, "temperature": 0} | EXTRAS[number % len(EXTRAS)]


def answer(server: Server, body: dict[str, Any], *, stream: bool = False, pause: float = 0) -> list[int]:
    """`pause` is the time that the client takes over each event."""
    with closing(server.send(CHAT, body | {"stream": stream, "return_token_ids": True})) as connection:
        response, ids = connection.getresponse(), []
        for part in events(response) if stream else [json.load(response)]:
            ids += part["choices"][0]["token_ids"]
            time.sleep(pause)
        return ids


def stalled(server: Server, *, in_header: bool) -> HTTPConnection:
    """A client that stays connected, but never ends its header or never reads its answer."""
    connection = HTTPConnection("127.0.0.1", server.port)
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    if in_header:
        connection.send(b"POST /v1/chat")
    else:
        connection.request("POST", CHAT, json.dumps(request(0) | VERBOSE | {"stream": True}))
    return connection


def becomes_idle(server: Server) -> bool:
    for _ in range(DRAIN_SECONDS):
        with closing(server.send("/health")) as connection:
            if json.load(connection.getresponse()) == {"status": "ok", "running": 0, "waiting": 0}:
                return True
        time.sleep(1)
    return False


def soak(server: Server, count: int) -> bool:
    expected = [answer(server, request(number)) for number in range(35)]
    expected_verbose, still_open = answer(server, request(0) | VERBOSE), ExitStack()

    def act(seed: int) -> str:
        draw = random.Random(seed)
        number, (kind,) = draw.randrange(len(expected)), draw.choices(list(MIX), list(MIX.values()))
        body, stream = request(number), draw.random() < 0.5
        costly = body | {"response_format": COSTLY}
        match kind:
            case "malformed" | "costly":
                bad = costly if kind == "costly" else draw.choice([*BAD, body | {"unknown": 1}])
                with closing(server.send(CHAT, bad)) as connection:
                    right = connection.getresponse().status == 400
            case "abandoned" | "costly and abandoned":
                endless = request(0) | {"max_tokens": None, "ignore_eos": True, "stream": stream}
                with closing(server.send(CHAT, endless if kind == "abandoned" else costly)):
                    time.sleep(draw.random() / (50 if kind == "abandoned" else 2))
                return kind
            case "never read" | "half a header":
                still_open.callback(stalled(server, in_header=kind == "half a header").close)
                return kind
            case "read slowly":
                right = answer(server, request(0) | VERBOSE, stream=True, pause=0.02) == expected_verbose
            case _:
                right = answer(server, body, stream=stream) == expected[number]
        return kind if right else "WRONG"

    outcomes, sizes = Counter[str](), []
    with still_open, ThreadPoolExecutor(CLIENTS) as pool:
        for part in range(PARTS):
            outcomes.update(pool.map(act, range(part, count, PARTS)))
            time.sleep(1)
            sizes.append(int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]) / 1024)
        idle = becomes_idle(server)
    print(f"{dict(outcomes)}; afterwards {'idle' if idle else 'NOT IDLE'}")
    print(f"MiB after each fifth: {', '.join(f'{size:.0f}' for size in sizes)}")
    return idle and not outcomes["WRONG"] and sizes[-1] <= MOST_GROWTH * max(sizes[:2])
