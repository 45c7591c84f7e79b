"""Change each key that each importer reads: archc must give transformers' logits, refuse, or say that it departs.

Running both on every change takes `--sweep`. Without it, that is left out for an ordinary new value of a key that the
config has and that reaches both.
"""

import re
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from archc.checkpoints.config.importer import import_config
from archc.checkpoints.families import FAMILIES, WRAPPERS
from archc.errors import ArchcError
from archc.options import Options
from tests.checkpoints.key_changes import FALSY, changes
from tests.checkpoints.test_families import CONFIGS
from tests.oracle import NEWEST, NEXT, opened, randomize, reference_logits, skip_unless_known, tiny, write_config
from tests.zoo import eager, prompts

IDS = prompts(vocab=96, length=70)[:1]
TOLERANCE = 1e-3  # of the logits' deviation
DEPARTURES = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text().partition("\n## Departures")[2]
IMPORTERS = FAMILIES | WRAPPERS
SUBJECTS = {}  # the first config of each model type
for _config in (*map(tiny, NEXT), *CONFIGS.values()):
    if _config["model_type"] in IMPORTERS:
        SUBJECTS.setdefault(_config["model_type"], _config)
# These leave out a list or a section, so the keys that it would override count.
SUBJECTS |= {name: CONFIGS[name] for name in ("deepseek_v4_flash", "gemma4_double_wide", "glm_periodic")}
SUBJECTS |= {name: tiny(name) for name in NEWEST}
IN_SWEEP = {*NEWEST, *(tiny(name)["model_type"] for name in NEXT)}


class NoReference(Exception):
    """transformers fails on this config, so it has no result to differ from."""


@contextmanager
def from_transformers():
    try:
        yield
    except Exception as error:
        raise NoReference from error


def their_config(folder):
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder)


def their_model(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    auto = AutoModelForImageTextToText if "text_config" in config.sub_configs else AutoModelForCausalLM
    return randomize(auto.from_config(config, attn_implementation="eager", experts_implementation="eager").float())


def attributes_read(config):
    """The names that transformers asks a config for while it builds and runs the model."""
    from transformers import PreTrainedConfig

    names, real = set(), PreTrainedConfig.__getattribute__
    with patch.object(PreTrainedConfig, "__getattribute__", lambda it, name: names.add(name) or real(it, name)):
        reference_logits(their_model(config), IDS)
    aliases = config.attribute_map | config.get_text_config().attribute_map
    return names | {aliases[name] for name in names & set(aliases)}


def settings(config, names):
    parts = (config, config.get_text_config())
    return [{name: it for name, it in part.to_dict().items() if name in names - {"text_config"}} for part in parts]


def distance(logits, expected):
    return np.abs(logits - expected).max() / expected.std()


def our_logits(folder, config, reference):
    reference.save_pretrained(folder)
    write_config(folder, config)
    return eager(*opened(folder), Options(max_context=IDS.size))(IDS, all_logits=True)[0]


def departures(imported):
    """The keys that a build says it follows, and that the manual lists, perhaps with a `*`."""
    said = re.findall(r"`(\w+)`", " ".join(note for note in imported.notes if note.startswith("archc follows")))
    return {key for key in said for listed in re.findall(r"`(\w+\*?)`", DEPARTURES) if fnmatchcase(key, listed)}


def has(config, key):
    section, _, rest = key.partition(".")
    return has(config.get(section) or {}, rest) if rest else key in config


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name in IN_SWEEP)) for name in SUBJECTS]
)
def test_each_key_is_followed_refused_or_a_listed_departure(name, tmp_path, request):
    base, folder, sweep = SUBJECTS[name], tmp_path / "saved", request.config.getoption("sweep")
    skip_unless_known(base)
    usual = import_config(path := write_config(tmp_path, base))
    usual_logits = our_logits(folder, base, their_model(their_config(tmp_path)))
    names = attributes_read(their_config(tmp_path))
    usual_settings = settings(their_config(tmp_path), names)

    errors = {}
    for key, value, config in list(changes(path, general=name == "llama")):
        with suppress(ArchcError, NoReference):
            imported = import_config(write_config(tmp_path, config))
            with from_transformers():
                theirs = their_config(tmp_path)
            reached = (imported.model != usual.model) + (settings(theirs, names) != usual_settings)
            routine = reached == 2 and has(base, key) and value not in FALSY
            if not reached or (routine and not sweep) or departures(imported) - departures(usual):
                continue
            with from_transformers():
                expected = reference_logits(reference := their_model(theirs), IDS)[0]
            same = imported.model == usual.model and expected.shape == usual_logits.shape
            if not same or not (error := distance(usual_logits, expected)) < TOLERANCE:
                error = distance(our_logits(folder, config, reference), expected)
            errors[f"{key} = {value}"] = error
    assert errors
    faults = [f"{change}: off by {error:.2g}" for change, error in errors.items() if not error < TOLERANCE]
    assert not faults, "\n".join(faults)


def test_every_importer_that_transformers_can_judge_has_a_subject():
    known = pytest.importorskip("transformers").CONFIG_MAPPING
    texts = (config.get("text_config", {}) for config in SUBJECTS.values())
    covered = [IMPORTERS.get(config.get("model_type")) for config in (*SUBJECTS.values(), *texts)]
    assert [name for name, family in FAMILIES.items() if name in known and family not in covered] == []
