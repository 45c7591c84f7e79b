"""Numbers and bare words."""

from contextlib import suppress
from typing import Any

from archc.counts import parse_number
from archc.grammar import syntax as s
from archc.grammar.diagnostics import Code, Report, Reported, suggest
from archc.grammar.schema import Option

NUMBERS = {int: "a whole number", float: "a number", tuple: "a list of numbers, such as [1, 2.5]"}


def scalar(name: str, option: Option, node: s.Node, report: Report) -> Any:
    """The value that `node` gives to an option, other than a block."""
    advice = ""
    match node:
        case s.Broken():
            raise Reported
        case s.Call(_, word, ()) if word.key in option.words:
            return option.words[word.key]
        case s.Group(_, parts) if option.type is tuple:
            return tuple(scalar(name, Option(float, {}, None), part, report) for part in parts)
        case s.Number(span) if option.type in (int, float):
            with suppress(ValueError):
                return parse_number(span.text, option.type)
            advice = "numbers look like 4096, 131_072, 128K, 1M, 0.25 or 1e-6"
        case s.Listing(_, (s.Number(), s.Number(), *_)):
            advice = "group digits with `_`, as in 131_072"
        case s.Call(_, word) if option.type not in NUMBERS:
            advice = suggest(word.key, option.words)
    kind = [f"a block of category `{option.type.category}`"] if option.holds_block else [NUMBERS.get(option.type)]
    expected = " or ".join(filter(None, [*kind, *(f"`{word}`" for word in option.words)]))
    raise report.error(Code.WRONG_TYPE, f"`{name}` takes {expected}, not `{node.span.text}`", node.span, advice)
