"""Keeping a user's text from becoming the tokens that mark up a conversation.

Before a template sees the text, `GUARD` is put inside each marker that it spells. The tokenizer then finds only the
template's own markers, and removes the guards before it splits the rest. So the text gets the ids that it would have if
the markers were not in the vocabulary, also where it joins the template's.
"""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import Tokenizer

# Digits pass unchanged through a template's filters. They are random, so that no text holds them by itself.
GUARD = f"{secrets.randbelow(10**24):024}"
# Many markers are not flagged as special. These tell them from added words, runs of spaces and HTML tags.
TAG = re.compile(r"[<\[|\uff5c].*[A-Za-z]")
CONTROL = re.compile(r"[|\uff5c_]|(?i:think)")


class Verbatim(str):
    """Text whose markers are meant as such."""


class Markers:
    """The added tokens that are no ordinary text. `templates` is the source of the model's chat templates."""

    def __init__(self, tokenizer: Tokenizer, templates: str) -> None:
        self._tokenizer = tokenizer
        self._spellings = {
            token.content
            for token in tokenizer.get_added_tokens_decoder().values()
            if token.special
            or (TAG.match(token.content) and (token.content in templates or CONTROL.search(token.content)))
        }
        # Some templates put a schema's keys between angle brackets.
        self._insides = {inside for word in self._spellings if not (inside := word[1:-1].lstrip("/")).isidentifier()}
        starts = [
            f"{re.escape(first)}(?={_one_of(rests, or_cut=not first.isalnum())})"
            for first, rests in _by_first(self._spellings).items()
        ]
        self._start = re.compile("|".join(starts) or "(?!)")

    def literal(self, value: Any) -> Any:
        """A string, or all those in a structure, guarded so that they stay text."""
        match value:
            case Verbatim() | "":
                return value
            case str() if value in self._insides:
                return value[0] + GUARD + value[1:]
            case str():
                return self._start.sub(rf"\g<0>{GUARD}", value)
            case Mapping():
                return {self.literal(key): self.literal(item) for key, item in value.items()}
            case list() | tuple():
                return [self.literal(item) for item in value]
        return value

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The one for text that has guards."""
        settings = json.loads(self._tokenizer.to_str())
        for token in settings["added_tokens"]:
            token["normalized"] &= token["content"] not in self._spellings  # so it is sought while the guards are in
        unguard = {"type": "Replace", "pattern": {"String": GUARD}, "content": ""}
        settings["normalizer"] = {"type": "Sequence", "normalizers": [unguard, *filter(None, [settings["normalizer"]])]}
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        tokenizer.encode_special_tokens = self._tokenizer.encode_special_tokens
        return tokenizer


def _one_of(words: Collection[str], *, or_cut: bool) -> str:
    """A pattern in the form of a trie, whose time does not grow with the number of words.

    With `or_cut` it also matches a word that the end of the text cuts short, which the next text could complete.
    """
    if "" in words:
        return ""
    branches = [re.escape(first) + _one_of(rests, or_cut=or_cut) for first, rests in _by_first(words).items()]
    return "(?:" + "|".join(branches + [r"\s*\Z"] * or_cut) + ")"


def _by_first(words: Collection[str]) -> dict[str, list[str]]:
    """For each first character, the rest of the words that have it."""
    return {first: [word[1:] for word in group] for first, group in groupby(sorted(words), lambda word: word[:1])}
