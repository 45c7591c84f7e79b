"""Tokens chosen in PyTorch, on a GPU if there is one, are those that the host chooses."""

import numpy as np
import pytest
import torch

import archc
from archc.backends.torch.runner import CpuRunner
from archc.runtime.bench import Bench, Workload
from archc.runtime.cuda.choosing import TorchChooser
from archc.runtime.generation.choosing import HostChooser
from archc.runtime.generation.job import Job, Prompt
from archc.runtime.generation.sampling import Sampler, Sampling
from archc.runtime.generation.speculation import Draft
from tests.gpu.harness import GPU
from tests.gpu.test_torch_target import built

VOCAB, DEVICE = 1300, "cuda" if GPU else "cpu"
SETTINGS = [
    {},
    {"logprobs": 0, "repetition_penalty": 1.7, "presence_penalty": 0.5},
    {"temperature": 2.0, "logprobs": 5},
    {"temperature": 1e-5},
    {"temperature": 1.0, "top_k": 7, "frequency_penalty": 1.0},
    {"temperature": 1.0, "top_k": 10**6, "top_p": 0.8, "logprobs": 2000},
    {"temperature": 1.0, "top_p": 0.0},
    {"temperature": 3.0, "min_p": 0.05, "logit_bias": {3: 9, 5: -100}, "repetition_penalty": 0.8},
    {"temperature": 1.5, "top_k": 60, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3},
]


class OtherParity:
    """Odd and even ids take turns."""

    last = 0

    def allowed(self):
        return np.arange(VOCAB) % 2 != self.last % 2

    def accept(self, id):
        self.last = id


def on_device(logits):
    return list(torch.tensor(logits, device=DEVICE))


def assert_same(tokens, expected):
    assert [(token.id, [id for id, _ in token.top]) for token in tokens] == [
        (token.id, [id for id, _ in token.top]) for token in expected
    ]
    for ours, theirs in zip(tokens, expected, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
        np.testing.assert_allclose(ours.top, theirs.top, atol=1e-5)


@pytest.mark.parametrize("constraint", [lambda: None, OtherParity], ids=["free", "constrained"])
@pytest.mark.parametrize("step", [1 / 64, 1], ids=["few ties", "many ties"])
def test_a_seed_gives_the_hosts_tokens_alone_and_in_a_batch(step, constraint):
    host, batched, alone = (
        [Sampler(Sampling(seed=seed, **settings), [3, 4, 5], constraint()) for seed, settings in enumerate(SETTINGS)]
        for _ in range(3)
    )
    random = np.random.default_rng(0)
    usual = random.normal(size=VOCAB) * 3  # so that tokens come again, and penalties matter
    for _ in range(40):
        logits = (((usual + random.normal(size=(len(host), VOCAB))) / step).round() * step).astype(np.float32)
        expected, rows = HostChooser().choose(host, logits), on_device(logits)
        assert_same(TorchChooser().choose(batched, rows), expected)
        assert_same(
            [TorchChooser().choose([sampler], [row])[0] for sampler, row in zip(alone, rows, strict=True)], expected
        )


@pytest.mark.parametrize("bad", [np.nan, np.inf, "all -inf", "allowed", "accept"])
@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[5], SETTINGS[-1]])
@pytest.mark.parametrize(
    ("chooser", "placed"), [(HostChooser(), list), (TorchChooser(), on_device)], ids=["host", "torch"]
)
def test_an_answer_that_fails_takes_no_other_with_it(chooser, placed, settings, bad):
    logits, constraint = np.random.default_rng(1).normal(size=(2, VOCAB)).astype(np.float32), OtherParity()
    if bad in ("allowed", "accept"):
        setattr(constraint, bad, lambda *_: 1 / 0)
    else:
        logits[0, slice(None) if bad == "all -inf" else 7] = -np.inf if bad == "all -inf" else bad
    sampling = Sampling(seed=0, **settings)
    failed, token = chooser.choose([Sampler(sampling, [], constraint), Sampler(sampling, [])], placed(logits))
    assert ("by zero" if bad in ("allowed", "accept") else "not finite") in str(failed)
    assert token.id == HostChooser().choose([Sampler(sampling, [])], logits[1:])[0].id


@pytest.fixture(scope="module", params=[1, 2], ids=["one stage", "two stages"])
def models(request, tmp_path_factory):
    """A bundle that chooses on the host, and the same one with its logits left in PyTorch."""
    bundle = built("delta", tmp_path_factory.mktemp("choosing"), stages=request.param)

    def resident_steps(self, calls, memory):
        return ({name: torch.from_numpy(x) for name, x in step.items()} for step in self.steps(calls, memory))

    def on_host(inputs):
        """A stage hands the next its values in PyTorch too."""
        return {name: x.numpy() if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}

    host, step = archc.load(bundle, device="cpu"), CpuRunner.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuRunner, "step", lambda self, inputs, *more: step(self, on_host(inputs), *more))
        for name, value in {"chooser": TorchChooser(), "resident_steps": resident_steps, "fresh_outputs": True}.items():
            patch.setattr(CpuRunner, name, value)
        for runner in getattr(host.runner, "stages", [host.runner]):
            runner.chooser, runner.fresh_outputs = None, False
        yield host, archc.load(bundle, device=DEVICE)


def test_the_scheduler_answers_scores_and_speculates_alike(models):
    def answers(model):
        model.chunk, scheduler = 8, model.new_session(rows=3)
        scheduler.draft = Draft(model, 0.0, 3)
        jobs = [
            Job(
                prompt=Prompt(prompt := list(range(seed, 11 + 3 * seed))),
                sampler=Sampler(Sampling(seed=seed, logprobs=2, **settings), prompt),
                max_tokens=6,
                score_prompt=seed == 1,
            )
            for seed, settings in enumerate([{}, SETTINGS[4], SETTINGS[-1]])
        ]
        scheduler.waiting += jobs
        pieces = []
        while scheduler.jobs():
            pieces += scheduler.step()
        assert jobs[0].speculated and len(jobs[1].prompt_scores) == 12 and len(pieces) == 18
        return [piece.token for piece in pieces] + jobs[1].prompt_scores

    expected, tokens = map(answers, models)
    assert isinstance(models[1].chooser, TorchChooser) and type(models[0].chooser) is HostChooser
    assert [token.id for token in tokens] == [token.id for token in expected]
    assert [token.logprob for token in tokens] == pytest.approx([token.logprob for token in expected], abs=1e-3)


@pytest.mark.parametrize("rows", [[0, 2], [2, 0]])
def test_logits_that_are_handed_over_are_in_the_callers_order(models, rows):
    expected, logits = (model([[1, 2], [3, 4]], model.new_state(3), rows=rows) for model in models)
    assert logits.shape == expected.shape and logits.flags.c_contiguous
    np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_the_bench_chooses_a_token_for_each_row_of_each_call(models):
    bench = Bench(models[1], Workload(depth=0, prefill=4, decode=2, batch=2, rounds=1, choose=True))
    bench.measure()
    assert [sampler._counts.total() for sampler in bench._samplers] == [3, 3]
