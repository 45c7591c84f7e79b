"""Parting what a model writes into its reasoning, its answer and its tool calls."""

from collections.abc import Iterator
from typing import NamedTuple

from archc.errors import ArchcError
from archc.runtime.text.chat import ChatTemplate
from archc.runtime.text.tokenizer import Codec, Scanner


class Markup(NamedTuple):
    """How a chat format sets reasoning apart."""

    start: str
    end: str
    answer_starts: tuple[str, ...] = ()  # the first is that of a plain answer
    answer_end: str = ""


MARKUPS = (
    Markup("<think>", "</think>"),
    Markup("<mm:think>", "</mm:think>"),
    Markup("<seed:think>", "</seed:think>"),
    Markup("[THINK]", "[/THINK]"),
    Markup("<|channel>thought", "<channel|>"),
    Markup("<|channel>", "<channel|>"),
    Markup(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        ("<|open|>response<|sep|>",),
        "<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    Markup(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        ("<|channel|>final<|message|>", "<|channel|>commentary"),
    ),
)
ANSWER_STARTS = [start for it in MARKUPS for start in it.answer_starts]
ANSWER_ENDS = [it.answer_end for it in MARKUPS if it.answer_end]


def prompt_end(codec: Codec, ids: list[int]) -> str:
    """Enough of it to hold any marker."""
    return codec.decode(ids[-64:]).rstrip()


def opened_by(end: str) -> Markup | None:
    """The markup of the reasoning that a prompt has already begun."""
    return next((it for it in MARKUPS if end.endswith(it.start)), None)


def closed_by(end: str) -> bool:
    """Whether a prompt rules reasoning out."""
    return end.endswith((*(it.end for it in MARKUPS), *ANSWER_STARTS))


def own_markup(codec: Codec, template: ChatTemplate) -> Markup | None:
    """That of the reasoning which the model may begin by itself."""
    source, tokenizer = template.source, codec.tokenizer
    return next((it for it in MARKUPS if it.start in source or tokenizer.token_to_id(it.start) is not None), None)


def check_thinking(codec: Codec, template: ChatTemplate, end: str, wanted: bool | None) -> None:
    """Refuse a prompt whose end goes against `enable_thinking`."""
    if wanted is False and opened_by(end):
        fault = "begins reasoning whatever `enable_thinking` says"
    elif wanted and not template.reads("enable_thinking") and (closed_by(end) or not own_markup(codec, template)):
        fault = "has no `enable_thinking`, and its prompt does not lead to reasoning"
    else:
        return
    raise ArchcError(f"this model's chat template {fault}; if it has a switch of another name, give that option")


class Reply:
    """Takes the text as it comes. From `trigger` on it is tool calls, which collect in `calls`."""

    def __init__(self, reasoning: Markup | None, trigger: str | None = None) -> None:
        self.calls = ""
        self._trigger, self._spaces = trigger, ""
        self._undecided: str | None = None if reasoning else ""  # the start of a part, while it may be a marker
        self._begin(reasoning, trim=reasoning is not None)

    def feed(self, text: str, *, last: bool = False) -> Iterator[tuple[str, str]]:
        """Yield new text with its field: "reasoning_content" or "content"."""
        if self.calls:
            self.calls += text
            return
        if self._undecided is not None:
            if (rest := self._decide(self._undecided + text, last)) is None:
                return
            text = rest
        text, marker = self._scanner.feed(text, last=last)
        if text := self._trimmed(text, before_marker=marker is not None, last=last):
            yield self._field, text
        rest = self._scanner.held
        if marker and self._field == "reasoning_content":
            self._begin(None, trim=True)
            self._undecided = ""
            yield from self.feed(rest, last=last)
        elif marker and marker == self._trigger:
            self.calls = marker + rest

    def _begin(self, reasoning: Markup | None, *, trim: bool) -> None:
        self._field, self._trim_start = "reasoning_content" if reasoning else "content", trim
        self._scanner = Scanner([reasoning.end] if reasoning else [*ANSWER_ENDS, *filter(None, [self._trigger])])

    def _decide(self, text: str, last: bool) -> str | None:
        """The text without any marker that it starts with, or None if it is too short to tell."""
        starts, bare = {it.start: it for it in MARKUPS} | dict.fromkeys(ANSWER_STARTS), text.lstrip()
        if not last and any(start.startswith(bare) and start != bare for start in starts):
            self._undecided = text
            return None
        self._undecided = None
        if found := [start for start in starts if bare.startswith(start)]:
            self._begin(starts[found[0]], trim=True)
            return bare.removeprefix(found[0])
        return text

    def _trimmed(self, text: str, *, before_marker: bool, last: bool) -> str:
        """Whitespace beside a marker belongs to the format, so an ending of it waits for what follows."""
        text = text.lstrip() if self._trim_start else self._spaces + text
        kept = text if last and not before_marker else text.rstrip()
        self._trim_start &= not text
        self._spaces = "" if before_marker else text[len(kept) :]
        return kept
