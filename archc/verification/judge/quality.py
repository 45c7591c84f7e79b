"""How far a bundle's predictions are from the model's, on text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch

from archc.checkpoints import text as text_files
from archc.errors import ArchcError
from archc.runtime.model import Model, feed
from archc.runtime.runners.base import Runner
from archc.runtime.text.tokenizer import Codec
from archc.verification.report.report import Divergence

SAMPLE = "Pride and Prejudice"  # sample.txt is its opening: Jane Austen, 1813, in the public domain
PIECE = 2048  # tokens that are read from one empty state, unless the context is shorter
LARGEST_TEXT = 2**24  # characters
BLOCK = 2**17  # logits that are compared at once, so that the arithmetic on them stays in the processor's cache

Encode = Callable[[str], list[int]]  # with the special tokens that begin a document


@dataclass(frozen=True)
class Text:
    name: str | None  # None for random tokens
    tokens: Sequence[int]
    opening: int = 0  # special tokens at its start, which begin every piece of it

    def pieces(self, length: int) -> list[np.ndarray]:
        opening, body = list(self.tokens[: self.opening]), self.tokens[self.opening :]
        step = max(length - self.opening, 1)
        return [np.array([*opening, *body[at : at + step]][:length]) for at in range(0, len(body), step)]


def checkpoint_codec(folder: Path) -> Codec | None:
    tokenizer, settings = text_files.read_text(folder)
    return None if tokenizer is None else Codec(tokenizer, settings)


def checkpoint_encoder(folder: Path) -> Encode | None:
    return codec.encode if (codec := checkpoint_codec(folder)) else None


def sample_text(encode: Encode | None, vocab: int) -> Text | None:
    """A few hundred tokens of English, if there is a tokenizer and it fits the model."""
    if encode is None:
        return None
    text = _encoded(SAMPLE, files(__package__).joinpath("sample.txt").read_text(encoding="utf-8"), encode)
    return text if len(text.tokens) > text.opening and max(text.tokens) < vocab else None


def read_text(path: Path, encode: Encode | None, vocab: int) -> Text:
    if encode is None:
        raise ArchcError("--text needs a tokenizer, and this model has none")
    text = tokenized(path, read_characters(path, "--text"), encode, vocab)
    if len(text.tokens) < text.opening + 2:
        raise ArchcError(f"{path} has fewer than two tokens, so there is nothing to predict")
    return text


def read_characters(path: Path, flag: str) -> str:
    """A user's text file, which was given to this flag."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            content = file.read(LARGEST_TEXT + 1)
    except OSError as error:
        raise ArchcError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ArchcError(f"{path} is not UTF-8 text") from None
    if len(content) > LARGEST_TEXT:
        raise ArchcError(f"{path} is too long: {flag} takes up to {LARGEST_TEXT:,} characters")
    return content


def tokenized(path: Path, content: str, encode: Encode, vocab: int) -> Text:
    text = _encoded(str(path), content, encode)
    if (highest := max(text.tokens, default=0)) >= vocab:
        raise ArchcError(f"the tokenizer gives {path} the id {highest:,}, but the model has {vocab:,} tokens")
    return text


def divergence(
    model: Model, reference: Runner, text: Text, *, piece: int, chunk: int, status: Callable[[str], None]
) -> Divergence:
    """Both read the text in pieces of `piece` tokens. Only `chunk` tokens' logits are in memory at once."""
    kl, same, losses, positions, predicted = 0.0, 0, np.zeros(2), 0, 0
    for tokens in text.pieces(piece):
        state, memory = model.new_state(), reference.allocate(1)
        for at in range(0, len(tokens), chunk):
            status(f"measuring quality: token {positions:,} of {len(text.tokens):,}")
            rows = [tokens[at : at + chunk]]
            theirs = reference.step(feed(rows, np.array([at], np.int32), all_logits=True), memory)["logits"][0]
            ours, following = model(rows, state, all_logits=True)[0], tokens[at + 1 : at + chunk + 1]
            for first in range(0, len(ours), step := max(BLOCK // model.vocab, 1)):
                block = slice(first, first + step)
                both = torch.from_numpy(np.stack([ours[block], theirs[block]])).log_softmax(-1)
                kl += float((both[1].exp() * (both[1] - both[0])).sum())
                same += int(np.equal(*both.numpy().argmax(-1)).sum())
                losses -= both.numpy()[:, np.arange(len(following[block])), following[block]].sum(-1)
            positions, predicted = positions + len(rows[0]), predicted + len(following)
    with np.errstate(over="ignore"):
        perplexities = np.exp(losses / predicted).tolist() if text.name and predicted else []
    return Divergence(
        text.name, max(kl / positions, 0.0) if kl == kl else np.inf, same / positions, positions, *perplexities
    )


def _encoded(name: str, content: str, encode: Encode) -> Text:
    tokens, special = encode(content), encode("")
    return Text(name, tokens, len(special) if tokens[: len(special)] == special else 0)
