"""What an answer may be: its reasoning, and then text, JSON or calls."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from archc.runtime.text.reply import Reasoning
from archc.server.tools.call_format import (
    HEAD,
    HEADS,
    KEY,
    OWN_FORMAT,
    PYTHON_TAG,
    CallFormat,
    Schemas,
    escaped,
    pattern,
)
from archc.server.tools.rules import MARGIN, Rules, either, quoted
from archc.server.tools.schema import InexactError, Plain, Resolver, types_of
from archc.server.tools.values import BARE_KEY, Values, unenforceable


@dataclass(frozen=True, kw_only=True)
class Allowed:
    """The forms that a request allows its answer."""

    text: bool = False  # any, which calls may follow
    json: dict[str, Any] | None = None  # the schema of an answer in JSON
    strict_json: bool = True
    tools: Schemas = field(default_factory=dict)
    strict_tools: Collection[str] = ()
    several: bool = True  # calls

    def json_rule(self, rules: Rules) -> str:
        assert self.json is not None
        if self.strict_json:
            return rules.json(self.json, indented=True)
        return Values(rules, self.json, strict=False).value(self.json)

    def values(self, rules: Rules, name: str, format: CallFormat) -> Values:
        strict = name in self.strict_tools
        return Values(rules, self.tools[name], strict=strict, python=bool(format.tags), quote=format.quote)


def grammar_of(allowed: Allowed, reasoning: Reasoning, format: CallFormat = OWN_FORMAT) -> str:
    rules, answers = Rules(), []
    markup = reasoning.markups[0] if reasoning.markups and reasoning.stage != "over" else None
    may_reason = markup is not None and reasoning.stage == "possible"
    if allowed.json is not None:
        answers.append(allowed.json_rule(rules))
    if allowed.text:
        lead = "TEXT"
        if markup and may_reason:  # free text takes in the reasoning, inside which a trigger starts no call
            unfinished = rf"/\s*/ {quoted(markup.start)} {rules.without(markup.end)}"
            lead, markup = rules.terminal(f"TEXT & ~({unfinished})"), None
        answers += ["TEXT", _Calls(rules, allowed, format).after_text(lead)]
    elif allowed.tools:
        answers.append(_Calls(rules, allowed, format).at_once())
    space = r"/[ \n]{1,2}/?" if not allowed.text and (reasoning.markups or allowed.tools) else ""
    if markup is None:
        return rules.source(f"{space} {either(answers)}")
    thought = f"{rules.until(quoted(markup.end))} {quoted(markup.answer_start) if markup.answer_start else space}"
    start = f"{space} ({quoted(markup.start)} {thought})?" if may_reason else thought
    return rules.source(f"{start} {either(answers)}")


class _Calls:
    def __init__(self, rules: Rules, allowed: Allowed, format: CallFormat) -> None:
        self._rules, self._allowed, self._format = rules, allowed, format
        self._from_name = rules.name()
        # A name's closing quote is part of a trigger that has the name, so the two are always one terminal.
        self._name_end = '"' * format.is_one_object
        self._after_names = {name: rules.rule(self._after_name(name)) for name in allowed.tools}
        ways = [f"{quoted(name + self._name_end)} {rest}" for name, rest in self._after_names.items()]
        rules.define(self._from_name, either(ways))
        self._trigger = format.trigger or PYTHON_TAG
        rest = format.opening.removeprefix(self._trigger)
        self._after_trigger = f"/{self._leading_to_name(rest)}/ {self._from_name}" if rest else self._from_name

    def at_once(self) -> str:
        return f"{quoted(self._trigger)}{'' if self._format.trigger else '?'} {self._after_trigger}"

    def after_text(self, text: str) -> str:
        rules = self._rules
        ways = [f"{rules.until(quoted(self._trigger), text)} {self._after_trigger}"]
        if not self._format.trigger:
            for name, after_name in self._after_names.items():
                heads = either([quoted(head + name + self._name_end) for head in HEADS])
                ways.append(f"{rules.until(heads, text)} {after_name}")
        return either(ways)

    def _leading_to_name(self, fixed: str) -> str:
        if not self._format.is_one_object:
            return pattern(fixed)
        return f"{pattern(fixed.removesuffix(HEAD))}(?:{'|'.join(map(escaped, HEADS))})"

    def _ending(self, closing: str, between: str | None, lead: str = "") -> str:
        ways = [f"/{lead}{pattern(closing)}{MARGIN}/"]
        if self._allowed.several and between is not None:
            ways.append(f"/{lead}{self._leading_to_name(between)}/ {self._from_name}")
        return self._rules.rule(either(ways))

    def _after_name(self, name: str) -> str:
        format, schema = self._format, self._allowed.tools[name]
        values = self._allowed.values(self._rules, name, format)
        after_name = f"/{pattern(format.after_name.removeprefix(self._name_end))}/"
        if not format.tags:
            lead = r"\n?" * format.is_one_object  # the end of an indented object
            return f"{after_name} {values.value(schema)} {self._ending(format.closing, format.between, lead)}"
        ways = []
        try:
            for plain in values.alternatives(schema):
                arguments, may_be_empty = self._tagged(values, plain)
                ways += [f"{after_name} {arguments}"] * bool(arguments)
                ways += [self._ending(format.bare_closing, format.bare_between)] * may_be_empty
        except InexactError as error:
            raise unenforceable(error) from None
        return either(ways)

    def _tagged(self, values: Values, plain: Plain) -> tuple[str, bool]:
        format = self._format
        if "enum" in plain:
            values.resolver.pass_over("enum")

        def member(key: str | None, schema: Any) -> str:
            if key is not None:
                return f"{quoted(key)} {self._tagged_value(values, key, schema)}"
            if KEY in "".join(format.tags["string"]):
                return ""  # a grammar cannot repeat a key that it does not know
            return f"{values.other_key(plain, BARE_KEY, quoted)} {self._tagged_value(values, KEY, schema)}"

        # The whitespace that ends a value's closing tag goes with whatever follows.
        after = format.tags["string"][1]
        lead = pattern(after[len(after.rstrip()) :]) if after.strip() else ""
        separator = f"/{spaced}/" if (spaced := lead + pattern(format.separator)) else ""
        return values.members(plain, member, separator, self._ending(format.closing, format.between, lead))

    def _tagged_value(self, values: Values, key: str, schema: Any) -> str:
        format, ways = self._format, []

        def tagged(type: str, value: str) -> str:
            before, after = (tag.replace(KEY, key) for tag in format.tags["number" if type == "integer" else type])
            return f"{_exactly(before)} {value} {_exactly(after.rstrip() or after)}"

        try:
            for plain in values.alternatives(schema):
                for type in types_of(plain):
                    if type == "string":
                        ways += self._bare_strings(values, key, plain)
                    elif options := values.typed(plain, type):
                        ways.append(tagged(type, either(options)))
                    if type == "string" and format.tags["string"][1] == "'":  # Python has either quote
                        ways.append(tagged("number", either(values.typed(plain, type))))
        except InexactError:
            if format.quote or len({format.tags["array"], format.tags["object"], format.tags["number"]}) > 1:
                raise
            if any("string" in types_of(plain) for plain in Resolver(values.resolver.root).alternatives(schema)):
                raise
            ways = [tagged("number", values.value(schema))]  # what is no string is JSON, which llguidance enforces
        return self._rules.rule(either(ways))

    def _bare_strings(self, values: Values, key: str, plain: Plain) -> list[str]:
        rules = self._rules
        before, after = (tag.replace(KEY, key) for tag in self._format.tags["string"])
        after, tag = after.rstrip() or after, after.strip() or after
        if "enum" in plain:
            return [f"{_exactly(before)} {quoted(word + after)}" for word in values.listed(plain, "string")]
        for keyword in sorted(plain.keys() & {"pattern", "format"}):
            values.resolver.pass_over(keyword)
        if tag != "'":
            return [f"{_exactly(before)} {values.text_until(plain, after)}"]
        # The template does not escape an apostrophe, so one ends the string only where the call goes on.
        least, most = values.count(plain, "Length")
        if most is None:
            texts = [rf"(/(?s:.){{{least},}}/ & ~(TEXT /'\s*[,)]/ TEXT))"]
        else:  # a count beside a negation costs too much, so here an apostrophe and the next character count as one
            texts = [rf"/[^']{{{least},{most}}}/"]
            if least <= most // 2:
                texts.append(rf"/(?:[^']|'[^',)\s]){{{least},{most // 2}}}/")
        return [f"{_exactly(before)} {rules.terminal(f'{either(texts)} {quoted(tag)}')}"]


def _exactly(text: str) -> str:
    return quoted(text) if text else ""
