"""The body of a chat request."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from archc.server.schemas import Count, Items, Logprobs, Request, Strict

MOST_TOOLS = 128
MOST_MESSAGES = 8192  # some templates take time that is quadratic in their number


class Function(Strict):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class Schema(Strict):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True  # if false, a schema that cannot be enforced holds the answer only to its shape


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class Loose(Strict):
    """A part of the conversation. Clients send back whatever they were given, and the template may read any of it."""

    model_config = ConfigDict(extra="allow")


class CalledFunction(Loose):
    name: str
    arguments: str | dict[str, Any] = ""


class Call(Loose):
    function: CalledFunction


class Message(Loose):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[dict[str, Any]] | None = None
    tool_calls: Items[Call] | None = None


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Logprobs | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: Tool | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
