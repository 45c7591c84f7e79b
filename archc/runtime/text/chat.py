"""Chat templates: messages in, a prompt's text out, as transformers renders it."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, meta
from jinja2.sandbox import SandboxedEnvironment

from archc.arguments import wrong
from archc.errors import ArchcError, describe

Messages = Sequence[Mapping[str, Any]]

GENERATION = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")  # a block that only marks text for training
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates and clients use all three
SWITCHES = ("add_generation_prompt", "enable_thinking")  # a template that lacks one may already do as it says
# The `plain` filter puts this on both sides of its text. It is random, so that no message can hold it.
PLAIN = f"\0{secrets.token_hex(16)}\0"
_NUMBER = secrets.token_hex(16)  # `json` can write an exact number only as a string, whose quotes this marks
# Called after each piece that a template writes. A server sets it, and raises from it to end a rendering early.
WHILE_RENDERING = ContextVar[Callable[[], None]]("while_rendering", default=lambda: None)


class ChatTemplate:
    """A Jinja template, which runs in a sandbox. `variables` are those of every call, such as `bos_token`."""

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self.source, self.variables = GENERATION.sub(r"\1 \2with \3", source), variables

    def render(self, messages: Messages, /, **options: Any) -> str:
        """The prompt, with `PLAIN` around each piece that must be tokenised alone and without special tokens."""
        if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
            raise wrong("prompt", "a string or a list of messages", messages)
        return self._render([self._normalised(message) for message in messages], options)

    def reads(self, variable: str) -> bool:
        return variable in self._undeclared

    def check(self, options: Mapping[str, Any]) -> None:
        """Refuse options that the template would pass over."""
        for name, value in options.items():
            if name in ("tools", "documents"):
                if value and not self.reads(name):
                    raise ArchcError(f"this model's chat template takes no `{name}`; describe them in a message")
            elif name == "messages" or not (name in SWITCHES or self.reads(name)):
                known = sorted(self._undeclared - {"messages", *self.variables})
                raise ArchcError(
                    f"unknown option `{name[:200]}`: this model's chat template reads {', '.join(known) or 'none'}"
                )

    @cached_property
    def takes_later_instructions(self) -> bool:
        """Whether a system message may come after the first turn. Many templates would refuse it, or drop one."""
        roles = ("system", "user", "assistant", "system", "user")
        try:
            prompt = self._render([{"role": role, "content": f"probe {at}"} for at, role in enumerate(roles)], {})
        except ArchcError:
            return False
        return "probe 0" in prompt and "probe 3" in prompt

    @cached_property
    def compiled(self) -> Template:
        try:
            return _SANDBOX.from_string(self.source)
        except Exception as error:
            raise ArchcError(f"the chat template failed: {error}") from None

    def _render(self, messages: Messages, options: Mapping[str, Any]) -> str:
        template, defaults = self.compiled, {"tools": None, "documents": None, "add_generation_prompt": True}
        pieces, check = [], WHILE_RENDERING.get()
        try:
            # Kimi K2's template changes lists of its own, so the sandbox allows that, and gets copies of ours.
            for piece in template.generate(_copied({**self.variables, **defaults, **options, "messages": messages})):
                pieces.append(piece)
                check()
            return "".join(pieces)
        except Exception as error:  # a template is a small program, and may fail in any way
            raise ArchcError(f"the chat template failed: {error}") from None

    def _normalised(self, message: Any) -> dict[str, Any]:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise wrong("message", 'a dict such as {"role": "user", "content": "..."}', message)
        message = {key: value for key, value in message.items() if value is not None}
        if reasoning := [message[key] for key in REASONING_KEYS if key in message]:
            message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
        if isinstance(parts := message.get("content"), list):
            text = join_parts(parts)
            message["content"] = parts if self._takes_parts else text
        if "content" not in message and message.get("tool_calls"):
            message["content"] = self._no_content
        return message

    @cached_property
    def _no_content(self) -> str | None:
        """The content of a message that only calls. Most templates need a string, but some make it one more turn."""

        def probe(content: str | None) -> str:
            call = {"id": "0" * 9, "type": "function", "function": {"name": "probe", "arguments": {}}}
            answer = {"role": "assistant", "content": content, "tool_calls": [call]}
            return self._render([{"role": "user", "content": "probe"}, answer], {})

        try:
            return None if len(probe(None)) < len(probe("")) else ""
        except ArchcError:
            return ""

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether a content list renders as its text does. Many templates would print the list, or drop it."""

        def probe(content: Any) -> str:
            return self._render([{"role": role, "content": content} for role in ("system", "user", "assistant")], {})

        try:
            return probe([{"type": "text", "text": "probe"}]) == probe("probe")
        except ArchcError:
            return False

    @cached_property
    def _undeclared(self) -> set[str]:
        return meta.find_undeclared_variables(self.compiled.environment.parse(self.source))


def read_template(path: str | PathLike[str]) -> str:
    """The source of a template that compiles."""
    try:
        source = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ArchcError(f"cannot read the chat template: {describe(error)}") from None
    except UnicodeError:
        raise ArchcError(f"the chat template {path} is not UTF-8 text") from None
    if not ChatTemplate(source, {}).reads("messages"):
        raise ArchcError(f"{path} is not a Jinja chat template, since it never reads `messages`")
    return source


def join_parts(parts: list[Any]) -> str:
    """The text of one of OpenAI's content lists."""
    for part in parts:
        if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise wrong("content", 'text, or a list of parts such as {"type": "text", "text": "..."}', part)
    return "\n".join(part["text"] for part in parts)


def _in_call_order(messages: Messages) -> list[Mapping[str, Any]]:
    """Each run of tool results sorted as their calls were, for formats that match the two by position."""
    ordered: list[Mapping[str, Any]] = []
    for results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        ids = [call.get("id") for call in ordered[-1].get("tool_calls", ())] if results and ordered else []
        if ids and all(result.get("tool_call_id") in ids for result in run):
            run.sort(key=lambda result: ids.index(result.get("tool_call_id")))
        ordered += run
    return ordered


class ExactNumber(Decimal):
    """A number in a call's arguments that a float would round."""

    def __repr__(self) -> str:
        return str(self)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    def marked(number: Any) -> str:
        if not isinstance(number, ExactNumber):
            raise TypeError(f"a {type(number).__name__} cannot be written as JSON")
        return f"{_NUMBER}{number}{_NUMBER}"

    text = json.dumps(value, ensure_ascii=ensure_ascii, default=marked, **options)
    return text.replace(f'"{_NUMBER}', "").replace(f'{_NUMBER}"', "")


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


_SANDBOX = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
_SANDBOX.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
_SANDBOX.filters.update(
    tojson=to_json,
    from_json=lambda value: json.loads(value or "{}") if isinstance(value, str) else value,
    plain=lambda value: f"{PLAIN}{value}{PLAIN}",
    in_call_order=_in_call_order,
)
