"""One prompt and its answer so far."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from archc.runtime.generation.sampling import Sampler, Token
from archc.runtime.text.reply import CONTENT, REASONING, Reply
from archc.runtime.text.tokenizer import Detokenizer, Scanner


@dataclass(frozen=True)
class Prompt:
    """Token ids, with the places where a later prompt is likely to part from them."""

    ids: list[int]
    turn_end: int | None = None  # the tokens that the conversation's next turn will begin with; by default, all
    last_message: int = 0  # the tokens in front of the last message's text

    @cached_property
    def array(self) -> np.ndarray:
        """Kept, since a waiting prompt is compared with the running ones at every step."""
        return np.array(self.ids, np.int32)


@dataclass(eq=False, kw_only=True)
class Job:
    prompt: Prompt
    sampler: Sampler
    max_tokens: int
    stop_ids: Collection[int] = ()
    detokenizer: Detokenizer | None = None  # without one, the answer has no text
    stops: Sequence[str] = ()
    reply: Reply | None = None  # parts the text of a chat, and finds stop strings in place of `stops`
    score_prompt: bool = False

    cancelled: bool = False  # any thread may set this
    generated: int = 0  # tokens, counting a stop token
    cached: int = 0  # tokens of the prompt that were not computed again
    speculated: int = 0  # tokens of the answer that were guessed, and so took no step of their own
    prompt_scores: list[Token] = field(default_factory=list)  # of each of the prompt's tokens after the first

    def __post_init__(self) -> None:
        self._scanner = Scanner(self.stops)

    def extend(self, token: Token) -> "Piece":
        """Add the token that its sampler chose."""
        self.generated += 1
        if token.id in self.stop_ids:
            return self._piece(token, "stop", is_stop=True)
        if (constraint := self.sampler.constraint) and constraint.is_complete():
            return self._piece(token, "stop")
        return self._piece(token, "length" if self.generated >= self.max_tokens else None)

    def _piece(self, token: Token, finish: str | None, *, is_stop: bool = False) -> "Piece":
        if self.detokenizer is None:
            return Piece(self, token, is_stop, "", finish)
        new = ("" if is_stop else self.detokenizer.add(token.id)) + (self.detokenizer.flush() if finish else "")
        if self.reply:
            parts = {CONTENT: "", REASONING: ""}
            for name, text in self.reply.feed(new, last=finish is not None):
                parts[name] += text
            finish = "stop" if self.reply.stopped else finish
            return Piece(self, token, is_stop, parts[CONTENT], finish, reasoning=parts[REASONING])
        text, stop = self._scanner.feed(new, last=finish is not None)
        return Piece(self, token, is_stop, text, "stop" if stop else finish)


@dataclass(frozen=True, slots=True)
class Piece:
    """What a step adds to an answer. The last one has `finish`: "stop", "length", or "error" with the `error`."""

    job: Job
    token: Token | None = None
    is_stop: bool = False  # a stop token is no part of the answer
    text: str = ""  # lags behind the tokens while it might be the start of a character or of a stop string
    finish: str | None = None
    error: Exception | None = None
    reasoning: str = ""  # only a job that has a `reply` tells it from the text
