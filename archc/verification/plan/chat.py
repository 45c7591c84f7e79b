"""A short conversation in the model's chat template, whose own tokens are in every chat and in no other case."""

from contextlib import suppress
from dataclasses import dataclass

from archc.errors import ArchcError
from archc.runtime.text.tokenizer import Codec

TURNS = (("system", "Be brief."), ("user", "What is the capital of France?"), ("assistant", "Paris."), ("user", "Why?"))


@dataclass(frozen=True)
class Chat:
    tokens: list[int]
    special: set[int]  # those that the template may write, and those that end an answer

    def shortened(self, length: int) -> tuple[int, ...]:
        """At most so many tokens, in order. The first use of each special token is the last to be left out."""
        firsts = {self.tokens.index(token) for token in self.special}
        kept = sorted(range(len(self.tokens)), key=lambda at: at not in firsts)[:length]
        return tuple(self.tokens[at] for at in sorted(kept))


def sample_chat(codec: Codec | None, vocab: int) -> Chat | None:
    """Special tokens that the conversation does not bring out, such as those of tool calls, follow it."""
    if codec is None or not (template := codec.text.chat_template):
        return None
    tokens = [token for token in _conversation(codec) if token < vocab]
    added, sources = codec.tokenizer.get_added_tokens_decoder(), template + (codec.text.tool_template or "")
    named = {token for token, spelling in added.items() if token in tokens or spelling.content in sources}
    special = {token for token in (*named, *codec.text.stop_ids) if 0 <= token < vocab}
    return Chat(tokens + sorted(special - set(tokens)), special) if tokens or special else None


def _conversation(codec: Codec) -> list[int]:
    """Some templates refuse a system message, or more than one turn."""
    for turns in (TURNS, TURNS[1:], TURNS[1:2]):
        with suppress(ArchcError):
            return codec.encode_rendered(codec.render([{"role": role, "content": text} for role, text in turns]))
    return []
