"""An exchange as the body of a response: one JSON object, or a stream of server-sent events."""

import json
from collections.abc import Sequence

from archc.server.schemas import RequestError
from archc.server.service import Exchange, Json


class Writer:
    """Writes chats and completions. A stream is its `opening`, the `events` of each delta, and a closing or failure."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange

    def whole(self, deltas: Sequence[Json]) -> Json:
        return self.exchange.whole(deltas)

    def opening(self) -> str:
        return ""

    def events(self, delta: Json) -> str:
        return event(self.exchange.chunk(delta))

    def closing(self) -> str:
        usage = event(self.exchange.chunk(None)) if self.exchange.request.stream_options.include_usage else ""
        return usage + DONE

    def failure(self, error: RequestError) -> str:
        return event(error.body()) + DONE


DONE = "data: [DONE]\n\n"


def event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
