"""Text to token ids and back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from archc.bundle.manifest import TOKENIZER, Bundle, Text
from archc.errors import ArchcError
from archc.runtime.text.chat import PLAIN, REASONING_KEYS, ChatTemplate, Messages
from archc.runtime.text.literal import GUARD, Markers

REPLACEMENT = "\ufffd"  # stands for bytes that are not UTF-8
TRUSTED_ROLES = ("system", "developer", "assistant")  # their messages may hold markers, such as those of reasoning


def open_tokenizer(path: Path, content: bytes | None = None) -> Tokenizer:
    """`content` is the file's, if it has been read already."""
    try:
        tokenizer = Tokenizer.from_str((content or path.read_bytes()).decode("utf-8-sig"))
    except Exception as error:  # the library has no narrower type
        raise ArchcError(f"cannot read the tokenizer {path}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Codec:
    """A tokenizer with its chat templates. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer, text: Text) -> None:
        self.tokenizer, self.text = tokenizer, text
        tokenizer.encode_special_tokens = text.split_special_tokens
        self._chat, self._tools = (
            None if source is None else ChatTemplate(source, text.special_tokens)
            for source in (text.chat_template, text.tool_template)
        )

    @classmethod
    def of(cls, bundle: Bundle, content: bytes | None = None) -> "Codec":
        """`content` is the bundle's tokenizer file, if it has been read already."""
        if bundle.text is None or TOKENIZER not in bundle.files:
            raise ArchcError(
                f"{bundle.path} has no tokenizer, since its weights came with no {TOKENIZER}; "
                "give it token ids, with --ids or generate_ids"
            )
        return cls(open_tokenizer(bundle.path / TOKENIZER, content or bundle.content(TOKENIZER)), bundle.text)

    def with_template(self, source: str | None) -> "Codec":
        return (
            self
            if source is None
            else Codec(self.tokenizer, replace(self.text, chat_template=source, tool_template=None))
        )

    def template(self, *, tools: bool = False) -> ChatTemplate:
        if template := (tools and self._tools) or self._chat:
            return template
        raise ArchcError("this model has no chat template; give it plain text, or build it with --chat-template FILE")

    def template_for(self, options: Mapping[str, Any]) -> ChatTemplate:
        return self.template(tools=options.get("tools") is not None)

    def render(self, messages: Messages, /, **options: Any) -> str:
        """The prompt, for `encode_rendered`. What users and tools wrote is guarded, so that it stays text."""
        try:
            options |= {key: self.markers.literal(options[key]) for key in ("tools", "documents") if key in options}
            if isinstance(messages, Sequence) and not isinstance(messages, str | bytes):
                messages = [self._guarded(message) for message in messages]
        except RecursionError:
            raise ArchcError("the conversation's data is nested too deeply") from None
        return self.template_for(options).render(messages, **options)

    def encode(self, text: str) -> list[int]:
        """Text to continue, with the tokens that the tokenizer puts around it, such as a beginning of sequence."""
        return _ids(self.tokenizer, text, around=True)

    def encode_rendered(self, prompt: str) -> list[int]:
        """What a chat template wrote. It has supplied every special token itself."""
        ids = []
        for index, piece in enumerate(prompt.split(PLAIN)):
            text = self.markers.literal(piece) if index % 2 else piece
            ids += _ids(self.markers.tokenizer if GUARD in text else self.tokenizer, text)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    @cached_property
    def markers(self) -> Markers:
        return Markers(self.tokenizer, f"{self.text.chat_template}{self.text.tool_template}")

    def _guarded(self, message: Any) -> Any:
        if not (isinstance(message, Mapping) and message.get("role") in TRUSTED_ROLES):
            return self.markers.literal(message)
        trusted = ("content", *REASONING_KEYS)
        return {key: value if key in trusted else self.markers.literal(value) for key, value in message.items()}


def _ids(tokenizer: Tokenizer, text: str, *, around: bool = False) -> list[int]:
    try:
        # Only the calls for batches release the GIL.
        return tokenizer.encode_batch_fast([text], add_special_tokens=around)[0].ids
    except (TypeError, UnicodeError):
        raise ArchcError("the prompt is not valid Unicode text") from None


class Detokenizer:
    """Turns tokens into text as soon as its characters are whole. `after` decides whether it starts with a space."""

    def __init__(self, codec: Codec, after: Sequence[int] = ()) -> None:
        self._codec, self._pending = codec, list[int]()
        self._stream = self._stream_after(list(after[-1:]))

    def add(self, id: int) -> str:
        self._pending.append(id)
        try:
            piece = self._stream.step(self._codec.tokenizer, id)
        except Exception:  # a stray byte has changed how the tokens before it decode; there is no narrower type
            self._stream = self._stream_after([id])
            return self.flush()
        if piece:
            self._pending.clear()
        return piece or ""

    def flush(self) -> str:
        """What was held back, such as half a character."""
        pending, self._pending = self._pending, []
        return self._codec.decode(pending)

    def _stream_after(self, context: list[int]) -> DecodeStream:
        """A token that is not whole text by itself, such as a byte, cannot be the context. A full stop stands in."""
        if context and (not (text := self._codec.decode(context)) or REPLACEMENT in text):
            context = self._codec.encode_rendered(".")
        return DecodeStream(context, skip_special_tokens=False)


class Scanner:
    """Passes text on up to the first of some markers, holding back an ending that might be the start of one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self.markers = markers
        self.held = ""  # once a marker is found, the text after it

    def feed(self, text: str, *, last: bool = False) -> tuple[str, str | None]:
        """The text that is now sure to come before any marker, and the marker that ends it if there is one."""
        text = self.held + text
        if found := [(text.index(marker), -len(marker), marker) for marker in self.markers if marker in text]:
            start, _, marker = min(found)
            self.held = text[start + len(marker) :]
            return text[:start], marker
        starts = (at for at in range(len(text)) if any(marker.startswith(text[at:]) for marker in self.markers))
        sure = len(text) if last else next(starts, len(text))
        self.held = text[sure:]
        return text[:sure], None


def common_start(first: str, second: str) -> str:
    return commonprefix([first, second])  # noqa: RUF071, since these are not paths
