"""Batching, reuse and speculation change no token."""

import random

import numpy as np
import pytest

import archc
from archc.runtime.generation import scheduler as scheduler_module
from archc.runtime.generation.job import Prompt
from archc.runtime.generation.sampling import Sampling
from archc.runtime.generation.speculation import Draft, look_up
from tests.building import EXAMPLES, FLAGSHIPS, tiny


@pytest.fixture(scope="module", params=["hybrid", "caches only"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scheduler")
    if request.param == "hybrid":
        return archc.load(tiny(folder, max_context=1024), threads=1)
    path = archc.build(EXAMPLES / "llama3.arch", folder / "out", target="onnx", max_context=1024, verify=False)
    return archc.load(path, threads=1)


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(200, size=count).tolist()


def plainly(model, prompt, count):
    """Greedy tokens, without the scheduler."""
    state, tokens = model.new_state(), []
    while len(tokens) < count:
        tokens.append(int(model([tokens[-1:] or prompt], state)[0].argmax()))
    return tokens


def submit(model, scheduler, prompt, count=8, **marks):
    scheduler.waiting.append(job := model.new_job(Prompt(prompt, **marks), Sampling(), count))
    return job


def drain(scheduler, answers=None):
    answers = {} if answers is None else answers
    while scheduler.jobs():
        for piece in scheduler.step():
            answers.setdefault(piece.job, []).append(piece.error or piece.token.id)
    return answers


@pytest.mark.parametrize("name", FLAGSHIPS)
def test_a_flagship_reuses_the_first_turn_and_speculates_exactly(name, tmp_path, monkeypatch):
    model = archc.load(
        archc.build(EXAMPLES / f"{name}.arch", tmp_path / "out", verify=False, set="prediction_head=none"), threads=1
    )
    first = ids(150)
    expected = plainly(model, first, 60)

    def guess(row, tokens, room, *_):
        """Right up to a place that moves from step to step, and wrong from there."""
        done = len(tokens) - len(first)
        return [id ^ (index >= done % 7) for index, id in enumerate(expected[done:][: min(room, 9)])]

    session = model.new_session()
    with monkeypatch.context() as patch:
        patch.setattr(scheduler_module, "guess", guess)
        assert list(answer := model.generate_ids(first, 60, session=session)) == expected
    assert answer.usage["speculated_tokens"] > 20
    for prompt, reused in ((first + expected + ids(9, 1), 209), (first + ids(9, 2), 150)):
        assert list(answer := model.generate_ids(prompt, 12, session=session)) == plainly(model, prompt, 12)
        assert answer.usage["cached_tokens"] == reused


@pytest.mark.parametrize("memory", [0, 20_000, 2**30])
def test_any_traffic_gives_each_job_its_own_answer(model, memory):
    draw, scheduler = random.Random(0), model.new_session(rows=3, memory=memory)
    history, jobs, answers = [ids(90)], [], {}
    for seed in range(30):
        earlier = draw.choice(history)
        prompt = earlier[: draw.choice([len(earlier), draw.randrange(len(earlier))])] + ids(
            draw.randrange(12), seed
        ) or [1]
        jobs.append(submit(model, scheduler, prompt, draw.randrange(1, 12), turn_end=max(len(prompt) - 3, 0)))
        history += [prompt, prompt + plainly(model, prompt, jobs[-1].max_tokens)]
        for _ in range(draw.randrange(6)):
            for piece in scheduler.step():
                answers.setdefault(piece.job, []).append(piece.token.id)
        draw.choice(jobs).cancelled |= seed % 5 == 0
    drain(scheduler, answers)
    for job, whole in zip(jobs, history[2::2], strict=True):
        got = job.prompt.ids + answers.get(job, [])
        assert got == (whole[: len(got)] if job.cancelled else whole)
    assert (sum(job.cached for job in jobs) > 0) == (memory > 0)
    assert sorted(scheduler.cache.idle) == [0, 1, 2]
    kept = sum(map(scheduler.cache.state.nbytes, scheduler.cache.idle[:-1]))
    snapshots = {id(kept): kept.nbytes for held in scheduler.cache._snapshots for kept in held.values()}
    assert kept + sum(snapshots.values()) <= memory
    assert (scheduler.cache._by_age.keys(), scheduler.cache._snapshot_bytes) == (
        snapshots.keys(),
        sum(snapshots.values()),
    )


def test_a_shared_start_is_computed_once_and_no_conversation_is_lost(model):
    scheduler, system = model.new_session(rows=4), ids(100)
    jobs = [submit(model, scheduler, system + ids(20, seed)) for seed in (1, 2, 3)]
    answers = drain(scheduler)
    assert [job.cached for job in jobs] == [0, 100, 100]
    again = [submit(model, scheduler, job.prompt.ids + answers[job] + [5]) for job in jobs]
    drain(scheduler)
    assert [job.cached for job in again] == [127] * 3


@pytest.mark.parametrize("flags", [{"target": "torch"}, {"stages": 2}], ids=str)
def test_other_runners_batch_reuse_and_rewind_alike(tmp_path, flags):
    model = archc.load(tiny(tmp_path, **flags), threads=1)
    scheduler, prompts = model.new_session(rows=2), [ids(70) + ids(4, seed) * 3 for seed in (1, 2, 3)]
    scheduler.draft = Draft(model, 0, rows=2)
    jobs = [submit(model, scheduler, prompt) for prompt in prompts]
    answers = drain(scheduler)
    assert [answers[job] for job in jobs] == [plainly(model, prompt, 8) for prompt in prompts]
    assert jobs[-1].cached == 70 and jobs[-1].speculated


def test_a_repeated_prompt_is_reused(model):
    session = model.new_session()
    first, second = (model.generate_ids(ids(40), 5, session=session) for _ in range(2))
    assert list(first) == list(second) and second.usage["cached_tokens"] == 39


def test_a_long_prompt_stalls_neither_an_answer_nor_a_short_prompt(model):
    scheduler = model.new_session(rows=3, speculate=False)
    answering = submit(model, scheduler, ids(1), 50)
    scheduler.step()
    long, short = submit(model, scheduler, ids(1000, 1)), submit(model, scheduler, ids(20, 2))
    for _ in range(3):
        assert answering in [piece.job for piece in scheduler.step()]
    assert short.generated and not long.generated


def test_a_job_that_fails_takes_no_other_with_it(model, monkeypatch):
    scheduler = model.new_session(rows=2)
    good, bad = submit(model, scheduler, ids(9)), submit(model, scheduler, ids(9, 1))
    bad.sampler.settings.biases = np.array([0]), np.array([np.nan])
    answers = drain(scheduler)
    assert answers[good] == plainly(model, ids(9), 8) and "not finite" in str(*answers[bad])

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model.runner, "steps", lambda *_: 1 / 0)
        list(model.generate_ids(ids(12), session=scheduler))
    assert list(model.generate_ids(ids(12), 8, session=scheduler)) == plainly(model, ids(12), 8)


@pytest.mark.parametrize("temperature", [0, 0.3])
def test_a_draft_changes_no_token_and_is_dropped_when_it_does_not_pay(model, tmp_path, temperature):
    def run(session):
        answer = model.generate_ids(ids(30), 100, temperature, seed=1, session=session)
        return list(answer), answer.usage["speculated_tokens"]

    expected, _ = run(model.new_session(speculate=False))
    session = model.new_session(draft=model)
    session.draft.cost = 0.05
    tokens, speculated = run(session)
    assert tokens == expected and (temperature or speculated > 70)

    stranger = archc.build(model.bundle.arch_path, tmp_path / "out", target="onnx", size="full", seed=5, verify=False)
    session = model.new_session(draft=archc.load(stranger, threads=1))
    guess, attempts = session.draft.guess, []
    session.draft.guess = lambda *arguments: attempts.append(1) or guess(*arguments)
    assert run(session)[0] == expected and 0 < len(attempts) < 15


def test_lookup_continues_the_longest_and_then_the_latest_match():
    def found(text):
        length, following = look_up(np.frombuffer(text.encode(), np.uint8))
        return length, following.tobytes().decode()

    assert found("abc1 bc2 abc") == (3, "1 bc2 abc")
    assert found("ab1 ab2,ab") == (2, "2,ab")
    assert found("aaaa") == (3, "a")
    assert found("abc") == found("a") == (0, "")
