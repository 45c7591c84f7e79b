"""`--activations int8`, from the flag to the verifier."""

import json

import numpy as np
import pytest

import archc
from archc.codegen.cpu.processors import processor
from tests.building import cli, tiny, tiny_source
from tests.zoo import prompts

FLAGS = {"target": "onnxruntime", "quantize": "int8"}


def test_a_build_verifies_against_a_reference_that_rounds_alike(tmp_path, capsys):
    flags = "--quantize", "int8", "--activations", "int8", "-o", tmp_path / "rounded"
    code, output, errors = cli(capsys, "build", tiny_source(tmp_path), *flags)
    assert code == 0 and "int8 activations" in output + errors and "quality: KL" in output + errors
    manifest = json.loads((tmp_path / "rounded/manifest.json").read_text())
    assert manifest["options"]["activations"] == "int8"
    assert ("avx512_vnni" in manifest["details"]["cpu_features"]) == processor(None).vnni

    # Few tokens of so small a model meet a tie, so most are exact, though rounding moves the logits far more.
    assert archc.verify(tmp_path / "rounded", quick=True).typical["residual"] < 1e-5
    rounded, plain = (archc.load(it)(prompts()) for it in (tmp_path / "rounded", tiny(tmp_path, **FLAGS)))
    assert 1e-3 < np.linalg.norm(rounded - plain) / np.linalg.norm(plain) < 0.05


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"quantize": None}, "needs integer weights; add --quantize"),
        ({"target": "onnx", "device": "cuda"}, "is for a CPU"),
        ({"target": "torch"}, "is for --target onnxruntime on a CPU"),
        ({"device": "cuda"}, "is for --target onnxruntime on a CPU"),
        ({"activations": "int4"}, "unknown type of activations `int4`; choose from int8"),
    ],
)
def test_it_is_refused_where_it_does_not_apply(flags, message, tmp_path):
    with pytest.raises(archc.ArchcError, match=message):
        tiny(tmp_path, **FLAGS | {"activations": "int8"} | flags)
