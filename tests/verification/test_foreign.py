"""The kinds of export that can be checked, and what is said of those that cannot."""

import json
import shutil
from copy import deepcopy

import onnx
import pytest
import torch

import archc
from archc import blocks as b
from archc.runtime.model import Model
from archc.verification.foreign.host import ForeignRunner
from archc.verification.foreign.outline import Outline
from archc.verification.foreign.sessions import OnnxSession
from tests import zoo
from tests.building import cli
from tests.oracle import write_config
from tests.verification.exports import TRACER_WARNINGS, export, place, quantized, write_llama

pytestmark = TRACER_WARNINGS


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def right(llama, tmp_path_factory):
    return export(tmp_path_factory.mktemp("right") / "model.onnx", llama[1])


@pytest.mark.parametrize("last_only", [False, True])
def test_a_right_graph_passes(llama, last_only, tmp_path, capsys):
    path = export(tmp_path / "model.onnx", llama[1], last_only=last_only)
    status, out, _ = cli(capsys, "verify", path, "--source", llama[0])
    assert status == 0, out
    assert "batch, left-padded" in out
    assert ("not asked: right-padded (the graph gives only the last" in out) == last_only


def test_a_graph_for_the_prompt_and_one_for_each_later_token(llama, tmp_path):
    names = "input.cache.layers.{}.{}s", "output.cache.layers.{}.{}s"
    export(tmp_path / "prefill.onnx", llama[1], names=names)
    decode = export(tmp_path / "decode.onnx", llama[1], names=names, tokens=1)
    assert archc.verify(decode, source=llama[0], cases=["split"]).passed
    export(decode, llama[1], "a window that the model lacks", names=names, tokens=1)
    assert not archc.verify(tmp_path / "prefill.onnx", source=llama[0], cases=["split"]).passed


def test_a_case_has_the_same_verdict_beside_far_as_alone(llama, tmp_path):
    """At the end of a long context, float32 angles cause more error than this graph's wrong epsilon."""
    folder, model = shutil.copytree(llama[0], tmp_path / "long"), deepcopy(llama[1])
    write_config(folder, json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 131072})
    for norm in (module for module in model.modules() if hasattr(module, "variance_epsilon")):
        norm.variance_epsilon += 1e-3 * float(model.model.embed_tokens.weight.detach().square().mean())
    path = export(tmp_path / "model.onnx", model)
    alone, both = (archc.verify(path, source=folder, tokens=40, cases=["split", *far]) for far in ([], ["far"]))
    assert both.widened["logits"] > alone.worst["logits"] > alone.tolerance.logits
    assert [mismatch for mismatch in both.mismatches if mismatch.case == "split"] == alone.mismatches != []


@pytest.mark.parametrize("quick", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_a_graph_is_checked_at_its_last_positions(llama, quick, tmp_path):
    folder = shutil.copytree(llama[0], tmp_path / "long")
    write_config(folder, json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 131072})
    right = archc.verify(export(tmp_path / "right.onnx", llama[1]), source=folder, quick=quick, tokens=40)
    assert (right.passed, right.jumps) == (True, [131064]), right.summary()
    stuck = export(tmp_path / "stuck.onnx", llama[1], "positions that stop at 511", 1)
    report = archc.verify(stuck, source=folder, quick=quick, tokens=40)
    assert {(found.case, found.position, found.layer) for found in report.mismatches} == {("far", 131064, 1)}


def test_a_small_fault_is_found_at_the_end_of_a_short_context(llama, tmp_path):
    """Rounding is measured on a row with the same made-up state, so it explains next to nothing there."""
    report = archc.verify(export(tmp_path / "model.onnx", llama[1], "the last epsilon"), source=llama[0], cases=["far"])
    assert not report.passed and not report.widened and report.worst["logits"] < 0.02


def test_a_window_keeps_its_place_in_a_made_up_past(tmp_path):
    _, model = write_llama(tmp_path, model_type="mistral", sliding_window=40, max_position_embeddings=1000)
    report = archc.verify(export(tmp_path / "model.onnx", model), source=tmp_path)
    assert (report.passed, report.jumps) == (True, [992]), report.summary()


WINDOWED = b.Gqa(**zoo.GQA, value_dim=10, window=9)


@pytest.mark.parametrize(
    ("mixer", "shapes"),
    [
        (WINDOWED, {"key": (521, 12), "value": (521, 10)}),
        (b.Parallel(first=b.Mamba2(**zoo.SSM), second=WINDOWED), {"key": (521, 12), "value": (521, 10)}),
        (b.Mla(**zoo.MLA, value_dim=14), {"key": (0, 16), "value": (0, 14)}),
        (b.GatedDeltaNet(key_heads=2, value_heads=2, head_dim=12, value_dim=20), {"recurrent_state": (0, 20)}),
    ],
    ids=["value_dim", "parallel", "mla", "recurrent"],
)
def test_a_width_that_the_graph_leaves_open_is_its_mixers(mixer, shapes, tmp_path):
    axes = f"[batch, 2, {'past_sliding_length' if WINDOWED in mixer.parts() else 'past'}, width]"
    old, new = (", ".join(f'float{axes} "{side}.0.{name}"' for name in shapes) for side in ("past", "present"))
    copies = "\n".join(f'"present.0.{name}" = Identity("past.0.{name}")' for name in shapes)
    text = f"""<ir_version: 10, opset_import: ["": 20]>
        echo (int64[1, n] input_ids, {old}) => (float[1, 97] logits, {new}) {{
            size = Constant<value = int64[2] {{1, 97}}>()
            logits = ConstantOfShape(size)
            {copies}
        }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    model = Model(ForeignRunner([OnnxSession(tmp_path / "model.onnx", None)], Outline.of(zoo.model((mixer,)))), 64)
    model([[5]], state := model.new_state())
    assert {name: state.memory.rows[0].cache[f"0.{name}"].shape[2:] for name in shapes} == shapes


def test_what_cannot_be_checked_is_refused(llama, right, tmp_path):
    path = export(tmp_path / "model.onnx", llama[1], names=("memory.{}.{}", "next.{}.{}"))
    text = shutil.copy(llama[0] / "config.json", tmp_path / "text.onnx")
    (several := tmp_path / "several").mkdir()
    (several / "a.onnx").touch()
    (several / "b.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    for file, source, message in [
        (path, llama[0], "takes `memory.0.key`, which is neither a cache"),
        (path, None, "takes --source CHECKPOINT"),
        (path, llama[0] / "config.json", "has no weights"),
        (right.parent, None, "another tool's export, so it takes --source"),
        (right, right, "--source takes a checkpoint, and .* is a graph"),
        (right, right.parent, "--source takes a checkpoint, and .* is a graph"),
        (tmp_path, llama[0], "takes `memory.0.key`"),
        (several, llama[0], "name one of the graphs in .*: a.onnx, b.onnx"),
        (several / "a.onnx", llama[0], "is empty"),
        (several / "b.onnx", llama[0], "is a Git LFS pointer"),
        (llama[0], llama[0], "is not a bundle"),
        (text, llama[0], "cannot load"),
        (tmp_path / "absent.onnx", llama[0], "no such file"),
    ]:
        with pytest.raises(archc.ArchcError, match=message):
            archc.verify(file, source=source)


def test_what_a_graph_takes_no_input_for_is_listed(llama, tmp_path):
    path = export(tmp_path / "model.onnx", llama[1], inputs=["input_ids"], names=None)
    report = archc.verify(path, source=llama[0], tokens=20)
    assert report.passed, report.summary()
    assert list(report.unasked) == ["left-padded", "offset", "cache"]
    assert 'name="left-padded">\n      <skipped message="the graph takes no `attention_mask`"' in report.junit()
    export(path, llama[1], "a scaled matrix", 1, inputs=["input_ids"], names=None)
    assert place(archc.verify(path, source=llama[0], cases=["split"]).mismatches[0]) == (1, "dense")


def test_a_graph_that_takes_embeddings_gets_the_exports_own_or_the_checkpoints(llama, right, tmp_path):
    """The folder is laid out as transformers.js has it."""
    folder, inputs = tmp_path / "onnx", ["inputs_embeds", "position_ids", "attention_mask"]
    export(folder / "decoder_model_merged.onnx", llama[1], inputs=inputs)
    (folder / "decoder_model_merged_q4.onnx").touch()
    report = archc.verify(tmp_path, source=llama[0], tokens=20)
    assert report.passed and "and not decoder_model_merged_q4.onnx" in report.summary(), report.summary()
    with pytest.raises(archc.ArchcError, match="needs --source CHECKPOINT for the embedding"):
        archc.verify(tmp_path, against=right)

    table = torch.nn.Embedding.from_pretrained(llama[1].model.embed_tokens.weight.detach() * 1.02)
    names = {"input_names": ["input_ids"], "output_names": inputs[:1], "dynamic_axes": {"input_ids": [0, 1]}}
    with pytest.warns(UserWarning, match="Automatically generated names"):
        torch.onnx.export(
            table, torch.ones(1, 2, dtype=torch.int64), folder / "embed_tokens.onnx", **names, dynamo=False
        )
    assert place(archc.verify(tmp_path, source=llama[0], cases=["split"]).mismatches[0]) == (0, "embedding")


def test_genais_config_names_the_graph_of_its_folder(llama, right, tmp_path):
    shutil.copy(right, tmp_path / "text.onnx")
    (tmp_path / "model.onnx").touch()
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"filename": "text.onnx"}}}))
    report = archc.verify(tmp_path, source=llama[0], cases=["split"])
    assert (report.passed, report.target) == (True, "text.onnx")


def test_a_quantised_graph_is_judged_by_its_kl(llama, right, tmp_path):
    path = quantized(shutil.copy(right, tmp_path / "model.onnx"))
    report = archc.verify(path, source=llama[0], max_kl=5)
    assert report.passed and report.typical["logits"] > 0.02, report.summary()
    strict = archc.verify(path, source=llama[0], max_kl=report.divergence.kl / 2, cases=["split"])
    assert [mismatch.check for mismatch in strict.mismatches] == ["quality"]
    report = archc.verify(path, source=llama[0], cases=["split"])
    assert not report.passed and "is judged by --max-kl" in report.summary()


@pytest.mark.parametrize(
    ("fault", "case", "check"),
    [
        ("no window", "one-shot", "boundary"),
        ("a stale cache", "token-by-token", "calls"),
        ("ignores the mask", "left-padded", "calls"),
        ("ignores the positions", "offset", "boundary"),
    ],
)
def test_a_generous_kl_does_not_excuse_a_fault_in_a_quantised_graph(fault, case, check, tmp_path):
    _, model = write_llama(tmp_path, model_type="mistral", sliding_window=24)
    path = quantized(export(tmp_path / "model.onnx", model, fault))
    report = archc.verify(path, source=tmp_path, max_kl=5, cases=[case])
    assert {mismatch.check for mismatch in report.mismatches} == {check}, report.summary()


def test_max_kl_does_not_loosen_the_check_of_a_graph_that_is_not_quantised(llama, tmp_path):
    path = export(tmp_path / "model.onnx", llama[1], "a scaled matrix", 1)
    assert not archc.verify(path, source=llama[0], max_kl=5, cases=["split"]).passed


@pytest.fixture(scope="module")
def unknown(tmp_path_factory):
    """A setting that archc does not know makes it refuse the model. Its config also points at code of its own."""
    folder = tmp_path_factory.mktemp("unknown")
    _, model = write_llama(folder, model_type="mistral", sliding_window=12)
    (folder / "own.py").write_text("raise SystemExit('the checkpoint ran code')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, "novelty": 3}
    write_config(folder, json.loads((folder / "config.json").read_text()) | own)
    return folder, model


def test_transformers_is_the_reference_for_a_model_that_archc_does_not_import(unknown, tmp_path):
    folder, model = unknown
    report = archc.verify(export(tmp_path / "model.onnx", model), source=folder, max_kl=1e-5)
    assert (report.passed, report.against, report.unasked) == (True, "transformers", {}), report.summary()
    assert "crossed: window at 12" in report.summary() and "does not implement `novelty`" in report.summary()
    for fault, layer, block in [("a window one too long", 2, "self_attn"), ("a scaled matrix", 1, "mlp")]:
        report = archc.verify(export(tmp_path / "model.onnx", model, fault, layer), source=folder, cases=["split"])
        assert place(report.mismatches[0]) == (layer, block)


def test_a_model_that_needs_its_own_code_cannot_be_checked(unknown, right, tmp_path, capsys):
    folder = shutil.copytree(unknown[0], tmp_path / "own")
    write_config(folder, json.loads((folder / "config.json").read_text()) | {"model_type": "novel"})
    status, _, err = cli(capsys, "verify", right, "--source", folder)
    assert status == 3 and "unknown model type `novel`" in err and "transformers cannot run" in err
    (folder / "config.json").write_text("{")
    assert cli(capsys, "verify", right, "--source", folder)[0] == 2


def test_a_config_gives_the_boundaries_and_the_context_that_a_cache_can_follow():
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 128}
    outline = Outline.of_config({"max_position_embeddings": 4096, "sliding_window": 32, "rope_parameters": rope})
    assert (outline.context, [boundary.tokens for boundary in outline.boundaries]) == (128, [32, 128])
    assert Outline.of_config({"n_positions": 80, "sliding_window": None}) == Outline(context=80)
