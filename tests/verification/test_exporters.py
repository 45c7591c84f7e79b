"""One checkpoint as each exporter writes it, and with a fault planted in the file.

Their packages conflict, so a variable names a Python for each: ARCHC_ONNXSCRIPT_PYTHON has this project's test
packages and onnxscript, ARCHC_OPTIMUM_PYTHON has optimum-onnx, and ARCHC_GENAI_PYTHON has onnxruntime-genai with what
its builder needs. The other tests use the TorchScript exporter of `torch.onnx`, which needs no more than torch.
"""

import json
import os
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models

import archc
from archc.testing import assert_verified
from tests.building import ROOT
from tests.oracle import write_config
from tests.verification.exports import place, write_llama

pytestmark = pytest.mark.sweep

LOAD = """import sys, torch, pathlib, transformers
model, out = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).requires_grad_(False), sys.argv[2]
"""
DYNAMO = "from tests.verification.exports import export; export(pathlib.Path(out, 'model.onnx'), model, dynamo=True)"
TRANSFORMERS = """from transformers.exporters import OnnxConfig, OnnxExporter
ids = torch.arange(18).view(2, 9)
sample = {"input_ids": ids, "attention_mask": (ids > 1).long()}
OnnxExporter().export_for_generation(model, sample, OnnxConfig(dynamic=True)).save_pretrained(out)
"""
GENAI = "-m onnxruntime_genai.models.builder -i IN -o OUT -c CACHE -e cpu -p {} --extra_options hf_token=false"
EXPORTERS = {
    "dynamo": ("ONNXSCRIPT", ["-c", LOAD + DYNAMO, "IN", "OUT"]),
    "transformers": ("ONNXSCRIPT", ["-c", LOAD + TRANSFORMERS, "IN", "OUT"]),
    "optimum": ("OPTIMUM", ["-m", "optimum.exporters.onnx", "-m", "IN", "--task", "text-generation-with-past", "OUT"]),
    "genai": ("GENAI", GENAI.format("fp32").split()),
    "genai-embeds": ("GENAI", [*GENAI.format("fp32").split(), "exclude_embeds=true"]),
    "genai-int4": ("GENAI", GENAI.format("int4").split()),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """optimum's transformers reads only the older key for the rotary base, and GenAI's builder wants a tokenizer."""
    folder, _ = write_llama(tmp_path_factory.mktemp("llama"), max_position_embeddings=1024)
    write_config(folder, json.loads((folder / "config.json").read_text()) | {"rope_theta": 1000.0})
    Tokenizer(models.WordLevel({"?": 0}, "?")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def exported(name, checkpoint, folder):
    tool, arguments = EXPORTERS[name]
    if not (python := os.environ.get(f"ARCHC_{tool}_PYTHON")):
        pytest.skip(f"ARCHC_{tool}_PYTHON is not set")
    paths = {"IN": checkpoint, "OUT": folder / "out", "CACHE": folder / "cache"}
    subprocess.run([python, *(paths.get(word, word) for word in arguments)], cwd=ROOT, check=True)
    return folder / "out"


def scale(folder, matrix):
    """Find the matrix by its values in each graph, and make it 5% larger."""
    for path in folder.glob("*.onnx"):
        model = onnx.load(path)
        for tensor in model.graph.initializer:
            stored = onnx.numpy_helper.to_array(tensor)
            if np.array_equal(stored, matrix) or np.array_equal(stored, matrix.T):
                tensor.CopyFrom(onnx.numpy_helper.from_array(stored * np.float32(1.05), tensor.name))
        onnx.save(model, path)


@pytest.mark.parametrize("name", [name for name in EXPORTERS if "int4" not in name])
def test_an_export_passes_and_a_fault_in_it_is_named(name, checkpoint, tmp_path):
    folder, weights = exported(name, checkpoint, tmp_path), load_file(checkpoint / "model.safetensors")
    assert_verified(folder, source=checkpoint)
    for layer, matrix, block in [(0, "mlp.up", "dense"), (1, "self_attn.o", "global"), (2, "mlp.down", "dense")]:
        wrong = shutil.copytree(folder, tmp_path / matrix)
        scale(wrong, weights[f"model.layers.{layer}.{matrix}_proj.weight"])
        report = archc.verify(wrong, source=checkpoint)
        assert set(map(place, report.mismatches)) == {(layer, block)}, report.summary()
        assert all(mismatch.nodes for mismatch in report.mismatches)
        assert archc.verify(wrong, against=folder, source=checkpoint, cases=["split"]).mismatches[0].layer == layer


def test_genais_int4_export_passes_by_its_kl(checkpoint, tmp_path):
    folder = exported("genai-int4", checkpoint, tmp_path)
    assert_verified(folder, source=checkpoint, max_kl=0.5)
    assert not archc.verify(folder, source=checkpoint, max_kl=1e-4).passed
