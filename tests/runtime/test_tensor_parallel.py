"""Ranks in one process, on stand-ins for their graphs. tests/passes has the ranks of real models."""

from dataclasses import replace

import numpy as np
import pytest

from archc.errors import ArchcError, MismatchError
from archc.ir.signature import Signature, SplitState
from archc.ir.types import WANTED, State, Type
from archc.runtime.model import feed
from archc.runtime.runners.base import Runner
from archc.runtime.runners.exchange import Callback
from archc.runtime.runners.tensor_parallel import Meeting, Team

WHOLE = {
    "own": SplitState("own", (8, 6, 3), "cache", "float32", axis=0, runs=tuple(((at, at + 2),) for at in (0, 2, 4, 6))),
    "pairs": SplitState(
        "pairs", (2, 6, 3), "cache", "float32", axis=0, runs=tuple(((at, at + 1),) for at in (0, 0, 1, 1))
    ),
    "all": State("all", (1, 6, 3), "cache", "float32"),
}


class Rank(Runner):
    """Calls its exchange by address, as a graph does, for each kind of collective that `plan` lists."""

    def __init__(self, exchange, plan):
        self.exchange, self.plan = exchange, plan
        state = {name: replace(own, shape=(max(own.shape[0] // 4, 1), 6, 3)) for name, own in WHOLE.items()}
        self.signature = Signature({}, {}, state, {})

    def step(self, inputs, memory):
        x = inputs["x"] + np.float32(self.exchange.rank)
        for kind in self.plan:
            if isinstance(kind, Exception):
                raise kind
            result = np.empty(self.exchange.result_size(kind, x.size), np.float32)
            if Callback(self.exchange.address.item())(kind, x.ctypes.data, result.ctypes.data, x.size, None):
                raise ArchcError("the step failed")
            x = result
        return {"logits": x[None, None]}


def team_of(*plans, taps=False):
    meeting = Meeting(len(plans))
    signature = Signature({}, {"logits": Type((2,), WANTED, "float32")}, WHOLE, {})
    return Team(list(map(Rank, meeting.exchanges, plans)), meeting, signature, taps=taps)


def step(team):
    inputs = feed([np.array([1])], np.zeros(1), all_logits=True) | {"x": np.array([0, 10], np.float32)}
    return team.step(inputs, team.allocate(1))["logits"].ravel().tolist()


def test_collectives_add_and_gather_in_order_of_rank():
    assert step(team_of(*[[0]] * 4, taps=True)) == [6, 46]
    assert step(team_of(*[[1]] * 4, taps=True)) == [0, 10, 1, 11, 2, 12, 3, 13]


@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        ([0], MismatchError, "rank 0 has come to an all_reduce of 2 values, but rank 3 to its end"),
        ([0, 0, 0], MismatchError, "rank 0 has come to its end, but rank 3 to an all_reduce"),
        ([0, ArchcError("its own fault")], ArchcError, "its own fault"),
    ],
)
def test_a_rank_that_strays_is_an_error_and_the_next_step_works(plan, error, message):
    team = team_of([0, 0], [0, 0], [0, 0], plan)
    with pytest.raises(error, match=message):
        step(team)
    team.ranks[3].plan = [0, 0]
    assert step(team) == [24, 184]


def test_a_snapshot_asks_each_rank_once_and_only_for_parts_that_no_other_gave():
    memory, asked = team_of([], [], [], []).allocate(1), []
    values = {name: np.random.default_rng(0).random(state.shape, np.float32) for name, state in WHOLE.items()}
    for name, whole in values.items():
        memory.write(name, 0, 0, whole)
    for rank in memory.ranks:
        rank.read_spans = lambda row, spans, read=rank.read_spans: asked.append(spans) or read(row, spans)
    np.testing.assert_equal(memory.read_spans(0, memory.held(6)), values)
    assert [[span.name for span in spans] for spans in asked] == [list(WHOLE), ["own"], ["own", "pairs"], ["own"]]


def test_a_verifier_is_told_of_ranks_that_disagree():
    with pytest.raises(MismatchError, match="ranks 0 and 1 differ at `logits`"):
        step(team_of([], [], [], [], taps=True))


@pytest.mark.parametrize(("name", "first_heads"), [("own", [0, 2, 4, 6]), ("pairs", [0, 0, 1, 1]), ("all", [0] * 4)])
def test_each_rank_holds_its_heads_of_the_state(name, first_heads):
    memory, heads = team_of([], [], [], []).allocate(2), WHOLE[name].shape[0]
    values = np.arange(heads * 6, dtype=np.float32).reshape(heads, 2, 3)
    memory.write(name, 1, 3, values)
    assert [rank.read(name, 1)[0, 3, 0] for rank in memory.ranks] == [6 * head for head in first_heads]
    np.testing.assert_array_equal(memory.copy([0, 5]).read(name, 1, slice(3, 5)), values)
