"""Reading the calls in what a model wrote."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

from archc.server.tools.call_format import HEAD, KEY, PYTHON_TAG, Call, CallFormat, Schemas, pattern
from archc.server.tools.schema import Resolver, types_of

T = TypeVar("T")

SPACE, NAME = re.compile(r"\s*"), re.compile(r"[\w.-]+")
BARE_KEY = re.compile(r"""[^\s<>"'=:,(){}\[\]][^\n<>"'=:,(){}\[\]]*""")
NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
STRING = re.compile(r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'""", re.DOTALL)
ESCAPE = re.compile(r"""\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(["'/\\bfnrt]))""")
CONTROLS = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))
WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
WORD = re.compile("|".join(WORDS))
TYPES_BY_START = {'"': "string", "t": "boolean", "f": "boolean", "n": "null", "[": "array", "{": "object"}


def split_calls(text: str, format: CallFormat, schemas: Schemas) -> tuple[str, list[Call]]:
    """The text that is no call, and the calls. One that is not whole stays text."""
    reader = _CallReader(text, format, schemas)
    trigger = re.compile("|".join(map(re.escape, format.triggers(schemas))))
    texts, calls, start = [], [], 0
    while found := trigger.search(text, reader.at):
        reader.at = found.start()
        if run := reader.attempt(reader.calls):
            texts.append(text[start : found.start()])
            calls += run
            start = reader.at
        else:
            reader.at = found.end()
    texts.append(text[start:])
    rest = "".join(f"\n{part.strip()}" for part in texts if part.strip()) if calls else text
    return (rest if format.trigger else rest.replace(PYTHON_TAG, "")), calls


class ValueReader:
    """Reads values as JSON or Python has them, and returns each as JSON text, so that no number is rounded.

    Its methods raise ValueError where the text does not go on as they expect. `quote` is that of `CallFormat`.
    """

    def __init__(self, text: str, quote: str = "") -> None:
        self.text, self.at, self._quote = text, 0, quote

    def attempt(self, read: Callable[[], T]) -> T | None:
        """What `read` gives, or None with the position unchanged."""
        start = self.at
        with suppress(ValueError, RecursionError):
            return read()
        self.at = start
        return None

    def match(self, expected: re.Pattern[str]) -> str:
        if not (found := expected.match(self.text, self.at)):
            raise ValueError(expected)
        self.at = found.end()
        return found[0]

    def value(self) -> str:
        self.match(SPACE)
        if self._sees("{"):
            return object_of(self.members())
        if self._sees("["):
            return f"[{', '.join(self.value() for _ in self._items('[', ']'))}]"
        if (string := self._string()) is not None:
            return string_of(string)
        return WORDS[self.match(WORD)] if WORD.match(self.text, self.at) else self.match(NUMBER)

    def members(self) -> dict[str, str]:
        members = {}
        for _ in self._items("{", "}"):
            key = self._string()
            key = self.match(BARE_KEY).rstrip() if key is None else key
            self._skip(":")
            members[key] = self.value()
        return members

    def _items(self, opening: str, closing: str) -> Iterator[None]:
        """Yields at the start of each item, for the caller to read it."""
        self._skip(opening)
        while not self._sees(closing):
            yield
            self.match(SPACE)
            if not self._sees(closing):
                self._skip(",")
        self.at += len(closing)

    def _string(self) -> str | None:
        if self._quote and self._sees(self._quote):
            start = self.at + len(self._quote)
            end = self.text.index(self._quote, start)
            self.at = end + len(self._quote)
            return self.text[start:end]
        if not (self._sees('"') or self._sees("'")):
            return None
        return ESCAPE.sub(_unescaped, self.match(STRING)[1:-1])

    def _sees(self, text: str) -> bool:
        return self.text.startswith(text, self.at)

    def _skip(self, punctuation: str) -> None:
        self.match(SPACE)
        if not self._sees(punctuation):
            raise ValueError(punctuation)
        self.at += len(punctuation)
        self.match(SPACE)


class _CallReader(ValueReader):
    def __init__(self, text: str, format: CallFormat, schemas: Schemas) -> None:
        super().__init__(text, format.quote)
        self._format, self._schemas = format, schemas
        self._keys: list[str] = []  # of the tool whose call is being read, longest first
        self._unended = set[str]()  # tags that end no string from here on, so a model that loops is read only once

    def calls(self) -> list[Call]:
        """Those from an opening to its closing."""
        format = self._format
        if not format.trigger:
            self._take(PYTHON_TAG)
        self._need(format.opening.removesuffix(HEAD) if format.is_one_object else format.opening)
        call, closing, between = self._call()
        calls = [call]
        while True:
            end = self.at
            if not (self._take(between) and (more := self.attempt(self._call))):
                self.at = end
                self._need(closing)
                return calls
            call, closing, between = more
            calls.append(call)

    def _call(self) -> tuple[Call, str, str | None]:
        """A call, with the closing and the text before another name, of which one must follow it."""
        format = self._format
        if format.is_one_object:  # Llama parts calls with a semicolon, though its template writes only one
            between = format.between[1:].removesuffix(HEAD) if format.between else ";"
            return self._object_call(), format.closing[1:], between
        self.match(SPACE)
        name = self.match(NAME)
        if format.tags and (self._comes(format.bare_closing) or self._comes(format.bare_between)):
            return Call(name, "{}"), format.bare_closing, format.bare_between
        self._need(format.after_name)
        arguments = self._tagged(self._schemas.get(name, {})) if format.tags else self.members()
        return Call(name, object_of(arguments)), format.closing, format.between

    def _object_call(self) -> Call:
        members = self.members()
        name, given = json.loads(members.get("name", "null")), members.get("arguments", members.get("parameters"))
        if not isinstance(name, str) or not (given or self._format.trigger):
            raise ValueError("this object is no call")
        if given and given.startswith('"'):
            given = object_of(ValueReader(json.loads(given)).members())
        if given and not given.startswith("{"):
            raise ValueError("the arguments are no object")
        return Call(name, given or "{}")

    def _tagged(self, schema: dict[str, Any]) -> dict[str, str]:
        resolver, arguments = Resolver(schema), {}
        objects = resolver.alternatives(schema)
        self._keys = sorted({key for plain in objects for key in plain.get("properties", ())}, key=len, reverse=True)
        while True:
            key = self._key()
            listed = [plain["properties"][key] for plain in objects if key in plain.get("properties", ())]
            schemas = listed or [plain.get("additionalProperties") or {} for plain in objects]
            arguments[key] = self._argument(key, resolver.alternatives({"anyOf": schemas}))
            if self._ends_call():
                return arguments
            self._need(self._format.separator)

    def _key(self) -> str:
        """A key that the tag of some value follows."""
        self.match(SPACE)
        start, unknown = self.at, BARE_KEY.match(self.text, self.at)
        for key in [*filter(self._sees, self._keys), *([unknown[0]] if unknown else [])]:
            self.at = start + len(key)
            if any(self._comes(before, key) for before, _ in self._format.tags.values()):
                return key
        raise ValueError("no key")

    def _argument(self, key: str, alternatives: list[dict[str, Any]]) -> str:
        """Where the tags do not give a value's type, the schema does."""
        start = self.at
        string = self.attempt(lambda: self._bare_string(key))
        if string is not None and self._format.has_typed_tags:
            return string_of(string)
        string_end, self.at = self.at, start
        others = dict.fromkeys(tags for type, tags in self._format.tags.items() if type != "string")
        for before, after in others:
            if value := self.attempt(lambda: self._between(before, after, key)):  # noqa: B023, since it runs at once
                if string is None or not _is_string(string, value, alternatives):
                    return value
                break
        if string is None:
            raise ValueError(key)
        self.at = string_end
        return string_of(string)

    def _between(self, before: str, after: str, key: str) -> str:
        self._need(before, key)
        value = self.value()
        self._need(after, key)
        return value

    def _bare_string(self, key: str) -> str:
        """It runs to the first closing tag after which the call goes on, so it may hold that tag itself."""
        before, after = self._format.tags["string"]
        self._need(before.rstrip(), key)
        start, tag = self.at, (after.strip() or after).replace(KEY, key)
        while tag not in self._unended and (end := self.text.find(tag, self.at)) >= 0:
            self.at = resume = end + len(tag)
            goes_on = self._ends_call() or (self._take(self._format.separator) and self.attempt(self._key) is not None)
            self.at = resume
            if goes_on:  # the whitespace inside the tags is the format's, but only as much as the template writes
                padded = self.text[start:end].removeprefix(before[len(before.rstrip()) :])
                return padded.removesuffix(after[: len(after) - len(after.lstrip())])
        self._unended.add(tag)
        raise ValueError(tag)

    def _ends_call(self) -> bool:
        return bool(self._comes(self._format.closing) or self._comes(self._format.between))

    def _comes(self, fixed: str | None, key: str = KEY) -> re.Match[str] | None:
        return None if fixed is None else _compiled(fixed, key if KEY in fixed else KEY).match(self.text, self.at)

    def _take(self, fixed: str | None, key: str = KEY) -> bool:
        if found := self._comes(fixed, key):
            self.at = found.end()
        return found is not None

    def _need(self, fixed: str, key: str = KEY) -> None:
        if not self._take(fixed, key):
            raise ValueError(fixed)


def object_of(members: dict[str, str]) -> str:
    return "{" + ", ".join(f"{string_of(key)}: {value}" for key, value in members.items()) + "}"


def string_of(text: str) -> str:
    """Escapes may have left surrogates. A pair becomes its character, and half of one an escape again."""
    joined = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return json.dumps(joined, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _is_string(text: str, value: str, alternatives: list[dict[str, Any]]) -> bool:
    """Whether a bare text is a string, though it can also be read as the JSON `value`."""
    type = TYPES_BY_START.get(value[0]) or ("integer" if value.lstrip("-").isdigit() else "number")
    strings = [plain for plain in alternatives if "string" in types_of(plain)]
    if any(text in plain.get("enum", ()) for plain in strings):
        return True
    if all("enum" in plain for plain in strings):
        return False
    return type == "string" or text != text.strip() or all(type not in types_of(plain) for plain in alternatives)


def _unescaped(escape: re.Match[str]) -> str:
    *codes, letter = escape.groups()
    return CONTROLS.get(letter, letter) if letter else chr(int(next(filter(None, codes)), 16))


@lru_cache(maxsize=256)
def _compiled(fixed: str, key: str) -> re.Pattern[str]:
    return re.compile(r"\s*+" + re.escape(key).join(pattern(part, loose=True) for part in fixed.strip().split(KEY)))
