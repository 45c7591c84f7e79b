"""The tokens that a model is calibrated on."""

from pathlib import Path

import numpy as np

from archc.errors import ArchcError
from archc.verification.judge.quality import Encode, read_characters, tokenized

LENGTH = 512  # tokens that are read from one empty state, unless the context is shorter
MOST_TOKENS = 12 * 1024
LEAST_TOKENS = 256
LEAST_DISTINCT = 16
EXCERPTS, EXCERPT = 48, 4096  # of a long file, only so many runs of so many characters are tokenised


def read_rows(path: Path, encode: Encode | None, vocab: int, context: int) -> np.ndarray:
    """Token ids [rows, length]. A long file gives rows from all over it."""
    if encode is None:
        raise ArchcError("--calibrate needs a tokenizer, and this model has none")
    content = read_characters(path, "--calibrate")
    if len(content) > EXCERPTS * EXCERPT:
        content = "\n\n".join(content[at : at + EXCERPT] for at in _spread(EXCERPTS, len(content) - EXCERPT))
    text = tokenized(path, content, encode, vocab)
    opening, body = text.tokens[: text.opening], text.tokens[text.opening :]
    if len(body) < LEAST_TOKENS:
        raise ArchcError(
            f"{path} is too short: it has {len(body):,} tokens, and --calibrate needs at least {LEAST_TOKENS}; "
            f"it uses up to {MOST_TOKENS:,}"
        )
    if (distinct := len(set(body))) < LEAST_DISTINCT:
        raise ArchcError(f"{path} has only {distinct} different tokens; --calibrate needs text like the model's work")
    length = max(min(LENGTH, context, len(body)) - len(opening), 1)
    count = min(-(-len(body) // length), MOST_TOKENS // (length + len(opening)))
    return np.array([[*opening, *body[at : at + length]][:context] for at in _spread(count, len(body) - length)])


def _spread(count: int, last: int) -> list[int]:
    """Evenly from 0 to `last`."""
    return [index * last // max(count - 1, 1) for index in range(count)]
