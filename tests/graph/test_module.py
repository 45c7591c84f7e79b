import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import fx
from torch.testing import assert_close

from archc.graph.eager import Eager, torch_dtype
from archc.graph.lower import lower, signature
from archc.graph.module import graph_module
from archc.ir.signature import NEXT
from archc.options import Options
from archc.passes import Context, optimize
from archc.plugins.recur import definition, recur, training
from archc.runtime.model import feed
from archc.weights.source import Seeded
from tests.zoo import ZOO, prompts


def empty_state(graph):
    return {name: torch.zeros(2, *it.shape, dtype=torch_dtype(it.dtype)) for name, it in signature(graph).state.items()}


def call(start, lengths):
    rows = [row[at : at + length] for row, at, length in zip(prompts(), start, lengths, strict=True)]
    return {name: torch.tensor(it) for name, it in feed(rows, np.array(start, np.int32), all_logits=False).items()}


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("fused", [False, True], ids=["lowered", "fused"])
def test_a_graph_runs_as_a_graph_module_and_carries_its_state(name, fused):
    options = Options(max_context=64, cache_dtype="bfloat16" if name == "dense" else "float32")
    graph = lower(ZOO[name], options)
    if fused:
        optimize(graph, Context(options, Seeded(0), fuses_tokenwise=True))
    module, eager = graph_module(graph, Seeded(0)), Eager(graph, Seeded(0))
    assert isinstance(module, fx.GraphModule)
    targets = {node.target for node in module.graph.nodes if node.op == "call_function" and node.kwargs}
    assert {target.namespace for target in targets} == {"archc"}
    assert (torch.ops.archc.tokenwise.default in targets) == fused

    state = empty_state(graph)
    for inputs in (call((0, 0), (21, 5)), call((21, 5), (3, 18))):
        before = {key: x.clone() for key, x in state.items()}
        results = module(inputs | state)
        assert_close(state, before, rtol=0, atol=0)
        assert_close(results, eager.run(inputs | before), rtol=1e-4, atol=1e-4)
        state = {key: results[key + NEXT] for key in state}


def test_opaque_operators_pass_pytorchs_own_checks():
    """That is: the schema, the fake kernel's shapes and strides, and the registration of gradients."""
    seen = set()

    class Checking(fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if "leading" in kwargs and target not in seen:
                seen.add(target)
                given = fx.node.map_aggregate(
                    tuple(kwargs.values()),
                    lambda x: x.detach().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x,
                )
                checks = "test_schema", "test_faketensor", "test_autograd_registration"
                torch.library.opcheck(target, given, test_utils=checks)
            return super().call_function(target, args, kwargs)

    for spec in ZOO.values():
        graph = lower(spec, Options(max_context=32))
        Checking(graph_module(graph, Seeded(0))).run(call((0, 0), (13, 6)) | empty_state(graph))
    expected = "append attend attend_latent compress convolve embed experts positions recur scan select write_ring"
    expected += " hash_ngrams"
    assert {target.name() for target in seen} >= {f"archc::{name}" for name in expected.split()}


@pytest.mark.parametrize("decay", [None, 1, 5], ids=["no decay", "by head", "by channel"])
@pytest.mark.parametrize(
    ("delta", "erase", "erase_first", "steps"),
    [(False, False, False, 1), (True, False, False, 1), (False, True, False, 2), (True, True, True, 3)],
    ids=["sum", "delta", "erase key", "erasing first"],
)
def test_the_chunked_recurrence_and_its_gradients_match_the_definition(decay, delta, erase, erase_first, steps):
    random = torch.Generator().manual_seed(0)

    def randn(*shape):
        return torch.randn(shape, generator=random)

    lengths = torch.tensor([70, 33, 0])
    given = {"q": randn(3, 70, 2, 5), "k": randn(3, 70, 2 * steps, 5), "v": randn(3, 70, 4 * steps, 6)}
    given["state"] = randn(3, 4, 5, 6)
    given["k"][0, 20:60] = given["k"][0, 20]  # repeated keys, on which a series for the inverse blows up
    given["k"] /= given["k"].norm(dim=-1, keepdim=True)
    if decay:
        given["decay"] = -(randn(3, 70, 4, decay) * 4 - 3).exp()  # from nothing to total forgetting
    if delta:
        given["beta"] = 2 * randn(3, 70, 4 * steps).sigmoid()
    if erase:
        given["erase"] = given["k"] * randn(3, 70, 2 * steps, 5).sigmoid()
    seeds = randn(3, 70, 4, 6) * (torch.arange(70) < lengths[:, None])[..., None, None], randn(3, 4, 5, 6)

    def outcome(form, dtype):
        leaves = {name: x.to(dtype, copy=True).requires_grad_() for name, x in given.items()}
        out, state = form.recur(**recur.named(**leaves, lengths=lengths, erase_first=erase_first, steps=steps))
        gradients = torch.autograd.grad((out, state), leaves.values(), [seed.to(dtype) for seed in seeds])
        return [x.float() for x in (out * (seeds[0] != 0), state, *gradients)]

    assert_close(outcome(training, torch.float32), outcome(definition, torch.float64), rtol=1e-4, atol=1e-4)


def test_a_build_registers_no_operator_and_imports_no_compiler_of_torch(tmp_path):
    program = (
        "import archc, sys;"
        f"archc.build('examples/llama3.arch', {str(tmp_path / 'out')!r}, target='torch', device='cpu');"
        "assert not {'archc.graph.library', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
