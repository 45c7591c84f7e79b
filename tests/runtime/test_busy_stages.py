"""Several calls under way at once, on a runner in this process that only claims to have stages."""

import numpy as np
import pytest

import archc
from archc.runtime.bench import Bench, Workload
from archc.runtime.generation.step_costs import Reads, micro_batch
from tests.building import tiny
from tests.runtime.test_scheduler import drain, ids, plainly, submit


def check_a_crowd(model, jobs):
    """Jobs that share prefixes come and go while others are in a call, and each gets the tokens it would alone."""
    random, scheduler, answers = np.random.default_rng(0), model.new_session(rows=4, guesses=2), {}
    stem, submitted = ids(70) + [7, 8, 9] * 3, []
    for index in range(jobs):
        prompt = stem[: random.choice([3, 68, 79])] + ids(random.integers(3), seed=index)
        submitted.append(submit(model, scheduler, prompt, count=int(random.integers(1, 9))))
        for _ in range(random.integers(3)):
            for piece in scheduler.step():
                assert not piece.job.cancelled
                answers.setdefault(piece.job, []).append(piece.token.id)
        if index % 5 == 3:
            submitted[-2].cancelled = True
    drain(scheduler, answers)
    for job in submitted:
        got, expected = answers.get(job, []), plainly(model, job.prompt.ids, job.max_tokens)
        assert got == (expected[: len(got)] if job.cancelled else expected)
    assert sorted(scheduler.cache.idle) == [0, 1, 2, 3]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("busy"))


@pytest.fixture
def model(bundle):
    """`overlaps` has the rows of each call whose results had not been taken, whenever another began."""
    model = archc.load(bundle, threads=1)
    runner, under_way = model.runner, []
    runner.depth, runner.lookahead, model.overlaps = 3, 2**10, []

    def steps(calls, memory):
        results = [runner.step(inputs, memory) for inputs in calls]
        for inputs in calls:
            under_way.append(inputs["slots"].tolist())
            model.overlaps.append(under_way[:])
        return (under_way.remove(inputs["slots"].tolist()) or own for inputs, own in zip(calls, results, strict=True))

    runner.steps = steps
    return model


def test_answers_do_not_depend_on_what_else_is_under_way(model):
    check_a_crowd(model, jobs=20)
    assert max(map(len, model.overlaps)) >= 3


def test_every_stage_has_its_own_share_of_the_answers(model):
    scheduler = model.new_session(rows=6, speculate=False)
    for seed in range(6):
        submit(model, scheduler, ids(4, seed), count=12)
    drain(scheduler)
    assert model.overlaps[-10:].count([[0, 1], [2, 3], [4, 5]]) >= 3


def test_the_bench_times_what_generation_does(model):
    Bench(model, Workload(depth=0, prefill=1, decode=3, batch=6, rounds=1, choose=True)).measure()
    assert model.overlaps[-1] == [[0, 1], [2, 3], [4, 5]]


def test_a_batched_call_is_cut_up_and_gives_the_same_logits(model, bundle):
    model.reads, rows = Reads(shared=1e9, arithmetic=1e9), [ids(1 + seed % 2, seed) for seed in range(64)]
    np.testing.assert_allclose(model(rows), archc.load(bundle, threads=1)(rows), atol=1e-5)
    assert len(model.overlaps[-1]) >= 6


def test_rows_of_a_call_that_fails_in_a_later_stage_are_not_trusted(model):
    model.runner.steps, state = lambda calls, _: (1 / 0 for _ in calls), model.new_state()
    wait = model.begin([[1, 2]], state)
    with pytest.raises(ZeroDivisionError):
        wait()
    with pytest.raises(archc.ArchcError, match="half advanced"):
        model([[3]], state)


@pytest.mark.parametrize(
    ("tokens", "chunk", "arithmetic", "size"),
    [
        (1, 512, 1e8, 1),
        (31, 512, 1e8, 31),
        (32, 512, 1e8, 16),
        (32, 512, 1e6, 32),
        (256, 8192, 1e8, 256),
        (0, 512, 1, 1),
    ],
)
def test_a_call_is_cut_only_where_reading_the_weights_again_costs_less_than_it_saves(tokens, chunk, arithmetic, size):
    assert micro_batch(tokens, chunk, 2, Reads(1e9, arithmetic)) == size
