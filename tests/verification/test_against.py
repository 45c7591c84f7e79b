"""`archc verify A --against B`, for bundles and graphs in any mix."""

import shutil
from copy import deepcopy

import pytest

import archc
from archc.testing import assert_verified
from tests.building import cli, tiny
from tests.verification.exports import TRACER_WARNINGS, changed, export, place, write_llama

pytestmark = TRACER_WARNINGS


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A bundle and a graph of one model, and of the same with one matrix scaled."""
    folder = tmp_path_factory.mktemp("made")
    _, model = write_llama(folder / "right")
    changed(model, "a scaled matrix", 1).save_pretrained(folder / "wrong")
    for name, fault in (("right", None), ("wrong", "a scaled matrix")):
        archc.build(folder / name, folder / f"{name}-bundle", target="onnx", dtype="float32", verify=False)
        export(folder / f"{name}-graph/model.onnx", model, fault, 1)
        shutil.copy(folder / name / "config.json", folder / f"{name}-graph")
    return folder, model


@pytest.mark.parametrize("ours", ["bundle", "graph"])
@pytest.mark.parametrize("theirs", ["bundle", "graph"])
def test_two_agree_or_part_in_a_named_block(made, ours, theirs):
    folder, kinds = made[0], {ours, theirs}
    report = assert_verified(folder / f"right-{ours}", against=folder / f"right-{theirs}", tokens=20)
    assert ("left-padded" in report.cases, "offset" in report.cases) == ("graph" in kinds, kinds == {"graph"})
    assert report.jumps == [56] * ("bundle" in kinds)
    (found,) = archc.verify(folder / f"wrong-{ours}", against=folder / f"right-{theirs}", cases=["split"]).mismatches
    assert place(found) == (1, "dense" if "bundle" in kinds else "feed-forward")
    assert any("layers.1/mlp/down_proj" in node for node in found.nodes) == ("graph" in kinds)


def test_a_flag_that_changes_the_model_is_found_at_its_boundary(tmp_path, capsys):
    before, after = (
        tiny(tmp_path, "before", dtype="bfloat16"),
        tiny(tmp_path, "after", dtype="bfloat16", set=["local.window=9"]),
    )
    status, out, _ = cli(capsys, "verify", after, "--against", before, "--case", "split")
    assert status == 1 and "first: layer 0, position 8" in out and "in `local`" in out
    assert f"reproduce: archc verify {after} --against {before} --case split" in out


def test_a_fault_in_the_references_own_cache_is_found(made, tmp_path):
    stale = export(tmp_path / "stale.onnx", made[1], "a stale cache", 2)
    report = archc.verify(made[0] / "right-graph", against=stale, cases=["token-by-token"])
    assert place(report.mismatches[0]) == (2, "mixer")


def test_rounding_to_16_bits_is_no_change_but_a_fault_is(made, tmp_path):
    half, right = deepcopy(made[1]).half(), made[0] / "right-graph"
    report = assert_verified(export(tmp_path / "model.onnx", half), against=right, tokens=30)
    assert report.precision == "float16" and "no more than rounding may, first in layer 0" in report.summary()
    wrong = export(tmp_path / "model.onnx", half, "a window that the model lacks", 1)
    assert place(archc.verify(wrong, against=right, cases=["one-shot"]).mismatches[0]) == (1, "mixer")


def test_a_quantised_bundle_differs_unless_its_kl_is_allowed(made, tmp_path):
    folder = made[0]
    small = archc.build(
        folder / "right", tmp_path / "int4", target="onnx", dtype="float32", quantize="int4", verify=False
    )
    options = {"against": folder / "right-bundle", "cases": ["split"]}
    assert place(archc.verify(small, **options).mismatches[0])[0] == 0
    assert 0 < assert_verified(small, max_kl=0.1, **options).divergence.kl < 0.1


def test_what_cannot_be_compared_is_refused(made, tmp_path):
    bundle = made[0] / "right-bundle"
    for options, message in [
        ({"against": tiny(tmp_path)}, "has 256 logits, but .* has 260 tokens"),
        ({"against": made[0] / "right"}, "is not a bundle"),
        ({"against": bundle, "weights": made[0] / "right"}, "drop --weights"),
    ]:
        with pytest.raises(archc.ArchcError, match=message):
            archc.verify(bundle, **options)
