"""The launches of published models at their real widths, which need no GPU to count, and their benchmark."""

from functools import cache
from math import prod
from unittest.mock import Mock

import pytest

from archc.codegen.gpu.nodes import storage
from archc.codegen.gpu.plan import draft_plan
from archc.codegen.gpu.planner import BUSY
from archc.graph.eager import Eager
from archc.graph.lower import signature
from archc.runtime.cuda.memory import DeviceMemory
from archc.runtime.model import Model
from archc.weights.formats import element_bits
from archc.weights.source import Source
from benchmarks.gpu import real_width
from tests.gpu import evaluator

examples = pytest.mark.parametrize("name", real_width.CASES)
fused = cache(real_width.fused)
SIZES = [(rows, 1) for rows in (1, 2, 3, 16, 64, 65, 200)] + [(1, 257), (1, 512), (16, 512)]
LITTLE = 2**16  # bytes of weights that one program reads in about the time of a launch


def launches(name, operator, sizes, quantize=None):
    """Each node of that operator, with the name and the programs of each of its launches."""
    graph, options = fused(name, quantize)
    for node in graph.nodes:
        if getattr(node.target, "name", "") == operator:
            schedule = draft_plan(node, options, 90).schedules[90]
            for batch, tokens in sizes:
                calls = evaluator.calls(schedule, batch=batch, tokens=tokens)
                yield node, [(launch.kernel.function.__name__, prod(grid)) for launch, grid, _ in calls]


@examples
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_every_product_has_programs_for_most_processors_or_little_to_read(name, quantize):
    for node, kernels in launches(name, "linear", SIZES, quantize):
        weight = node.kwargs["weight"]
        (programs,) = [count for kernel, count in kernels if kernel == "_multiply"]
        size = weight.meta["type"].size * element_bits(storage(weight)) // 8
        assert programs >= BUSY or size / programs <= LITTLE, (weight.name, kernels)
    for _, kernels in launches(name, "experts", SIZES, quantize):
        assert [count >= BUSY for kernel, count in kernels if kernel in ("_up", "_down")] == [True, True], kernels


@examples
def test_attention_fills_the_device_on_a_prompt_without_splitting_its_keys(name):
    found = [kernels for _, kernels in launches(name, "attend", [(1, 512), (16, 512)])]
    assert found and all(len(kernels) == 1 and kernels[0][1] >= BUSY for kernels in found), found


def test_a_token_has_few_programs_that_each_repeat_its_sinkhorn_rounds():
    counts = [
        kernels[0][1]
        for node, kernels in launches("deepseek_v4", "tokenwise", [(1, 1)])
        if any(getattr(it.target, "name", "") == "sinkhorn" for it in node.kwargs["body"].nodes)
    ]
    assert counts and max(counts) <= 6


def test_the_largest_case_leaves_half_of_an_h100_to_its_weights_and_activations():
    tokens, gpu = 512, Mock(page=2**21, reserve=lambda _: 0)
    rows = max(real_width.CASES["llama3"][1][tokens])
    state = signature(real_width.fused("llama3", tokens=tokens)[0]).state
    DeviceMemory(gpu, state, rows).prepare(range(rows), [tokens + real_width.STEPS] * rows)
    assert gpu.map.call_count * gpu.page < 40e9


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_benchmark_draws_weights_that_give_finite_logits(quantize, monkeypatch):
    monkeypatch.setattr(real_width, "LARGE", 1024)
    graph, options = real_width.fused("llama3", quantize, "mini")
    real_width.draw_weights(graph, "cpu")
    assert min(real_width.measure(Model(Eager(graph, Source()), options.max_context), 2, 3, steps=1)) > 0
