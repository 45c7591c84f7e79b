"""Prediction heads: importing, building and verifying them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

import archc
from archc.blocks.model import Predictor
from archc.bundle import Bundle
from archc.compiler import write
from archc.compiler.head import head_options
from archc.compiler.mend import Mender
from archc.compiler.subject import choose
from archc.grammar import SourceError, parse, render
from archc.graph.eager import Eager
from archc.graph.lower import lower
from archc.ir.signature import HIDDEN, PREVIOUS
from archc.options import Options
from archc.progress import Progress
from archc.runtime.model import Model
from tests.building import TINY, cli, tiny

GOLDEN = ("qwen3_6", "glm_5_2", "nemotron3", "deepseek_v4", "gemma4")
HEAD = "prediction_head = mtp(mixer = gqa(heads = 2, kv_heads = 1, head_dim = 16, rope = full), ffn = dense)"
ASSISTANT = "prediction_head = assistant(width = 24, depth = 2, mixer = local(shared_kv = true), ffn = dense)"


def head_error(model, head, folder):
    expected = {name: tensor.numpy() for name, tensor in load_file(folder / "expected.safetensors").items()}
    ids = expected["input_ids"]
    hidden = [row[:-1] for row in model.outputs(ids, model.new_state(2), last=100)[HIDDEN]]
    logits = head.advance(ids[:, 1:], head.new_state(2), given={PREVIOUS: hidden}, last=99)
    return np.abs(np.array(logits) - expected["head_logits"]).max()


@pytest.mark.parametrize("name", GOLDEN)
def test_an_imported_head_means_what_the_released_one_does(name, shared):
    subject = choose(folder := shared / "golden/heads" / name, [], None, None, 0)
    specs = subject.model, subject.model.predictor
    model, head = (Model(Eager(lower(spec, Options(max_context=128)), subject.source), 128) for spec in specs)
    assert head_error(model, head, folder) < 2e-4
    assert parse(render(subject.model)) == subject.model
    assert not any("prediction" in part for part in subject.skipped)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["onnxruntime", "onnx", "torch"])
@pytest.mark.parametrize("name", GOLDEN)
def test_a_compiled_head_verifies_and_has_the_released_logits(name, target, shared, tmp_path):
    folder = shared / "golden/heads" / name
    model = archc.load(archc.build(folder, tmp_path / "out", target=target, dtype="float32"), threads=1)
    assert head_error(model, model.head, folder) < 2e-4


@pytest.mark.sweep
@pytest.mark.parametrize("name", GOLDEN)
def test_a_head_builds_an_engine_and_leaves_the_models_as_hosts_know_it(name, shared, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    path = archc.build(shared / "golden/heads" / name, tmp_path / "out", target="tensorrt", verify=False)
    engines = {file.relative_to(path).as_posix() for file in path.rglob("*.engine")}
    assert engines == {"model.engine", "guessing.engine", "head/model.engine"}
    details = Bundle.open(path).details
    assert details["engine"] == "guessing.engine"


def without(prefix):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}


@pytest.mark.parametrize(
    "edit, why",
    [
        (without("mtp."), "the checkpoint's files do not have it"),
        (without("mtp.norm"), "mtp.norm.weight` is missing"),
        (lambda tensors: tensors | {"mtp.fc.weight": torch.ones(3, 3)}, "`mtp.fc.weight` has shape [3, 3]"),
        (lambda tensors: tensors | {"mtp.fc.bias": torch.ones(64)}, "`mtp.fc.bias` is not part of it"),
    ],
)
def test_a_checkpoint_whose_head_does_not_fit_opens_without_it(edit, why, shared, tmp_path):
    folder = shared / "golden/heads/qwen3_6"
    shutil.copy(folder / "config.json", tmp_path)
    save_file(edit(load_file(folder / "model.safetensors")), tmp_path / "model.safetensors")
    subject = choose(tmp_path, [], None, None, 0)
    assert subject.model.prediction_head is None
    assert why in subject.skipped[-1]


@pytest.mark.parametrize("key, value", [("backbone_hidden_size", 32), ("new_mechanism", 2)])
def test_an_assistant_that_does_not_fit_is_skipped(key, value, shared, tmp_path):
    folder = shutil.copytree(shared / "golden/heads/gemma4", tmp_path / "copy", copy_function=shutil.copyfile)
    config = folder / "assistant/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: value}))
    subject = choose(folder, [], None, None, 0)
    assert subject.model.prediction_head is None
    assert any(part.startswith("the assistant") and key in part for part in subject.skipped)


def test_a_lora_on_a_model_with_a_head_keeps_the_head(shared, tmp_path):
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["lm_head"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    shapes = {"A": (4, 48), "B": (232, 4)}
    factors = {f"base_model.model.lm_head.lora_{name}.weight": torch.full(shapes[name], 0.1) for name in shapes}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    subject = choose(shared / "golden/heads/qwen3_6_trained", [], None, None, 0, adapter=tmp_path)
    assert subject.model.prediction_head


def test_a_head_shares_the_models_embedding_and_output_matrix(tmp_path):
    path = tiny(tmp_path, set=HEAD)
    model, head = (
        {tensor.name: tensor for tensor in onnx.load(path / file, load_external_data=False).graph.initializer}
        for file in ("model.onnx", "head.onnx")
    )
    assert all(model[name] == head[name] for name in ("embedding", "final.head"))
    onnx.checker.check_model(path / "head.onnx")
    with pytest.raises(archc.ArchcError, match="is a model's prediction head"):
        archc.load(path / "head")


def test_a_16_bit_build_for_the_cpu_kernels_rounds_only_its_head_and_verifies(tmp_path):
    bundle = Bundle.open(tiny(tmp_path, set=HEAD, target="onnxruntime", dtype="bfloat16", max_context=32))
    assert (bundle.options.quantize, bundle.head().options.quantize) == (None, "int4")
    assert archc.verify(bundle.path, cases=["one-shot"]).passed


def test_stages_skip_the_head_and_say_so(tmp_path, capsys):
    (source := tmp_path / "tiny.arch").write_text(TINY)
    flags = "--set", HEAD, "--stages", 2, "--target", "onnx", "--no-verify"
    _, out, err = cli(capsys, "build", source, "-o", tmp_path / "out", *flags)
    assert "skipped: the prediction head, because of --stages" in out + err
    assert archc.load(tmp_path / "out").head is None


def test_stages_of_a_checkpoint_with_an_assistant_verify(shared, tmp_path):
    path = archc.build(shared / "golden/heads/gemma4", tmp_path / "out", stages=2, target="onnx", max_context=16)
    assert archc.load(path).head is None


def test_a_heads_mends_outlast_a_rehearsal_and_reach_its_build(tmp_path):
    (source := tmp_path / "tiny.arch").write_text(TINY)
    subject = choose(source, [HEAD], None, "full", 0)
    mends = {"wide_blocks": ("prediction.layers.0.ffn",), "wide_caches": ("prediction.layers.0.mixer",)}
    options = Options(dtype="float32", cache_dtype="float16", max_context=32, **mends)
    own = head_options(subject, Mender(subject, [], Progress()).rehearsed(options))
    assert (own.wide_blocks, own.wide_caches) == (("layers.0.ffn",), ("layers.0.mixer",))


def swapped_halves(spec, options, *cuts):
    """The head's matrix reads the state first, and the embedding second."""
    graph = lower(spec, options, *cuts)
    if isinstance(spec, Predictor):
        join = next(node for node in graph.nodes if node.name == "concat")
        ((name, parts),) = ((name, parts) for name, parts in join.kwargs.items() if isinstance(parts, tuple))
        join.update_kwarg(name, parts[::-1])
    return graph


def before_the_norm(in_head):
    """A graph gives its state from before the final norm, which leaves its logits right."""

    def faulty(spec, options, *cuts):
        wrong = replace(spec, prediction_head=replace(spec.prediction_head, reads="stream"))
        return lower(wrong if isinstance(spec, Predictor) == in_head else spec, options, *cuts)

    return faulty


@pytest.mark.parametrize(
    "fault, found",
    [
        (swapped_halves, ("residual", True)),
        (before_the_norm(True), (HIDDEN, True)),
        (before_the_norm(False), (HIDDEN, False)),
    ],
)
def test_verify_finds_a_wrong_head(fault, found, tmp_path, monkeypatch):
    monkeypatch.setattr(write, "lower", fault)
    report = archc.verify(tiny(tmp_path, set=HEAD, max_context=32), cases=["one-shot"])
    assert (report.mismatches[0].check, report.mismatches[0].in_head) == found
    assert "prediction head" in report.summary().splitlines()[1]


@pytest.mark.parametrize("head", [HEAD, ASSISTANT])
def test_verify_passes_a_right_head(head, tmp_path):
    report = archc.verify(tiny(tmp_path, set=head, max_context=32), cases=["one-shot", "ragged"])
    assert report.passed and report.head_worst["logits"] < 1e-5


@pytest.mark.parametrize(
    "head, complaint",
    [
        (ASSISTANT.partition("= ")[2].replace("true", "true, window = 5"), "same key heads"),
        ("mtp", "`mixer` or `ffn` must be given"),
        ("mtp(mixer = local(shared_kv = true))", "borrows nothing"),
    ],
)
def test_an_impossible_head_is_refused(head, complaint):
    with pytest.raises(SourceError, match=complaint):
        parse(TINY, overrides=[f"prediction_head = {head}"])


def test_cost_counts_what_a_head_adds(shared, capsys):
    folder = shared / "golden/heads/qwen3_6"
    stored = sum(tensor.numel() for name, tensor in load_file(folder / "model.safetensors").items() if "mtp." in name)
    (cost,) = json.loads(cli(capsys, "cost", folder, "--json")[1])
    assert cost["prediction_head"]["parameters"] == stored
