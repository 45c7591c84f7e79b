import shutil

import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import save_file

import archc
from archc import grammar
from archc.bundle import Bundle
from benchmarks import streaming
from tests import zoo
from tests.building import EXAMPLES, ROOT, TWO_FLAGSHIPS, tiny, tiny_source

KIMI = ROOT / "tests/data/kimi_k3"


def test_a_changed_module_builds_to_its_own_logits(tmp_path):
    source, ids = EXAMPLES / "frankenstein.arch", zoo.prompts(512, 40)
    module, noise = archc.module(source), torch.Generator().manual_seed(0)
    before = module(ids)
    for parameter in module.parameters():
        parameter += 0.02 * torch.randn(parameter.shape, generator=noise)
    save_file(module.state_dict(), tmp_path / "model.safetensors")
    out = archc.build(source, tmp_path / "out", weights=tmp_path, target="onnx", max_context=64, verify=False)
    assert Bundle.open(out).miniature
    assert (module(ids) - before).abs().max() > 0.1
    assert_allclose(archc.load(out, threads=1)(ids, all_logits=True), module(ids), atol=2e-4)


@pytest.mark.parametrize("size", ["mini", "full"])
def test_the_weights_choose_the_size(tmp_path, size):
    save_file(archc.module(tiny_source(tmp_path), size=size).state_dict(), file := tmp_path / "own.safetensors")
    assert Bundle.open(tiny(tmp_path, weights=file)).miniature == (size == "mini")


def test_a_faulty_miniature_is_judged_as_a_miniature(tmp_path):
    tensors = archc.module(EXAMPLES / "llama3.arch").state_dict()
    del tensors["final.norm"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(archc.ArchcError, match=r"final\.norm") as error:
        archc.build(EXAMPLES / "llama3.arch", tmp_path / "out", weights=tmp_path, target="onnx")
    assert len(str(error.value).splitlines()) == 2


@pytest.mark.parametrize("count", ["1.5K", np.int64(1536)])
def test_a_count_is_read_as_on_the_command_line(tmp_path, count):
    assert Bundle.open(tiny(tmp_path, max_context=count)).options.max_context == 1536


def test_refuses_a_module_larger_than_memory():
    with pytest.raises(archc.UnavailableError, match="more memory than this machine has"):
        archc.module(EXAMPLES / "kimi_k3.arch", size="full")


def test_moved_weights_must_be_named(tmp_path):
    save_file(archc.module(tiny_source(tmp_path)).state_dict(), file := tmp_path / "own.safetensors")
    out = tiny(tmp_path, weights=file)
    moved = file.rename(tmp_path / "moved.safetensors")
    with pytest.raises(archc.UnavailableError, match="--weights"):
        archc.verify(out)
    assert archc.verify(out, weights=moved, quick=True).passed


@pytest.mark.parametrize(("source", "miniature"), [(KIMI, False), (KIMI / "config.json", True)])
def test_defaults_follow_the_source(tmp_path, monkeypatch, source, miniature):
    monkeypatch.chdir(tmp_path)
    out = archc.build(source, target="onnx", verify=False)
    bundle = Bundle.open(out)
    assert (str(out), bundle.miniature, bundle.weights.seed) == ("build/kimi_k3", miniature, 0 if miniature else None)
    assert bundle.options.max_context == min(grammar.read(bundle.arch_path).context, 32768)


def test_the_largest_full_graph_passes_the_checker(tmp_path):
    out = archc.build(EXAMPLES / "kimi_k3.arch", tmp_path / "out", target="onnx", size="full", graph_only=True)
    onnx.checker.check_model(out / "model.onnx")
    assert len(grammar.read(out / "model.arch").layers) == 93
    assert not list(out.glob("*.bin"))
    with pytest.raises(archc.UnavailableError, match="--graph-only"):
        archc.load(out)


@pytest.mark.parametrize(("stages", "target"), [(2, "onnx"), (3, "onnxruntime")])
@pytest.mark.parametrize("name", TWO_FLAGSHIPS)
def test_stages_give_the_unstaged_logits(tmp_path, name, stages, target):
    source, ids = EXAMPLES / f"{name}.arch", zoo.prompts(512, 80)
    out = archc.build(source, tmp_path / "out", target=target, stages=stages, max_context=128, verify=False)
    assert len(Bundle.open(out).stages) == stages
    assert_allclose(zoo.logits(archc.load(out, threads=1), ids, "ragged"), archc.module(source)(ids), atol=2e-4)


def test_a_stage_is_a_bundle_but_not_a_model(tmp_path):
    out = tiny(tmp_path, stages=2, verify=True)
    for stage in out.glob("stage-*"):
        Bundle.open(stage).check_hashes()
        for use in (archc.load, archc.verify):
            with pytest.raises(archc.ArchcError, match="one stage"):
                use(stage)


@pytest.mark.sweep
def test_streams_a_checkpoint_past_two_gigabytes(tmp_path):
    checkpoint, out = tmp_path / "checkpoint", tmp_path / "out"
    try:
        size = streaming.generate(checkpoint, 2.15)
        usage = streaming.archc("build", checkpoint / "model.arch", "--weights", checkpoint, "-o", out)
        assert size > 2**31 and len(list(out.glob("weights-*.bin"))) == 2
        assert usage.anonymous_bytes < 0.85 * size
    finally:
        shutil.rmtree(tmp_path)
