"""The `onnx` target's graphs in a second host, which shares no code with ONNX Runtime."""

import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from safetensors.numpy import load_file

import archc
from archc import blocks
from archc.backends.onnx import BACKEND
from archc.bundle import Bundle
from archc.graph.lower import signature
from archc.ir.signature import NEXT
from archc.options import Options
from archc.runtime.model import Model
from archc.runtime.runners.base import Runner
from tests.backends.onnx_graphs import job_for
from tests.oracle import GOLDEN, golden
from tests.zoo import GQA, SCHEDULES, ZOO, eager, logits, model, prompts

sys.modules["openvino_telemetry"] = None  # or importing OpenVINO would report to its makers


class OpenVino(Runner):
    """OpenVINO takes `slots` for a constant, so a call works on a copy of the rows that it names."""

    def __init__(self, folder, signature):
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "INFERENCE_NUM_THREADS": 1}
        self.signature, self.graph = signature, openvino.Core().compile_model(folder / "model.onnx", "CPU", settings)

    def step(self, inputs, memory):
        rows = inputs.get("slots", slice(len(inputs["past"])))
        state = {name: memory.array(name)[rows] for name in self.signature.state}
        results = self.graph({name: np.asarray(inputs[name], np.int32) for name in self.signature.inputs} | state)
        for name in state:
            memory.array(name)[rows] = results[name + NEXT]
        return {name: results[name].copy() for name in self.signature.outputs}


CASES = [("dense", "int4"), *product(ZOO, [None, "int8"]), ("shared", "int4")]


@pytest.mark.parametrize(
    ("name", "quantize"), [CASES[0], *(pytest.param(*case, marks=pytest.mark.sweep) for case in CASES[1:])]
)
def test_openvino_matches_eager(name, quantize, tmp_path, monkeypatch):
    for name_of_limit, limit in (("SCORES", 2000), ("GATHERED", 1000), ("BLOCK", 30)):  # to reach the long paths too
        monkeypatch.setattr(f"archc.plugins.attend.portable_causal.{name_of_limit}", limit)
    options, ids = BACKEND.adopt(Options(target="onnx", max_context=150, quantize=quantize)), prompts(length=45)
    BACKEND.write(job := job_for(ZOO[name], options, tmp_path, BACKEND.formats))
    hosted = Model(OpenVino(tmp_path, signature(job.graph)), 150)
    expected = eager(ZOO[name], options=options, quantize=quantize)
    for schedule in SCHEDULES:
        np.testing.assert_allclose(logits(hosted, ids, schedule), logits(expected, ids), atol=1e-4, err_msg=schedule)


def test_each_call_may_be_the_largest_so_far(tmp_path):
    """At these sizes, OpenVINO's plan of memory would lose attention's result."""
    spec = replace(model(*[(blocks.Gqa(**GQA), blocks.Mlp(width=96))] * 2), width=96)
    options = BACKEND.adopt(Options(target="onnx", max_context=150, quantize="int8"))
    BACKEND.write(job := job_for(spec, options, tmp_path, BACKEND.formats))
    hosted, expected = Model(OpenVino(tmp_path, signature(job.graph)), 150), eager(spec, quantize="int8")
    for ids in (prompts(length=length) for length in (1, 20, 60)):
        np.testing.assert_allclose(logits(hosted, ids), logits(expected, ids), atol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("name", GOLDEN)
def test_openvino_matches_the_golden_logits(name, request, tmp_path):
    folder = golden(request, name)
    path = archc.build(folder, tmp_path / "bundle", target="onnx", dtype="float32", max_context=128, verify=False)
    hosted, expected = (
        Model(OpenVino(path, Bundle.open(path).signature), 128),
        load_file(folder / "expected.safetensors"),
    )
    for schedule in SCHEDULES:
        actual = logits(hosted, expected["input_ids"], schedule)
        np.testing.assert_allclose(actual, expected["logits"], atol=2e-4, rtol=0, err_msg=schedule)
