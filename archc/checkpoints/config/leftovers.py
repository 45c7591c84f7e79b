"""Keys that trainers and publishers leave in a config, and the rules by which they are known to be harmless.

The rules see only keys that the family's importer has not read, and it reads all that the family's reference does.
A number or a switch is never harmless by these rules, since other code may compute with it.
"""

import re
from typing import Any

from archc.checkpoints.config.keys import Keys


def _any_of(words: str) -> re.Pattern[str]:
    """Matches any of these regular expressions, or its plural."""
    return re.compile(f"({'|'.join(words.split())})s?")


# A word for a part of a model, or for something that is done to one. Under such a key, even text may choose a variant.
MECHANISM = _any_of(r"""
    act activation adapter alibi arch architecture att(ention|n)? bias block cache causal conv \w*elu\d* embed\w*
    expert ffn fn func(tion)? gat(e|ed|ing) \w*glu gqa head impl(ementation)? index(er)? kernel kv layer linear logit
    \w*lora mamba mask mix(er|ing)? ml[ap] mode moe ngram \w*norm\w* order parallel pattern pos position\w* post pre
    proj(ection|ector)? quant(ization)? residual \w*rope rota\w+ rout\w+ scal\w+ scor\w+ shar(e|ed|ing) sigmoid silu
    sliding softmax spars\w+ ssm steer\w* style swish tanh type variant weight window yarn
""")
# The last word of a key that tells a reader what a model is, or where it came from.
DESCRIPTIVE = _any_of(r"""
    at author by citation comment commit contact copyright creator dataset date description email framework from
    homepage id info language library licen[cs]e metadata model name note notice organi[sz]ation origin repo(sitory)?
    revision source tag title trainer url version
""")
PROSE = re.compile(r"\S+(\s+\S+){3}|https?://")  # four words or an address: no code tests a setting for such a value
DEEPEST = 4  # of objects and lists within a description


def dismiss_leftovers(outer: Keys, text: Keys) -> None:
    """Mark a wrapper's copies of its text model's settings as read, and the keys that only describe the model."""
    copies = [key for key in outer.values if not outer.has_read(key) and text.has_read(key)]
    for key in copies:
        own = text.lookup(key)[1]
        if own is not None and outer.lookup(key)[1] not in (own, None):
            raise outer.error(key, f"disagrees with `{text.prefix}{key}`")
    described = []
    for keys in (outer, text):
        for key, value in keys.values.items():
            if not keys.has_read(key) and _describes(key, value):
                keys.lookup(key)
                described.append(f"`{keys.prefix}{key}`")
    if described:
        outer.note(f"ignored as descriptions of the model: {', '.join(described[:20])}")


def _describes(key: str, value: Any, depth: int = 0) -> bool:
    words = _words(key.removesuffix("_or_path"))  # as in `base_model_name_or_path`
    if not words or depth > DEEPEST or any(map(MECHANISM.fullmatch, words)):
        return False
    descriptive = bool(DESCRIPTIVE.fullmatch(words[-1]))
    match value:
        case str() if descriptive:  # a model's name may well have `moe` in it, but it is not just `gelu`
            return not (parts := _words(value)) or not all(map(MECHANISM.fullmatch, parts))
        case str():
            return bool(PROSE.match(value.strip())) and not any(map(MECHANISM.fullmatch, _words(value)))
        case [_, *_]:
            return all(_describes(key, item, depth + 1) for item in value)
        case dict():
            return descriptive and all(_describes(inner, item, depth + 1) for inner, item in value.items())
    return descriptive and value in (None, [])


def _words(text: str) -> list[str]:
    """Those of `snake_case`, `camelCase` or a sentence."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+\d*|[A-Z]+(?![a-z])\d*", text)]
