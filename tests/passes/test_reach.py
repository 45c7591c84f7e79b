"""Leaving out what is beyond its reach changes no logit and no state."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import archc
from archc import blocks as b
from archc.errors import ArchcError
from archc.grammar import read, render
from archc.graph.eager import Eager
from archc.ir.signature import AHEAD
from archc.options import Options
from archc.passes import reach as reach_pass
from archc.passes.reach import longest_reach
from archc.plugins.cache import write_ring
from archc.runtime.model import Model
from archc.verification.plan.budget import Coverage, Workload, plan_reach
from archc.weights.source import Seeded
from tests.building import EXAMPLES
from tests.passes.test_passes import fused
from tests.runtime.test_scheduler import drain, submit
from tests.stacks import random_model
from tests.zoo import GQA, MLP, model, prompts

FULL, LOCAL = b.Gqa(**GQA, rope=b.Rope()), b.Gqa(**GQA, window=5, rope=b.Rope())
SHARING = [replace(mixer, shared_kv=True) for mixer in (LOCAL, FULL, LOCAL)]
MODELS = {  # with the longest reach of a write to a ring
    "windows": (model((FULL, MLP), *[(LOCAL, MLP)] * 3), 1 + 3 * 4),
    "only windows": (model(*[(LOCAL, MLP)] * 3), 1 + 3 * 4),
    "convolutions": (model((FULL, MLP), *[(b.GatedConvolution(conv=3), MLP)] * 2), 1 + 2 * 2),
    "chunks": (model((FULL, MLP), *[(b.Gqa(**GQA, chunk=6), MLP)] * 2), 1 + 2 * 5),
    "shared keys": (model((LOCAL, MLP), (FULL, MLP), *((mixer, MLP) for mixer in SHARING)), 0),
    "a cache on top": (model((LOCAL, MLP), (LOCAL, MLP), (FULL, MLP)), None),
    "recurrent state on top": (model((LOCAL, MLP), (b.LinearAttention(heads=2, head_dim=8), MLP)), None),
}


class Sparing(Eager):
    """Does as a target may: out of its reach, a ring is not written, and any other result is spoiled."""

    ahead = left_out = 0

    def step(self, inputs, memory):
        self.ahead = int(inputs.get(AHEAD, [0])[0])
        return super().step(inputs, memory)

    def call(self, node, arguments):
        if node.meta.get("reach", np.inf) > self.ahead:
            return super().call(node, arguments)
        self.left_out += 1
        if node.target is write_ring:
            return arguments["ring"]
        spoiled = lambda x: torch.full_like(x, torch.nan if x.is_floating_point() else 0)  # noqa: E731
        return tree_map(spoiled, super().call(node, arguments))


def pair(spec):
    """The model with what is out of reach left out, and with nothing left out."""
    sparing = Sparing(graph := fused(spec), Seeded(0))
    sparing.reach = longest_reach(graph)
    return Model(sparing, 256, chunk=7), Model(Eager(graph, Seeded(0)), 256, chunk=7)


def history(model):
    """The logits and the rings that come of ragged prompts, a rewind, and several logits at the end of a long call."""
    ids, state = prompts(model.vocab, 120), model.new_state(2)
    seen = [model([ids[0, :61], ids[1, :33]], state), *state.snapshot(0).tensors.values()]
    seen.append(model(ids[:, 61:77], state, rewindable=True))
    state.rewind([15, 2])
    seen += [model(ids[:, :1], state), *model(ids[:, 77:], state, last=[9, 0])]
    return [*seen, *state.snapshot(1).tensors.values(), model(ids[:, :1], state)]


def assert_same_history(sparing, whole, atol=0):
    for actual, expected in zip(history(sparing), history(whole), strict=True):
        np.testing.assert_allclose(actual, expected, atol=atol, rtol=0, equal_nan=False)


@pytest.mark.parametrize("name", MODELS)
def test_only_what_nothing_reads_is_left_out(name):
    spec, reach = MODELS[name]
    sparing, whole = pair(spec)
    assert sparing.runner.reach == reach
    if reach is not None:
        assert_same_history(sparing, whole)
        assert sparing.runner.left_out


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(20))
def test_random_stacks_under_windows_keep_their_logits(seed):
    spec = replace(random_model(Random(seed)), prediction_head=None)
    sparing, whole = pair(replace(spec, layers=(*spec.layers, *MODELS["only windows"][0].layers[:2])))
    assert_same_history(sparing, whole, atol=1e-5)  # an expert's product rounds by how many other tokens it gets
    assert sparing.runner.left_out


def test_deepseek_v41s_upper_half_reaches_twenty_windows():
    graph = fused(read(EXAMPLES / "deepseek_v41.arch"), Options(max_context=2**15))
    writes = graph.find_nodes(op="call_function", target=write_ring)
    reaches = {node.meta["place"].layer: node.meta["reach"] for node in writes if "reach" in node.meta}
    assert reaches == {layer: 1 + (40 - layer) * 127 for layer in range(20, 40)}


def test_a_row_that_was_promised_more_tokens_is_refused_until_it_has_them(tmp_path):
    (sparing, whole), ids = pair(MODELS["windows"][0]), prompts()[:1]
    sparing.outputs(ids[:, :30], state := sparing.new_state(), last=0, following=[40])
    assert state.whole_from(0) == state.copy().whole_from(0) == 43
    for early in (lambda: state.snapshot(0), lambda: state.save(tmp_path / "s"), lambda: sparing(ids[:, 30:42], state)):
        with pytest.raises(ArchcError, match="until it holds 43 tokens"):
            early()
    np.testing.assert_allclose(sparing(ids[:, 30:43], state), whole(ids[:, :43]), atol=1e-5)


def built(folder, **flags):
    (source := folder / "model.arch").write_text(render(replace(MODELS["windows"][0], vocab=200)))
    return archc.build(source, folder / "out", size="full", max_context=512, verify=False, **flags)


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.sweep)])
def bundle(request, tmp_path_factory):
    return built(tmp_path_factory.mktemp("reach"), stages=request.param)


@pytest.fixture
def loaded(bundle):
    sparing, whole = archc.load(bundle, threads=1), archc.load(bundle, threads=1)
    sparing.chunk, whole.chunk, whole.runner.reach = 7, 7, None
    return sparing, whole


def test_the_verifier_feeds_a_prompt_past_the_reach(bundle):
    report = archc.verify(bundle, tokens=20)
    assert report.passed and report.worst["reach"] == 0
    assert [crossing.missed for crossing in report.boundaries if crossing.name.startswith("reach")] == [None]


def test_the_verifier_finds_a_reach_that_is_one_token_too_short(tmp_path, monkeypatch):
    monkeypatch.setattr(reach_pass, "_looks_back", lambda reader, ring: reader.kwargs["window"] - 2)
    report = archc.verify(built(tmp_path), tokens=20)
    assert [mismatch.check for mismatch in report.mismatches] == ["reach"]
    assert "position 19: the logits after calls that leave layers out" in report.summary()


@pytest.mark.parametrize(
    ("asked", "missed"),
    [
        (Coverage(), None),
        (Coverage(quick=True), "past the bound of the quick check"),
        (Coverage(tokens=500), "past --tokens"),
        (Coverage(cases=["split"]), "past the chosen cases"),
    ],
)
def test_the_report_says_if_no_prompt_was_longer_than_the_reach(asked, missed):
    case, crossing = plan_reach(Workload.of_size(vocab=1000, parameters=10**9), 2541, 2**15, asked)
    assert crossing.missed == missed
    assert bool(case and case.lengths[0] > 2541) == (not missed)


def test_the_cpu_kernels_leave_rings_unwritten_and_catch_up(loaded):
    assert_same_history(*loaded)
    sparing, _ = loaded
    sparing.outputs(prompts()[:1], state := sparing.new_state(), last=0, following=[10])
    written = [state.memory.read(f"layers.{layer}.mixer.keys", 0).any() for layer in (1, 2, 3)]
    assert written == [True, False, False]


def test_prompts_that_share_prefixes_or_resume_a_cancelled_one_get_their_own_answers(loaded):
    def answers(model):
        scheduler, text = model.new_session(rows=4), prompts(200, 300)
        first, other = text.tolist()
        cancelled = submit(model, scheduler, first)
        for _ in range(10):
            scheduler.step()
        cancelled.cancelled = True
        scheduler.step()
        jobs = [submit(model, scheduler, first[:75])]  # ends too soon after those 70 tokens to go on from them
        found = drain(scheduler)
        cancelled = submit(model, scheduler, other)
        for _ in range(10):
            scheduler.step()
        cancelled.cancelled = True
        jobs.append(submit(model, scheduler, other, last_message=100))
        for _ in range(12):
            scheduler.step()
        jobs += [submit(model, scheduler, other[:length] + first[:20]) for length in (100, 155, 250)]
        found = drain(scheduler, found)
        return [found[job] for job in jobs], [job.cached for job in jobs]

    (tokens, cached), (expected, _) = map(answers, loaded)
    assert tokens == expected
    assert cached == [0, 70, 100, 149, 250]  # it was too late to stop at 155, but not to copy the row as it was
