"""`verify` holds the GenAI graph to the model, with no GenAI, and finds the faults planted in it."""

from dataclasses import replace

import pytest

import archc
from archc.backends.genai import buffers, graph
from archc.backends.genai.agreement import VARIABLE
from archc.codegen.onnx import tensor
from tests.building import EXAMPLES, FLAGSHIPS, tiny

ASSIGN, DEFINE = buffers.assign, graph._Rewrite._define


def changing(name, change):
    """Has the graph work out one of its own inputs wrongly."""

    def define(rewrite, variable, value):
        DEFINE(rewrite, variable, change(value) if variable.name == name else value)

    return graph._Rewrite, "_define", define


def rings_as_caches(state, **options):
    """The logits are right, until GenAI rewinds and does not empty these."""
    return ASSIGN(
        {name: replace(held, kind="cache") if held.kind == "ring" else held for name, held in state.items()}, **options
    )


FAULTS = {
    "late positions": (*changing("past", lambda past: tensor.minimum(past, 200)), None),
    "the first token's logits": (*changing("wanted", lambda wanted: wanted * 0), None),
    "padding is read": (*changing("lengths", lambda lengths: lengths * 0 + lengths.reduce("Max", 0)), None),
    "state is not written": (graph._Rewrite, "_scatter", lambda _, *given: tensor.op("Identity", given[2]), None),
    "miscounted": (graph, "BASE", 255, "miscounts|failed"),
    "the wrong buffers": (buffers, "assign", rings_as_caches, "wrong kind of buffer"),
}


@pytest.fixture(autouse=True)
def no_genai(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


@pytest.mark.parametrize("target", ["onnx", pytest.param("onnxruntime", marks=pytest.mark.sweep)])
def test_a_sound_graph_passes(target, tmp_path):
    report = archc.verify(tiny(tmp_path, target=target, genai=True), quick=True)
    assert report.passed and report.worst["genai"] < 1e-5


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=() if at == 0 else pytest.mark.sweep) for at, name in enumerate(FAULTS)]
)
def test_a_planted_fault_fails(fault, tmp_path, monkeypatch):
    *patch, complaint = FAULTS[fault]
    monkeypatch.setattr(*patch)
    with pytest.raises(archc.MismatchError, match="the logits of the GenAI graph") as failure:
        tiny(tmp_path, genai=True, verify=True)
    assert "without taps" not in str(failure.value) and failure.match(complaint or "off by")


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("name", FLAGSHIPS)
def test_a_flagship_in_bfloat16_raises_no_false_alarm(name, target, tmp_path):
    archc.build(EXAMPLES / f"{name}.arch", tmp_path / "out", target=target, dtype="bfloat16", genai=True)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_integer_products_round_in_a_stock_session_as_they_do_in_archc(target, tmp_path):
    options = {"target": target, "quantize": "int4", "activations": "int8", "genai": True}
    archc.build(EXAMPLES / "qwen3_6.arch", tmp_path / "out", **options)
