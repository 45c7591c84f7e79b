"""Guessing with a prediction head changes no token, and keeps the head's state true."""

import json
import random

import numpy as np
import pytest
from safetensors.numpy import load_file

import archc
from archc.ir.signature import HIDDEN, PREVIOUS
from archc.runtime.generation import head as head_module
from archc.runtime.generation.acceptance import Acceptance
from tests.building import cli, tiny
from tests.heads.test_heads import ASSISTANT, HEAD
from tests.runtime.test_scheduler import drain, ids, plainly, submit


@pytest.fixture(scope="module")
def trained(shared, tmp_path_factory):
    """A model whose head is mostly right, and two texts that it continues greedily after eight tokens."""
    folder = shared / "golden/heads/qwen3_6_trained"
    path = archc.build(folder, tmp_path_factory.mktemp("trained") / "out", target="onnx", dtype="float32", verify=False)
    return archc.load(path, threads=1), load_file(folder / "expected.safetensors")["input_ids"].tolist()


@pytest.mark.parametrize("guesses", [None, 3])
def test_over_half_are_guessed_alone_and_after_prefix_reuse(trained, guesses):
    model, (text, _) = trained
    session = model.new_session(guesses=guesses)
    for prompt, reused in ((20, 0), (20, 19), (30, 20)):
        answer = model.generate_ids(text[:prompt], 100 - prompt, session=session)
        assert list(answer) == text[prompt:]
        assert answer.usage["cached_tokens"] == reused
        assert answer.usage["speculated_tokens"] > (100 - prompt) / 2


@pytest.mark.parametrize("guesses, clients", [(None, 2), (None, 4), (3, 6)])
def test_over_half_are_guessed_among_other_clients(trained, guesses, clients):
    model, texts = trained
    session = model.new_session(rows=8, guesses=guesses)
    jobs = [submit(model, session, texts[client % 2][: 8 + client], 92 - client) for client in range(clients)]
    answers = drain(session)
    for client, job in enumerate(jobs):
        assert job.prompt.ids + answers[job] == texts[client % 2]
        assert job.speculated > job.generated / 2


@pytest.mark.sweep
def test_the_default_build_whose_head_is_int4_verifies_and_guesses_as_well(trained, shared, tmp_path):
    exact, texts = trained
    rounded = archc.load(archc.build(shared / "golden/heads/qwen3_6_trained", tmp_path / "out"), threads=1)
    guessed = {exact: 0, rounded: 0}
    for model in guessed:
        for text in texts:
            answer = model.generate_ids(text[:8], 92, session=model.new_session(guesses=3))
            assert list(answer) == text[8:]
            guessed[model] += answer.usage["speculated_tokens"]
    assert guessed[rounded] >= 0.97 * guessed[exact]


def test_a_seeded_answer_is_the_same_with_guesses(trained):
    model, (text, _) = trained
    plain, guessing = (
        model.generate_ids(text[:8], 60, 2.0, 1, top_k=20, session=model.new_session(guesses=count)) for count in (0, 2)
    )
    assert list(plain) == list(guessing)
    assert plain.usage["speculated_tokens"] == 0 < guessing.usage["speculated_tokens"]


def test_run_reports_the_guesses_that_were_accepted(trained, capsys):
    model, (text, _) = trained
    flags = "--ids", ",".join(map(str, text[:8])), "--max-tokens", 40, "--json", "--guesses"
    answer = json.loads(cli(capsys, "run", model.bundle.path, *flags, 2)[1])
    assert answer["ids"] == text[8:48] and answer["guessed_tokens"] > 20
    assert "guesses" in cli(capsys, "run", model.bundle.path, *flags, 16)[2]


@pytest.mark.parametrize(
    "target, head", [("onnx", HEAD), ("onnxruntime", "prediction_head = mtp(mixer = local, ffn = dense)")]
)
def test_under_any_traffic_a_guess_is_what_a_fresh_head_makes_of_the_pairs_it_has_read(
    target, head, tmp_path, monkeypatch
):
    model = archc.load(tiny(tmp_path, target=target, set=head), threads=1)
    session, draw = model.new_session(rows=3, guesses=3), random.Random(0)
    guesser, guess, whole = session.guesser, session.guesser.guess, []

    def checked(tokens, counts):
        guesses = guess(tokens, counts)
        for row, made in guesses.items():
            text, read = tokens[row], np.array(guesser.trails[row].read)
            (hidden,) = model.outputs([text], model.new_state(), last=len(text))[HIDDEN]
            state, pairs, given = model.head.new_state(), text[read + 1], hidden[read]
            for id in made:
                outputs = model.head.outputs([pairs], state, given={PREVIOUS: [given]})
                assert outputs["logits"][0][0].max() - outputs["logits"][0][0][id] < 1e-3
                pairs, given = [id], outputs[HIDDEN][0]
            assert read[-1] == len(text) - 2
            whole.append(len(read) == len(text) - 1)
        return guesses

    monkeypatch.setattr(guesser, "guess", checked)
    monkeypatch.setattr(head_module, "MOST_UNREAD", 20)
    history, jobs, answers = [ids(90)], [], {}
    for seed in range(10):
        earlier = draw.choice(history)
        prompt = earlier[: draw.choice([len(earlier), draw.randrange(1, len(earlier))])] + ids(seed % 3 * 5, seed)
        jobs.append(submit(model, session, prompt, draw.randrange(3, 8), turn_end=max(len(prompt) - 3, 0)))
        history += [prompt, prompt + plainly(model, prompt, jobs[-1].max_tokens)]
        for _ in range(draw.randrange(6)):
            for piece in session.step():
                answers.setdefault(piece.job, []).append(piece.token.id)
    drain(session, answers)
    assert [job.prompt.ids + answers[job] for job in jobs] == history[2::2]
    assert any(job.cached for job in jobs) and any(whole)


@pytest.mark.parametrize(
    "target, changes, late",
    [
        ("onnxruntime", [], False),
        ("onnxruntime", [], True),
        ("onnx", [], False),
        ("onnx", ["local.window = none"], False),
    ],
)
def test_an_assistant_guesses_as_if_it_had_followed_every_token(target, changes, late, tmp_path, monkeypatch):
    """A `late` one begins after a step of right guesses, which the model's journal holds and its rings lack."""
    model = archc.load(tiny(tmp_path, target=target, set=[ASSISTANT, *changes]), threads=1)
    session, checks = model.new_session(rows=2, guesses=2), []
    guess = session.guesser.guess

    def checked(tokens, counts):
        early = {row: plainly(model, tokens[row], 2) for row in counts if late and len(tokens[row]) - 1 in (3, 21, 25)}
        guesses = guess(tokens, {row: count for row, count in counts.items() if row not in early})
        for row, made in guesses.items():
            text = tokens[row].copy()
            hidden = model.outputs([text], model.new_state(), last=len(text))[HIDDEN][0][:-1]
            for id in made:
                outputs = model.head.outputs([text[1:]], model.head.new_state(), given={PREVIOUS: [hidden]})
                checks.append(outputs["logits"][0][0].max() - outputs["logits"][0][0][id])
                text[-1], hidden[-1] = id, outputs[HIDDEN][0][0]
        return guesses | {row: made[: counts[row]] for row, made in early.items()}

    monkeypatch.setattr(session.guesser, "guess", checked)
    jobs = [submit(model, session, prompt, 10) for prompt in (ids(3), ids(21, 1), ids(21, 1) + ids(4, 2))]
    answers = drain(session)
    assert all(answers[job] == plainly(model, job.prompt.ids, 10) for job in jobs)
    assert len(checks) > (15 if late else 30) and max(checks) < 1e-3


@pytest.mark.parametrize("each_guess", [0.1, 0.25, 0.5, 0.8])
@pytest.mark.parametrize("rate", [0, 0.1, 0.3, 0.5, 0.8])
def test_by_its_own_estimates_an_answer_loses_little_at_any_acceptance(rate, each_guess):
    def cost(count):
        return 1 + count * each_guess

    gains = []
    for draw in map(random.Random, range(20)):
        record, spent = Acceptance(horizon=128), 0.0
        while record.tokens < 128:
            count = record.count(cost, 127 - record.tokens)
            right = next((index for index in range(count) if draw.random() >= rate), count)
            record.record(count, right, cost(count))
            spent += cost(count)
        gains.append(128 / spent)
    best = max(sum(rate**index for index in range(count + 1)) / cost(count) for count in range(6))
    assert min(gains) > 0.978 and np.mean(gains) > 0.88 * best
