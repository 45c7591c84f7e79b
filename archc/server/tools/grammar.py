"""What an answer may be, as a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from archc.runtime.text.reply import Markup
from archc.server.schemas import MOST_PROPERTIES, RequestError
from archc.server.tools.call_format import DIGITS, KEY, CallFormat, Schemas, alternatives, listed, types_of

# With free whitespace, a model that the grammar keeps from what it wanted to write can pad without end.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
STRING_LIMITS = ("pattern", "format", "minLength", "maxLength")
SECTIONS = ("$defs", "definitions")
PLAIN_REFERENCE = re.compile(r"#/(\$defs|definitions)/([^/%~]+)")


class Grammar:
    """Each method adds rules, and returns the expression that matches its part."""

    def __init__(self, *, strict: bool = True) -> None:
        """Unless `strict`, a keyword of a schema that cannot be enforced is passed over, and not refused."""
        self._strict = strict
        self._rules = [r"TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,2}/"]

    def source(self, answers: Sequence[str], markup: Markup | None = None, *, reasoning: bool = False) -> str:
        """One of `answers`. With `markup`, reasoning may come first, and must end if the prompt has begun it."""
        start = f"({' | '.join(answers)})"
        if markup:
            lead = _quoted(markup.answer_starts[0]) if markup.answer_starts else "SPACE?"
            thought = f"{self._until(markup.end)} {lead}"
            start = f"{thought} {start}" if reasoning else f"({_quoted(markup.start)} {thought})? {start}"
        return "\n".join([f"start: {start}", *self._rules])

    def json(self, schema: Any) -> str:
        options = LAYOUT | {"lenient": not self._strict, "coerce_one_of": not self._strict}
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def calls(
        self, format: CallFormat, schemas: Schemas, *, several: bool, optional: bool, markup: Markup | None = None
    ) -> str:
        """Calls of these tools. If they are `optional`, any text may come before them, or in their place.

        That text may open with reasoning in `markup`, inside which the trigger starts no call.
        """
        index = len(self._rules)
        self._rules.append("")  # filled in below, since it refers to itself

        def ending(closing: str, between: str | None) -> str:
            more = f" | {_fixed(between)} rule{index}" if several and between is not None else ""
            return f"({_fixed(closing)}{more})"

        options = []
        for name, schema in schemas.items():
            arguments = self._tagged(format, schema) if format.tags else self.json(schema)
            if arguments:
                end = ending(format.closing, format.between)
                options.append(f"{_quoted(name)} {_fixed(format.after_name)} {arguments} {end}")
            if format.tags and not (arguments and schema.get("required")):
                options.append(f"{_quoted(name)} {ending(format.bare_closing, format.bare_between)}")
        self._rules[index] = f"rule{index}: {' | '.join(options)}"
        if not optional:
            return f"{_fixed(format.opening)} rule{index}"
        lead = "TEXT"
        if markup:
            unfinished = rf"/\s*/ {_quoted(markup.start)} (~(TEXT {_quoted(markup.end)} TEXT))"
            self._rules.append(f"{(lead := 'NOT_REASONING')}: TEXT & ~({unfinished})")
        return f"TEXT | {self._until(format.trigger, lead)} {_fixed(format.opening[len(format.trigger) :])} rule{index}"

    def _tagged(self, format: CallFormat, schema: dict[str, Any]) -> str:
        """At least one argument, in the schema's order. Built from the last back, as those from each on."""
        if is_composed(schema):
            raise RequestError("this model needs each tool's arguments listed in its `properties`", "tools")
        first = rest = ""
        required = {key for key in schema.get("required", ()) if isinstance(key, str)}
        for key, value in reversed(schema.get("properties", {}).items()):
            argument = self._rule(f"{_quoted(key)} ({self._value(format, key, value, schema)})")
            optional = key not in required
            first = self._rule(f"{argument} {rest}" + (f" | {first}" if optional and first else ""))
            rest = self._rule(f"({_fixed(format.separator)} {argument}){'?' * optional} {rest}")
        return first

    def _value(self, format: CallFormat, key: str, schema: Any, root: dict[str, Any]) -> str:
        schema = schema if isinstance(schema, dict) else {}
        plain = alternatives(schema, root)
        types, options = types_of(plain), []
        tags = {type: tuple(it.replace(KEY, key) for it in format.tags[type]) for type in types}
        if "string" in types:
            before, after = tags.pop("string")
            strings = [it for it in plain if "string" in types_of([it])]
            if all(listed(it) is not None for it in strings):
                words = [word for it in strings for word in listed(it) or () if isinstance(word, str)]
                options += [_quoted(before + word + after) for word in words]
            elif self._strict and any(limit in it for it in strings for limit in STRING_LIMITS):
                raise RequestError(
                    f"this model writes strings bare, so the limits on `{key}` cannot be enforced; turn `strict` off",
                    "tools",
                )
            else:
                options.append(f"{_quoted(before)} {self._until(after)}")
        for before, after in dict.fromkeys(tags.values()):
            alike = [type for type in tags if tags[type] == (before, after)]
            narrowed = schema if alike == types else {"allOf": [schema, {"type": alike}]}
            options.append(f"{_quoted(before)} {self.json(narrowed | _definitions_for(schema, root))} {_quoted(after)}")
        if not options:
            raise RequestError(f"the schema of `{key}` allows no value", "tools")
        return " | ".join(options)

    def _until(self, marker: str, text: str = "TEXT") -> str:
        return self._rule(f"{text} {_quoted(marker)}", "[lazy]")

    def _rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name


def is_composed(schema: dict[str, Any]) -> bool:
    return any(keyword in schema for keyword in ("$ref", "allOf", "anyOf", "oneOf"))


def check_width(schema: dict[str, Any], param: str) -> None:
    """Refuse an object with more than `MOST_PROPERTIES`. `param` is the request's parameter that has the schema."""
    for part in _objects_in(schema):
        for names in (part.get("properties"), part.get("required")):
            if isinstance(names, dict | list) and len(names) > MOST_PROPERTIES:
                raise RequestError(
                    f"an object in `{param}` has {len(names):,} properties, and the limit is {MOST_PROPERTIES:,}", param
                )


def _definitions_for(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """Those of `root` that a part of it refers to. With all of them in every part, a grammar would be quadratic."""
    sections = {name: root[name] for name in SECTIONS if isinstance(root.get(name), dict)}
    pending, needed = [schema], {name: dict[str, Any]() for name in sections}
    while pending:
        for reference in (it["$ref"] for it in _objects_in(pending.pop()) if isinstance(it.get("$ref"), str)):
            if not (match := PLAIN_REFERENCE.fullmatch(reference)):
                return sections  # llguidance will find what it names
            section, name = match.groups()
            if name in sections.get(section, ()) and name not in needed[section]:
                needed[section][name] = sections[section][name]
                pending.append(needed[section][name])
    return needed


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Every JSON object at any depth of a value."""
    pending = [value]
    while pending:
        match pending.pop():
            case dict(found):
                yield found
                pending += found.values()
            case list(items):
                pending += items


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _fixed(text: str) -> str:
    return " /[0-9]{1,9}/ ".join(map(_quoted, DIGITS.split(text)))
