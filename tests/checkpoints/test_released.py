"""The configs of released models: each imports with the right number of parameters, or is refused by name."""

import csv
import json

import pytest
import torch

from archc.checkpoints.config.importer import import_config
from archc.cost import Ledger
from archc.errors import ArchcError
from archc.options import Options
from tests.oracle import write_config

UNKNOWN = """
    bailing_moe chatglm cohere dbrx exaone internlm2 minicpm3 nemotron-nas phi3small phimoe
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def released(shared):
    folder = shared / "models" / "released"
    with (folder / "index.tsv").open() as index:
        return [row | {"path": folder / row["file"]} for row in csv.DictReader(index, delimiter="\t")]


def refusal(row):
    if row["model_type"] in UNKNOWN:
        return f"unknown model type `{row['model_type']}`"
    return "`quantization_config` must be an object" if "<omitted from snapshot>" in row["path"].read_text() else None


@pytest.fixture(scope="module")
def counts(released):
    """The parameters of each config that archc should import, by its file's name."""
    models = {row["file"]: import_config(row["path"]).model for row in released if not refusal(row)}
    totals = {model: Ledger(model, Options()).total().parameters for model in set(models.values())}
    return {name: totals[model] for name, model in models.items()}


def test_nearly_all_import_with_the_parameters_of_the_index(released, counts):
    expected = {row["file"]: int(row["parameters"]) for row in released if row["parameters"].isdigit()}
    assert {name: counts[name] for name in expected} == expected
    assert len(counts) >= 130 and len(expected) >= 70


def test_the_rest_are_refused_with_the_name_of_what_is_missing(released):
    rest = list(filter(refusal, released))
    assert {row["model_type"] for row in rest} >= set(UNKNOWN)
    for row in rest:
        with pytest.raises(ArchcError, match=refusal(row)):
            import_config(row["path"])


@pytest.mark.parametrize(
    "name", ["TokenRhythm--NeoHorse-1-9B", "ornith-ai--Ornith-1.5-35B-A3B", "nvidia--MiniMax-M3-NVFP4"]
)
def test_what_tuning_and_quantising_add_leaves_the_model_as_it_is(name, shared, tmp_path):
    config = json.loads((path := shared / "models" / "released-more" / f"{name}.json").read_text())
    added = {"modification_notice", "quantization_config", *["hidden_size"] * ("text_config" in config)}
    plain = write_config(tmp_path, {key: value for key, value in config.items() if key not in added})
    assert import_config(path).model == import_config(plain).model


@pytest.mark.parametrize("size", ["Flash", "Pro"])
def test_sglangs_spelling_of_deepseek_v4_is_the_same_model(size, shared):
    names = f"sgl-project--DeepSeek-V4-{size}-FP8.json", f"deepseek-ai--DeepSeek-V4-{size}.json"
    theirs, original = (import_config(shared / "models" / "released" / name) for name in names)
    assert theirs.model == original.model
    assert any(f"DeepSeek-V4 {size}'s" in note for note in theirs.notes)


@pytest.mark.sweep
def test_those_that_the_index_does_not_count_have_transformers_parameters(released, counts, tmp_path):
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModel

    known = set(CONFIG_MAPPING) - {"step3p7"}  # whose sizes lie where transformers does not look
    expected = {}
    for row in released:
        if row["file"] in counts and not row["parameters"] and row["model_type"] in known:
            write_config(tmp_path, json.loads(row["path"].read_text()))
            text = (config := AutoConfig.from_pretrained(tmp_path)).get_text_config()
            with torch.device("meta"):
                decoder = AutoModel.from_config(config).get_decoder()
            body = sum(it.numel() for name, it in decoder.named_parameters() if "lm_head" not in name)
            head = 0 if import_config(row["path"]).model.tied else text.vocab_size * text.hidden_size
            expected[row["file"]] = body + head
    assert expected and {name: counts[name] for name in expected} == expected
