"""Faults in source text, each with a stable code, a place and advice."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum
from unicodedata import east_asian_width

from archc.errors import ArchcError

MOST_DIAGNOSTICS = 50
EXCERPT = 120  # characters of a long line to show on each side of a fault


class Code(Enum):
    UNREADABLE = "A001"
    SYNTAX = "A002"
    LIMIT = "A003"
    CYCLE = "A004"
    DUPLICATE = "A005"
    UNKNOWN_CATEGORY = "A010"
    UNKNOWN_BLOCK = "A011"
    UNKNOWN_OPTION = "A012"
    MISSING_OPTION = "A013"
    WRONG_TYPE = "A014"
    BAD_VALUE = "A015"
    BAD_NAME = "A016"
    BAD_STACK = "A020"


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    text: str


@dataclass(frozen=True)
class Span:
    source: Source
    start: int
    end: int
    line: int

    def to(self, last: "Span") -> "Span":
        return Span(self.source, self.start, last.end, self.line)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def origin(self) -> str:
        return f"{self.source.name}:{self.line}"

    def excerpt(self) -> list[str]:
        """The place, its line, and carets under the span's part of that line."""
        text = self.source.text
        before = text[text.rfind("\n", 0, self.start) + 1 : self.start]
        after = text[self.start : self.start + EXCERPT].partition("\n")[0]
        shown, marked = _visible(before[-EXCERPT:]), _visible(after[: self.end - self.start])
        margin = " " * len(str(self.line))
        return [
            f"{margin}--> {_visible(self.origin)}:{len(before) + 1}",
            f"{margin} |",
            f"{self.line} | {shown}{_visible(after)}".rstrip(),
            f"{margin} | {' ' * _columns(shown)}{'^' * max(1, _columns(marked))}",
        ]


@dataclass(frozen=True)
class Diagnostic:
    code: Code
    message: str
    span: Span | None = None
    help: str = ""

    def __str__(self) -> str:
        lines = [f"error[{self.code.value}]: {_visible(self.message)}", *(self.span.excerpt() if self.span else ())]
        if self.help:
            margin = " " * len(str(self.span.line if self.span else 1))
            lines.append(f"{margin} = help: {_visible(self.help)}")
        return "\n".join(lines)


class SourceError(ArchcError):
    """Every fault found in a source. Its text is the full diagnostics."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = sorted(
            diagnostics,
            key=lambda diagnostic: (diagnostic.span.source.name, diagnostic.span.start) if diagnostic.span else (),
        )
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        more = [f"stopped after {MOST_DIAGNOSTICS} errors"] * (len(self.diagnostics) >= MOST_DIAGNOSTICS)
        return "\n\n".join([*map(str, self.diagnostics), *more])


class Reported(Exception):
    """Abandons a construct whose fault is already in the report, so that one fault gives one diagnostic."""


class Report:
    """Collects diagnostics."""

    def __init__(self) -> None:
        self.diagnostics: dict[Diagnostic, None] = {}

    def error(self, code: Code, message: str, span: Span | None, help: str = "") -> Reported:
        """Record a fault. Raise the result to abandon the construct."""
        self.diagnostics[Diagnostic(code, message, span, help)] = None
        if len(self.diagnostics) >= MOST_DIAGNOSTICS:
            raise SourceError(self.diagnostics)
        return Reported()

    def duplicates(self, names: Iterable[tuple[str, Span]]) -> None:
        """Record each name that comes a second time."""
        first: dict[str, Span] = {}
        for name, span in names:
            if first.setdefault(name, span) is not span:
                self.error(Code.DUPLICATE, f"`{name}` is given twice", span, f"the first is on line {first[name].line}")


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = list(dict.fromkeys(choices))
    if close := get_close_matches(word[:EXCERPT], choices, n=1):
        return f"did you mean `{close[0]}`?"
    return f"choose from {', '.join(choices[:30])}" if choices else ""


def _visible(text: str) -> str:
    """Text that cannot drive or flood a terminal."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: 4 * EXCERPT].replace("\t", "    "))
    return shown + "..." * (len(text) > 4 * EXCERPT)


def _columns(text: str) -> int:
    return sum(1 + (east_asian_width(c) in "WF") for c in text)
