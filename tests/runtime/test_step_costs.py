"""What a guess is taken to cost, and that looking up loses little at any acceptance."""

import numpy as np
import pytest

import archc
from archc.blocks import Mlp
from archc.blocks.model import Layer, Model
from archc.graph.lower import lower
from archc.graph.reads import reads
from archc.ir.types import State
from archc.options import Options
from archc.passes import optimize
from archc.passes.context import Context
from archc.runtime.generation.speculation import Savings, guess
from archc.runtime.generation.step_costs import Reads, StepCosts
from archc.runtime.state.journal import journal_of
from archc.runtime.state.memory import HostMemory
from archc.weights.source import Source

MIXTURE = """
model mixture {
  vocab = 64
  width = 32
  context = 256
  mixer full = gqa(heads = 2, kv_heads = 1, head_dim = 16)
  ffn routed = moe(experts = 8, active = 2, width = 16)
  stack 2 {
    mixer = full
    ffn = routed
  }
}
"""
GIGABYTE = 2**30
DENSE, ROUTED = Reads(GIGABYTE, GIGABYTE / 25), Reads(GIGABYTE / 2, GIGABYTE / 25, [[16 * GIGABYTE, 1 / 32]])
CACHE, RECURRENT = State("keys", (8, 2**16, 1024), "cache", "bfloat16"), State("s", (4, 8, 8), "recurrent", "float32")


def costs(work, *tensors):
    return StepCosts(work, HostMemory({tensor.name: tensor for tensor in tensors}, 1))


@pytest.mark.parametrize("stages", [1, 2])
def test_a_bundle_says_what_a_step_reads(stages, tmp_path):
    (source := tmp_path / "mixture.arch").write_text(MIXTURE)
    flags = {"target": "onnx", "size": "full", "dtype": "float32", "stages": stages, "verify": False}
    work = archc.load(archc.build(source, tmp_path / "out", **flags), threads=1).reads
    attention, router, norms, head = 2 * 32 * 32 + 2 * 16 * 32, 8 * 32, 5 * 32, 64 * 32
    assert work.routed == [[4 * 2 * 8 * 3 * 16 * 32, 2 / 8]]
    assert work.shared == 4 * (2 * (attention + router) + norms + head)  # and not the embedding


def test_a_guess_costs_more_in_a_mixture_and_at_depth():
    dense, routed = costs(DENSE, CACHE), costs(ROUTED, CACHE)
    assert dense.step(0) == routed.step(0, rows=3, past=99) == 1
    assert dense.step(3) == pytest.approx(1.16 / 1.04, abs=0.01)
    assert routed.step(3) == pytest.approx((0.66 + 16 * (1 - (31 / 32) ** 4)) / 1.04, abs=0.01)
    assert dense.step(3, past=2**16) == pytest.approx((1.16 + 2.5) / 2.04, abs=0.01)


def test_a_second_guess_is_dear_where_the_kernels_then_decode_their_matrices_into_the_cache():
    def priced(**flags):
        options = Options(dtype="bfloat16", quantize="int4", **flags)
        spec = Model(vocab=2**15, width=2048, context=64, layers=(Layer(None, Mlp(width=8192)),) * 4)
        return costs(reads([optimize(lower(spec, options), Context(options, Source()))], options))

    decoded, integers = priced(), priced(activations="int8")
    assert integers.step(2) < 1.2 < decoded.step(1) < 1.5 and decoded.step(2) > 2


def test_a_recurrence_makes_a_guess_dear_only_without_a_journal():
    journaled = costs(ROUTED, RECURRENT, journal_of("journal.0", (1, 16, 8)))
    assert journaled.step(1) == pytest.approx(costs(ROUTED).step(1), abs=0.01)
    assert costs(ROUTED, RECURRENT).step(0) == 1 and costs(ROUTED, RECURRENT).step(1) > 2 * journaled.step(1)


def steps_taken(model_costs, acceptance, tokens, seed):
    """For an answer in which every ending has occurred before, and each guess is right with this probability."""
    random, savings, text = np.random.default_rng(seed), Savings(), np.arange(40) % 4
    made = spent = 0

    def loss(count):
        return model_costs.step(count) - 1

    while made < tokens:
        guessed = len(guess(0, text, tokens - made - 1, savings, loss, None, 4))
        right = int(np.cumprod(random.random(guessed) < acceptance).sum())
        savings.record(guessed, right, loss)
        made, spent = made + 1 + right, spent + model_costs.step(guessed)
    return spent


@pytest.mark.parametrize("model_costs", [costs(DENSE), costs(ROUTED), costs(ROUTED, RECURRENT)])
@pytest.mark.parametrize("acceptance", [0, 0.1, 0.3, 0.5, 0.7, 0.9])
def test_looking_up_loses_at_most_three_percent(model_costs, acceptance):
    for seed, tokens in enumerate([50, 50, 50, 128, 128, 500]):
        assert steps_taken(model_costs, acceptance, tokens, seed) <= 1.03 * tokens


def test_looking_up_gains_where_guesses_are_right():
    assert steps_taken(costs(DENSE), 1, 200, seed=0) < 200 / 5
    assert steps_taken(costs(ROUTED), 1, 200, seed=0) < 200 / 1.8
