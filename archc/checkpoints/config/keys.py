"""Typed access to a config's keys, which remembers the ones that nobody has read."""

import json
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from archc.blocks.base import LARGEST
from archc.blocks.model import MOST_LAYERS
from archc.errors import ArchcError

T = TypeVar("T")


def read_json(path: Path, most_bytes: int) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise ArchcError(f"{path} is larger than the limit of {most_bytes // 2**20} MiB")
        content = json.loads(data)
    except OSError as error:
        raise ArchcError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ArchcError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ArchcError(f"{path} must hold a JSON object")
    return content


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _is_whole(value: Any, least: int, most: int = LARGEST) -> bool:
    return type(value) in (int, float) and least <= value <= most and value == int(value)


class Keys:
    """One JSON object. A getter takes a key and its other spellings, which must agree where several are given.

    A missing key takes its value in `defaults`, and failing that the getter's `default`.
    """

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values, self.prefix = values, prefix
        self.defaults: Mapping[str, Any] = {}
        self.aliases: Mapping[str, str] = {}  # a further spelling of a key, which only this family has
        self.notes: dict[str, None] = {}  # these two are ordered sets, which every section of a config shares
        self.departures: dict[str, None] = {}
        self._read: set[str] = set()
        self._sections: dict[str, Keys] = {}

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, key: str, problem: str) -> ArchcError:
        return ArchcError(f"`{self.prefix}{key}` {problem}")

    def note(self, line: str) -> None:
        self.notes[line] = None

    def departs(self, key: str) -> None:
        """Have the build say that this key changed the model, though transformers ignores it."""
        self.departures[key] = None

    def count(self, *keys: str, default: int | None = None, most: int = LARGEST) -> int:
        return int(self._checked(keys, default, f"a whole number from 1 to {most:,}", lambda x: _is_whole(x, 1, most)))

    def count_or_none(self, *keys: str, default: int | None = None) -> int | None:
        """Null means none, or the usual value. Unlike `size`, it refuses 0, which transformers takes at its word."""
        return None if self.lookup(*keys, default=default)[1] is None else self.count(*keys, default=default)

    def size(self, *keys: str, default: int = 0) -> int:
        """A count that may be 0, or null for 0."""
        wanted = f"a whole number from 0 to {LARGEST:,}"
        return int(self._checked(keys, default, wanted, lambda x: x is None or _is_whole(x, 0)) or 0)

    def number(self, *keys: str, default: float | None = None) -> float:
        return float(self._checked(keys, default, "a positive number", lambda x: self._is_number(x) and x > 0))

    def number_or_none(self, *keys: str, default: float | None = None) -> float | None:
        return None if self.lookup(*keys, default=default)[1] is None else self.number(*keys, default=default)

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and len(value) == length and all(map(self._is_number, value))

        return tuple(map(float, self._checked((key,), None, f"a list of {length} positive numbers", valid)))

    def amount(self, *keys: str, default: float = 0.0) -> float:
        """A number that may be 0, or null for 0."""
        return float(
            self._checked(keys, default, "a number, at least 0", lambda x: x is None or self._is_number(x)) or 0
        )

    def flag(self, *keys: str, default: bool = False) -> bool:
        return bool(self._checked(keys, default, "true or false", lambda x: x in (None, False, True)))

    def choice(self, keys: str | tuple[str, ...], meanings: Mapping[Any, T], default: Any = None) -> T:
        key, value = self.lookup(*((keys,) if isinstance(keys, str) else keys), default=default)
        return self._meaning(key, value, meanings)

    def expect(self, key: str, *supported: Any) -> None:
        """A setting of which only these values are implemented."""
        if key in self.values and (value := self.lookup(key)[1]) not in supported:
            raise self._unsupported(key, value, supported)

    def expect_each(self, settings: Mapping[str, Any]) -> None:
        """Settings of which only one value is implemented."""
        for key, value in settings.items():
            self.expect(key, value)

    def indices(self, key: str) -> list[int] | None:
        def valid(value: Any) -> bool:
            return value is None or (isinstance(value, list) and all(_is_whole(item, 0) for item in value))

        value = self._checked((key,), None, "a list of whole numbers", valid)
        return value and [int(item) for item in value]

    def each_layer(self, key: str, *, whole: bool = True) -> list[Any] | None:
        """A list with a number for each layer, which may be 0."""

        def valid(item: Any) -> bool:
            return _is_whole(item, 0) if whole else self._is_number(item)

        wanted = f"a list of {self.depth} {'whole ' * whole}numbers, one for each layer"
        value = self._checked(
            (key,),
            None,
            wanted,
            lambda x: x is None or (isinstance(x, list) and len(x) == self.depth and all(map(valid, x))),
        )
        return value and list(map(int if whole else float, value))

    @cached_property
    def depth(self) -> int:
        wanted = f"a whole number from 1 to {MOST_LAYERS:,}"
        return int(self._checked(("num_hidden_layers",), None, wanted, lambda x: _is_whole(x, 1, MOST_LAYERS)))

    def pattern(self, key: str, meanings: Mapping[Any, T]) -> list[T] | None:
        """The meaning of each item of a list, or each letter of a string."""
        value = self._checked((key,), None, "a list", lambda x: x is None or isinstance(x, list | str))
        return [self._meaning(key, item, meanings) for item in value] if value else None

    def per_layer(self, key: str, meanings: Mapping[Any, T]) -> list[T] | None:
        if (items := self.pattern(key, meanings)) and len(items) != self.depth:
            raise self.error(key, f"has {len(items)} entries, but there are {self.depth} layers")
        return items

    def section(self, key: str) -> "Keys":
        """A nested object, which is empty if it is missing or null."""
        if key not in self._sections:
            value = self._checked((key,), None, "an object", lambda x: x is None or isinstance(x, dict))
            self._sections[key] = Keys(value or {}, f"{self.prefix}{key}.")
            self._sections[key].notes, self._sections[key].departures = self.notes, self.departures
        return self._sections[key]

    def ignore(self, *patterns: str) -> None:
        """Keys, with `*` for any text, that cannot change the logits of text."""
        self._read.update(key for key in self.values if any(fnmatchcase(key, pattern) for pattern in patterns))

    def has_read(self, key: str) -> bool:
        return key in self._read

    def unread(self) -> Iterator[str]:
        yield from (self.prefix + key for key in self.values if key not in self._read)
        for section in self._sections.values():
            yield from section.unread()

    def spellings(self, *keys: str) -> tuple[str, ...]:
        return *keys, *(self.aliases[key] for key in keys if key in self.aliases)

    def lookup(self, *keys: str, default: Any = None) -> tuple[str, Any]:
        """The spelling that was used, and its unchecked value."""
        keys = self.spellings(*keys)
        self._read.update(keys)
        given = [key for key in keys if key in self] or [key for key in keys if key in self.values]
        if not given:
            return keys[0], self.defaults.get(keys[0], default)
        for other in given[1:]:
            if self.values[other] != self.values[given[0]]:
                raise self.error(other, f"disagrees with `{self.prefix}{given[0]}`")
        return given[0], self.values[given[0]]

    @staticmethod
    def _is_number(value: Any) -> bool:
        return type(value) in (int, float) and 0 <= value <= 1e30

    def _checked(self, keys: tuple[str, ...], default: Any, wanted: str, valid: Callable[[Any], bool]) -> Any:
        key, value = self.lookup(*keys, default=default)
        if not valid(value):
            raise self.error(key, f"must be {wanted}, not {_shown(value)}" if key in self.values else "is missing")
        return value

    def _meaning(self, key: str, value: Any, meanings: Mapping[Any, T]) -> T:
        if isinstance(value, list | dict) or value not in meanings:
            raise self._unsupported(key, value, tuple(meanings))
        return meanings[value]

    def _unsupported(self, key: str, value: Any, supported: tuple[Any, ...]) -> ArchcError:
        if value is None and key not in self.values:
            return self.error(key, "is missing")
        return self.error(key, f"is {_shown(value)}, but archc implements only {', '.join(map(_shown, supported))}")
