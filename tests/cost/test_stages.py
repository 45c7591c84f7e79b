from itertools import combinations, pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from archc import ArchcError
from archc.cost import Ledger, balanced_cuts, fit
from archc.cost.stages import partition
from archc.grammar import read
from archc.options import Options
from tests.stacks import seeded
from tests.zoo import ZOO

LLAMA = read(Path(__file__).parents[2] / "examples/llama3.arch")
OPTIONS = Options(dtype="bfloat16", cache_dtype="bfloat16", max_context=8192)
GIB = 2**30


def largest(sizes, cuts):
    return max(sum(sizes[start:end]) for start, end in pairwise([0, *cuts, len(sizes)]))


@seeded(150)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=9), st.integers(1, 9))
def test_no_other_cuts_make_the_largest_part_smaller(sizes, parts):
    every = list(combinations(range(1, len(sizes)), min(parts, len(sizes)) - 1))
    cuts = partition(sizes, min(parts, len(sizes)))
    assert tuple(cuts) in every
    assert largest(sizes, cuts) == min(largest(sizes, other) for other in every)


def test_the_embedding_and_the_head_weigh_on_the_end_stages():
    assert balanced_cuts(LLAMA, OPTIONS, 1) == []
    assert balanced_cuts(LLAMA, OPTIONS, 4) == [7, 16, 25]
    assert balanced_cuts(LLAMA, OPTIONS, 2) == [16] and balanced_cuts(LLAMA, OPTIONS, 2, mapped=True) == [17]
    assert balanced_cuts(LLAMA, OPTIONS, 32) == list(range(1, 32))
    with pytest.raises(ArchcError, match="cannot cut 32 layers into 33 stages"):
        balanced_cuts(LLAMA, OPTIONS, 33)


@pytest.mark.parametrize(("memory", "batch", "stages"), [(16, 1, 1), (16, 2, 2), (8, 1, 2), (4, 1, 5), (80, 256, 4)])
def test_the_fewest_stages_that_fit(memory, batch, stages):
    plan = fit(LLAMA, OPTIONS, memory * GIB, batch)
    assert len(plan) == stages
    assert [layer for stage in plan for layer in stage.layers] == list(range(32))
    assert max(stage.cost.memory_bytes(batch) for stage in plan) <= memory * GIB


def test_a_layer_that_cannot_fit_is_named():
    with pytest.raises(ArchcError, match=r"layer 31 alone takes 1\.42 GiB"):
        fit(LLAMA, OPTIONS, GIB)


def test_stages_hold_their_own_copies_of_shared_keys_and_a_tied_table():
    whole = Ledger(ZOO["shared"], OPTIONS).total()
    cut = Ledger(ZOO["shared"], OPTIONS, cuts=[2]).total()
    assert cut.cache_bytes == 2 * whole.cache_bytes
    assert cut.weight_bytes == whole.weight_bytes + 97 * 40 * 2
    memory = whole.memory_bytes(1) - 1
    assert all(stage.cost.memory_bytes(1) <= memory for stage in fit(ZOO["shared"], OPTIONS, memory))
