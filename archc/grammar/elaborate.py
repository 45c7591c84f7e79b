"""Statements to checked blocks. Nothing here knows any one block: see schema.py."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import MISSING
from typing import Any

from archc.blocks.base import Block, Problem
from archc.blocks.model import Model
from archc.grammar import syntax as s
from archc.grammar.diagnostics import Code, Reported, Span, suggest
from archc.grammar.limits import excesses
from archc.grammar.names import Names
from archc.grammar.outline import Outline
from archc.grammar.registry import kinds_of
from archc.grammar.schema import base_of, options_of
from archc.grammar.stack import StackReader
from archc.grammar.values import scalar

FAULTY: Any = object()  # stands in for a value whose fault is reported


class Elaborator:
    """Each method that meets a fault reports it and raises `Reported`."""

    def __init__(self, outline: Outline) -> None:
        self.outline, self.report, self.names = outline, outline.report, Names(outline)
        self.named: dict[str, Block] = {}

    def model(self) -> Model:
        for name in self.outline.blocks:
            with suppress(Reported):
                self._named(name)
        layers = FAULTY
        with suppress(Reported):
            layers = StackReader(self.outline, self.block).layers()
        title = self.outline.name.span
        return self._build(Model, {"layers": layers}, self.outline.settings, title, title.text)

    def block(self, call: s.Call, wanted: type[Block], changes: Sequence[s.Setting] = ()) -> Any:
        """The block that `call` gives where one of class `wanted` belongs."""
        kind, parent = self.names.resolve(call.head, wanted)
        if parent and not (call.arguments or changes):
            return self._named(parent)
        return self._build(kind, self._inherited(kind, parent), [*call.arguments, *changes], call.span)

    def _named(self, name: str) -> Block:
        if name not in self.named:
            self.named[name] = FAULTY
            declaration = self.outline.blocks[name]
            call, span = declaration.value, declaration.name.span
            kind, parent = self.names.resolve(call.head, base_of(declaration.category.key), (name,))
            self.named[name] = self._build(kind, self._inherited(kind, parent), call.arguments, span, span.text)
        if self.named[name] is FAULTY:
            raise Reported
        return self.named[name]

    def _inherited(self, kind: type[Block], parent: str | None) -> dict[str, Any]:
        try:
            return self._named(parent).options() if parent else {}
        except Reported:
            return dict.fromkeys(options_of(kind), FAULTY)

    def _build(
        self, kind: type[Block], inherited: dict[str, Any], settings: Iterable[s.Setting], span: Span, label: str = ""
    ) -> Any:
        """Evaluates every option before giving up on any. Of two settings of one option, the later wins."""
        options = options_of(kind)
        values = {name: option.default for name, option in options.items()} | inherited
        given = _by_option(settings)
        for name, group in given.items():
            try:
                values[name] = self._value(kind, group, values.get(name))
            except Reported:
                values[name] = FAULTY
        missing = [name for name, value in values.items() if value is MISSING]
        # An option may be there after all, misspelt or in a statement with a syntax error.
        if (absent := [name for name in missing if name not in self.outline.broken]) and set(given) <= set(options):
            message = f"`{kind.keyword}` needs {', '.join(f'`{name}`' for name in absent)}"
            self.report.error(Code.MISSING_OPTION, message, span, f"add `{absent[0]} = ...`")

        block = kind(**{name: values[name] for name in (*options, *inherited)}, label=label, origin=span.origin)
        places = {name: group[-1].value.span for name, group in given.items()}
        if missing or FAULTY in values.values():
            self._refuse(Code.BAD_VALUE, block.out_of_range(), places, span)
            raise Reported
        self._refuse(Code.BAD_VALUE, block.problems(), places, span)
        self._refuse(Code.LIMIT, excesses(block), places, span)
        return block

    def _refuse(self, code: Code, problems: Iterable[Problem], places: dict[str, Span], span: Span) -> None:
        """Report each problem of the block at `span` where its option was set, and raise if there is any."""
        fault = None
        for option, message in problems:
            place = self.outline.stack_span() if option == "layers" else places.get(option, span)
            advice = f"in `{span.text}`, at {span.origin}" if place.source is not span.source else ""
            fault = self.report.error(code, f"`{option}` {message}", place, advice)
        if fault:
            raise fault

    def _value(self, kind: type[Block], settings: list[s.Setting], current: Any) -> Any:
        """One option's value, from its whole setting or else its `current` value, and its dotted settings."""
        name, dotted = settings[0].split()
        if not (option := options_of(kind).get(name.key)):
            message = f"`{kind.keyword}` has no option `{name.key}`"
            raise self.report.error(Code.UNKNOWN_OPTION, message, name.span, suggest(name.key, options_of(kind)))
        changes = [inner for setting in settings if (inner := setting.split()[1])]
        if not dotted:
            node = settings[0].value
            if option.holds_block and isinstance(node, s.Call) and node.head.key != "none":
                return self.block(node, option.type, changes)
            current = scalar(name.key, option, node, self.report)
        if not changes or current is FAULTY:
            return current
        if isinstance(current, Block):
            return self._build(type(current), current.options(), changes, name.span)
        message = f"`{name.key}` holds no block, so it has no `{changes[0].name.key}`"
        advice = f"give it one first, from {', '.join(kinds_of(option.type))}" if option.holds_block else ""
        raise self.report.error(Code.UNKNOWN_OPTION, message, changes[0].name.span, advice)


def _by_option(settings: Iterable[s.Setting]) -> dict[str, list[s.Setting]]:
    """For each option, its last whole setting, if any, and the dotted ones after that."""
    given: dict[str, list[s.Setting]] = {}
    for setting in settings:
        name, inner = setting.split()
        if not inner:
            given.pop(name.key, None)
        given.setdefault(name.key, []).append(setting)
    return given
