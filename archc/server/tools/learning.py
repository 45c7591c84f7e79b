"""Learning how a model writes tool calls, by rendering some with its chat template and looking at the result."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from archc.errors import ArchcError
from archc.runtime.text.chat import PLAIN, ChatTemplate
from archc.runtime.text.reply import MARKUPS, is_harmony
from archc.runtime.text.tokenizer import Codec, common_start
from archc.server.tools.call_format import GRANITE_FORMAT, HARMONY_FORMAT, HEAD, KEY, OWN_FORMAT, CallFormat
from archc.server.tools.reading import split_calls

# What the probes are made of. No template holds these by itself.
NAME, OTHER_KEY, CONTENT = "probe_tool", "probe_other", "Probe content"
VALUES = {
    "string": "probe value",
    "number": 86,
    "boolean": True,
    "null": None,
    "array": [86],
    "object": {"p": 86},
}
PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "A key"}}}
TOOL = {"type": "function", "function": {"name": NAME, "description": "A tool", "parameters": PARAMETERS}}


@dataclass(frozen=True)
class ToolSupport:
    """A model's format, and the parts of a prompt that its template writes. The server writes the others."""

    format: CallFormat
    describes_tools: bool
    writes_calls: bool
    writes_results: bool


@lru_cache(maxsize=4)
def support_of(codec: Codec) -> ToolSupport:
    template = codec.template(tools=True)
    if is_harmony(template):
        return ToolSupport(HARMONY_FORMAT, describes_tools=True, writes_calls=True, writes_results=True)
    describes = NAME in (_attempt(lambda: template.render([{"role": "user", "content": "Hello"}], tools=[TOOL])) or "")
    if format := learn(template, [text for id in codec.text.stop_ids if (text := codec.decode([id]))]):
        return ToolSupport(format, describes_tools=describes, writes_calls=True, writes_results=True)
    if describes and GRANITE_FORMAT.trigger in template.source:
        return ToolSupport(GRANITE_FORMAT, describes_tools=True, writes_calls=False, writes_results=True)
    return ToolSupport(OWN_FORMAT, describes_tools=False, writes_calls=False, writes_results=False)


def learn(template: ChatTemplate, stop_tokens: Sequence[str]) -> CallFormat | None:
    """The template's format, if calls that it renders can be read back."""
    for named_ids in (False, True):
        with suppress(ArchcError, ValueError):
            return _learn(_Probe(template, stop_tokens, replace(OWN_FORMAT, named_ids=named_ids)))
    return None


@dataclass
class _Probe:
    template: ChatTemplate
    stop_tokens: Sequence[str]
    ids: CallFormat

    def __call__(self, *arguments: dict[str, Any]) -> str:
        """An assistant's message with a call for each of `arguments`, from the end of its content to its stop token."""
        text = self._render(arguments, CONTENT)
        start = text.find(CONTENT) + len(CONTENT)
        lead, called, _ = text[start:].partition(NAME)
        if arguments and (CONTENT not in text or not called or any(stop in lead for stop in self.stop_tokens)):
            # This template drops the content of a message that has calls, or writes it apart from them.
            text = self._render(arguments, "")
            start = len(_shared([text, self._render((), CONTENT)]))
        after = text.index(NAME, start) if arguments else start
        ends = [at for stop in self.stop_tokens if (at := text.find(stop, after)) >= 0]
        return text[start : min(ends, default=None)]

    def _render(self, arguments: Sequence[dict[str, Any]], content: str) -> str:
        calls = [
            {"id": self.ids.call_id(NAME, index), "type": "function", "function": {"name": NAME, "arguments": given}}
            for index, given in enumerate(arguments)
        ]
        answer = {"role": "assistant", "content": content, "tool_calls": calls or None}
        messages: list[dict[str, Any]] = [{"role": "user", "content": "Hello"}, answer]
        return self.template.render(messages, tools=[TOOL], add_generation_prompt=False).replace(PLAIN, "").rstrip()


def _learn(probe: _Probe) -> CallFormat:
    one = {KEY: VALUES["string"]}
    opening, rest = probe(one).split(NAME, 1)
    for markup in MARKUPS:
        opening = opening.removeprefix(markup.end)
    opening = opening.lstrip()
    # The trigger is the first whole tag that a plain answer does not end with.
    tags = (opening[: match.end()] for match in re.finditer(">", opening))
    trigger = next((tag for tag in tags if tag not in probe()), "" if opening == HEAD else opening)

    if spelled := _spelling(one, rest):
        after_name, closing = rest.split(spelled)
        between = _attempt(lambda: _middle(probe(one, one)).split(spelled)[1])
        format = CallFormat(opening, after_name, closing, between, trigger)
    else:
        format = _learn_tags(probe, CallFormat(opening, rest.split(KEY)[0], "", None, trigger))
    format = replace(format, named_ids=probe.ids.named_ids)

    sample = {KEY: "two\nlines", OTHER_KEY: 12}
    schemas = {NAME: {"properties": {KEY: {"type": "string"}, OTHER_KEY: {"type": "integer"}}}}
    calls = [sample, {}, one] if format.between else [sample]
    read = [(call.name, json.loads(call.arguments)) for call in split_calls(probe(*calls), format, schemas)[1]]
    if not opening or read != [(NAME, arguments) for arguments in calls]:
        raise ValueError("the calls cannot be read back")
    return format


def _learn_tags(probe: _Probe, format: CallFormat) -> CallFormat:
    def around(text: str, value: Any) -> tuple[str, str]:
        """From the first key to its value, and from there to the next key or the end."""
        text = text.partition(KEY)[2].partition(OTHER_KEY)[0]
        before, after = text.rsplit(_spelling(value, text) or "\0", 1)
        return before, after

    tags, second = {}, {OTHER_KEY: 0}
    for type, value in VALUES.items():
        with suppress(ValueError):
            before, closing = around(probe({KEY: value}), value)
            to_key = around(probe({KEY: value} | second), value)[1]
            tags[type] = before, (after := _shared([closing, to_key]))
            if type == "string":
                format = replace(format, closing=closing[len(after) :], separator=to_key[len(after) :])
    if not (tags.get("string", ("", ""))[1] and "number" in tags):
        raise ValueError("nothing marks the end of a value")
    one, after = {KEY: VALUES["string"]}, tags["string"][1]
    between = _attempt(lambda: around(_middle(probe(one, one)), one[KEY])[1])
    if between is not None and not between.startswith(after):
        raise ValueError("a value ends differently before another call")
    is_quote = len(after) > 1 and f"[{after}{one[KEY]}{after}]" in (_attempt(lambda: probe({KEY: [one[KEY]]})) or "")
    return replace(
        format,
        quote=after if is_quote else "",
        tags=dict.fromkeys(VALUES, tags["number"]) | tags,  # a value that is not written as JSON is asked for as JSON
        between=between and between[len(after) :],
        bare_closing=probe({}).split(NAME, 1)[1],
        bare_between=_attempt(lambda: _middle(probe({}, one))),
    )


def _middle(text: str) -> str:
    """What lies between the names of two calls."""
    _, middle, _ = text.split(NAME)
    return middle


def _attempt(probe: Callable[[], str]) -> str | None:
    try:
        return probe()
    except (ArchcError, ValueError, IndexError):
        return None


def _spelling(value: Any, text: str) -> str | None:
    spellings = json.dumps(value), json.dumps(value, separators=(",", ":")), str(value)
    return next((way for way in (spellings[2:] if isinstance(value, str) else spellings) if way in text), None)


def _shared(texts: list[str]) -> str:
    """Their common start, short of any tag in which they part."""
    start = common_start(*texts)
    return start[: start.rindex("<")] if start.rfind("<") > start.rfind(">") else start
