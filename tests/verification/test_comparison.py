"""The verifier's judgement, on bundles whose outputs are edited in ways that no compiled graph is made to be."""

from dataclasses import replace

import numpy as np
import pytest

import archc
from archc import blocks as b
from archc import grammar
from archc.runtime.state.memory import HostMemory
from archc.verification import subjects
from archc.verification.judge.findings import Findings, Measurement
from archc.verification.judge.tolerances import CEILINGS, SHIPPED, TOLERANCES
from archc.verification.plan import budget
from archc.verification.plan.cases import Case
from archc.verification.tracks import Track
from tests.building import ROOT
from tests.zoo import DSA, GQA, MLP, model

SPEC = model((b.Gqa(**GQA, index=DSA), MLP), (b.Kda(heads=2, head_dim=8), b.Moe(experts=6, active=2, width=20)))
SHARP = model(*[(b.Gqa(**GQA, qk_norm=True, scale=12.0), MLP)] * 2)  # its large scores amplify rounding
SELECTION, RESIDUAL = "tap.layers.0.mixer.index.selection", "tap.layers.1.residual"


@pytest.fixture(scope="module")
def verified(tmp_path_factory):
    """The report on a real bundle, whose outputs `change` edits."""
    bundles, open_runner = {}, subjects.open_runner

    def verify(spec=SPEC, dtype="float32", *, change=lambda outputs, inputs, taps: None, cases=("split",), context=48):
        if (key := (spec, dtype, context)) not in bundles:
            (source := tmp_path_factory.mktemp("built") / "model.arch").write_text(grammar.render(spec))
            flags = {"size": "full", "dtype": dtype, "cache_dtype": dtype, "max_context": context, "verify": False}
            bundles[key] = archc.build(source, source.with_name("bundle"), target="onnx", **flags)

        def edited(bundle, taps=False, **options):
            runner = open_runner(bundle, taps=taps, **options)
            step = runner.step

            def changed(inputs, memory):
                change(outputs := step(inputs, memory), inputs, taps)
                return outputs

            runner.step = changed
            return runner

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(subjects, "open_runner", edited)
            return archc.verify(bundles[key], cases=cases)

    return verify


def at(position, name, edit):
    """Edit one token's value of a tap, or its logits, in the run with taps."""

    def change(outputs, inputs, taps):
        if taps and inputs["slots"][0] == 0 and 0 <= (index := position - inputs["past"][0]) < inputs["lengths"][0]:
            edit(outputs[name][0, index].reshape(-1))

    return change


def first(report):
    return report.mismatches[0].check, report.mismatches[0].layer, report.mismatches[0].position


def test_near_ties_that_rounding_flips_are_counted_and_followed(verified):
    report = verified(dtype="bfloat16", cases=(), context=96)
    assert report.passed
    assert 0 < report.flips < report.choices / 20
    assert not report.widened


def test_the_manual_has_the_table_of_tolerances():
    manual = (ROOT / "docs" / "verify.md").read_text()
    for precision, limits in TOLERANCES.items():
        cells = [
            f"{limit:g} to {ceiling:g}" if ceiling > limit else f"{limit:g}"
            for limit, ceiling in zip(limits, CEILINGS[precision], strict=True)
        ]
        assert f"| `{precision}` | {' | '.join(cells)} | {SHIPPED.get(precision, 'as `--dtype`')} |" in manual


def test_the_order_of_a_choice_is_free(verified):
    report = verified(change=at(4, SELECTION, np.ndarray.sort))
    assert (report.passed, report.flips) == (True, 0)


@pytest.mark.parametrize(
    "entry",
    [lambda ids: ids[1], lambda _: -1, lambda _: 31, lambda _: 10**6, lambda _: -7],
    ids=["repeated", "missing", "future", "far", "negative"],
)
def test_a_selection_that_no_scores_allow_fails(entry, verified):
    report = verified(dtype="bfloat16", change=at(30, SELECTION, lambda ids: ids.put(0, entry(ids))))
    assert first(report) == ("selection", 0, 30)
    assert "an entry is repeated, missing or not allowed" in report.summary()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("name", "check", "layer"), [(RESIDUAL, "residual", 1), ("logits", "head", 2)])
def test_one_value_that_is_not_finite_fails_even_where_logits_are_not_sampled(
    name, check, layer, value, monkeypatch, verified
):
    monkeypatch.setattr(budget, "LOGITS", 1)
    report = verified(dtype="bfloat16", change=at(17, name, lambda values: values.put(3, value)))
    assert first(report) == (check, layer, 17)
    assert "NaN or infinite" in report.summary()


def test_a_fault_that_taps_hide_is_found_in_the_shipped_graph(verified):
    def change(outputs, inputs, taps):
        if not taps:
            outputs["logits"] = np.roll(outputs["logits"], 1, axis=0)

    report = verified(dtype="bfloat16", change=change, cases=["ragged"])
    assert {mismatch.check for mismatch in report.mismatches} == {"shipped"}


@pytest.mark.parametrize(
    ("method", "broken", "case"),
    [("copy", lambda memory, past: memory, "resumed"), ("clear", lambda memory, row: None, "reset")],
)
def test_state_that_is_not_really_copied_or_cleared_fails(method, broken, case, monkeypatch, verified):
    monkeypatch.setattr(HostMemory, method, broken)
    report = verified(cases=["split", "resumed", "reset"])
    assert {mismatch.case for mismatch in report.mismatches} == {case}
    assert report.mismatches[0].layer == 1


def test_many_flips_are_a_fault_however_near_each_tie(monkeypatch, verified):
    def change(outputs, inputs, taps):
        if taps:
            experts = outputs["tap.layers.1.ffn.experts"]
            experts[:, ::3] = (experts[:, ::3] + 1) % 6

    for table in (TOLERANCES, CEILINGS):
        monkeypatch.setitem(table, "bfloat16", table["bfloat16"]._replace(margin=1e6))
    report = verified(dtype="bfloat16", change=change)
    assert ("flips", 1) in {(mismatch.check, mismatch.layer) for mismatch in report.mismatches}
    assert "experts" not in {mismatch.check for mismatch in report.mismatches}


def nudged(share):
    """Move a vector by this share of its length."""

    def nudge(x):
        x += share * np.linalg.norm(x) / np.sqrt(len(x))

    return nudge


def test_a_model_that_amplifies_rounding_is_no_alarm_and_its_faults_still_are(verified):
    report = verified(SHARP, "bfloat16", cases=())
    assert report.passed
    assert report.worst["residual"] > report.tolerance.layer
    assert "since the model amplifies rounding" in report.summary()
    assert max(report.widened.values()) <= CEILINGS["bfloat16"].layer
    wrong = verified(SHARP, "bfloat16", change=at(9, "tap.layers.1.mixer.residual", nudged(0.3)))
    assert (first(wrong), wrong.mismatches[0].remedy) == (("residual", 1, 9), None)


def test_a_few_sensitive_tokens_do_not_excuse_an_error_at_all_of_them(verified):
    def change(outputs, inputs, taps):
        if taps:
            outputs["tap.layers.1.mixer.residual"] *= 1.04

    report = verified(SHARP, "bfloat16", change=change, cases=())
    assert first(report)[:2] == ("residual", 1)
    assert report.mismatches[0].worst < CEILINGS["bfloat16"].layer


def test_rounding_in_one_case_widens_no_other_cases_tolerance():
    def measured(case, error):
        track = Track(Case(case, ()), 0, np.zeros(4))
        return Measurement("logits", "logits", track, np.arange(4), np.full(4, error), unreplayed=True)

    findings = Findings()
    findings.measurements += [measured("far", 0.005), measured("one-shot", 1e-6), measured("text", 0.002)]
    findings.learn_rounding([measured("far", 0.005)])
    assert [failure.case for failure in findings.failures()] == ["text"]
    assert [track.case.name for track in findings.doubts(explained=False)] == ["text"]


def test_a_drift_in_one_case_is_not_outvoted_by_the_others():
    findings = Findings()
    for case, tokens, error in (("one-shot", 525, 1e-6), ("text", 96, 0.1)):
        track = Track(Case(case, ()), 0, np.zeros(tokens))
        findings.measurements.append(Measurement("logits", "logits", track, np.arange(tokens), np.full(tokens, error)))
    assert [failure.case for failure in findings.failures()] == ["text"]


def test_one_wrong_token_in_one_case_fails(verified):
    def only_in_one_shot(outputs, inputs, taps):
        if inputs["input_ids"].shape == (1, 24):
            at(9, "logits", nudged(3e-4))(outputs, inputs, taps)

    assert first(verified(change=only_in_one_shot, cases=(), context=24)) == ("head", 2, 9)


@pytest.mark.parametrize("spoil", [lambda x: x * 0, lambda x: x * 1.04], ids=["zero", "4% off"])
@pytest.mark.parametrize("spec", [SPEC, SHARP], ids=["near-ties", "sharp"])
def test_neither_rounding_nor_near_ties_excuse_the_shipped_graph(spec, spoil, verified):
    def change(outputs, inputs, taps):
        if not taps and inputs["past"][0] == 30:
            outputs["logits"] = spoil(outputs["logits"])

    assert first(verified(spec, "bfloat16", change=change, cases=["token-by-token"])) == ("shipped", None, 30)


def test_little_memory_changes_nothing_but_the_number_of_calls(monkeypatch, verified):
    monkeypatch.setattr(budget, "MEMORY", 1)
    assert verified(cases=["one-shot", "ragged", "resumed", "reset"]).passed
    assert first(verified(change=at(41, RESIDUAL, lambda x: x.put(0, 9)))) == ("residual", 1, 41)


@pytest.mark.parametrize("context", [1, 2, 3, 5])
def test_the_shortest_contexts(context, verified):
    report = verified(replace(SPEC, layers=SPEC.layers[:1]), cases=(), context=context)
    assert report.passed
    assert max(map(max, report.cases.values())) == context
