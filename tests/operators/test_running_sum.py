"""A running sum keeps its digits far into a sequence, in every form."""

from fractions import Fraction
from itertools import accumulate as partial_sums

import pytest
import torch

from archc.options import Options
from archc.plugins.recur import accumulate
from tests.operators.case import Case, node_of
from tests.operators.forms import CPU_KERNELS, FORMS, GPU_KERNELS

TOKENS = 100_000


@pytest.mark.parametrize(
    "form",
    [None, FORMS[0], CPU_KERNELS, pytest.param(GPU_KERNELS, marks=pytest.mark.sweep)],
    ids=["definition", "portable", "cpu", "gpu"],
)
def test_the_sum_between_two_near_tokens_is_accurate_after_100k(form):
    case = Case(Options(dtype="float32", max_context=TOKENS, **(form.options if form else {})), (0, TOKENS))
    x, state = case.activation(1, then=lambda x: -x.exp()), case.state(2, 1, then=torch.zeros_like)
    terms = case.values[x.node]
    if form:
        sums, _ = form.run(case, node_of(accumulate(x, state, case.lengths)), [(1, TOKENS, 2, 1), (1, 2, 1)])
    else:
        sums, _ = accumulate(terms, case.values[state.node], case.values[case.lengths.node])
    high, low = sums.reshape(-1, 2)[-1000:].T
    found = (high - high[0]) + (low - low[0])
    exact = [float(total) for total in partial_sums(map(Fraction, terms.flatten()[-999:].tolist()), initial=0)]
    torch.testing.assert_close(found, torch.tensor(exact), rtol=2e-7, atol=1e-6)
    assert (
        abs(high[-1].double() + low[-1] - terms.double().sum()) < 1e-5 < abs(high[-1].double() - terms.double().sum())
    )
