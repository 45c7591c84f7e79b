"""Sorting a vocabulary into classes of tokens that differ only in case, accents and spacing."""

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers

FOLD = normalizers.Sequence(
    [
        normalizers.NFKC(),
        normalizers.NFD(),
        normalizers.StripAccents(),
        normalizers.Lowercase(),
        normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
    ]
)
TRIM = normalizers.Strip()


def token_classes(tokenizer: Tokenizer) -> np.ndarray:
    """The class of each id. Classes are numbered in the order of their first tokens."""
    numbers: dict[str, int] = {}
    keys = (_key(tokenizer, id) for id in range(tokenizer.get_vocab_size()))
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)


def _key(tokenizer: Tokenizer, id: int) -> str:
    text = tokenizer.decode([id], skip_special_tokens=False)
    if "\N{REPLACEMENT CHARACTER}" in text:  # the token is only part of a character
        return tokenizer.id_to_token(id) or text
    folded = FOLD.normalize_str(text)
    return folded if folded == " " else TRIM.normalize_str(folded) or text
