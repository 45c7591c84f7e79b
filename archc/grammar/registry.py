"""The blocks that a source can construct: archc's own, and those of installed packages.

A package's fault is reported only to a source that it touches, so one broken package does not stop every build.
"""

import re
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from inspect import get_annotations
from typing import Any

from archc.blocks import BLOCKS
from archc.blocks.base import Block, Sublayer
from archc.blocks.model import Model
from archc.grammar.schema import CATEGORIES, RESERVED, base_of, options_of

GROUP = "archc.blocks"


@dataclass
class Registry:
    packages: dict[type[Block], str] = field(default_factory=dict)  # of each block that is not archc's own
    faults: dict[str, str] = field(default_factory=dict)  # why an entry point could not be used, by its description

    @property
    def blocks(self) -> list[type[Block]]:
        return [*BLOCKS, *self.packages]

    def used_by(self, model: Model) -> bool:
        """Whether any of the model's blocks is a package's."""
        pending: list[Block] = [model, *model.blocks()]
        for block in pending:
            pending += [part for part in block.options().values() if isinstance(part, Block)]
        return any(type(block) in self.packages for block in pending)

    def owners(self, block: type[Block]) -> list[str]:
        """Who defines this block's keyword in its category. More than one is a clash."""
        alike = (kind for kind in self.blocks if (kind.category, kind.keyword) == (block.category, block.keyword))
        return [f"the package `{self.packages[kind]}`" if kind in self.packages else "archc" for kind in alike]


@cache
def registry() -> Registry:
    found = Registry()
    for entry in entry_points(group=GROUP):
        package = entry.dist.name if entry.dist else entry.module
        try:
            block = entry.load()
            fault = _unfit(block)
        except Exception as error:  # importing another's code can raise anything
            fault = f"{type(error).__name__}: {error}"
        if fault:
            found.faults[f"`{entry.name} = {entry.value}` of the package `{package}`"] = fault
        elif block not in BLOCKS:
            found.packages[block] = package
    return found


def kinds_of(base: type[Block]) -> dict[str, type[Block]]:
    """The blocks that can stand where `base` is wanted, by keyword."""
    return {block.keyword: block for block in registry().blocks if issubclass(block, base)}


def _unfit(block: Any) -> str | None:
    """Why this cannot be a block."""
    category, keyword = getattr(block, "category", None), getattr(block, "keyword", None)
    if not (isinstance(block, type) and category in CATEGORIES and issubclass(block, base_of(category))):
        return "it is not a class derived from one of archc's kinds of block, such as `Mixer`"
    if get_annotations(block) and "__dataclass_fields__" not in vars(block):
        return "it needs the decorator `@dataclass(frozen=True, kw_only=True)`"
    if not (isinstance(keyword, str) and re.fullmatch(r"[a-z][a-z0-9_]*", keyword)) or keyword in RESERVED:
        return f"its `keyword` must be a lower-case word that the language does not reserve, not {keyword!r}"
    if issubclass(block, Sublayer) and (block.lower, block.branch) == (Sublayer.lower, Sublayer.branch):
        return "it has no `lower` method"
    for name, option in options_of(block).items():
        plain = option.type in (int, float, bool, tuple) or (option.type is str and option.words)
        if not (plain or (isinstance(option.type, type) and option.holds_block)):
            return f"its option `{name}` must be an int, float, bool, Literal, tuple of floats or block"
    return None
