from itertools import accumulate

import pytest

from archc import blocks as b
from archc import grammar
from archc.graph.lower import lower
from archc.options import Options
from archc.sources import resolve
from archc.verification.plan.budget import Coverage, Workload, plan
from tests.building import EXAMPLES, FLAGSHIPS, ROOT
from tests.zoo import GQA, MLP, model

OPTIONS = Options(max_context=32768)


def planned(spec, **flags):
    return plan(Workload.of(lower(spec, OPTIONS)), list(spec.boundaries()), OPTIONS.max_context, Coverage(**flags))


def tokens(plan):
    return sum(sum(case.lengths) for case in plan.cases)


def missed(plan):
    return {it.name: it.missed for it in plan.crossings if it.missed}


def test_cases_end_under_at_and_past_every_boundary_and_inside_groups():
    spec = grammar.read(EXAMPLES / "deepseek_v4.arch").miniature()
    cases = {case.name: case for case in planned(spec).cases}
    ends = set(accumulate(call.lengths[0] for call in cases["split"].calls))
    assert [boundary.tokens for boundary in spec.boundaries()] == [128, 24, 16, 4, 67]
    for length in (3, 4, 5, 15, 16, 17, 23, 24, 25, 66, 67, 68):
        assert length in ends
        assert cases[f"length-{length}"].calls[0].lengths == (length,)
    assert any(end > 68 and end % 4 for end in ends - {max(ends)})
    assert any(0 in call.lengths for call in cases["ragged"].calls)
    assert len(set(cases["repeated"].prompts(512, 0)[0])) == 1


@pytest.mark.parametrize("name", FLAGSHIPS)
def test_the_quick_check_of_a_miniature_reaches_everything(name):
    assert not missed(planned(grammar.read(EXAMPLES / f"{name}.arch").miniature(), quick=True))


def test_the_quick_check_is_bounded_and_the_full_one_goes_the_whole_way():
    spec = resolve(ROOT / "benchmarks" / "slices" / "deepseek_v4.json").model
    quick, full = planned(spec, quick=True), planned(spec)
    assert missed(quick) == {
        "call size": "past the bound of the quick check",
        "original context": "the context is limited to 32,768 tokens",
    }
    assert tokens(quick) < 2000
    assert list(missed(full)) == ["original context"]
    assert {it.tokens for it in quick.crossings if it.jumped} == {4099, 32768}
    assert {it.tokens for it in full.crossings if it.jumped} == {32768}


def test_a_scalings_original_length_is_jumped_to_and_not_fed():
    full = planned(model((b.Gqa(**GQA, rope=b.Rope(scaling=b.Llama3Scaling(factor=8.0, original=8192))), MLP)))
    assert [(it.name, it.jumped) for it in full.crossings] == [
        ("original context", True),
        ("call size", False),
        ("end of the context", True),
    ]
    assert full.cases[-1].starts == (8188, 18725, 32760)
    assert max(max(case.lengths) for case in full.cases) == 525


def test_the_quick_check_of_a_huge_model_is_a_few_tokens_in_three_calls_of_the_reference():
    quick = planned(grammar.read(EXAMPLES / "deepseek_v4.arch"), quick=True)
    assert tokens(quick) < 80
    assert len(quick.groups()) <= 3
