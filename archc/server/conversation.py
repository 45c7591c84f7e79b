"""A chat request as the messages and options of a chat template."""

import json
from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import Any

from pydantic_core import from_json

from archc.runtime.text.chat import REASONING_KEYS, ChatTemplate, ExactNumber, join_parts, to_json
from archc.runtime.text.literal import Markers, Verbatim
from archc.server.chat_request import ChatRequest, Message
from archc.server.schemas import RequestError, blaming
from archc.server.service import Json
from archc.server.tools.call_format import HARMONY_FORMAT
from archc.server.tools.learning import ToolSupport

INSTRUCTING = ("system", "developer")
TOOLS_PROMPT = """You can call these tools, each described by a JSON schema:
{tools}

To call a tool, reply with:
{example}"""


def messages_of(request: ChatRequest, template: ChatTemplate) -> list[Json]:
    """A developer message that follows the system message joins it, and so do later ones that have no place."""
    messages = [_message(given) for given in request.messages]
    leading = list(takewhile(_instructs, messages))
    later = [message for message in messages[len(leading) :] if _instructs(message)]
    if (later or leading[1:]) and not template.takes_later_instructions:
        messages = [_joined(leading + later), *(message for message in messages if not _instructs(message))]
    elif leading[1:] and any(message["role"] == "developer" for message in leading):
        messages[: len(leading)] = [_joined(leading)]
    if "developer" in template.source:
        return messages
    return [message | {"role": "system"} if _instructs(message) else message for message in messages]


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


def with_tools(
    messages: list[Json], tools: list[Json], support: ToolSupport, markers: Markers
) -> tuple[list[Json], Json]:
    """The messages and further options, with whatever the template leaves out written as text."""
    if support.format.between is None:
        messages = list(_one_call_each(messages))
    if support.format is HARMONY_FORMAT:  # its template needs descriptions, and has one place for all before a call
        tools = [tool | {"function": tool["function"] | {"description": _description(tool)}} for tool in tools]
        messages = [_preamble_as_reasoning(message) for message in messages]
    if not support.writes_calls:
        messages = [_calls_as_text(message, support, markers) for message in messages]
    if not support.writes_results:
        messages = list(_results_as_text(messages, markers))
    if support.describes_tools or not tools:
        return messages, {"tools": tools or None} if support.describes_tools else {}
    text = TOOLS_PROMPT.format(
        tools="\n".join(to_json(markers.literal(tool["function"])) for tool in tools),
        example=support.format.write([("TOOL_NAME", {"ARGUMENT": "VALUE"})]),
    )
    system = list(takewhile(_instructs, messages))
    return [_joined([*system, {"role": "system", "content": text}]), *messages[len(system) :]], {}


def _message(given: Message) -> Json:
    """Templates expect content in a message that has no calls, and a call's arguments as an object."""
    message = given.model_dump(exclude_none=True)
    if isinstance(given.content, list):
        message["content"] = [
            {"type": "text", "text": part.get("refusal")} if part.get("type") == "refusal" else part
            for part in given.content
        ]
    elif not given.content and isinstance(message.get("refusal"), str):
        message["content"] = message["refusal"]
    if not given.tool_calls:
        message.pop("tool_calls", None)
        return {"content": ""} | message
    for call in message["tool_calls"]:
        call.setdefault("type", "function")
        call["function"]["arguments"] = _arguments(call["function"]["arguments"])
    return message


def _arguments(given: str | Json) -> Any:
    """Arguments that are no JSON object become the text of one, so that the model sees its mistake."""
    try:
        arguments = json.loads(given or "{}", parse_float=_number) if isinstance(given, str) else given
        from_json(
            given if isinstance(given, str) and given else "{}"
        )  # this one refuses deep nests and half characters
    except (ValueError, ArithmeticError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"arguments": given}


def _number(text: str) -> float | ExactNumber:
    return rounded if ExactNumber(repr(rounded := float(text))) == ExactNumber(text) else ExactNumber(text)


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """For a format that has one call to a turn: each further call gets its own, after the result of the one before."""
    waiting: list[Json] = []  # turns whose results have not come yet
    for message in messages:
        if message["role"] == "tool":
            answered = [turn for turn in waiting if turn["tool_calls"][0].get("id") == message.get("tool_call_id")]
            for turn in (answered or waiting)[:1]:
                waiting.remove(turn)
                yield turn
            yield message
            continue
        yield from waiting
        if calls := message.get("tool_calls"):
            further = [{"role": "assistant", "tool_calls": [call]} for call in calls[1:]]
            waiting = [message | {"tool_calls": calls[:1]}, *further]
        else:
            waiting = []
            yield message
    yield from waiting


def _preamble_as_reasoning(message: Json) -> Json:
    reasoning = [message[key] for key in REASONING_KEYS if message.get(key)]
    if not (message.get("tool_calls") and reasoning and (preamble := _text(message))):
        return message
    return message | dict.fromkeys(REASONING_KEYS, f"{reasoning[0]}\n\n{preamble}") | {"content": ""}


def _calls_as_text(message: Json, support: ToolSupport, markers: Markers) -> Json:
    if not message.get("tool_calls"):
        return message
    functions = [markers.literal(call["function"]) for call in message["tool_calls"]]
    written = support.format.write([(function["name"], function["arguments"]) for function in functions])
    return message | {"content": f"{_text(message)}\n{written}".lstrip(), "tool_calls": None}


def _results_as_text(messages: list[Json], markers: Markers) -> Iterator[Json]:
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{markers.literal(_text(result))}\n</tool_response>" for result in group)
            yield {"role": "user", "content": Verbatim("\n".join(results))}
        else:
            yield from group


def _instructs(message: Json) -> bool:
    return message["role"] in INSTRUCTING


def _joined(instructions: list[Json]) -> Json:
    return instructions[0] | {"role": "system", "content": "\n\n".join(map(_text, instructions))}


def _description(tool: Json) -> str:
    return tool["function"].get("description", "")


def _text(message: Json) -> str:
    return join_parts(content) if isinstance(content := message.get("content", ""), list) else content
