"""Parting what a model writes into its reasoning, its answer and its tool calls."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from archc.errors import ArchcError
from archc.runtime.text.chat import ChatTemplate
from archc.runtime.text.tokenizer import Codec, Scanner

REASONING, CONTENT = "reasoning_content", "content"  # the fields of a message


class Markup(NamedTuple):
    """How a chat format sets reasoning apart."""

    start: str
    end: str
    answer_start: str = ""
    answer_end: str = ""


# gpt-oss writes a series of messages, each with a header that names its channel and may name a recipient.
HARMONY = Markup("<|channel|>analysis<|message|>", "<|end|>", "<|channel|>final<|message|>")
HEADER_STARTS, HEADER_END = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "to="), "<|message|>"
MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
RECIPIENT = re.compile(r"\bto=(?!assistant\b)(?:functions\.)?([\w.-]+)")
ANALYSIS = "<|channel|>analysis"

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
        "<|open|>response<|sep|>",
        "<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    HARMONY,
)


class Reasoning(NamedTuple):
    """Where a prompt leaves the model's reasoning. A model that does not reason has no `markups`."""

    markups: tuple[Markup, ...] = ()
    stage: Literal["possible", "begun", "over"] = "possible"

    @classmethod
    def after(cls, codec: Codec, template: ChatTemplate, end: str) -> "Reasoning":
        """`end` is that of the prompt."""
        if is_harmony(template):
            return cls((HARMONY,))
        written = [markup for markup in MARKUPS if markup.start in template.source]
        for markup in MARKUPS:
            if end.endswith(markup.start):
                return cls((markup,), "begun")
            if markup is not HARMONY and end.endswith((markup.end, markup.answer_start or markup.end)):
                return cls((markup,), "over")
        tokens = [markup for markup in MARKUPS if codec.tokenizer.token_to_id(markup.start) is not None]
        return cls(tuple(written or tokens))

    def reply(self, triggers: Sequence[str] = (), stops: Sequence[str] = ()) -> "Reply":
        return (HarmonyReply if HARMONY in self.markups else Reply)(self, triggers, stops)


def prompt_end(codec: Codec, ids: list[int]) -> str:
    """Enough of it to hold any marker."""
    return codec.decode(ids[-64:]).rstrip()


def check_thinking(codec: Codec, template: ChatTemplate, end: str, wanted: bool | None) -> None:
    """Refuse a prompt whose end goes against `enable_thinking`."""
    markups, stage = Reasoning.after(codec, template, end)
    if wanted is False and stage == "begun":
        fault = "begins reasoning whatever `enable_thinking` says"
    elif wanted and not template.reads("enable_thinking") and (stage == "over" or not markups):
        fault = "has no `enable_thinking`, and its prompt does not lead to reasoning"
    else:
        return
    raise ArchcError(f"this model's chat template {fault}; if it has a switch of another name, give that option")


def is_harmony(template: ChatTemplate) -> bool:
    return "<|channel|>" in template.source and HEADER_END in template.source


class Reply:
    """Takes the text as it comes. From any of `triggers` on it may be tool calls, and collects in `calls`.

    Triggers and the stop strings in `stops` count only in the answer.
    """

    def __init__(self, reasoning: Reasoning, triggers: Sequence[str], stops: Sequence[str]) -> None:
        self.calls, self.stopped = "", False
        self._triggers, self._stops = triggers, stops
        self._answer_ends = [markup.answer_end for markup in reasoning.markups if markup.answer_end]
        self._answer_starts = {markup.answer_start: None for markup in reasoning.markups if markup.answer_start}
        self._may_begin = {markup.start: markup for markup in reasoning.markups if reasoning.stage == "possible"}
        self._undecided: str | None = ""  # the start of a part, while it may be a marker
        self._trim_start, self._spaces = False, ""
        self._lead = "\n" * (reasoning.stage == "over")  # GLM writes one after the marker that its prompt ends with
        if reasoning.stage == "begun":
            self._begin(REASONING, [reasoning.markups[0].end], trim=True)

    def feed(self, text: str, *, last: bool = False) -> Iterator[tuple[str, str]]:
        """Yield new text with its field, which is `REASONING` or `CONTENT`."""
        while not self.calls:
            if self._undecided is not None:
                self._undecided += text
                if (rest := self._decide(self._undecided, last)) is None:
                    return
                text = rest
            if self._trim_start and not (text := text.lstrip()):
                return
            self._trim_start = False
            text, marker = self._scanner.feed(text, last=last)
            self.stopped = self._field == CONTENT and marker in self._stops
            # Whitespace beside a marker belongs to the format, so an ending of it waits for what follows.
            text = self._spaces + text
            kept = text if self.stopped or (last and not marker) else text.rstrip()
            self._spaces = text[len(kept) :]
            if kept:
                yield self._field, kept
            if self.stopped or not marker:
                return
            text = self._scanner.held
            if marker in self._triggers:
                self.calls = self._spaces + marker
            self._undecided, self._trim_start, self._spaces = "", True, ""
        self.calls += text

    def _begin(self, field: str, ends: Sequence[str], *, trim: bool) -> None:
        self._field, self._undecided, self._may_begin = field, None, {}
        self._trim_start |= trim
        self._scanner = Scanner([*ends, *self._triggers, *self._stops] if field == CONTENT else ends)

    def _decide(self, text: str, last: bool) -> str | None:
        """Begin the next part, and return its text without any marker. None says that it is too short to tell."""
        starts, bare = self._may_begin | self._answer_starts, text.lstrip()
        if not last and any(start.startswith(bare) and start != bare for start in starts):
            return None
        start = next((start for start in starts if bare.startswith(start)), "")
        if markup := starts.get(start):
            self._begin(REASONING, [markup.end], trim=True)
        else:
            self._begin(CONTENT, self._answer_ends, trim=bool(start))
        return bare.removeprefix(start) if start else text.removeprefix(self._lead)


class HarmonyReply(Reply):
    """A message that has a recipient begins `calls`, if there are any triggers."""

    def __init__(self, reasoning: Reasoning, triggers: Sequence[str], stops: Sequence[str]) -> None:
        super().__init__(reasoning, (), stops)
        self._has_tools, self._fields = bool(triggers), set[str]()

    def _decide(self, text: str, last: bool) -> str | None:
        bare = text.lstrip()
        if not any(start.startswith(bare[: len(start)]) for start in HEADER_STARTS):
            self._begin(CONTENT, MESSAGE_ENDS, trim=False)  # the model has left the header out
            return text
        header, ended, body = text.partition(HEADER_END)
        if not ended:
            return None
        if self._has_tools and RECIPIENT.search(header):
            self.calls = text
            return None
        self._begin(REASONING if ANALYSIS in header else CONTENT, MESSAGE_ENDS, trim=True)
        self._spaces = "\n\n" * (self._field in self._fields)
        self._fields.add(self._field)
        return body
