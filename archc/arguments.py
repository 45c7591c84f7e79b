"""Checks of the arguments that programs pass to archc. Each returns a plain Python value, or names the argument."""

import os
import reprlib
from collections.abc import Iterable
from contextlib import suppress
from math import inf, isfinite
from numbers import Real
from operator import index
from typing import Any

from archc.errors import ArchcError


def wrong(name: str, wanted: str, value: object) -> ArchcError:
    return ArchcError(f"`{name}` must be {wanted}, not {reprlib.repr(value)}")


def integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    """A Python, NumPy or PyTorch integer. True and False are refused, since they are rarely meant as numbers."""
    if not isinstance(value := _unwrapped(value), bool):
        with suppress(TypeError):
            if _within(number := index(value), least, most):
                return number
    raise wrong(name, f"a whole number{_range(least, most)}", value)


def real(name: str, value: Any, least: float | None = None, most: float | None = None) -> float:
    """A finite number of any numeric type."""
    if isinstance(value := _unwrapped(value), Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if isfinite(number := float(value)) and _within(number, least, most):
                return number
    raise wrong(name, f"a number{_range(least, most)}", value)


def flag(name: str, value: Any) -> bool:
    """True or False, or 1, 0 or None. Text is refused, since "false" would count as true."""
    if (value := _unwrapped(value)) is None or (isinstance(value, int) and value in (0, 1)):
        return bool(value)
    raise wrong(name, "True or False", value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong(name, "a string", value)
    return str(value)


def path(name: str, value: Any) -> str:
    """A file's name, or a hub id."""
    with suppress(TypeError):
        if (decoded := os.fsdecode(value)) and "\0" not in decoded:
            return decoded
    raise wrong(name, "a path", value)


def several(value: Any) -> list[Any]:
    """The items of a collection. None has no items, and a lone string or number is one item."""
    if (value := _unwrapped(value)) is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict) else [value]


def _unwrapped(value: Any) -> Any:
    """The Python value of a NumPy scalar, or of an array or tensor with no axes."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _within(number: float, least: float | None, most: float | None) -> bool:
    return (-inf if least is None else least) <= number <= (inf if most is None else most)


def _range(least: float | None, most: float | None) -> str:
    if most is None:
        return "" if least is None else f", at least {least:,}"
    return f", at most {most:,}" if least is None else f" from {least:,} to {most:,}"
