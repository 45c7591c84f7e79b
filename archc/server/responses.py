"""`/v1/responses`, as a translation to and from a chat. Nothing is stored, so each request has its whole history."""

import json
from collections.abc import Sequence
from secrets import token_hex

from archc.server.chat import chat
from archc.server.responses_request import ORIGINS, ResponsesRequest
from archc.server.schemas import RequestError
from archc.server.service import Exchange, Json, Service
from archc.server.writer import Writer, event

ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "text"}
ECHOED |= {"temperature", "top_p", "tool_choice", "tools", "truncation"}


def respond(service: Service, body: bytes) -> Writer:
    request = ResponsesRequest.parse(body)
    as_chat = json.dumps(request.for_chat(), ensure_ascii=False).encode()
    try:
        return ResponseWriter(chat(service, as_chat), request)
    except RequestError as error:
        if origin := ORIGINS.get(error.param or ""):
            raise RequestError(str(error).replace(f"`{error.param}`", f"`{origin}`"), origin, error.status) from None
        raise


class ResponseWriter(Writer):
    """Gathers a chat's deltas into the items of `output`. Only the last item is open, and the next one closes it."""

    def __init__(self, exchange: Exchange, request: ResponsesRequest) -> None:
        super().__init__(exchange)
        exchange.head["id"] = f"resp_{token_hex(12)}"
        self._settings = json.loads(request.model_dump_json(include=ECHOED))  # JSON has no infinity or NaN
        self._output: list[Json] = []
        self._texts: list[str] = []  # of the open item: its text or its arguments so far
        self._events: list[str] = []  # not yet sent
        self._sequence = self._tokens = self._reasoning_tokens = 0
        self._status = "in_progress"

    def whole(self, deltas: Sequence[Json]) -> Json:
        for delta in deltas:
            self._add(delta)
        return self._response()

    def opening(self) -> str:
        self._emit("created", response=self._response())
        self._emit("in_progress", response=self._response())
        return self._flush()

    def events(self, delta: Json) -> str:
        self._add(delta)
        return self._flush()

    def closing(self) -> str:
        self._emit(self._status, response=self._response())
        return self._flush()

    def failure(self, error: RequestError) -> str:
        self._close_item("incomplete")
        self._status = "failed"
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        self._emit("failed", response=self._response() | {"error": cause})
        return self._flush()

    def _add(self, choice: Json) -> None:
        delta = choice["delta"]
        self._tokens += 1
        if text := delta.get("reasoning_content"):
            self._reasoning_tokens = self._tokens
            self._add_text("reasoning", text)
        if text := delta.get("content"):
            self._add_text("message", text)
        for call in delta.get("tool_calls", ()):
            if "id" in call:  # only the first piece of a call has one
                self._open_item("function_call", "fc", call_id=call["id"], name=call["function"]["name"], arguments="")
            self._texts.append(arguments := call["function"].get("arguments", ""))
            self._emit("function_call_arguments.delta", **self._place(), delta=arguments)
        if finish := choice["finish_reason"]:
            self._status = "incomplete" if finish == "length" else "completed"
            if not self._output:
                self._open_text("message")
            self._close_item(self._status)

    def _add_text(self, kind: str, text: str) -> None:
        if not self._output or self._output[-1]["type"] != kind:
            self._open_text(kind)
        self._texts.append(text)
        self._emit_text("delta", delta=text)

    def _open_text(self, kind: str) -> None:
        if kind == "message":
            self._open_item(kind, "msg", role="assistant", content=[])
        else:
            self._open_item(kind, "rs", summary=[], content=[])
        self._emit("content_part.added", **self._place(), content_index=0, part=_part(kind, ""))

    def _open_item(self, kind: str, prefix: str, **fields: object) -> None:
        self._close_item("completed")
        self._output.append(item := {"id": f"{prefix}_{token_hex(12)}", "type": kind, "status": "in_progress"} | fields)
        self._emit("output_item.added", output_index=len(self._output) - 1, item=item)

    def _close_item(self, status: str) -> None:
        if not self._output:
            return
        item, text, self._texts = self._output[-1], "".join(self._texts), []
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit("function_call_arguments.done", **self._place(), name=item["name"], arguments=text)
        else:
            item["content"] = [part := _part(item["type"], text)]
            self._emit_text("done", text=text)
            self._emit("content_part.done", **self._place(), content_index=0, part=part)
        item["status"] = status
        self._emit("output_item.done", output_index=len(self._output) - 1, item=item)

    def _place(self) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}

    def _emit_text(self, step: str, **fields: object) -> None:
        if self._output[-1]["type"] == "message":
            self._emit(f"output_text.{step}", **self._place(), content_index=0, logprobs=[], **fields)
        else:
            self._emit(f"reasoning_text.{step}", **self._place(), content_index=0, **fields)

    def _emit(self, kind: str, **fields: object) -> None:
        if self.exchange.request.stream:
            data = {"type": f"response.{kind}", "sequence_number": self._sequence} | fields
            self._events.append(f"event: {data['type']}\n{event(data)}")
            self._sequence += 1

    def _flush(self) -> str:
        events, self._events = self._events, []
        return "".join(events)

    def _response(self) -> Json:
        head = self.exchange.head
        return self._settings | {
            "id": head["id"],
            "object": "response",
            "created_at": head["created"],
            "model": head["model"],
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._output,
            "store": False,
            "usage": None if self._status == "in_progress" else self._usage(),
        }

    def _usage(self) -> Json:
        usage = self.exchange.usage()
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage["total_tokens"],
        }


def _part(kind: str, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
