import json
import re
import shlex
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import archc
from archc.bundle import Bundle
from archc.testing import assert_verified
from archc.verification.report.page import page
from archc.verification.report.report import Block
from archc.version import __version__
from tests.building import cli, tiny
from tests.oracle import DATA, write_checkpoint
from tests.verification.faults import FAULTS, build_with, plant


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("sound"), max_context=40)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return plant(FAULTS["window one too short"], tmp_path_factory.mktemp("with space"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("checkpoint"), "gemma3")
    return folder


def built(checkpoint, folder, **options):
    return archc.build(checkpoint, folder / "bundle", target="onnx", max_context=48, verify=False, **options)


def test_a_sound_bundle_passes_and_says_what_was_covered(sound, capsys):
    status, out, _ = cli(capsys, "verify", sound)
    assert status == 0
    assert out.startswith("verified: tiny (onnx, float32)")
    assert "crossed: window at 8" in out


def test_a_mismatch_names_its_line_and_a_command_that_reproduces_it(faulty, capsys):
    report = archc.verify(faulty, seed=3)
    first = report.mismatches[0]
    file, line = first.blocks[0].origin.rsplit(":", 1)
    assert file == str(faulty / "model.arch")
    assert "gqa(" in (faulty / "model.arch").read_text().splitlines()[int(line) - 1]
    assert f"first: layer 1, position 23: the layer's output: off by {first.error:.2g}" in report.summary()

    status, out, _ = cli(capsys, *shlex.split(report.reproduce(first))[1:], "--json")
    again = json.loads(out)
    assert (status, again["passed"], list(again["cases"])) == (1, False, [first.case])
    assert again["mismatches"][0]["position"] == 23
    assert again["mismatches"][0]["error"] == pytest.approx(first.error, rel=1e-3)


def test_files_for_ci(faulty, tmp_path, capsys):
    junit, html = tmp_path / "new" / "verify.xml", tmp_path / "verify.html"
    status, out, _ = cli(capsys, "verify", faulty, "--json", "--junit", junit, "--report", html)
    document, suite = json.loads(out), ElementTree.parse(junit).find("testsuite")
    failed = {test.get("name") for test in suite.iter("testcase") if test.find("failure") is not None}
    assert status == 1
    assert failed == {mismatch["case"] for mismatch in document["mismatches"]}
    assert "length-23" in {test.get("name") for test in suite}
    assert (int(suite.get("tests")), int(suite.get("failures"))) == (len(suite.findall("testcase")), len(failed))
    assert "layer 1, position 23" in html.read_text()
    assert not re.search(r"<script|<link|\bsrc=|url\(", html.read_text())


def test_reports_say_what_was_checked_and_by_which_archc(checkpoint, tmp_path):
    bundle = built(checkpoint, tmp_path)
    report, manifest = archc.verify(bundle, cases="split"), json.loads((bundle / "manifest.json").read_text())
    for output in (report.summary(), report.json(), report.junit(), page(report)):
        assert all(it in output for it in (manifest["name"], __version__, manifest["weights"]["fingerprint"]))


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--case", "splt"], 2, "there is no case"),
        (["--seed", "x"], 2, "valid int"),
        (["--qick"], 2, "--qick"),
        (["--device", "cuda"], 3, "GPU"),
    ],
)
def test_a_run_that_cannot_check_leaves_no_green_file(sound, flags, status, cause, tmp_path, capsys):
    if status == 3 and torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    junit, html = tmp_path / "verify.xml", tmp_path / "verify.html"
    assert cli(capsys, "verify", sound, "--case", "split", "--junit", junit, "--report", html)[0] == 0
    assert cli(capsys, "verify", sound, *flags, "--junit", junit, f"--report={html}")[0] == status
    suite = ElementTree.parse(junit).find("testsuite")
    assert (suite.get("tests"), suite.get("errors")) == ("1", "1")
    assert cause in suite.find("testcase/error").get("message")
    assert "NOT VERIFIED" in html.read_text()


def test_tokens_sets_the_length_of_the_long_cases(sound):
    report = archc.verify(sound, tokens=np.int64(21))
    assert report.passed
    assert report.cases["one-shot"] == report.cases["split"] == [21]
    assert max(map(max, report.cases.values())) == 21


def test_names_stay_text_and_an_infinite_error_stays_json(faulty):
    name = '<script>alert("&\x01")</script>'
    report = archc.verify(faulty, cases=["split"])
    blocks = [Block(name, name)]
    report = replace(
        report,
        model=name,
        command=[name],
        notes=[name],
        mismatches=[replace(report.mismatches[0], blocks=blocks, error=np.inf)],
        layers=[replace(report.layers[0], blocks=blocks, errors=[np.inf])],
    )
    assert "<script" not in page(report)
    assert ElementTree.fromstring(report.junit())[0].get("name") == name.replace("\x01", "\ufffd")
    assert json.loads(report.json(), parse_constant=pytest.fail)["mismatches"][0]["error"] is None


def test_a_boundary_past_the_context_is_named(tmp_path):
    report = archc.verify(tiny(tmp_path, max_context=8))
    assert report.passed
    assert "not reached: window at 8 (the context is limited to 8 tokens)" in report.summary()
    assert ElementTree.fromstring(report.junit()).find(".//skipped") is not None


def test_the_pytest_helper(sound, faulty, tmp_path):
    assert assert_verified(sound, cases=["split"]).passed
    with pytest.raises(pytest.fail.Exception, match="layer 1, position 23"):
        assert_verified(faulty, cases=["split"])
    weightless = tiny(tmp_path, graph_only=True)
    with pytest.raises(archc.UnavailableError):
        assert_verified(weightless)
    with pytest.raises(pytest.skip.Exception):
        assert_verified(weightless, skip_unavailable=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--case", "splt"], "there is no case `splt`; this model has one-shot, split"),
        (["--against", "jax"], "it is not `transformers`, and no such file"),
        (["--against", "transformers"], "was built from a seed"),
        (["--source", "."], "--source is for another tool's export"),
        (["--seed", "-1"], "`seed` must be a whole number, at least 0"),
        (["--tokens", "41"], "--tokens must be at most 40"),
        (["--text", "absent.txt"], "--text needs a tokenizer"),
        (["--max-kl", "-1"], "`max_kl` must be a number, at least 0"),
        (["--report", "."], "is a folder"),
    ],
)
def test_bad_usage(sound, flags, message, capsys):
    status, out, error = cli(capsys, "verify", sound, "--json", *flags)
    assert (status, out) == (2, "")
    assert message in error


def test_damaged_weights_are_told_by_their_hash(sound, tmp_path):
    (shard,) = shutil.copytree(sound, tmp_path / "copy").glob("weights-*")
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(archc.ArchcError, match="does not match its hash"):
        archc.verify(tmp_path / "copy")


def test_moved_weights_must_be_named_and_be_the_same(checkpoint, tmp_path, capsys):
    bundle = built(shutil.copytree(checkpoint, tmp_path / "first"), tmp_path)
    moved = (tmp_path / "first").rename(tmp_path / "second")
    status, _, error = cli(capsys, "verify", bundle)
    assert (status, "--weights" in error) == (3, True)
    assert archc.verify(bundle, weights=moved, cases=["split"]).passed

    tensors = {name: tensor * 1.01 for name, tensor in load_file(moved / "model.safetensors").items()}
    save_file(tensors, moved / "model.safetensors")
    with pytest.raises(archc.ArchcError, match="are not those that"):
        archc.verify(bundle, weights=moved)


def test_a_config_that_now_describes_another_model_is_refused(checkpoint, tmp_path):
    file = shutil.copytree(checkpoint, tmp_path / "copy") / "config.json"
    bundle, config = built(file.parent, tmp_path, set=["logit_cap=2"]), json.loads(file.read_text())
    file.write_text(json.dumps(config | {"use_cache": False}, indent=4, sort_keys=True))
    report = archc.verify(bundle, cases=["split"])
    assert (report.passed, report.notes) == (True, [])

    file.write_text(json.dumps(config | {"rms_norm_eps": 0.25}))
    with pytest.raises(archc.ArchcError, match=r"config.json of .* has changed since(?s:.*)\+.*norm_eps = 0.25"):
        archc.verify(bundle)

    (bundle / "checkpoint.arch").unlink()  # as archc 0.2.0 left it, where this may be the work of --set
    (bundle / "manifest.json").rename(tmp_path / "manifest.json")
    replace(Bundle.read(tmp_path), path=bundle).save({})
    report = archc.verify(bundle, cases=["split"])
    assert report.passed
    assert "config.json differs from model.arch" in report.summary()


def test_what_transformers_was_not_compared_with_is_said(checkpoint, tmp_path):
    report = archc.verify(built(checkpoint, tmp_path, quantize="int8"), against="transformers", cases=["split"])
    assert "transformers" not in report.worst
    assert "only the reference was compared with transformers" in report.summary()


def test_a_float8_cache_has_a_quality_line(tmp_path):
    report = archc.verify(tiny(tmp_path, cache_dtype="float8", max_context=40), cases=["split"])
    assert 0 < report.divergence.kl < 0.01
    assert "quality: KL" in report.summary()


def test_against_transformers(checkpoint, tmp_path):
    report = archc.verify(built(checkpoint, tmp_path), against="transformers", cases=["split"])
    assert report.passed
    assert 0 < report.worst["transformers"] < 1e-4


def test_transformers_is_not_asked_to_run_the_far_case(checkpoint, tmp_path, capsys):
    bundle = build_with(FAULTS["zeroed attention"].edit, checkpoint, tmp_path, max_context=48)
    with pytest.raises(archc.ArchcError, match="cannot start from the made-up state"):
        archc.verify(bundle, against="transformers", cases=["far"])
    report = archc.verify(bundle, against="transformers", cases=["repeated", "far"])
    far = next(it for it in report.mismatches if it.case == "far")
    assert cli(capsys, *shlex.split(report.reproduce(far))[1:])[0] == 1


def test_only_transformers_can_tell_that_a_setting_was_misread(checkpoint, tmp_path):
    bundle = built(checkpoint, tmp_path, set=["logit_cap=2"])
    assert archc.verify(bundle, cases=["split"]).passed
    report = archc.verify(bundle, against="transformers", cases=["split"])
    assert {mismatch.check for mismatch in report.mismatches} == {"reference", "transformers"}


def test_a_multimodal_checkpoints_placeholder_tokens_are_read_as_text(shared, tmp_path):
    bundle = archc.build(shared / "golden" / "gemma4", tmp_path / "out", target="onnx", dtype="float32", verify=False)
    assert archc.verify(bundle, against="transformers", cases=["one-shot"]).passed


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    folder = shutil.copytree(DATA / "kimi_k3", tmp_path / "kimi")
    config = json.loads((folder / "config.json").read_text())
    modules = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "own.Model")
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": modules}))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(archc.UnavailableError, match="transformers cannot run"):
        archc.verify(built(folder, tmp_path), against="transformers", cases=["split"])
    assert not (tmp_path / "ran").exists()


def test_a_quantised_build_is_held_to_its_own_weights_and_reports_its_divergence(tmp_path):
    int8, int4 = (
        archc.verify(tiny(tmp_path, it, quantize=it, max_context=40), cases=["split"]) for it in ("int8", "int4")
    )
    assert int8.passed and int4.passed
    assert 0 < int8.divergence.kl < int4.divergence.kl / 20
    assert "from the unquantised model" in int4.summary()


def test_a_staged_bundle(tmp_path):
    report = archc.verify(tiny(tmp_path, stages=2, max_context=40))
    assert report.passed
    assert [layer.layer for layer in report.layers] == [0, 1, 2, None]
