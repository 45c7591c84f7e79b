"""The body of a request to `/v1/responses`, and the chat request that says the same."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from archc.server.chat_request import MOST_MESSAGES, MOST_TOOLS
from archc.server.schemas import Count, Items, Labels, RequestError, StreamOptions, Strict
from archc.server.service import Json

# Those that a chat request has under the same name.
SHARED = {"stream", "temperature", "top_p", "top_k", "seed", "parallel_tool_calls", "chat_template_kwargs"}
# The parameter here that each one of a chat request comes from, where their names differ.
ORIGINS = {"messages": "input", "response_format": "text", "reasoning_effort": "reasoning"}
NEEDED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
}


class Part(Strict):
    model_config = ConfigDict(extra="ignore")  # clients send back the annotations that they were given

    type: Literal["input_text", "output_text", "reasoning_text", "refusal"]
    text: str = ""
    refusal: str = ""


class Item(Strict):
    """An entry of `input`. `NEEDED` has the fields that each type must have."""

    model_config = ConfigDict(extra="ignore")  # and the ids and statuses

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Items[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""
    output: str | Items[Part] | None = None


class Tool(Strict):
    """A chat's tool, but with the function's fields beside `type`. The chat request checks them."""

    model_config = ConfigDict(extra="allow")

    type: Literal["function"]
    name: str

    def for_chat(self) -> Json:
        return {"type": "function", "function": self.model_dump(exclude={"type"})}


class Format(Strict):
    """A chat's `response_format`, flattened in the same way."""

    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema"] = "text"

    def for_chat(self) -> Json:
        return {"type": self.type, "json_schema": self.model_dump(exclude={"type"}) or None}


class Text(Strict):
    format: Format = Format()
    verbosity: Literal["medium"] = "medium"


class Reasoning(Strict):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # the reasoning comes back whole instead


class ResponsesRequest(Labels):
    input: str | Items[Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: Tool | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    include: Items[Literal["reasoning.encrypted_content"]] = Field([])  # the reasoning comes back as plain text
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    previous_response_id: Any = None
    conversation: Any = None

    def for_chat(self) -> Json:
        for param in ("previous_response_id", "conversation"):
            if getattr(self, param) is not None:
                raise RequestError(f"this server stores no responses: drop `{param}`, and send all in `input`", param)
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        if not 0 < len(items) <= MOST_MESSAGES:
            raise RequestError(f"`input` must have from 1 to {MOST_MESSAGES:,} items", "input")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return self.model_dump(include=SHARED) | {
            "messages": system + _messages(items),
            "max_tokens": self.max_output_tokens,
            "response_format": self.text.format.for_chat(),
            "reasoning_effort": self.reasoning.effort,
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": choice.for_chat() if isinstance(choice := self.tool_choice, Tool) else choice,
        }


def _messages(items: list[Item]) -> list[Json]:
    """The reasoning, the text and the calls of one turn are several items, but one message of a chat."""
    messages: list[Json] = []

    def turn(*lacking: str) -> Json:
        """The assistant's last message if it has none of these fields yet, or else a new one."""
        if not (messages and messages[-1]["role"] == "assistant" and messages[-1].keys().isdisjoint(lacking)):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        for name in NEEDED[item.type]:
            if getattr(item, name) is None:
                raise RequestError(f"`input.{index}` is a {item.type}, so it needs `{name}`", "input")
        match item.type:
            case "message" if item.role == "assistant":
                turn("content")["content"] = _text(item.content, "")
            case "message":
                messages.append({"role": item.role, "content": _text(item.content, "\n")})
            case "reasoning" if item.content:
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = _text(item.content, "")
            case "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                turn().setdefault("tool_calls", []).append(
                    {"id": item.call_id, "type": "function", "function": function}
                )
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output, "\n")})
    return messages


def _text(content: str | list[Part] | None, separator: str) -> str:
    return content if isinstance(content, str) else separator.join(part.text or part.refusal for part in content or ())
