"""Kinds of fault that users of other exporters and runtimes have reported, on every target that runs on a CPU.

The rest are tested with their subjects: tied heads, mixed storage, left-over tensors and RoPE's optional keys in
tests/checkpoints, a target's limit on top-k in tests/backends, and models over 2 GB in tests/compiler.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import archc
from archc import blocks as b
from archc import grammar
from archc.graph.lower import lower
from archc.options import Options
from archc.weights.source import Seeded
from tests.zoo import GQA, LAST, MLP, V4, YARN, eager, model, prompts

CONTEXT = 1024
HYBRID = model(
    (
        b.Compressed(**V4, rate=4, overlap=True, index=b.Dsa(heads=16, head_dim=12, top=5, rope=LAST)),
        b.Moe(experts=4, active=2, width=24, router_bias=True),
    ),
    (b.GatedDeltaNet(key_heads=2, value_heads=4, head_dim=12),),
    (b.Gqa(**GQA, chunk=11),),
    (b.Gqa(**GQA, index=b.Msa(head_dim=10, block=6, top=3)),),
)


@pytest.fixture(scope="module", params=["onnxruntime", "onnx", "torch"])
def build(request, tmp_path_factory):
    def build(spec, **options):
        folder = tmp_path_factory.mktemp(request.param)
        (folder / "model.arch").write_text(grammar.render(replace(spec, label="known")))
        flags = {"target": request.param, "size": "full", "max_context": CONTEXT, "verify": False} | options
        return archc.build(folder / "model.arch", folder / "bundle", **flags)

    return build


@pytest.fixture(scope="module")
def hybrid(build):
    return archc.load(build(HYBRID), device="cpu", threads=1)


def every(running, row, state=None):
    return running([row], state, all_logits=True)[0]


def test_any_split_of_a_prompt_gives_the_same_logits(hybrid):
    ids = prompts(length=30)[0]
    whole = every(hybrid, ids)
    for split in range(1, len(ids)):
        state = hybrid.new_state()
        parts = every(hybrid, ids[:split], state), every(hybrid, ids[split:], state)
        np.testing.assert_allclose(np.concatenate(parts), whole, atol=1e-4)


def test_right_far_past_every_threshold_and_after_rings_have_wrapped_many_times(build):
    report = archc.verify(build(HYBRID), device="cpu", cases=["split"])
    assert report.passed, report.summary()
    assert report.cases["split"][0] > 10 * max(boundary.tokens for boundary in HYBRID.boundaries() if boundary.abrupt)


def test_every_weight_affects_the_logits():
    """Of the reference, which the test above holds each target to."""

    class Changed(Seeded):
        def read(self, weight, start, stop):
            return (Seeded(1) if weight.name == name else Seeded(0)).read(weight, start, stop)

    ids = prompts(length=40)[0]
    expected = every(eager(HYBRID), ids)
    for name in {node.target for node in lower(HYBRID, Options()).find_nodes(op="get_attr")} - {"constant"}:
        assert np.abs(every(eager(HYBRID, Changed(0)), ids) - expected).max() > 1e-2, name


def test_a_rows_logits_and_state_do_not_depend_on_its_neighbours(hybrid):
    mine, theirs = prompts(length=60)
    results = []
    for lengths in ((0, 0, 0), (45, 1, 14), (3, 50, 7)):
        state, neighbour = hybrid.new_state(2), np.split(theirs, np.cumsum(lengths))
        calls = zip(neighbour, (mine[:26], mine[26:27], mine[:0], mine[27:]), strict=True)
        logits = np.concatenate([hybrid(rows, state, all_logits=True)[1] for rows in calls])
        results.append([logits, *(state.memory.read(name, 1) for name in hybrid.runner.signature.state)])
    for alone, *accompanied in zip(*results, strict=True):
        np.testing.assert_allclose(accompanied, [alone, alone], atol=1e-4)


def test_a_saved_state_resumes_exactly(hybrid):
    ids, others = prompts(length=60)
    state = hybrid.new_state()
    hybrid([ids[:27]], state)
    first, second = state.copy(), state.copy()
    expected = every(hybrid, ids[27:], first)
    hybrid([others], state)
    np.testing.assert_array_equal(every(hybrid, ids[27:], second), expected)
    np.testing.assert_allclose(expected, every(hybrid, ids)[27:], atol=1e-4)


def test_float16_overflows_neither_a_norm_nor_the_residual_stream(build):
    spec = model((None, replace(MLP, branch_gain=1e6)), (b.Gqa(**GQA, chunk=11, branch_gain=1e6),))
    report = archc.verify(build(spec, dtype="float16"), device="cpu", cases=["repeated", "split"])
    assert report.passed, report.summary()
    assert not report.widened


SCALINGS = (None, b.LinearScaling(factor=4.0), b.Llama3Scaling(factor=8.0, original=32), YARN)


def test_rope_is_as_right_near_a_million_as_near_zero(build):
    """Attention over a window depends only on distances, so the position that a row starts at must not matter."""
    spec = model(*((b.Gqa(**GQA, window=5, scale=1.0, rope=b.Rope(scaling=scaling)),) for scaling in SCALINGS))
    running = archc.load(build(replace(spec, context=2**20), max_context=2**20), device="cpu", threads=1)
    ids, state = prompts(length=60)[0], running.new_state()
    state.assume(0, 2**20 - len(ids))
    np.testing.assert_allclose(every(running, ids, state)[20:], every(eager(spec), ids)[20:], atol=5e-4)


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="measures memory as Linux reports it")
def test_sparse_attention_holds_nothing_quadratic(build):
    def memory(kind):
        return 1024 * int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    n = 8192
    spec = model((b.Mqa(heads=1, head_dim=8, index=b.Dsa(heads=1, head_dim=8, top=16)),))
    running = archc.load(build(replace(spec, context=n), max_context=n), device="cpu", threads=1)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = memory("VmRSS")
    assert np.isfinite(running(prompts(length=n)[:1])).all()
    assert memory("VmHWM") - before < 2 * n * n  # half of one float32 tensor
