"""A bundle's special tokens, chat template and sampling defaults, in GenAI's terms."""

import json
from collections.abc import Callable
from typing import Any

from archc.backends.genai.template import portable_template
from archc.bundle.manifest import TOKENIZER, Bundle, Text
from archc.runtime.text.tokenizer import open_tokenizer

SETTINGS_FILE = "tokenizer_config.json"
FOLLOWED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}  # with the values that do nothing
NO_TEXT = Text(None, {}, [])


def write_settings(bundle: Bundle, note: Callable[[str], None]) -> dict[str, Any]:
    """Write what GenAI's tokenizer reads, if the bundle has one, and return the special ids for its configuration."""
    text, vocab = bundle.text or NO_TEXT, bundle.signature.vocab
    stops = [token for token in text.stop_ids if 0 <= token < vocab]
    ids: dict[str, Any] = {"pad_token_id": stops[0] if stops else 0}
    if (bundle.path / TOKENIZER).exists():
        tokenizer = open_tokenizer(bundle.path / TOKENIZER)
        start = tokenizer.token_to_id(text.special_tokens.get("bos_token", ""))
        # GenAI takes this token for padding at the end of any row of a batch, so no prompt should have it.
        used = [*stops, start, *tokenizer.encode("").ids]
        unused = [
            token
            for token, added in sorted(tokenizer.get_added_tokens_decoder().items())
            if added.special and token < vocab and token not in used and added.content not in (text.chat_template or "")
        ]
        own = tokenizer.token_to_id(text.special_tokens.get("pad_token", ""))
        ids["pad_token_id"] = own if own in unused else next(iter(unused), ids["pad_token_id"])
        ids |= {} if start is None else {"bos_token_id": start}
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **text.special_tokens}
        settings |= {"chat_template": portable_template(text.chat_template)} if text.chat_template else {}
        (bundle.path / SETTINGS_FILE).write_text(json.dumps(settings, indent=1) + "\n")
    if text.tool_template:
        note("GenAI takes one chat template, so it does not get the model's template for tools")
    if not stops:
        note(f"the model names no stop token and GenAI needs one, so there token {ids['pad_token_id']} ends an answer")
    return ids | {"eos_token_id": stops or [ids["pad_token_id"]]}


def sampling(bundle: Bundle, note: Callable[[str], None]) -> dict[str, Any]:
    """The checkpoint's settings. One that has none is greedy."""
    given = (bundle.text or NO_TEXT).sampling
    if lost := [name for name, value in given.items() if value and name not in FOLLOWED]:
        note(f"GenAI does not follow {', '.join(lost)} of generation_config.json")
    settings = {name: given.get(name, neutral) for name, neutral in FOLLOWED.items()}
    samples = bool(given.keys() - {"repetition_penalty"}) and settings["temperature"] > 0
    top_k = min(max(int(settings["top_k"]), 0), bundle.signature.vocab)
    return settings | {"do_sample": samples, "temperature": settings["temperature"] or 1.0, "top_k": top_k}
