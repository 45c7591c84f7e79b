"""A wrong choice keeps its regret, whatever is added to the scores that cannot change the choice."""

from types import SimpleNamespace

import pytest
import torch

from archc.ir.ops import choose
from archc.plugins.select import select
from archc.verification.judge.choices import judge

TOKENS = 40


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def worst_regret(operator, arguments):
    """Of the choice that takes the second best in place of the best, at the last tokens."""
    own, two = (operator.form("definition")(**arguments, top=top) for top in (1, 2))
    theirs = own.clone()
    theirs[:, -8:] = (two.sum(-1, keepdim=True) - own)[:, -8:]
    return float(judge(SimpleNamespace(target=operator), arguments, own, theirs, [(TOKENS, False)]).regret.max())


def of_a_router(bias):
    return worst_regret(choose, {"scores": random(1, TOKENS, 32).sigmoid() + bias, "among": None, "groups": 1})


def of_an_indexer(offset):
    """A part that all keys share adds the same to each of a query's scores."""
    rows = {"past": torch.tensor([0]), "lengths": torch.tensor([TOKENS])}
    scoring = {"q": random(1, TOKENS, 1, 16), "keys": random(1, 1, TOKENS, 16) + offset, "weights": None}
    return worst_regret(select, {name: x for name, x in select.named(**rows, **scoring).items() if name != "top"})


@pytest.mark.parametrize("offset", [34, -34, 100])
@pytest.mark.parametrize("regret", [of_a_router, of_an_indexer])
def test_an_offset_that_all_scores_share_hides_nothing(regret, offset):
    """Scores on both sides of zero are held to their largest, which is at least half their range."""
    assert regret(offset) == pytest.approx(regret(20), rel=0.01)
    assert regret(offset) > regret(0) / 2


@pytest.mark.parametrize("barred", [1, 16])
def test_experts_that_a_bias_rules_out_hide_nothing(barred):
    assert of_a_router(-1000.0 * (torch.arange(32) < barred)) > of_a_router(0) / 2
