"""A chat request as the messages and options of a chat template."""

import json
from itertools import groupby
from typing import Any

from archc.runtime.text.chat import ChatTemplate, join_parts
from archc.server.chat_request import ChatRequest
from archc.server.schemas import RequestError, blaming
from archc.server.service import Json
from archc.server.tools.call_format import OWN_FORMAT

OWN_PROMPT = f"""You can call these tools, each described by a JSON schema:
%s

To call a tool, reply with:
{OWN_FORMAT.opening}TOOL_NAME{OWN_FORMAT.after_name}{{"ARGUMENT": "VALUE"}}{OWN_FORMAT.closing}"""


def messages_of(request: ChatRequest, template: ChatTemplate) -> list[Json]:
    """Templates expect some content in every message, and a call's arguments as an object."""
    messages: list[Json] = [{"content": ""} | it.model_dump(exclude_none=True) for it in request.messages]
    for given, message in zip(request.messages, messages, strict=True):
        if given.role == "developer" and "developer" not in template.source:
            message["role"] = "system"
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = _arguments(call["function"]["arguments"])
    return messages


def options_of(request: ChatRequest, template: ChatTemplate) -> Json:
    options = dict(request.chat_template_kwargs)
    with blaming("chat_template_kwargs"):
        template.check(options)
    if request.enable_thinking is not None:
        options["enable_thinking"] = request.enable_thinking
    if request.reasoning_effort == "none":
        options["enable_thinking"] = False
        if not template.reads("enable_thinking"):
            options["reasoning_effort"] = "none"
    elif request.reasoning_effort is not None:
        if not template.reads("reasoning_effort"):
            raise RequestError("this model's chat template has no `reasoning_effort`", "reasoning_effort")
        options["reasoning_effort"] = request.reasoning_effort
    return options


def with_own_tools(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template that knows no tools: describe them in the system message, and write calls and results as text."""
    plain: list[Json] = []
    for are_results, group in groupby(messages, lambda it: it["role"] == "tool"):
        if are_results:
            results = "\n".join(f"<tool_response>\n{_text(it)}\n</tool_response>" for it in group)
            plain.append({"role": "user", "content": results})
        else:
            plain += [_with_calls_as_text(it) if it.get("tool_calls") else it for it in group]
    if not tools:
        return plain
    description = OWN_PROMPT % "\n".join(json.dumps(it["function"], ensure_ascii=False) for it in tools)
    if plain[0]["role"] == "system":
        description = f"{_text(plain.pop(0))}\n\n{description}"
    return [{"role": "system", "content": description}, *plain]


def _with_calls_as_text(message: Json) -> Json:
    functions, format = [it["function"] for it in message["tool_calls"]], OWN_FORMAT
    calls = [it["name"] + format.after_name + json.dumps(it["arguments"], ensure_ascii=False) for it in functions]
    written = "\n".join(format.opening + it + format.closing for it in calls)
    return message | {"content": f"{_text(message)}\n{written}".lstrip(), "tool_calls": None}


def _text(message: Json) -> str:
    return join_parts(content) if isinstance(content := message["content"], list) else content


def _arguments(given: str | Json) -> Any:
    try:
        arguments = json.loads(given or "{}") if isinstance(given, str) else given
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise RequestError("the `arguments` of a tool call must be a JSON object", "messages")
    return arguments
