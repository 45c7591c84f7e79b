"""Rewriting a chat template in the part of Jinja that GenAI's engine reads alike."""

import json
import re
from string import ascii_letters

from jinja2 import Environment, TemplateSyntaxError

# The engine lacks the filters of archc's own templates. They change nothing in text and in calls that are in order.
OWN_FILTERS = re.compile(r" \| (plain|in_call_order|from_json)\b")
# It lacks these of Jinja's too, and takes macros in their place. It has no way to make a letter a capital.
# A macro's parameters outlive its call there, so their names must not be any of the template's.
CAPITAL = (
    json.dumps({letter: letter.upper() for letter in ascii_letters})
    + '.get(_text[:1]) or raise_exception("no capital")'
)
MACROS = {
    "capitalize": "{% macro capitalize(_text) %}{{ " + CAPITAL + " }}{{ _text[1:] | lower }}{% endmacro %}",
    "replace": "{% macro replace(_text, _old, _new) %}{{ (_text | string).split(_old) | join(_new) }}{% endmacro %}",
}
DELIMITERS = {"block_begin": "{%", "block_end": "%}", "variable_begin": "{{", "variable_end": "}}"}


def portable_template(source: str) -> str:
    """The template with its text in string literals, so that no rule about whitespace applies to it.

    Templates are written for Jinja's `trim_blocks` and `lstrip_blocks`, and GenAI's engine has neither.
    """
    pieces = [macro for name, macro in MACROS.items() if re.search(rf"\|\s*{name}\b", source)]
    try:
        for _, kind, piece in Environment(trim_blocks=True, lstrip_blocks=True).lex(OWN_FILTERS.sub("", source)):
            if kind == "data":
                pieces.append('{{ "' + piece.replace("\\", "\\\\").replace('"', '\\"') + '" }}')
            elif kind == "integer" and pieces[-1] == ".":  # nor does it read `parts.0`
                pieces[-1] = f"[{piece}]"
            elif not kind.startswith(("comment", "raw")):
                pieces.append(DELIMITERS.get(kind, piece))
    except TemplateSyntaxError:  # a chat reports it, in archc as in GenAI
        return source
    return "".join(pieces)
