"""What the language can say, read off the blocks' dataclasses."""

from collections.abc import Hashable
from dataclasses import MISSING, dataclass, fields
from functools import cache
from typing import Any, Literal, cast, get_args, get_origin, get_type_hints

from archc.blocks import BLOCKS
from archc.blocks.base import Block

CATEGORIES = tuple(dict.fromkeys(block.category for block in BLOCKS))
CONSTANTS = {"none": None, "true": True, "false": False}
RESERVED = (*CONSTANTS, "model", "from", "stack", "then")


@dataclass(frozen=True)
class Option:
    type: Any  # int, float, bool, str, tuple (of floats) or a class of block
    words: dict[str, Any]  # the bare words that it takes, with their values
    default: Any  # MISSING if it must be given

    @property
    def required(self) -> bool:
        return self.default is MISSING

    @property
    def holds_block(self) -> bool:
        return issubclass(self.type, Block)


def options_of(block: type[Block]) -> dict[str, Option]:
    """The options that take one value, with the required ones first. A model's layers come from its stack."""
    return _options(cast(Hashable, block))


@cache
def _options(block: type) -> dict[str, Option]:
    hints = get_type_hints(block)
    named = [field for field in fields(block) if field.compare and field.name != "layers"]
    named.sort(key=lambda field: field.default is not MISSING)
    return {field.name: _option(hints[field.name], field.default) for field in named}


def _option(hint: Any, default: Any) -> Option:
    words: dict[str, Any] = {}
    if type(None) in get_args(hint):
        hint, words = get_args(hint)[0], {"none": None}
    if get_origin(hint) is tuple:
        return Option(tuple, words, default)
    if get_origin(hint) is Literal:
        return Option(str, {word: word for word in get_args(hint)} | words, default)
    return Option(hint, ({"true": True, "false": False} if hint is bool else {}) | words, default)


@cache
def base_of(category: str) -> type[Block]:
    """The class that all blocks of a category derive from."""
    member = next(block for block in BLOCKS if block.category == category)
    return next(base for base in reversed(member.__mro__) if getattr(base, "category", None) == category)
