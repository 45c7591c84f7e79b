import json
import shutil
from dataclasses import replace
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

import archc
from archc.blocks.model import Layer
from archc.sources import find_weights
from tests.verification.faults import FAULTS, LAYER, MLP, RELEASED, Fault, build_with, plant, source, weight

PRECISIONS = {
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "float8": {"dtype": "bfloat16", "cache_dtype": "float8"},
    "int8": {"dtype": "bfloat16", "quantize": "int8"},
    "int4": {"dtype": "bfloat16", "quantize": "int4", "cache_dtype": "float8"},
}
ALWAYS = ("zeroed attention", "window one too short", "attention that stops at 90% of the context")
ON_SMOLLM2 = (
    *ALWAYS,
    "zeroed feed-forward",
    "wrong RoPE pairing",
    "RoPE turned backwards",
    "scores scaled by half",
    "key heads in the wrong order",
    "norm weight ignored",
)


def pairs(names, quick):
    """Every fault in every precision; those that are not `quick` run with --sweep."""
    every = product(names, PRECISIONS)
    return [pytest.param(*it, marks=() if quick(*it) else pytest.mark.sweep) for it in every]


def assert_found(report, fault):
    assert {mismatch.layer for mismatch in report.mismatches} - {None} == {LAYER}
    assert (report.mismatches[0].layer, report.mismatches[0].check) == (LAYER, fault.check)


@pytest.mark.parametrize(
    ("name", "precision"), pairs(FAULTS, lambda _, precision: precision in ("float32", "bfloat16"))
)
def test_a_planted_fault_is_found_in_its_layer_alone(name, precision, tmp_path):
    fault = FAULTS[name]
    report = archc.verify(plant(fault, tmp_path, **PRECISIONS[precision]))
    assert_found(report, fault)
    if fault.position is not None:  # in fewer bits the first tokens may be within the tolerance
        first = report.mismatches[0].position
        assert first == fault.position if precision == "float32" else first >= fault.position


@pytest.mark.parametrize(("name", "precision"), pairs(FAULTS, lambda name, it: name in ALWAYS or it == "int4"))
def test_a_fault_is_found_at_released_sizes_by_a_few_hundred_tokens(name, precision, tmp_path):
    bundle = plant(FAULTS[name], tmp_path, RELEASED, **PRECISIONS[precision])
    assert_found(archc.verify(bundle, tokens=48, cases=["split", "ragged", "far"]), FAULTS[name])


@pytest.mark.parametrize(
    ("name", "precision"),
    pairs([name for name, fault in FAULTS.items() if fault.trained], lambda _, precision: precision == "bfloat16"),
)
def test_what_training_gave_a_released_model_is_no_alarm(name, precision, tmp_path):
    report = archc.verify(plant(replace(FAULTS[name], edit=lambda _: None), tmp_path, **PRECISIONS[precision]))
    assert report.passed, report.summary()


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["bfloat16", "float8"])
@pytest.mark.parametrize("layer", ["dsa", "msa"])
def test_a_selection_of_released_size_is_no_alarm(layer, precision, tmp_path):
    bundle = plant(Fault(layer, lambda _: None), tmp_path, RELEASED, **PRECISIONS[precision])
    report = archc.verify(bundle, tokens=48, cases=["far"])
    assert report.passed, report.summary()


@pytest.mark.parametrize("setting", ["additive", "additive(normed_skip=true)", "hyper()"])
def test_a_massive_channel_hides_nothing_however_the_stream_is_carried(setting, tmp_path):
    arch, fault = source(tmp_path, Layer(None, MLP), context=16), FAULTS["zeroed block beside a massive channel"]
    options = {"size": "full", "set": [f"residual={setting}"]}
    fault.trained(tensors := archc.module(arch, **options).state_dict())
    save_file(tensors, weights := tmp_path / "weights.safetensors")
    report = archc.verify(build_with(fault.edit, arch, tmp_path, weights=weights, **options), cases=["split"])
    assert_found(report, fault)
    assert report.mismatches[0].error == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("setting", ["layer_scalars=true", "residual=attention_residuals(block=1)", "residual=hyper()"])
def test_what_else_changes_the_stream_does_not_hide_a_fault(setting, tmp_path):
    arch, fault = source(tmp_path, Layer(None, MLP), context=16), FAULTS["zeroed feed-forward"]
    tensors = archc.module(arch, size="full", set=[setting]).state_dict()
    tensors[f"layers.{LAYER}.scalar" if "scalar" in setting else f"layers.{LAYER}.ffn.down"].mul_(0.02)
    save_file(tensors, weights := tmp_path / "weights.safetensors")
    options = {"size": "full", "set": [setting], "weights": weights, "dtype": "bfloat16"}
    assert archc.verify(build_with(lambda _: None, arch, tmp_path, **options), cases=["split"]).passed
    report = archc.verify(build_with(fault.edit, arch, tmp_path, **options), cases=["split"])
    assert_found(report, fault)
    assert report.mismatches[0].error == pytest.approx(1, abs=0.02)


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """The first layers of a trained model, with a window that it can get wrong."""
    try:
        whole = find_weights("HuggingFaceTB/SmolLM2-135M-Instruct")
    except archc.ArchcError as error:
        pytest.skip(str(error))
    folder = shutil.copytree(whole, tmp_path_factory.mktemp("smol") / "smol", ignore=shutil.ignore_patterns("model.*"))
    tensors = load_file(whole / "model.safetensors").items()
    save_file(
        {key: it for key, it in tensors if "layers" not in key or int(key.split(".")[2]) < 3},
        folder / "model.safetensors",
    )
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 3}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("name", "precision"), pairs(ON_SMOLLM2, lambda name, it: name in ALWAYS and it == "float8"))
def test_a_fault_is_found_in_a_trained_model(name, precision, smollm2, tmp_path):
    window = ["global.window=1024"] if "window" in name else []
    bundle = build_with(FAULTS[name].edit, smollm2, tmp_path, target="onnxruntime", set=window, **PRECISIONS[precision])
    assert_found(archc.verify(bundle, tokens=48, cases=["text", "far"]), FAULTS[name])


def test_the_chat_templates_own_tokens_are_fed(smollm2, tmp_path):
    end_of_turn = torch.tensor([2])  # <|im_end|>
    edit = weight("embedding", lambda table: table.index_fill(0, end_of_turn, 0), scope="")
    bundle = build_with(edit, smollm2, tmp_path, target="onnxruntime")
    report = archc.verify(bundle, tokens=12, cases=["text", "chat"])
    assert {mismatch.case for mismatch in report.mismatches} == {"chat", "weights"}
    assert (report.mismatches[0].check, report.mismatches[0].layer) == ("residual", 0)
    assert "`embedding[2]` is not the source's: off by 1 " in report.summary()


@pytest.mark.parametrize(
    "precision", [pytest.param(it, marks=() if it == "int4" else pytest.mark.sweep) for it in PRECISIONS]
)
def test_the_trained_model_passes_without_a_fault(precision, smollm2, tmp_path):
    bundle = archc.build(smollm2, tmp_path / "bundle", verify=False, **PRECISIONS[precision])
    report = archc.verify(bundle, tokens=48, cases=["text", "chat", "far"])
    assert report.passed, report.summary()
