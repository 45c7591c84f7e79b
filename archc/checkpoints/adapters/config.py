"""An `adapter_config.json`, of which every key is understood, known to be harmless, or refused."""

import re
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from typing import Any

from archc.checkpoints.config.importer import MOST_BYTES
from archc.checkpoints.config.keys import Keys, read_json
from archc.errors import ArchcError

ADAPTER_CONFIG = "adapter_config.json"
# For training or bookkeeping, or settings of a method that another key turns on.
HARMLESS = """
    auto_mapping inference_mode lora_dropout runtime_config megatron_config megatron_core layers_pattern
    eva_config corda_config astra_config loftq_config lora_ga_config velora_config qalora_group_size bias unsloth_*
"""
# Each changes the model in a way that archc does not implement, unless it is off.
UNIMPLEMENTED = """
    fan_in_fan_out lora_bias layer_replication use_qalora use_bdlora alora_invocation_tokens arrow_config kasa_config
    monteclora_config
"""
# The other initialisations, such as PiSSA's, also change the base's weights.
INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")

Modules = re.Pattern[str]  # matches the whole name of each module that it stands for


@dataclass(frozen=True)
class AdapterConfig:
    base: str | None
    revision: str | None
    version: tuple[int, ...]  # PEFT's; empty before 0.18, which began to record it
    ranks: list[tuple[Modules, int]]  # the first that matches decides
    alphas: list[tuple[Modules, float]]
    rank_stabilized: bool
    dora: bool
    targets: Modules | None  # None is any
    excluded: Modules | None
    layers: list[int] | None  # None is all
    copied: Modules | None  # `modules_to_save`, which are trained as copies and so are no longer tied
    keeps_ties: bool
    parameters: Modules | None  # `target_parameters`, such as stacks of experts and routers, which are not modules
    tokens: list[tuple[Modules, list[int]]]  # `trainable_token_indices`

    def rank(self, module: str) -> int:
        return next(rank for modules, rank in self.ranks if modules.fullmatch(module))

    def scale(self, module: str) -> float:
        alpha = next(alpha for modules, alpha in self.alphas if modules.fullmatch(module))
        return alpha / (sqrt(self.rank(module)) if self.rank_stabilized else self.rank(module))

    def adapts(self, module: str) -> bool:
        layer = re.search(r"\.(\d+)\.", module)
        if self.layers and layer and int(layer[1]) not in self.layers:
            return False
        return not _among(module, self.excluded) and (self.targets is None or _among(module, self.targets))

    def adapts_parameter(self, parameter: str) -> bool:
        return _among(parameter, self.parameters)

    def trained_tokens(self, module: str) -> list[int]:
        return next((tokens for modules, tokens in self.tokens if modules.fullmatch(module)), [])

    def copies(self, tensor: str) -> bool:
        return _among(tensor, self.copied)


def _among(name: str, modules: Modules | None) -> bool:
    return bool(modules and modules.fullmatch(name))


def read_adapter_config(folder: Path) -> AdapterConfig:
    keys = Keys(read_json(folder / ADAPTER_CONFIG, MOST_BYTES))
    try:
        return _read(keys)
    except ArchcError as error:
        raise ArchcError(f"{folder / ADAPTER_CONFIG}: {error}") from None


def _read(c: Keys) -> AdapterConfig:
    c.choice("peft_type", {"LORA": None})
    c.expect("task_type", "CAUSAL_LM", None)
    c.expect("init_lora_weights", *INITIALIZATIONS)
    c.ignore(*HARMLESS.split())
    for key in UNIMPLEMENTED.split():
        if c.lookup(key)[1]:
            raise c.error(key, "is set, and archc does not implement it; merge the adapter with PEFT, if it can")
    ranks, alphas, every = c.section("rank_pattern"), c.section("alpha_pattern"), re.compile(".*")
    layers = [c.size("layers_to_transform")] if type(c.values.get("layers_to_transform")) is int else None
    copied = _names(c, "modules_to_save")
    config = AdapterConfig(
        base=_text(c, "base_model_name_or_path"),
        revision=_text(c, "revision"),
        version=tuple(map(int, re.findall(r"\d{1,9}", _text(c, "peft_version") or "")[:3])),
        ranks=[*((_ending(ranks, key), ranks.count(key)) for key in ranks.values), (every, c.count("r", default=8))],
        alphas=[
            *((_ending(alphas, key), alphas.amount(key)) for key in alphas.values),
            (every, c.amount("lora_alpha", default=8)),
        ],
        rank_stabilized=c.flag("use_rslora"),
        dora=c.flag("use_dora"),
        targets=_modules(c, "target_modules"),
        excluded=_modules(c, "exclude_modules"),
        layers=layers or c.indices("layers_to_transform"),
        copied=re.compile(rf".*({copied})\..*") if copied else None,
        keeps_ties=c.flag("ensure_weight_tying"),
        parameters=_modules(c, "target_parameters"),
        tokens=_tokens(c, "trainable_token_indices"),
    )
    if unread := list(c.unread()):
        raise ArchcError(f"archc does not implement {', '.join(f'`{key}`' for key in unread[:20])}")
    return config


def _text(c: Keys, key: str) -> str | None:
    if not isinstance(value := c.lookup(key)[1], str | None):
        raise c.error(key, "must be a string")
    return value


def _names(c: Keys, key: str) -> str:
    """A list of names, as the alternatives of a regular expression."""
    names: Any = c.lookup(key)[1] or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise c.error(key, "must be a list of names")
    return "|".join(map(re.escape, names))


def _modules(c: Keys, key: str) -> Modules | None:
    """A regular expression for whole names, or a list of their endings."""
    if isinstance(value := c.lookup(key)[1], str):
        return None if value.lower() == "all-linear" else _compiled(c, key, value)
    return re.compile(rf"(.*\.)?({names})") if (names := _names(c, key)) else None


def _tokens(c: Keys, key: str) -> list[tuple[Modules, list[int]]]:
    """A list of tokens for the embedding, or such a list for each module whose name ends in a given way."""
    if isinstance(c.values.get(key), dict):
        section = c.section(key)
        lists = {ending: section.indices(ending) or [] for ending in section.values}
    else:
        lists = {"": c.indices(key) or []}
    if any(len(set(tokens)) < len(tokens) for tokens in lists.values()):
        raise c.error(key, "lists a token twice")
    return [(re.compile(f".*{re.escape(ending)}"), tokens) for ending, tokens in lists.items()]


def _ending(c: Keys, pattern: str) -> Modules:
    return _compiled(c, pattern, rf"(.*\.)?({pattern})")


def _compiled(c: Keys, key: str, pattern: str) -> Modules:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise c.error(key, f"is not a regular expression: {error}") from None
