"""A checkpoint's tokenizer, with everything that `tokenizer_config.json` adds to it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from archc.bundle.manifest import TOKENIZER
from archc.checkpoints.text.tiktoken import TIKTOKEN, is_kimi, read_tiktoken
from archc.runtime.text.tokenizer import open_tokenizer

FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Their checkpoints name Llama's tokenizer class, but transformers takes their tokenizer.json as it is.
NOT_LLAMA = ("mistral", "mistral3", "ministral", "mixtral", "phi3", "phimoe", "jamba")


def content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def read_tokenizer(
    folder: Path, settings: dict[str, Any], special: dict[str, str], model_type: str, note: Callable[[str], None]
) -> Tokenizer | None:
    """`special` has the named tokens, such as `eos_token`."""
    listed = {int(id): token for id, token in (settings.get("added_tokens_decoder") or {}).items()}
    if (folder / TOKENIZER).is_file():
        tokenizer = open_tokenizer(folder / TOKENIZER)
    elif (folder / TIKTOKEN).is_file() and is_kimi(model_type, settings):
        return read_tiktoken(folder / TIKTOKEN, {id: content(token) for id, token in listed.items()})
    else:
        return None
    _set_prefix_space(tokenizer, settings, model_type)

    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    named = [settings.get(key, token) for key, token in special.items()] + (extra if isinstance(extra, list) else [])
    names, known = set(map(content, named)), tokenizer.get_added_tokens_decoder()
    for text, id in settings.get("added_tokens", {}).items():
        if id not in known:
            listed[id] = {"content": text, "special": text in names}
    for id, token in sorted(listed.items()):
        tokenizer.add_tokens([_added(token, special=content(token) in names)])
        if (given := tokenizer.token_to_id(content(token))) != id:
            note(f"the token {content(token)!r} is listed as {id}, but the tokenizer numbers it {given}")
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([_added(token, special=True) for token in named if content(token) not in present])
    return tokenizer


def _added(token: str | dict[str, Any], *, special: bool) -> AddedToken:
    flags = {} if isinstance(token, str) else {flag: token[flag] for flag in FLAGS if flag in token}
    return AddedToken(content(token), **flags | ({"special": True} if special else {}))


def _set_prefix_space(tokenizer: Tokenizer, settings: dict[str, Any], model_type: str) -> None:
    """Follow `add_prefix_space` and `legacy`, for the tokenizer classes that read them."""
    kind, space = (settings.get("tokenizer_class") or "").removesuffix("Fast"), settings.get("add_prefix_space")
    if kind == "LlamaTokenizer" and getattr(tokenizer.model, "byte_fallback", False) and model_type not in NOT_LLAMA:
        # With `legacy`, the text after each special token gets a space too.
        scheme = "never" if space is False else "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps if space is False else [*steps, decoders.Strip(" ", left=1)])
    elif kind in ("GPT2Tokenizer", "Qwen2Tokenizer") and space is not None:
        whole: Any = tokenizer.pre_tokenizer
        for step in whole if hasattr(whole, "__getitem__") else [whole]:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = space
