"""Kimi's `tiktoken.model`, as an equivalent tokenizer of the `tokenizers` library.

The file has only the ranked byte strings. The pattern that splits text, and the number of special tokens, are in the
authors' `tokenization_kimi.py`.
"""

from base64 import b64decode
from math import inf
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from archc.errors import ArchcError

TIKTOKEN = "tiktoken.model"
SPECIAL_TOKENS = 256  # they follow the ranked ones

_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_BEFORE_WORD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"\p{Han}+",
        f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as the characters from 256 on.
_INVISIBLE = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
_SPELLING = {byte: 256 + index for index, byte in enumerate(_INVISIBLE)}


def is_kimi(model_type: str, settings: dict[str, Any]) -> bool:
    """Another maker's file of this name would be split by another pattern."""
    return model_type.startswith("kimi") or "tokenization_kimi" in str(settings.get("auto_map"))


def read_tiktoken(path: Path, special: dict[int, str]) -> Tokenizer:
    try:
        lines = [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        ranks = {
            b64decode(token, validate=True).decode("latin-1").translate(_SPELLING): int(rank) for token, rank in lines
        }
    except ValueError as error:
        raise ArchcError(f"{path} must have a token in base64 and its rank on each line: {error}") from None
    if sorted(ranks.values()) != list(range(len(lines))) or not ranks.keys() >= set(
        pre_tokenizers.ByteLevel.alphabet()
    ):
        raise ArchcError(f"{path} must rank its tokens from 0 without a gap, and have one for every byte")
    merges = [pair for token in sorted(ranks, key=ranks.__getitem__) if (pair := _last_merge(token, ranks))]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    ids = range(len(ranks), len(ranks) + SPECIAL_TOKENS)
    tokenizer.add_special_tokens([special.get(id, f"<|reserved_token_{id}|>") for id in ids])
    return tokenizer


def _last_merge(token: str, ranks: dict[str, int]) -> tuple[str, str] | None:
    """The two parts that merging by rank joins into this token. In any text, it is made from them or not at all."""
    parts = list(token)
    while len(parts) > 2:
        rank, at = min((ranks.get(parts[at] + parts[at + 1], inf), at) for at in range(len(parts) - 1))
        if rank == inf:
            return None
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return (parts[0], parts[1]) if len(parts) == 2 else None
