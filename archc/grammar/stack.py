"""Expands the patterns of a stack into its list of layers."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import cycle, islice
from typing import Any, NamedTuple, TypeVar

from archc.blocks.base import Block, FeedForward, Mixer, Sublayer
from archc.blocks.model import MOST_LAYERS, Layer
from archc.grammar import syntax as s
from archc.grammar.diagnostics import Code, Reported
from archc.grammar.outline import COLUMNS, Outline
from archc.grammar.schema import Option
from archc.grammar.values import scalar

T = TypeVar("T")
WANTED: dict[str, type[Block]] = {"mixer": Mixer, "ffn": FeedForward, "layers": Sublayer}
COUNT = Option(int, {}, None)


class Phase(NamedTuple):
    layers: list[Layer]  # in a `mixer` or `ffn` column, only that half of each
    open: bool  # it has no count, so it can repeat to fill the stack


class StackReader:
    def __init__(self, outline: Outline, block: Callable[[s.Call, type[Block]], Any]) -> None:
        self.outline, self.report, self.block = outline, outline.report, block

    def layers(self) -> tuple[Layer, ...]:
        stack = self.outline.stack
        names = [name for name in COLUMNS if name in stack]
        columns = dict(zip(names, _each(self._phases, names), strict=True))
        if self.outline.broken & {"stack", "depth"}:
            raise Reported
        if not columns:
            advice = "add `stack 4 { ... }`, with a line `mixer = ...` and a line `ffn = ...`"
            raise self.report.error(Code.BAD_STACK, "the model has no layers", self.outline.name.span, advice)
        if "layers" in names[1:]:
            message = f"a stack cannot have both `{names[0]}` and `layers`"
            advice = "write a layer with both halves as `mixer + ffn` in `layers`"
            raise self.report.error(Code.BAD_STACK, message, stack[names[0]].name.span, advice)
        if "depth" in stack:
            depth = self._count("depth", stack["depth"].value)
        else:
            depth = max(sum(len(phase.layers) for phase in phases) for phases in columns.values())
        filled = _each(lambda name: self._fill(name, columns[name], depth), names)
        return tuple(Layer(first.mixer, last.ffn) for first, last in zip(filled[0], filled[-1], strict=True))

    def _phases(self, column: str) -> list[Phase]:
        node = self.outline.stack[column].value
        parts = node.parts if isinstance(node, s.Phases) else (node,)
        expanded = self._expand_all(column, node, parts)
        return [
            Phase(layers, not isinstance(part, s.Run | s.Listing)) for part, layers in zip(parts, expanded, strict=True)
        ]

    def _fill(self, column: str, phases: list[Phase], depth: int) -> list[Layer]:
        """A lone open phase takes what the others leave. Otherwise each phase comes once."""
        fills = sum(phase.open for phase in phases) == 1
        spare = max(0, depth - sum(len(phase.layers) for phase in phases if not phase.open))
        layers = [entry for each, open in phases for entry in (islice(cycle(each), spare) if open and fills else each)]
        if column in self.outline.inherited:
            del layers[depth:]
        if len(layers) != depth:
            if len(layers) > depth:
                advice = "shorten a run, or deepen the stack"
            else:
                advice = "`a * 2, then b` fills the rest with `b`, and `[a, b]` repeats a pattern"
            message = f"`{column}` gives {len(layers)} layers, but the stack has {depth}"
            raise self.report.error(Code.BAD_STACK, message, self.outline.stack[column].value.span, advice)
        return layers

    def _expand(self, column: str, node: s.Node) -> list[Layer]:
        match node:
            case s.Broken():
                raise Reported
            case s.Call(_, s.Word(key="none"), ()):
                return [Layer()]
            case s.Call():
                block = self.block(node, WANTED[column])
                return [Layer(mixer=block) if isinstance(block, Mixer) else Layer(ffn=block)]
            case s.Pair(_, mixer, ffn) if column == "layers":
                first, second = _each(lambda half: self._expand(*half)[0], [("mixer", mixer), ("ffn", ffn)])
                return [Layer(first.mixer, second.ffn)]
            case s.Run(_, term, count):
                layers, times = self._expand(column, term), self._count("count", count)
                self._limit(len(layers) * times, node)
                return layers * times
            case s.Group(_, parts):
                return [layer for layers in self._expand_all(column, node, parts) for layer in layers]
        advice = "`+` belongs in `layers`" if isinstance(node, s.Pair) else "a run is `name * 3`; `depth` counts layers"
        raise self.report.error(Code.WRONG_TYPE, f"`{column}` takes blocks, not `{node.span.text}`", node.span, advice)

    def _expand_all(self, column: str, whole: s.Node, parts: tuple[s.Node, ...]) -> list[list[Layer]]:
        self._limit(len(parts), whole)
        expanded = _each(lambda part: self._expand(column, part), parts)
        self._limit(sum(map(len, expanded)), whole)
        return expanded

    def _count(self, name: str, node: s.Node) -> int:
        count = scalar(name, COUNT, node, self.report)
        if count < 1:
            raise self.report.error(Code.BAD_VALUE, f"a {name} must be positive", node.span)
        self._limit(count, node)
        return count

    def _limit(self, layers: int, node: s.Node) -> None:
        if layers > MOST_LAYERS:
            raise self.report.error(Code.LIMIT, f"a stack has at most {MOST_LAYERS:,} layers", node.span)


def _each(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Map, and raise `Reported` only once every item has had its faults reported."""
    items, results = list(items), []
    for item in items:
        with suppress(Reported):
            results.append(function(item))
    if len(results) < len(items):
        raise Reported
    return results
