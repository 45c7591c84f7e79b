"""The grammar of the values that a schema allows, as a model's family spells them and with keys in any order."""

import json
from collections.abc import Callable
from typing import Any

from archc.server.schemas import RequestError
from archc.server.tools.call_format import escaped
from archc.server.tools.reading import NUMBER
from archc.server.tools.rules import GAP, Rules, either, quoted
from archc.server.tools.schema import BOUNDS, InexactError, Plain, Resolver, type_of, types_of

COMMA, COLON = f"/,{GAP}/", "/: ?/"
HEX = "[0-9a-fA-F]"
# One character each, so a pair of surrogates is one escape.
JSON_ESCAPES = (
    rf"\\[\x22\\\x2fbfnrt]|\\u(?:[0-9a-cefA-CEF]{HEX}{{3}}|[dD][0-7]{HEX}{{2}}"
    rf"|[dD][89abAB]{HEX}{{2}}\\u[dD][c-fC-F]{HEX}{{2}})"
)
PYTHON_ESCAPES = rf"{JSON_ESCAPES}|\\\x27|\\x{HEX}{{2}}|\\U000{HEX}{{5}}"
BARE_KEY = r"/[0-9A-Za-z_$@\x80-\x{10ffff}][0-9A-Za-z_$@.\x2f \x80-\x{10ffff}-]*/"
# A rule's parameter has 64 bits. The first say which keys were written, and the others count further required ones.
TRACKED = 48
LARGEST_LOOSE_LIMIT = 2**31


class Values:
    """For the parts of the schema `root`. Each method returns an expression.

    Unless `strict`, only the shape is enforced, and nothing is refused: types, keys, listed values, lengths and bounds.
    `python` also allows Python's spellings, and `quote` is that of `CallFormat`.
    """

    def __init__(
        self, rules: Rules, root: dict[str, Any], *, strict: bool, python: bool = False, quote: str = ""
    ) -> None:
        self.resolver = Resolver(root, exact=strict)
        self._rules, self._python, self._quote = rules, python, quote
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, Any]] = []

    def value(self, schema: Any) -> str:
        """A schema may refer to itself, or through a long chain, so its parts wait in a queue for their rules."""
        if (key := json.dumps(schema)) in self._names:
            return self._names[key]
        name = self._names[key] = self._rules.name()
        is_outermost = not self._pending
        self._pending.append((name, schema))
        if is_outermost:
            for waiting, part in self._pending:
                self._rules.define(waiting, self._value(part))
            self._pending.clear()
        return name

    def alternatives(self, schema: Any) -> list[Plain]:
        if not (found := self.resolver.alternatives(schema)):
            self.resolver.pass_over("type")
        return found or [{}]

    def typed(self, plain: Plain, type: str) -> list[str]:
        """The ways to write those values of a plain schema that have this type."""
        if "enum" in plain:
            return [self._constant(value) for value in self.listed(plain, type)]
        match type:
            case "string":
                return [self._string(plain)]
            case "number" | "integer":
                return [] if type == "integer" and "number" in types_of(plain) else [self._number(plain, type)]
            case "boolean":
                return [self._constant(True), self._constant(False)]
            case "null":
                return [self._constant(None)]
            case "array":
                return [self._array(plain)]
        return [self._object(plain)]

    def listed(self, plain: Plain, type: str) -> list[Any]:
        for keyword in plain.keys() - {"type", "enum"}:
            self.resolver.pass_over(keyword)
        return [value for value in plain["enum"] if type_of(value) == type]

    def count(self, plain: Plain, kind: str) -> tuple[int, int | None]:
        """The least and most of a string's "Length" or a list's "Items"."""
        least, most = plain.get(f"min{kind}", 0), plain.get(f"max{kind}")
        if least > min(LARGEST_LOOSE_LIMIT if most is None else most, LARGEST_LOOSE_LIMIT):
            self.resolver.pass_over(f"min{kind}")
            return 0, None
        return least, None if most is None or most >= LARGEST_LOOSE_LIMIT - 1 else most  # no answer is so long

    def text_until(self, plain: Plain, end: str) -> str:
        """A string that is not escaped, and the tag that ends it. Whitespace in front of the tag may be left out."""
        ends, text = either([quoted(end), quoted(end.lstrip() or end)]), f"/(?s:.){self._repeats(plain)}/"
        if least := self.count(plain, "Length")[0]:  # an early end must not pass for some of the characters
            return self._rules.rule(f"({text} {ends}) & ~(/(?s:.){{0,{least - 1}}}/ {ends} TEXT)", "[lazy]")
        return self._rules.until(ends, text)

    def members(
        self, plain: Plain, member: Callable[[str | None, Any], str], separator: str, closing: str
    ) -> tuple[str, bool]:
        """At least one member and then `closing`, and whether there may be none. It is empty if there can be none.

        `member` gives the expression for a key and its schema. The key None stands for any that is not listed.
        """
        others, required = plain.get("additionalProperties", True), dict.fromkeys(plain.get("required", ()))
        schemas = dict.fromkeys(required, others) | plain.get("properties", {})
        keys = [*required, *(key for key, schema in schemas.items() if key not in required and schema is not False)]
        first, rest, options = self._rules.name(), self._rules.name(), []
        for index, key in enumerate(keys):
            written = member(key, schemas[key])
            if index < TRACKED:
                options.append(f"{written} {rest}::set_bit({index}) %if bit_clear({index})")
            elif key in required:
                options.append(f"{written} {rest}::incr([{TRACKED}:64]) %if eq([{TRACKED}:64], {index - TRACKED})")
            else:
                options.append(f"{written} {rest}::_")
        if others is not False and (written := member(None, others)):
            if not options:
                return f"{written} ({separator} {written})* {closing}", True
            options.append(f"{written} {rest}::_")
        if not options:
            return "", True

        def have(count: int) -> str:
            bits = f"is_ones([0:{min(count, TRACKED)}])" if count else "true"
            return f"and({bits}, eq([{TRACKED}:64], {count - TRACKED}))" if count > TRACKED else bits

        may_repeat = any(option.endswith("::_") for option in options)
        more = f"{separator} {first}::_" + ("" if may_repeat else f" %if not({have(len(keys))})")
        self._rules.define(f"{first}::_", "\n | ".join(options))
        self._rules.define(f"{rest}::_", f"{more}\n | {closing} %if {have(len(required))}")
        return f"{first}::0x0", not required

    def other_key(self, plain: Plain, any_key: str, spell: Callable[[str], str]) -> str:
        listed = [spell(key) for key in (*plain.get("properties", ()), *plain.get("required", ()))]
        return self._rules.terminal(f"{any_key} & ~{either(listed)}") if listed else any_key

    def _value(self, schema: Any) -> str:
        try:
            alternatives = self.alternatives(schema)
            return either(
                [way for plain in alternatives for type in types_of(plain) for way in self.typed(plain, type)]
            )
        except InexactError as error:
            if self._quote:
                raise unenforceable(error) from None
            return self._rules.json(self.resolver.standalone(schema))

    def _constant(self, value: Any) -> str:
        match value:
            case str():
                return self._text(value)
            case list():
                items = f" {COMMA} ".join(map(self._constant, value))
                return f"(/\\[{GAP}/ {items} /{GAP}\\]/)"
            case dict():
                properties = {key: {"const": item} for key, item in value.items()}
                return self._object({"properties": properties, "required": [*value], "additionalProperties": False})
        return either([quoted(json.dumps(value)), *[quoted(repr(value))] * self._python])

    def _text(self, text: str) -> str:
        if self._quote:
            return quoted(self._quote + text + self._quote)
        spellings = [json.dumps(text, ensure_ascii=False), json.dumps(text), *[repr(text)] * self._python]
        return either([quoted(spelling) for spelling in spellings])

    def _repeats(self, plain: Plain) -> str:
        """How many characters a string has, as a regular expression says it."""
        least, most = self.count(plain, "Length")
        return f"{{{least},{'' if most is None else most}}}"

    def _string(self, plain: Plain) -> str:
        if self.resolver.exact and (limits := sorted(plain.keys() & {"pattern", "format"})):
            if self._quote:
                raise InexactError(limits[0])
            return self._rules.json(_only(plain, "pattern", "format", "minLength", "maxLength") | {"type": "string"})
        if self._quote:
            return f"({quoted(self._quote)} {self.text_until(plain, self._quote)})"
        repeats = self._repeats(plain)
        escapes, marks = (PYTHON_ESCAPES, "\"'") if self._python else (JSON_ESCAPES, '"')
        ways = [rf"{mark}(?:[^{mark}\\\x00-\x1f]|{escapes}){repeats}{mark}" for mark in map(escaped, marks)]
        return self._rules.terminal(f"/{'|'.join(ways)}/")

    def _number(self, plain: Plain, type: str) -> str:
        if self.resolver.exact:
            limits = _only(plain, *BOUNDS, "multipleOf")
        else:  # llguidance refuses bounds that are very large, or have no value between them
            limits = {
                keyword: bound
                for keyword, bound in _only(plain, *BOUNDS).items()
                if isinstance(bound, int) and abs(bound) < LARGEST_LOOSE_LIMIT
            }
            lows, highs = _only(limits, *BOUNDS[:2]).values(), _only(limits, *BOUNDS[2:]).values()
            if any(high - low < 2 for low in lows for high in highs):
                limits = {}
        if limits:
            return self._rules.json(limits | {"type": type})
        return f"/{NUMBER.pattern}/" if type == "number" else "/-?(?:0|[1-9][0-9]*)/"

    def _array(self, plain: Plain) -> str:
        least, most = self.count(plain, "Items")
        items = ""
        if most != 0 and (plain.get("items") is not False or least):
            item = self.value(plain.get("items", {}))
            more = "" if most == 1 else f"({COMMA} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
            items = f"({item} {more}){'?' * (least == 0)}"
        return self._rules.rule(f"/\\[{GAP}/ {items} /{GAP}\\]/")

    def _object(self, plain: Plain) -> str:
        spell, any_key = (quoted, BARE_KEY) if self._quote else (self._text, self._string({}))

        def member(key: str | None, schema: Any) -> str:
            written = self.other_key(plain, any_key, spell) if key is None else spell(key)
            return f"{written} {COLON} {self.value(schema)}"

        closing = f"/{GAP}\\}}/"
        members, may_be_empty = self.members(plain, member, COMMA, closing)
        return self._rules.rule(f"/\\{{{GAP}/ {either([*filter(None, [members]), *[closing] * may_be_empty])}")


def unenforceable(error: InexactError) -> RequestError:
    return RequestError(
        f"this model does not write its arguments as JSON, so `{error}` cannot be enforced there; turn `strict` off",
        "tools",
    )


def _only(plain: Plain, *keywords: str) -> Plain:
    return {keyword: plain[keyword] for keyword in keywords if keyword in plain}
