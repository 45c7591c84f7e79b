"""The verifier's judgement, on eager runners that are wrong in ways that no compiled graph is made to be."""

from dataclasses import replace

import numpy as np
import pytest

from archc import blocks as b
from archc.graph.eager import Eager
from archc.graph.lower import lower, signature
from archc.options import Options
from archc.runtime.memory import HostMemory
from archc.verification import plan
from archc.verification.comparison import Comparison
from archc.verification.rounded import Rounded
from archc.verification.tolerances import TOLERANCES
from archc.weights.source import Seeded
from tests.building import ROOT
from tests.zoo import DSA, GQA, MLP, model

SPEC = model((b.Gqa(**GQA, index=DSA), MLP), (b.Kda(heads=2, head_dim=8), b.Moe(experts=6, active=2, width=20)))
SELECTION, RESIDUAL = "tap.layers.0.mixer.index.selection", "tap.layers.1.residual"


def verified(spec=SPEC, dtype="float32", *, change=lambda outputs, inputs, taps: None, cases=("split",), context=48):
    """The report on a runner that rounds as a build does, and whose outputs `change` edits."""
    options = Options(dtype=dtype, cache_dtype=dtype, max_context=context)

    def open_runner(taps):
        graph = lower(spec, options)
        runner = Rounded(Eager(graph, Seeded(0)), signature(graph), dtype, context)

        def step(inputs, memory):
            change(outputs := Rounded.step(runner, inputs, memory), inputs, taps)
            return outputs

        runner.step = step
        return runner

    comparison = Comparison(spec, Seeded(0), options, cases=cases)
    comparison.check_bundle(open_runner)
    return comparison.report()


def at(position, name, edit):
    """Edit one token's value of a tap, or its logits, in the run with taps."""

    def change(outputs, inputs, taps):
        if taps and inputs["slots"][0] == 0 and 0 <= (index := position - inputs["past"][0]) < inputs["lengths"][0]:
            edit(outputs[name][0, index].reshape(-1))

    return change


def first(report):
    return report.mismatches[0].check, report.mismatches[0].layer, report.mismatches[0].position


def test_near_ties_that_rounding_flips_are_counted_and_followed():
    report = verified(dtype="bfloat16", cases=(), context=96)
    assert report.passed
    assert 0 < report.flips < report.choices / 20
    assert not report.widened


def test_the_manual_has_the_table_of_tolerances():
    manual = (ROOT / "docs" / "verify.md").read_text()
    for precision, limits in TOLERANCES.items():
        assert f"| `{precision}` | {' | '.join(map(str, limits))} |" in manual


def test_the_order_of_a_choice_is_free():
    report = verified(change=at(4, SELECTION, np.ndarray.sort))
    assert (report.passed, report.flips) == (True, 0)


@pytest.mark.parametrize(
    "entry",
    [lambda ids: ids[1], lambda _: -1, lambda _: 31, lambda _: 10**6, lambda _: -7],
    ids=["repeated", "missing", "future", "far", "negative"],
)
def test_a_selection_that_no_scores_allow_fails(entry):
    report = verified(dtype="bfloat16", change=at(30, SELECTION, lambda ids: ids.put(0, entry(ids))))
    assert first(report) == ("selection", 0, 30)
    assert "an entry is repeated, missing or not allowed" in report.summary()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("name", "check", "layer"), [(RESIDUAL, "residual", 1), ("logits", "head", 2)])
def test_one_value_that_is_not_finite_fails_even_where_logits_are_not_sampled(name, check, layer, value, monkeypatch):
    monkeypatch.setattr(plan, "LOGITS", 1)
    report = verified(dtype="bfloat16", change=at(17, name, lambda values: values.put(3, value)))
    assert first(report) == (check, layer, 17)
    assert "NaN or infinite" in report.summary()


def test_a_fault_that_taps_hide_is_found_in_the_shipped_graph():
    def change(outputs, inputs, taps):
        if not taps:
            outputs["logits"] = np.roll(outputs["logits"], 1, axis=0)

    report = verified(dtype="bfloat16", change=change, cases=["ragged"])
    assert {mismatch.check for mismatch in report.mismatches} == {"shipped"}


@pytest.mark.parametrize(
    ("method", "broken", "case"),
    [("copy", lambda memory, past: memory, "resumed"), ("clear", lambda memory, row: None, "reset")],
)
def test_state_that_is_not_really_copied_or_cleared_fails(method, broken, case, monkeypatch):
    monkeypatch.setattr(HostMemory, method, broken)
    report = verified(cases=["split", "resumed", "reset"])
    assert {mismatch.case for mismatch in report.mismatches} == {case}
    assert report.mismatches[0].layer == 1


def test_a_model_that_amplifies_rounding_is_no_alarm_and_its_faults_still_are():
    spec = model(*[(b.Gqa(**GQA, qk_norm=True, scale=8.0), MLP)] * 4)
    report = verified(spec, "bfloat16", cases=["one-shot"])
    assert report.passed
    assert report.worst["residual"] > report.tolerance.layer and report.worst["logits"] > report.tolerance.logits
    assert "since the model amplifies rounding" in report.summary()
    assert first(verified(spec, "bfloat16", change=at(9, RESIDUAL, lambda x: np.negative(x, out=x))))[1:] == (1, 9)


def test_a_lone_outlier_is_counted_but_one_that_comes_back_fails():
    def nudge(x):
        x += 3e-4 * np.linalg.norm(x) / np.sqrt(len(x))

    def only_in_one_shot(outputs, inputs, taps):
        if inputs["input_ids"].shape == (1, 24):
            at(9, "logits", nudge)(outputs, inputs, taps)

    lone = verified(change=only_in_one_shot, cases=(), context=24)
    assert (lone.passed, lone.outliers) == (True, 1)
    assert first(verified(change=at(9, "logits", nudge), cases=(), context=24)) == ("head", 2, 9)


def test_little_memory_changes_nothing_but_the_number_of_calls(monkeypatch):
    monkeypatch.setattr(plan, "MEMORY", 1)
    assert verified(cases=["one-shot", "ragged", "resumed", "reset"]).passed
    assert first(verified(change=at(41, RESIDUAL, lambda x: x.put(0, 9)))) == ("residual", 1, 41)


@pytest.mark.parametrize("context", [1, 2, 3, 5])
def test_the_shortest_contexts(context):
    report = verified(replace(SPEC, layers=SPEC.layers[:1]), cases=(), context=context)
    assert report.passed
    assert max(map(max, report.cases.values())) == context
