"""Comba is `recur` with an erase key that reads before the decay."""

import pytest
import torch
from torch.nn.functional import normalize

from archc.plugins.recur import definition, recur, training
from tests.gallery.naive import naive


@pytest.mark.parametrize("form", [definition, training], ids=["definition", "training"])
def test_it_matches_its_naive_form_even_where_the_decay_underflows(form):
    random = torch.Generator().manual_seed(0)
    q, k, p = normalize(torch.randn(3, 2, 70, 3, 8, generator=random), dim=-1)
    v, state = torch.randn(2, 70, 3, 6, generator=random), torch.randn(2, 3, 8, 6, generator=random)
    beta, decay = torch.rand(2, 2, 70, 3, generator=random)
    decay = -decay.index_fill(1, torch.tensor([0, 31, 32, 50]), 1e4)
    rule = naive("comba", "naive_recurrent_comba")
    expected = rule(q=q, k=k, v=v, p=p, beta=beta, g=decay, scale=1, initial_state=state, output_final_state=True)
    options = {"decay": decay[..., None], "beta": beta, "erase": p, "erase_first": True}
    actual = form.recur(**recur.named(q, k, v, state, torch.tensor([70, 70]), **options))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
