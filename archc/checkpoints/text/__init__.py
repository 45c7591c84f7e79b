"""What a checkpoint says about text: its tokenizer, chat templates, stop tokens and sampling defaults."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from archc.bundle.manifest import TOKENIZER, Text
from archc.checkpoints.config.keys import read_json
from archc.checkpoints.text.vocabulary import content, read_tokenizer
from archc.errors import ArchcError

MOST_BYTES = 64 * 2**20  # of one file of settings
NAMED_TEMPLATES = "additional_chat_templates"
# For models whose authors publish their chat format as a program, which archc does not run.
OWN_TEMPLATES = {
    "deepseek_v32": "deepseek_v32",
    "deepseek_v4": "deepseek_v4",
    "deepseek_ref": "deepseek_v4",
    "kimi_k3": "kimi_k3",
}
# In the order in which transformers numbers those that the vocabulary lacks.
STANDARD_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
# Keys of generation_config.json that change transformers' choice of tokens, with the value that does not.
UNUSED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "stop_strings": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "min_length": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "top_h": None,
    "dola_layers": None,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "watermarking_config": None,
    "max_new_tokens": None,
}


def read_text(
    folder: Path, note: Callable[[str], None] = lambda _: None, adapter: Path | None = None
) -> tuple[Tokenizer | None, Text]:
    """`note` is told of each setting that is not followed. What an `adapter` was saved with comes before its base's."""

    def holder(*names: str) -> Path:
        return adapter if adapter and any((adapter / name).is_file() for name in names) else folder

    config = _json(folder / "config.json")
    generation = _json(holder("generation_config.json") / "generation_config.json")
    home = holder("tokenizer_config.json")
    settings = _json(home / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # the files that came before that key
        settings |= _json(home / "special_tokens_map.json")
        settings["added_tokens"] = _json(home / "added_tokens.json")
    try:
        model_type = config.get("model_type", "")
        special = _special_tokens(settings)
        tokenizer = read_tokenizer(holder(TOKENIZER), settings, special, model_type, note)
        named = [settings.get("eos_token_id") for settings in (generation, config, config.get("text_config") or {})]
        named.append(tokenizer and tokenizer.token_to_id(special.get("eos_token", "")))
        stops = {int(id) for ids in named if ids is not None for id in (ids if isinstance(ids, list) else [ids])}
        chat = holder("chat_template.jinja", "tokenizer_config.json")
        templates = _templates(chat, settings, model_type) if tokenizer else {}
        return tokenizer, Text(
            templates.get("default"),
            special,
            sorted(stops),
            tool_template=templates.get("tool_use"),
            split_special_tokens=bool(settings.get("split_special_tokens")),
            sampling=_sampling(generation, note),
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ArchcError(f"the tokenizer's settings in {home} are malformed: {error!r}") from None


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The tokens that have names, such as `bos_token`. They are variables of the chat template."""
    named = {key: settings.get(key) for key in (*STANDARD_TOKENS, *settings) if key.endswith("_token")}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(settings.get(key), dict):
            named |= settings[key]
    return {key: content(token) for key, token in named.items() if isinstance(token, str | dict)}


def _templates(folder: Path, settings: dict[str, Any], model_type: str) -> dict[str, str]:
    """By name. Files come first, then the settings, then archc's own."""
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / NAMED_TEMPLATES / "tool_use.jinja"}
    if found := {name: path.read_text(encoding="utf-8-sig") for name, path in files.items() if path.is_file()}:
        return found
    match settings.get("chat_template") or _json(folder / "chat_template.json").get("chat_template"):
        case str(template):
            return {"default": template}
        case list(templates):
            return {template["name"]: template["template"] for template in templates}
        case dict(templates):
            return templates
    if own := OWN_TEMPLATES.get(model_type):
        return {"default": (Path(__file__).parent / "templates" / f"{own}.jinja").read_text(encoding="utf-8")}
    return {}


def _sampling(generation: dict[str, Any], note: Callable[[str], None]) -> dict[str, float]:
    given = {key: generation[key] for key in SAMPLING if generation.get(key) is not None}
    sampling = {key: value for key, value in given.items() if type(value) in (int, float)}
    unused = [key for key, neutral in UNUSED.items() if generation.get(key) not in (None, neutral)]
    if unused := unused + [key for key in given if key not in sampling]:
        note(f"generation does not follow {', '.join(unused)} of generation_config.json")
    return sampling | {"temperature": 0} if generation.get("do_sample") is False else sampling


def _json(path: Path) -> dict[str, Any]:
    return read_json(path, MOST_BYTES) if path.is_file() else {}
