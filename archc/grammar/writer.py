"""A model as the source text that a person would write."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from archc.blocks.base import Block, Sublayer
from archc.blocks.model import Model
from archc.counts import format_count
from archc.grammar.patterns import pattern
from archc.grammar.registry import kinds_of, registry
from archc.grammar.schema import CONSTANTS, RESERVED, base_of, options_of

WIDTH = 116
LONGEST_NAME = 64
TOKEN_COUNTS = ("context", "original")  # options that read best in K and M


def render(model: Model) -> str:
    """Self-contained text that parses to an equal model."""
    writer = _Writer(model)
    settings = [f"  {setting}" for setting in writer.settings(model)]
    sections = [
        settings,
        *(list(writer.declarations(blocks)) for blocks in (writer.parts, writer.sublayers)),
        writer.stack(),
    ]
    body = "\n\n".join("\n".join(section) for section in sections if section)
    name = _identifier(model.label, r"[^\w.-]+") or "unnamed"
    packages = sorted({package for kind in writer.kinds if (package := registry().packages.get(kind))})
    needs = f"# needs the package {' and '.join(packages)}\n" if packages else ""
    return f"{needs}model {name} {{\n{body}\n}}\n"


class _Writer:
    """Declares every sublayer, and each part of one that has a label or is shared."""

    def __init__(self, model: Model) -> None:
        self.model = model
        uses = Counter(block for layer in model.layers for block in layer.sublayers())
        # The commonest come first, so that the exceptions derive from the rule.
        self.sublayers = sorted(uses, key=lambda block: (block.category != "mixer", -uses[block]))
        blocks = dict.fromkeys(part for block in (model, *self.sublayers) for part in _walk(block))
        parents = Counter(part for block in blocks for part in _parts(block))
        self.parts = [
            block
            for block in blocks
            if block in parents and block not in uses and _deserves_name(block, parents[block])
        ]
        self.kinds = Counter(type(block) for block in blocks)
        self.names: dict[Block, str] = {}
        taken: set[str] = set()
        for block in sorted([*self.sublayers, *self.parts], key=lambda block: not block.label):
            self.names[block] = next(name for name in self._proposals(block) if name.lower() not in taken)
            taken.add(self.names[block].lower())

    def _proposals(self, block: Block) -> Iterator[str]:
        """Names for a block, none of which hides a keyword that another block needs."""
        stem = _identifier(block.label, r"\W+") or (block.keyword if isinstance(block, Sublayer) else block.category)
        hidden = kinds_of(base_of(block.category)).get(stem.lower())
        if not hidden or self.kinds[hidden] == (hidden is type(block)):
            yield stem
        yield from (f"{stem}_{number}" for number in count(1))

    def declarations(self, blocks: Iterable[Block]) -> Iterator[str]:
        roots: list[Block] = []
        for block in blocks:
            if not (base := _nearest(block, roots)):
                roots.append(block)
            head = f"  {block.category} {self.names[block]} = {self.names[base] if base else block.keyword}"
            settings = self.settings(block, base)
            yield from _wrapped(f"{head}(", settings, ")") if settings else [head]

    def stack(self) -> list[str]:
        layers = self.model.layers
        if len({(not layer.mixer, not layer.ffn) for layer in layers}) > 1:
            columns = {"layers": [" + ".join(self.names[block] for block in layer.sublayers()) for layer in layers]}
        else:
            halves = zip(*(layer.sublayers() for layer in layers), strict=True)
            columns = {half[0].category: [self.names[block] for block in half] for half in halves}
        lines = [f"  stack {len(layers)} {{"]
        for column, names in columns.items():
            first, *rest = pattern(tuple(names))
            lines += _wrapped(f"    {column} = ", [first, *(f"then {phase}" for phase in rest)], "")
        return [*lines, "  }"]

    def settings(self, block: Block, base: Block | None = None) -> list[str]:
        return [f"{name} = {self._value(name, value)}" for name, value in _changes(block, base).items()]

    def _value(self, name: str, value: Any) -> str:
        if isinstance(value, Block):
            settings = ", ".join(self.settings(value))
            return self.names.get(value) or value.keyword + (f"({settings})" if settings else "")
        if isinstance(value, tuple):
            return f"[{', '.join(self._value(name, item) for item in value)}]"
        if value is None or isinstance(value, bool):
            return next(word for word, constant in CONSTANTS.items() if constant is value)
        if isinstance(value, float):
            short = re.sub(r"\.?0*e\+?(-?)0*(?=\d)", r"e\1", f"{value:e}")
            plain = repr(float(value)).removesuffix(".0")
            return short if float(short) == value and len(short) + 1 < len(plain) + ("e" in plain) else plain
        return format_count(value) if name in TOKEN_COUNTS else str(value)


def _changes(block: Block, base: Block | None = None) -> dict[str, Any]:
    """The options that differ from those of `base`, or from their defaults."""
    return {
        name: getattr(block, name)
        for name, option in options_of(type(block)).items()
        if getattr(block, name) != (getattr(base, name) if base else option.default)
    }


def _nearest(block: Block, candidates: list[Block]) -> Block | None:
    """The block to derive this one from, if that saves a third of its options."""
    distances = {other: len(_changes(block, other)) for other in candidates if type(other) is type(block)}
    base = min(distances, key=distances.__getitem__, default=None)
    return base if base and 3 * distances[base] <= 2 * len(_changes(block)) else None


def _deserves_name(part: Block, parents: int) -> bool:
    return bool(part.label or (parents > 1 and _changes(part)))


def _parts(block: Block) -> list[Block]:
    return [value for value in block.options().values() if isinstance(value, Block)]


def _walk(block: Block) -> Iterator[Block]:
    for part in _parts(block):
        yield from _walk(part)
    yield block


def _identifier(label: str, unwanted: str) -> str:
    """A label as one word of the language, whatever it holds."""
    word = re.sub(unwanted, "_", label)[:LONGEST_NAME].strip("_.-")
    return f"_{word}" if word[:1].isdigit() or word.lower() in RESERVED else word


def _wrapped(head: str, items: list[str], tail: str) -> list[str]:
    """Comma-separated items, with continuation lines under the first."""
    lines = [head + items[0]]
    for item in items[1:]:
        if len(lines[-1]) + len(item) + 3 > WIDTH:
            lines[-1:] = [f"{lines[-1]},", " " * len(head) + item]
        else:
            lines[-1] += f", {item}"
    return [*lines[:-1], lines[-1] + tail]
