"""How a model writes tool calls."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from archc.runtime.text.chat import to_json

Schemas = Mapping[str, dict[str, Any]]  # of each tool's arguments, by its name

KEY = "probe_key"  # stands for an argument's key in a tag that repeats it
HEAD = '{"name": "'  # begins a call that is one JSON object
# How Llama's models begin a call, which no marker announces unless they write `PYTHON_TAG`.
HEADS = (HEAD, '{"name":"', '{\n    "name": "', '{"type": "function", "name": "')
PYTHON_TAG = "<|python_tag|>"
ATOM = re.compile(r"(?P<space>\s+)|(?P<id>(\[CALL_ID\])?[0-9]{9})|(?P<number>[0-9]+)|.")


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object, whose numbers are spelt as the model wrote them


@dataclass(frozen=True)
class CallFormat:
    """The fixed text around names and arguments. Digits in it stand for any number or id, such as a call's index."""

    opening: str  # before the first name
    after_name: str
    closing: str  # after the last call's arguments
    between: str | None  # from one call's arguments to the next name; None if there is only ever one call
    trigger: str  # the start of `opening` that tells calls from an answer; empty if the call itself must tell
    named_ids: bool = False  # the template writes a call's id in place of its name

    # Arguments are one JSON object, unless there are `tags`: for each JSON type, the text before and after a value.
    tags: dict[str, tuple[str, str]] = field(default_factory=dict)
    separator: str = ""  # before each key but the first
    bare_closing: str = ""  # these two follow the name of a call that has no arguments
    bare_between: str | None = None
    quote: str = ""  # if not empty, it stands around the strings in lists and objects, whose keys are bare

    @property
    def is_one_object(self) -> bool:
        """Whether a call's name and arguments are members of one JSON object."""
        return self.opening.endswith(HEAD) and self.closing.startswith("}") and not self.tags

    @property
    def has_typed_tags(self) -> bool:
        """Whether the tags tell a string from other values."""
        return self.tags["string"] != self.tags["number"]

    def triggers(self, names: Iterable[str]) -> list[str]:
        if self.trigger:
            return [self.trigger]
        return [PYTHON_TAG, *(f'{head}{name}"' for name in names for head in HEADS)]

    def call_id(self, name: str, number: int) -> str:
        return f"functions.{name}:{number}" if self.named_ids else f"{number:09}"

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """The text of calls that each have at least one argument, if the format has tags."""
        written = [name + self.after_name + self._arguments(arguments) for name, arguments in calls]
        return self.opening + (self.between or "").join(written) + self.closing

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if not self.tags:
            return to_json(arguments)
        before, after = self.tags["string"]
        return self.separator.join(
            f"{key}{before.replace(KEY, key)}{value}{after.replace(KEY, key)}" for key, value in arguments.items()
        )


# For a model whose template writes no calls, or writes them in a form that cannot be learnt.
OWN_FORMAT = CallFormat(
    opening=f"<tool_call>\n{HEAD}",
    after_name='", "arguments": ',
    closing="}\n</tool_call>",
    between=f"}}\n</tool_call>\n<tool_call>\n{HEAD}",
    trigger="<tool_call>",
)
# Granite 3's template asks for this in words, and leaves calls out of the history.
GRANITE_FORMAT = CallFormat(f"<|tool_call|>[{HEAD}", '", "arguments": ', "}]", f"}}, {HEAD}", "<|tool_call|>")
# The calls of gpt-oss are messages with headers, which the module `harmony` reads and constrains.
HARMONY_FORMAT = CallFormat(" to=functions.", "<|channel|>commentary json<|message|>", "", None, "to=")


def pattern(fixed: str, *, loose: bool = False) -> str:
    """A format's fixed text as a regular expression, for both Python and llguidance.

    Its whitespace may be left out. If `loose`, which is only for Python, there may be any beside its punctuation.
    """
    parts = []
    for atom in ATOM.finditer(fixed):
        if atom["space"]:
            parts.append(r"\s*+" if loose else f"(?:{escaped(atom[0])})?")
        elif atom["id"]:  # Mistral's models may leave the id out
            lead = atom[0].rstrip("0123456789")
            parts.append(f"(?:{escaped(lead)}[0-9A-Za-z]{{1,32}}){'?' * bool(lead)}")
        elif atom["number"]:
            parts.append("[0-9]{1,9}")
        elif loose:
            parts.append(r"\s*+" * (atom[0] in "<})]") + escaped(atom[0]) + r"\s*+" * (atom[0] in ">{([],"))
        else:
            parts.append(escaped(atom[0]))
    return "".join(parts).removesuffix(r"\s*+")


def escaped(text: str) -> str:
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda found: f"\\x{ord(found[0]):02x}", text)
