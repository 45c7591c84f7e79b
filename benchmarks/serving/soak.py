"""Many mixed requests, some bad and some abandoned. No answer may be lost or changed, and memory must stay flat.

It needs a float32 bundle with a chat template. Linux only.
"""

import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.serving.servers import Server, events

CHAT, CLIENTS, PARTS, MOST_GROWTH = "/v1/chat/completions", 12, 5, 1.05
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "boolean"}}}}}
BAD = [b"{", b"[]", {"messages": []}, {"messages": [{"role": "user", "content": "word " * 10**5}]}]
EXTRAS = [{}, {}, {"stop": "e"}, {"temperature": 1, "seed": 1}, {"response_format": SCHEMA}, {"tools": [TOOL]}]


def request(number: int) -> dict[str, Any]:
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Count to {number}. " * 2}]
    return {"messages": messages, "max_tokens": 4 + number % 5, "temperature": 0} | EXTRAS[number % len(EXTRAS)]


def answer(server: Server, body: dict[str, Any], *, stream: bool = False) -> list[int]:
    with closing(server.send(CHAT, body | {"stream": stream, "return_token_ids": True})) as connection:
        response = connection.getresponse()
        parts = events(response) if stream else [json.load(response)]
        return [id for part in parts for id in part["choices"][0]["token_ids"]]


def soak(server: Server, count: int) -> bool:
    expected = [answer(server, request(number)) for number in range(30)]

    def act(seed: int) -> str:
        draw = random.Random(seed)
        number, kind = draw.randrange(len(expected)), draw.random()
        if kind < 0.15:
            with closing(server.send(CHAT, draw.choice([*BAD, request(number) | {"unknown": 1}]))) as connection:
                return "refused" if connection.getresponse().status == 400 else "WRONG"
        if kind < 0.3:
            endless = request(0) | {"max_tokens": None, "ignore_eos": True, "stream": draw.random() < 0.5}
            with closing(server.send(CHAT, endless)):
                time.sleep(draw.random() / 50)
            return "abandoned"
        return "answered" if answer(server, request(number), stream=kind < 0.65) == expected[number] else "WRONG"

    outcomes, sizes = Counter[str](), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for part in range(PARTS):
            outcomes.update(pool.map(act, range(part, count, PARTS)))
            time.sleep(1)
            sizes.append(int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]) / 1024)
    with closing(server.send("/health")) as connection:
        health = json.load(connection.getresponse())
    print(f"{dict(outcomes)}; afterwards {health}\nMiB after each fifth: {', '.join(f'{it:.0f}' for it in sizes)}")
    idle = health["running"] == health["waiting"] == 0
    return idle and not outcomes["WRONG"] and sizes[-1] <= MOST_GROWTH * max(sizes[:2])
