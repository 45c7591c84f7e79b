"""How a model writes tool calls, and reading them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

Calls = list[tuple[str, dict[str, Any]]]  # the name and arguments of each
Schemas = Mapping[str, dict[str, Any]]  # of each tool's arguments, by its name

TYPES = ("string", "number", "boolean", "null", "array", "object")
KEY = "probe_key"  # stands for an argument's key in a tag that repeats it
MOST_ALTERNATIVES = 256  # a schema may refer to itself
PYTHON = {"True": True, "False": False, "None": None}
DIGITS = re.compile("[0-9]+")


@dataclass(frozen=True)
class CallFormat:
    """The fixed text around names and arguments. Digits in it stand for any number, such as a call's index."""

    opening: str  # before the first name
    after_name: str
    closing: str  # after the last call's arguments
    between: str | None  # from one call's arguments to the next name; None if there is only ever one call
    trigger: str  # the start of `opening` that tells calls from an answer
    named_ids: bool = False  # the template writes a call's id in place of its name

    # Arguments are one JSON object, unless there are `tags`: for each JSON type, the text before and after a value.
    tags: dict[str, tuple[str, str]] = field(default_factory=dict)
    separator: str = ""  # before each key but the first
    bare_closing: str = ""  # these two follow the name of a call that has no arguments
    bare_between: str | None = None

    def parse(self, text: str, schemas: Schemas) -> Calls | None:
        """The calls in a text that starts with the trigger, or None if they are not whole."""
        reader, calls = _Reader(text), Calls()
        with suppress(ValueError):
            reader.need(self.opening)
            while True:
                calls.append((name := reader.one_of(schemas), {}))
                if self.tags and reader.rest_is(self.bare_closing):
                    return calls
                if self.tags and reader.take(self.bare_between):
                    continue
                reader.need(self.after_name)
                calls[-1][1].update(self._tagged(reader, schemas[name]) if self.tags else reader.json())
                if reader.rest_is(self.closing):
                    return calls
                reader.need(self.between)
        return None

    def _tagged(self, reader: "_Reader", schema: dict[str, Any]) -> dict[str, Any]:
        properties, arguments = schema.get("properties", {}), {}
        while True:
            key = reader.one_of(properties)
            arguments[key] = self._value(reader, key, types_of(alternatives(properties[key], schema)))
            if reader.rest_is(self.closing) or reader.sees(self.between) or not reader.take(self.separator):
                return arguments

    def _value(self, reader: "_Reader", key: str, types: list[str]) -> Any:
        """Where the tags do not give its type, a value is a string only if it is nothing else."""
        start = reader.at
        for type in sorted(types, key=lambda type: type == "string"):
            before, after = (it.replace(KEY, key) for it in self.tags[type])
            with suppress(ValueError):
                reader.at = start
                reader.need(before)
                value = reader.until(after) if type == "string" else reader.json()
                reader.need(after)
                if isinstance(value, str) == (type == "string"):
                    return value
        raise ValueError(key)


def alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """A schema as plain ones, of which a value must meet one. `root` holds its definitions."""
    pending, plain = [schema], list[dict[str, Any]]()
    for _ in range(MOST_ALTERNATIVES):
        if not pending:
            return plain
        match pending.pop():
            case {"$ref": str(reference)}:
                section, _slash, name = reference.removeprefix("#/").partition("/")
                pending.append(root[section].get(name, {}) if isinstance(root.get(section), dict) else {})
            case {"anyOf": list(options)} | {"oneOf": list(options)}:
                pending += options
            case other:
                plain.append(other if isinstance(other, dict) else {})
    return [{}]


def types_of(schemas: list[dict[str, Any]]) -> list[str]:
    """The `TYPES` that any of these plain schemas allows."""
    named = " ".join(str(it.get("type") or _listed_types(it) or TYPES) for it in schemas).replace("integer", "number")
    return [it for it in TYPES if it in named]


def listed(schema: dict[str, Any]) -> list[Any] | None:
    """The only values that a plain schema allows, if it lists them."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _listed_types(schema: dict[str, Any]) -> list[str]:
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return [names.get(type(it), "number") for it in listed(schema) or ()]


# For a model whose template has no tools, or has them in a form that cannot be learnt.
OWN_FORMAT = CallFormat(
    opening='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    closing="}\n</tool_call>",
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    trigger="<tool_call>",
)


def call_id(format: CallFormat, name: str, number: str) -> str:
    return f"functions.{name}:{number}" if format.named_ids else number.rjust(9, "0")


class _Reader:
    """Raises ValueError where the text does not go on as asked."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def sees(self, fixed: str | None) -> re.Match[str] | None:
        return None if fixed is None else _pattern(fixed).match(self.text, self.at)

    def rest_is(self, fixed: str) -> bool:
        match = self.sees(fixed)
        return match is not None and not self.text[match.end() :].strip()

    def take(self, fixed: str | None) -> bool:
        if match := self.sees(fixed):
            self.at = match.end()
        return match is not None

    def need(self, fixed: str | None) -> None:
        if not self.take(fixed):
            raise ValueError(fixed)

    def one_of(self, words: Mapping[str, Any]) -> str:
        word = max((it for it in words if self.text.startswith(it, self.at)), key=len)
        self.at += len(word)
        return word

    def until(self, fixed: str) -> str:
        start, self.at = self.at, self.text.index(fixed, self.at)
        return self.text[start : self.at]

    def json(self) -> Any:
        if self.text.startswith(tuple(PYTHON), self.at):
            return PYTHON[self.one_of(PYTHON)]
        value, self.at = json.JSONDecoder(strict=False).raw_decode(self.text, self.at)
        return value


def _pattern(fixed: str) -> re.Pattern[str]:
    return re.compile(DIGITS.pattern.join(map(re.escape, DIGITS.split(fixed))))
