"""Models that are ill-conditioned for their dtype build, and give the model's logits."""

import json

import numpy as np
import pytest
import torch

import archc
from archc import blocks as b
from archc import grammar
from archc.compiler import mend
from tests import zoo
from tests.building import cli
from tests.oracle import reference_logits, write_checkpoint
from tests.verification.faults import FAULTS, build_with
from tests.zoo import prompts

QWEN2 = {
    "model_type": "qwen2",
    "vocab_size": 97,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "rope_theta": 1e6,
    "max_position_embeddings": 2048,
}


def checkpoint(folder, edit, **changes):
    """A Qwen2 with an edit to the attention of layer 1."""
    model = write_checkpoint(folder, QWEN2 | changes)
    with torch.no_grad():
        edit(model.model.layers[1].self_attn)
    model.save_pretrained(folder)
    return folder, model


def large_biases(attention):
    attention.k_proj.bias[::8] = 100
    attention.q_proj.bias[::8] = 12.5


def values_times(factor):
    """The same function."""

    def edit(attention):
        attention.v_proj.weight *= factor
        attention.v_proj.bias *= factor
        attention.o_proj.weight /= factor

    return edit


def typical_error(bundle, model):
    ids = prompts(length=200)
    ours, theirs = np.stack(archc.load(bundle)(ids, all_logits=True)), reference_logits(model, ids)
    return np.median(np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1))


def options(bundle):
    return json.loads((bundle / "manifest.json").read_text())["options"]


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("biased"), large_biases)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--target", "onnx", "--cache-dtype", "bfloat16"],
        ["--target", "torch"],
        ["--cache-dtype", "float8"],
        ["--stages", "2"],
    ],
    ids=" ".join,
)
def test_a_block_with_huge_scores_is_kept_wider(biased, flags, tmp_path, capsys):
    status, out, error = cli(capsys, "build", biased[0], "-o", tmp_path / "out", "--dtype", "bfloat16", *flags)
    assert status == 0, error
    assert "mending: bfloat16 is too coarse, so products and caches are float32 in the mixer of layer 1\n" in out
    assert options(tmp_path / "out")["wide_blocks"] == ["layers.1.mixer"]
    assert typical_error(tmp_path / "out", biased[1]) < 0.05
    assert archc.verify(tmp_path / "out", seed=1).passed


def test_a_wide_block_keeps_16_bit_matrices_on_the_cpu_and_gives_the_same_logits(tmp_path):
    model = write_checkpoint(tmp_path / "wide", QWEN2 | {"tie_word_embeddings": True}).bfloat16()
    with torch.no_grad():
        large_biases(model.model.layers[1].self_attn)
    model.save_pretrained(tmp_path / "narrow")
    model.float().save_pretrained(tmp_path / "wide")
    narrow, wide = (archc.build(tmp_path / it, tmp_path / f"{it}.out", dtype="bfloat16") for it in ("narrow", "wide"))
    assert options(narrow)["wide_blocks"] == ["layers.1.mixer"]
    sizes = [sum(file.stat().st_size for file in it.glob("weights-*")) for it in (narrow, wide)]
    assert sizes[1] - sizes[0] == 2 * 128 * (128 + 32 + 32 + 128)
    np.testing.assert_array_equal(*(archc.load(it)(prompts()) for it in (narrow, wide)))


def test_a_block_that_is_too_sensitive_for_int8_activations_takes_int16(biased, tmp_path, capsys):
    flags = "--quantize", "int8", "--activations", "int8"
    status, out, error = cli(capsys, "build", biased[0], "-o", tmp_path / "out", "--dtype", "bfloat16", *flags)
    assert status == 0, error
    assert "mending: int8 is too coarse, so activations are int16 and caches float32 in the mixer of layer" in out
    assert "layers.1.mixer" in options(tmp_path / "out")["wide_blocks"]
    assert options(tmp_path / "out")["wide_activations"] == "int16"
    assert archc.verify(tmp_path / "out", seed=1).passed


def test_a_block_that_is_too_sensitive_for_int16_activations_takes_float32(tmp_path, capsys):
    folder, _ = checkpoint(tmp_path / "model", lambda attention: attention.q_proj.weight.mul_(2e4))
    flags = "--quantize", "int8", "--activations", "int8"
    status, out, error = cli(capsys, "build", folder, "-o", tmp_path / "out", "--dtype", "bfloat16", *flags)
    assert status == 0, error
    assert "mending: int16 is too coarse, so the mended blocks' activations are float32\n" in out
    assert options(tmp_path / "out")["wide_activations"] is None


def test_a_drift_is_mended_where_later_layers_amplify_it(tmp_path):
    """Every layer's attention is sharp, so each makes a like error, and multiplies the errors before it."""
    model = write_checkpoint(tmp_path / "model", QWEN2 | {"num_hidden_layers": 6})
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.q_proj.weight *= 6
        for weight in model.parameters():
            weight.copy_(weight.bfloat16())
    model.save_pretrained(tmp_path / "model")
    bundle = archc.build(tmp_path / "model", tmp_path / "out", dtype="bfloat16")
    wide = options(bundle)["wide_blocks"]
    assert "layers.0.mixer" in wide and "layers.5.mixer" not in wide
    assert typical_error(bundle, model) < 0.04


def test_unmended_it_fails_and_names_the_layer_and_the_flag(biased, tmp_path, capsys, monkeypatch):
    cause = "cause: layer 1 is too sensitive to rounding; build with --dtype float32"
    bundle = archc.build(biased[0], tmp_path / "out", dtype="bfloat16", verify=False)
    assert typical_error(bundle, biased[1]) > 0.1
    status, out, _ = cli(capsys, "verify", bundle)
    assert (status, cause in out) == (1, True)
    monkeypatch.setattr(mend, "ROUNDS", 0)
    status, _, error = cli(capsys, "build", biased[0], "-o", bundle, "--dtype", "bfloat16")
    assert (status, cause in error) == (1, True)
    assert archc.build(biased[0], bundle, dtype="float32") == bundle


def test_a_fault_in_a_sensitive_block_is_not_mended_away(biased, tmp_path):
    with pytest.raises(archc.MismatchError, match="first: layer 1, position 0: the layer's output"):
        build_with(FAULTS["zeroed attention"].edit, biased[0], tmp_path, dtype="bfloat16", verify=True)


def test_a_build_that_cannot_run_here_is_mended_by_the_reference(biased, tmp_path, capsys):
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    flags = "--dtype", "bfloat16", "--target", "torch", "--device", "cuda"
    status, out, _ = cli(capsys, "build", biased[0], "-o", tmp_path / "out", *flags)
    assert (status, "built, not executed" in out) == (0, True)
    assert typical_error(tmp_path / "out", biased[1]) < 0.05


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_build_that_cannot_run_here_fails_if_it_cannot_be_mended(biased, tmp_path, monkeypatch):
    monkeypatch.setattr(mend, "ROUNDS", 0)
    with pytest.raises(archc.MismatchError, match="layer 1 is too sensitive to rounding; build with --dtype float32"):
        archc.build(biased[0], tmp_path / "out", dtype="bfloat16", target="torch", device="cuda")
    assert not (tmp_path / "out" / "manifest.json").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
@pytest.mark.parametrize("stages", [1, 2])
def test_the_layer_that_lends_its_keys_is_widened_with_the_one_that_reads_them(stages, tmp_path):
    spec = zoo.model((b.Gqa(**zoo.GQA), zoo.MLP), (b.Gqa(**zoo.GQA, shared_kv=True, scale=300.0), zoo.MLP))
    (arch := tmp_path / "shared.arch").write_text(grammar.render(spec))
    flags = {"size": "full", "dtype": "bfloat16", "target": "torch", "device": "cuda", "max_context": 100}
    bundle = archc.build(arch, tmp_path / "out", stages=stages, **flags)
    assert options(bundle)["wide_blocks"] == ["layers.0.mixer", "layers.1.mixer"]


@pytest.mark.parametrize("target", ["onnxruntime", "onnx"])
@pytest.mark.parametrize("factor", [2**10, 2**-12])
def test_a_float8_cache_is_scaled_to_its_range(factor, target, tmp_path):
    folder, model = checkpoint(tmp_path / "model", values_times(factor), num_attention_heads=2)
    bundle = archc.build(folder, tmp_path / "out", target=target, dtype="bfloat16", cache_dtype="float8")
    assert list(options(bundle)["cache_scales"]) == ["layers.1.mixer.values"]
    assert options(bundle)["wide_caches"] == options(bundle)["wide_blocks"] == []
    assert typical_error(bundle, model) < 0.05


def test_a_block_that_overflows_float16_is_kept_wider(tmp_path):
    folder, model = checkpoint(tmp_path / "model", values_times(2**16))
    assert not archc.verify(archc.build(folder, tmp_path / "out", dtype="float16", verify=False), quick=True).passed
    bundle = archc.build(folder, tmp_path / "out", dtype="float16")
    assert options(bundle)["wide_blocks"] == ["layers.1.mixer"]
    assert typical_error(bundle, model) < 0.002


@pytest.mark.sweep
@pytest.mark.parametrize("plugins", [True, False])
def test_a_mended_engine_builds(biased, plugins, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    bundle = archc.build(biased[0], tmp_path / "out", target="tensorrt", dtype="bfloat16", plugins=plugins)
    state = json.loads((bundle / "manifest.json").read_text())["signature"]["state"]
    assert [state[f"layers.{layer}.mixer.keys"]["dtype"] for layer in range(3)] == ["bfloat16", "float32", "bfloat16"]
