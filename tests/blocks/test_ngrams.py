import numpy as np
import pytest
import torch

from archc import blocks as b
from archc.backends.onnx import BACKEND
from archc.blocks.base import Problem
from archc.blocks.model import Layer, Model
from archc.options import Options
from archc.plugins.ngrams import hash_ngrams
from tests.backends.onnx_graphs import job_for, running
from tests.zoo import eager, logits

STOP = 7
FACTORS = (2**63 - 25, 0x9E3779B97F4A7C15, 23_703_573_157_769)  # the first two make products wrap


def ngrams(**options):
    return b.Ngrams(**{"heads": 2, "head_dim": 4, "buckets": 20_000_000, "stop": STOP} | options)


def test_the_definition_is_the_hash_in_python_integers():
    ids, sizes = [2**24 - 1, 248_319, STOP, 3, 0, STOP, STOP, 11, 12, 13], ngrams().sizes()
    assert sizes == (20_000_003, 20_000_023, 20_000_033, 20_000_047)
    expected, previous = [], [STOP, STOP]
    for token in ids:
        two = token * FACTORS[0] ^ previous[0] * FACTORS[1]
        signed = [(it + 2**63) % 2**64 - 2**63 for it in (two, two ^ previous[1] * FACTORS[2])]
        expected.append([sum(sizes[:head]) + signed[head // 2] % size for head, size in enumerate(sizes)])
        previous = [token, STOP if token == STOP else previous[0]]

    digits = torch.tensor([[factor >> shift & 0xFFFF for shift in range(0, 64, 16)] for factor in FACTORS]).int()
    new, ring = torch.tensor(ids).float().view(1, -1, 1, 1), torch.zeros(1, 1, 2, 1)
    rows = hash_ngrams(new, ring, digits, torch.tensor([0]), torch.tensor([len(ids)]), stop=STOP, sizes=sizes)
    assert rows[0].tolist() == expected


def test_standard_onnx_hashes_a_released_vocabulary_exactly(tmp_path):
    mixer = b.GatedConvolution(lookup=ngrams(buckets=100_000, stop=248_044))
    spec, options = (
        Model(vocab=248_320, width=4, context=40, layers=(Layer(mixer),)),
        Options(target="onnx", max_context=40),
    )
    ids = np.random.default_rng(0).integers(spec.vocab, size=(2, 24))
    ids[0, 4] = ids[1, 17:19] = 248_044
    job = job_for(spec, options, tmp_path)
    got = logits(running(job, BACKEND.write(job)), ids, "split")
    np.testing.assert_allclose(got[..., :99], logits(eager(spec, options=options), ids)[..., :99], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"order": 1}, Problem("order", "must be from 2 to 16")),
        ({"heads": 129}, Problem("heads", "must be at most 256 over all orders, not 258")),
        ({"buckets": 2**28 + 1}, Problem("buckets", "must be at most 1,073,741,824 over all heads")),
    ],
)
def test_a_table_past_a_limit_is_refused(options, problem):
    assert ngrams(**options).problems() == [problem]
