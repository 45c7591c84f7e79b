import numpy as np
import pytest
import torch
from transformers import generation

from archc import ArchcError
from archc.runtime.generation.choosing import HostChooser
from archc.runtime.generation.sampling import Sampler, Sampling

LOGITS = np.random.default_rng(0).normal(size=1300).astype(np.float32) * 3
PROMPT = LOGITS.argsort()[-5::2].tolist()


def choose(sampler, logits):
    return HostChooser().choose([sampler], [logits])[0]


def expected(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0):
    scores = torch.tensor(LOGITS)[None]
    for step in (
        generation.RepetitionPenaltyLogitsProcessor(repetition_penalty),
        generation.TemperatureLogitsWarper(temperature),
        generation.TopKLogitsWarper(top_k or len(LOGITS)),
        generation.TopPLogitsWarper(top_p),
        generation.MinPLogitsWarper(min_p),
    ):
        scores = step(torch.tensor([PROMPT]), scores)
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 2.0},
        {"top_k": 7},
        {"top_p": 0.8},
        {"top_p": 0.0},
        {"min_p": 0.05},
        {"temperature": 1.5, "top_k": 60, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_draws_have_the_distribution_of_transformers(settings):
    """Evenly spaced numbers in place of random ones give each token its share to within one draw."""
    counts, draws = np.zeros(len(LOGITS)), 2000
    for point in (np.arange(draws) + 0.5) / draws:
        sampler = Sampler(Sampling(**{"temperature": 1.0} | settings), PROMPT)
        sampler._random = type("Fixed", (), {"random": lambda point=point: point})
        counts[choose(sampler, LOGITS).id] += 1
    wanted = expected(**settings)
    assert not counts[wanted == 0].any()
    np.testing.assert_allclose(counts.cumsum(), wanted.cumsum() * draws, atol=0.6)


def test_penalties_count_the_answer_alone():
    def answer(**settings):
        sampler = Sampler(Sampling(**settings), [0, 0])
        return [choose(sampler, np.array([3, 2, 0], np.float32)).id for _ in range(5)]

    assert answer(presence_penalty=1.5) == [0, 1, 0, 0, 0]
    assert answer(frequency_penalty=1.4) == [0, 1, 0, 1, 0]
    assert answer(logit_bias={2: 100}) == [2] * 5


def test_logprobs_are_the_models_own():
    token = choose(Sampler(Sampling(temperature=0.5, top_k=3, seed=0, logprobs=4), []), LOGITS)
    logprobs = torch.tensor(LOGITS).log_softmax(-1)
    assert token.logprob == pytest.approx(logprobs[token.id].item(), abs=1e-5)
    assert [id for id, _ in token.top] == logprobs.topk(4).indices.tolist()
    assert [logprob for _, logprob in token.top] == pytest.approx(logprobs.topk(4).values.tolist(), abs=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_scoring_refuses_logits_that_are_not_finite(bad):
    with pytest.raises(ArchcError, match="not finite"):
        HostChooser().score(Sampler(Sampling(logprobs=2), []), [np.array([1, bad, 0], np.float32)], [0])
