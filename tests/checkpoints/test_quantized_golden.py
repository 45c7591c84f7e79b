"""Checkpoints that the quantisers themselves wrote, against transformers' logits on their dequantised weights."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import archc
from archc.codegen.gpu.nodes import operands
from archc.graph.eager import Eager
from archc.graph.lower import lower
from archc.options import Options
from archc.passes import Context, optimize
from archc.runtime.model import Model
from archc.weights.formats import FORMATS
from archc.weights.packing import pack
from archc.weights.quantize import Quantized
from tests.gpu.harness import run_plan
from tests.oracle import opened
from tests.zoo import eager, logits

NVFP4 = "fp4-float8-g16-global"
STORED_AS = {
    "modelopt-nvfp4": {NVFP4},
    "modelopt-nvfp4-moe": {NVFP4},
    "modelopt-fp8": {"fp8"},
    "modelopt-fp8-moe": {"fp8"},
    "modelopt-mixed": {"fp8", NVFP4},
    "modelopt-mixed-moe": {"fp8", NVFP4},
    "ct-fp8-dynamic": {"fp8"},
    "ct-w4a16-moe": {"int4"},
    "ct-w4a16-asym": {"int4-bfloat16-g64-zero"},
    "ct-nvfp4": {NVFP4},
    "gptq": {"int4-float16-g32"},
    "awq": {"int4-float16-g64-zero"},
}
# Each format's native kernels take seconds to compile, so CI runs these and `--sweep` the rest.
COMPILED = ("modelopt-mixed-moe", "gptq", "awq")
OPTIONS = Options(target="torch", max_context=128)


@pytest.fixture
def folder(name, shared):
    return shared / "golden" / "quantised" / name


def assert_matches(running, folder, schedules=("one-shot", "split", "ragged")):
    expected = load_file(folder / "expected.safetensors")
    for schedule in schedules:
        actual = logits(running, expected["input_ids"], schedule)
        np.testing.assert_allclose(actual, expected["logits"], atol=2e-4, rtol=0, err_msg=schedule)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=pytest.mark.sweep if target == "onnxruntime" and name not in COMPILED else ())
        for name in STORED_AS
        for target in ("eager", "onnx", "onnxruntime", "torch")
    ],
)
def test_matches_under_every_schedule(folder, target, tmp_path):
    if target == "eager":
        return assert_matches(eager(*opened(folder)), folder, ["one-shot"])
    bundle = archc.build(folder, tmp_path / "bundle", target=target, dtype="float32", max_context=128, verify=False)
    assert_matches(archc.load(bundle, device="cpu"), folder)


class OnPlans(Eager):
    """Multiplies by every matrix with its launch plan, on the bytes that a bundle would hold."""

    def call(self, node, arguments):
        defined = super().call(node, arguments)
        if node.target.plugin not in ("linear", "experts"):
            return defined
        inputs = [self._stored(it) if it.op == "get_attr" else arguments[name] for name, it in operands(node)]
        return run_plan(node, OPTIONS, inputs, [defined.shape])[0]

    def _stored(self, node):
        recipe = node.meta["recipe"]
        stored = recipe.stored(self.source, node.meta["storage"], 0, recipe.shape[0])
        return pack(stored) if isinstance(stored, Quantized) else stored


@pytest.mark.parametrize("name", STORED_AS)
def test_matrices_stay_packed_and_their_gpu_plans_match(name, folder):
    spec, source = opened(folder)
    graph = optimize(lower(spec, OPTIONS), Context(OPTIONS, source, frozenset(FORMATS)))
    matrices = [it.meta for it in graph.find_nodes(op="get_attr") if it.meta["recipe"].role == "matrix"]
    unquantized = {"float32"} if name == "ct-w4a16-moe" else set()  # its attention
    assert {it["storage"] for it in matrices} == STORED_AS[name] | unquantized
    model, expected = Model(OnPlans(graph, source), OPTIONS.max_context), load_file(folder / "expected.safetensors")
    state, ids = model.new_state(1), expected["input_ids"][0]
    (prefill,), (decode,) = (model([part], state, all_logits=True) for part in (ids[:5], ids[5:6]))
    np.testing.assert_allclose(np.concatenate([prefill, decode]), expected["logits"][0, :6], atol=2e-4, rtol=0)
