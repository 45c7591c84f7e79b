"""Text and conversations as prompts."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from archc.errors import ArchcError
from archc.runtime.generation.job import Prompt
from archc.runtime.generation.prefix_cache import common_length
from archc.runtime.text.chat import PLAIN, Messages
from archc.runtime.text.tokenizer import Codec, common_start

CUT_TOKENS = 64  # more than cutting a text short can add to its tokens
LEAD_IN = 512  # characters, after which the tokens no longer depend on where a text was cut


class TooLongError(ArchcError):
    def __init__(self, tokens: str, limit: int) -> None:
        super().__init__(
            f"the context is full: the prompt has {tokens} tokens, but the limit is {limit:,}; "
            "build with a larger --max-context"
        )
        self.tokens, self.limit = tokens, limit


def text_prompt(codec: Codec, text: str, limit: int) -> Prompt:
    return Prompt(_within(codec.encode, text, limit))


def chat_prompt(codec: Codec, messages: Messages, options: Mapping[str, Any], limit: int) -> Prompt:
    """A template may render this turn differently once it is history, so the marks come from rendering others."""
    text = codec.render(messages, **options)
    ids = _within(codec.encode_rendered, text, limit)

    def shared_with(other_messages: Messages) -> int:
        try:
            other = codec.render(other_messages, **options)
        except ArchcError:  # the template allows no such conversation
            return len(ids)
        start = max(len(common_start(text, other)) - LEAD_IN, 0)
        opening = PLAIN * (text.count(PLAIN, 0, start + len(PLAIN) - 1) % 2)
        ours, theirs = (np.array(codec.encode_rendered(opening + ending[start:])) for ending in (text, other))
        return max(len(ids) - len(ours) + common_length(ours, theirs), 0)

    next_turn = [*messages, {"role": "assistant", "content": "\1"}, {"role": "user", "content": "\1"}]
    return Prompt(ids, shared_with(next_turn), shared_with([*messages[:-1], {**messages[-1], "content": "\1"}]))


def _within(encode: Callable[[str], list[int]], text: str, limit: int) -> list[int]:
    """Refuse a text that is far too long from its beginning alone."""
    size = 8 * limit
    while size < len(text):
        if len(encode(text[:size])) > limit + CUT_TOKENS:
            raise TooLongError(f"more than {limit:,}", limit)
        size *= 2
    return encode(text)
