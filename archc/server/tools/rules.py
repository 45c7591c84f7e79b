"""Writing a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never goes back. So whatever tells two ways apart must be in one terminal, and free text ends
only where a lazy terminal matches.
"""

import json
from typing import Any

from archc.server.budget import check_budget

# With any amount of whitespace, a model that the grammar keeps from what it wanted to write can pad without end.
GAP = r"(?: |\n[ \t]{0,40})?"  # in JSON
MARGIN = r"[ \n]{0,2}"  # beside a tag


class Rules:
    """Each method that adds a rule returns the expression that matches it."""

    def __init__(self) -> None:
        self._lines, self._names = [r"TEXT: /(?s:.*)/"], dict[tuple[str, str], str]()
        self._count = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def name(self, kind: str = "rule") -> str:
        """A new name, for `define`."""
        self._count += 1
        return f"{kind}{self._count}"

    def define(self, head: str, expression: str) -> None:
        check_budget()
        self._lines.append(f"{head}: {expression}")

    def rule(self, expression: str, attributes: str = "", kind: str = "rule") -> str:
        if (key := (kind + attributes, expression)) not in self._names:
            self._names[key] = self.name(kind)
            self.define(self._names[key] + attributes, expression)
        return self._names[key]

    def terminal(self, expression: str) -> str:
        return self.rule(expression, kind="TERMINAL")

    def until(self, end: str, text: str = "TEXT") -> str:
        """Text up to and including the first match of the expression `end`."""
        return self.rule(f"{text} {end}", "[lazy]")

    def without(self, marker: str) -> str:
        return self.terminal(f"TEXT & ~(TEXT {quoted(marker)} TEXT)")

    def json(self, schema: dict[str, Any], *, indented: bool = False) -> str:
        """JSON as llguidance itself constrains it, with properties in the schema's order."""
        layout = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
        options = {"whitespace_pattern": GAP.removesuffix("?")} if indented else layout
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"
