"""A graph that takes and gives hidden states, as a prediction head does, runs as its signature says."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import archc
from archc import ArchcError
from archc.backends.torch.runner import CpuRunner
from archc.blocks.model import Model
from archc.bundle import Bundle
from archc.compiler import write
from archc.graph.lower import results
from archc.ir.types import Type
from archc.plugins.tokenwise import pick
from archc.runtime.cuda.choosing import TorchChooser
from archc.runtime.loading import open_runner
from archc.runtime.model import feed
from tests.building import tiny, tiny_source

WIDTH = 32
IDS = np.random.default_rng(0).integers(260, size=(3, 23))
BUILDS = {"onnx": {}, "onnxruntime": {"target": "onnxruntime"}, "torch": {"target": "torch"}, "staged": {"stages": 2}}


def with_hidden_states(patch):
    """`shift` is added to the embedding, `early` is the first layer's result, and `late` the last one's if wanted."""
    scaled, layer, lower, chosen = Model._scaled, Model._layer, write.lower, {}

    def shifted(self, g, embedding):
        return scaled(self, g, embedding) + g.recorder.input("shift", Type((WIDTH,)))

    def kept(self, g, *arguments):
        stream = layer(self, g, *arguments)
        chosen["late" if g.layer else "early"] = (pick(stream[-1], g.wanted) if g.layer else stream[-1]) * 2.0
        return stream

    def lowered(*arguments):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr("archc.graph.lower.prune", lambda graph: None)
            graph = lower(*arguments)
        graph.output_node().args = (results(graph) | {name: value.node for name, value in chosen.items()},)
        return graph

    patch.setattr(Model, "_scaled", shifted)
    patch.setattr(Model, "_layer", kept)
    patch.setattr(write, "lower", lowered)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """What the plain model makes of `IDS`, and the `shift` that turns token 0 into each of them."""

    folder = tmp_path_factory.mktemp("plain")
    runner = open_runner(Bundle.open(tiny(folder, target="torch")), taps=True, device="cpu")
    outputs = runner.step(feed(list(IDS), np.zeros(3, np.int32), all_logits=True), runner.allocate(3))
    early, late = (2 * outputs[f"tap.layers.{layer}.residual"] for layer in (0, 1))
    table = archc.module(tiny_source(folder)).state_dict()["embedding"].numpy()
    return {"logits": outputs["logits"], "early": early, "late": late, "shift": table[IDS] - table[0]}


@pytest.fixture(scope="module", params=[*BUILDS, "resident"])
def model(request, tmp_path_factory):
    flags = BUILDS.get(request.param, {"target": "torch", "stages": 2})
    with pytest.MonkeyPatch.context() as patch:
        with_hidden_states(patch)
        model = archc.load(tiny(tmp_path_factory.mktemp("hidden"), **flags), device="cpu")
    if request.param == "resident":  # the last stage leaves its outputs in PyTorch, as one on a GPU does
        last = model.runner.stages[-1]
        last.resident_steps = lambda *call: (
            {name: torch.from_numpy(values) for name, values in step.items()} for step in CpuRunner.steps(last, *call)
        )
        model.chooser = model.runner.chooser = TorchChooser()
    model.chunk = 5
    return model


def check(model, state, expected, spans, last, **options):
    """Feed each row of `spans` those of its tokens, which only `shift` tells apart."""
    shift = [expected["shift"][row, span].copy() for row, span in spans.items()]
    ids = [[0] * len(values) for values in shift]
    outputs = model.outputs(ids, state, given={"shift": shift}, rows=list(spans), last=last, **options)
    for values in shift:
        values[...] = np.nan  # the caller's arrays are its own again
    assert outputs.keys() == {"logits", "early", "late"}
    for name, rows in outputs.items():
        for got, (row, span) in zip(rows, spans.items(), strict=True):
            wanted = expected[name][row, span][0 if name == "early" else -last :]
            assert len(got) == len(wanted)
            assert_allclose(np.reshape([np.asarray(token) for token in got], wanted.shape), wanted, atol=2e-4)


def test_chunks_of_ragged_rows_take_and_give_hidden_states(model, expected):
    state = model.new_state(3)
    check(model, state, expected, {2: slice(0, 17), 0: slice(0, 3), 1: slice(0, 0)}, last=7)
    check(model, state, expected, {0: slice(3, 23), 2: slice(17, 18)}, last=1)


@pytest.mark.parametrize("between", ["nothing", "an idle call", "a snapshot", "a copy"])
def test_tokens_that_a_rewind_keeps_are_fed_again_with_their_values(model, expected, between):
    state = model.new_state(3)
    for start in (0, 3, 6):
        check(model, state, expected, {1: slice(start, start + 6)}, last=6, rewindable=True)
        state.rewind([1], rows=[1])
        if between == "a snapshot":
            state.snapshot(1)
        state.rewind([2], rows=[1])
        if between == "an idle call":
            check(model, state, expected, {1: slice(0, 0)}, last=1)
        state = state.copy() if between == "a copy" else state
    check(model, state, expected, {1: slice(9, 12)}, last=2)


def test_a_verifiers_step_takes_them_too(model, expected):
    outputs = model.step(list(0 * IDS), model.new_state(3), given={"shift": expected["shift"]}, all_logits=True)
    for name in ("logits", "early", "late"):
        assert_allclose(outputs[name], expected[name], atol=2e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "takes `shift`, but it was given nothing"),
        ({"shift": np.zeros((1, 2, WIDTH)), "other": []}, "given `shift`, `other`"),
        ({"shift": np.zeros((1, 3, WIDTH))}, r"shape \[32\] for each token"),
        ({"shift": np.zeros((2, 2, WIDTH))}, "for each row"),
    ],
)
def test_wrong_values_are_refused_before_anything_changes(model, expected, given, message):
    state = model.new_state(1)
    with pytest.raises(ArchcError, match=message):
        model.outputs([[1, 2]], state, given=given)
    check(model, state, expected, {0: slice(0, 2)}, last=1)
