"""What `select` means, on scores that can be ranked by eye, and a mixer that uses all of it in whole graphs."""

from dataclasses import dataclass, replace
from operator import add

import numpy as np
import pytest
import torch

from archc.backends.tensorrt import limits
from archc.backends.tensorrt.backend import BACKEND
from archc.blocks.base import Mixer
from archc.blocks.mixers.softmax import attention
from archc.blocks.parts import block_means, cached, project
from archc.graph.eager import Eager
from archc.graph.lower import GraphRecorder, lower
from archc.ir.tracing import trace_elementwise
from archc.options import Options
from archc.passes import Context, optimize
from archc.plugins.attend import attend
from archc.plugins.select import select
from archc.runtime.model import Model
from archc.weights.source import Seeded
from tests.backends.onnx_graphs import job_for
from tests.backends.test_tensorrt import OPTIONS, written
from tests.zoo import eager, logits, model, prompts

PRODUCTS = [5, 1, 0, 9, 4, 4, 8, 2, 3, 7]


def chosen(position, *heads, **options):
    """The choice of the query at this position. Each head is given as its products with the entries."""
    keys = torch.tensor(heads or [PRODUCTS], dtype=torch.float32).T
    options |= {
        name: trace_elementwise(GraphRecorder(), options[name]) for name in ("score", "pool") if name in options
    }
    rows = torch.tensor([position]), torch.tensor([1])
    return sorted(select(torch.eye(keys.shape[1])[None, None], keys[None, None], *rows, lists=1, **options).flatten())


def listing(*runs):
    return torch.tensor(runs, dtype=torch.int32)[None, None, None]


@pytest.mark.parametrize(
    ("position", "options", "expected"),
    [
        (8, {"top": 2, "block": 2, "local": 1}, [1, 4]),
        (9, {"top": 2, "among": listing(4, -1, 2), "among_block": 2}, [4, 9]),
        (8, {"top": 4, "among": listing(4, -1, 2), "among_block": 2}, [-1, 4, 5, 8]),
        (9, {"top": 3, "initial": 2}, [0, 1, 3]),
        (12, {"top": 2, "rate": 4, "local": 1}, [0, 2]),
        (12, {"top": 2, "rate": 4, "local": 1, "unfinished": True}, [0, 3]),
        (11, {"top": 2, "rate": 4, "local": 1, "unfinished": True}, [0, 2]),
        (9, {"top": 2, "score": lambda product: -abs(product - 2.4)}, [7, 8]),
        (8, {"top": 1, "block": 3, "pool": add}, [1]),
        (6, {"top": 1, "block": 3, "pool": lambda least, score: least.clip(high=score)}, [2]),
    ],
)
def test_a_choice(position, options, expected):
    assert chosen(position, **options) == expected


def test_a_softmax_weighs_the_heads_equally_and_only_over_what_is_visible():
    heads = [20, 0, 0, 0], [0, 4, 0, 99], [0, 4, 0, 99]
    assert chosen(2, *heads, top=1) == [0]
    assert chosen(2, *heads, top=1, softmax=True) == [1]


def test_a_query_that_sees_no_entry_gives_zeros_and_finite_gradients():
    q, keys = torch.ones(1, 5, 2, 3, requires_grad=True), torch.arange(6.0).view(1, 1, 2, 3).requires_grad_()
    y = attend(q, torch.tensor([0]), torch.tensor([5]), scale=1.0, value_dim=3, keys=keys, rate=4)
    assert y[0, :, 0].tolist() == [[0, 0, 0]] * 3 + [[0, 1, 2]] * 2
    y.sum().backward()
    assert not q.grad.any() and keys.grad.flatten().tolist() == [4, 4, 4, 0, 0, 0]


@dataclass(frozen=True, kw_only=True)
class TwoStages(Mixer):
    """Blocks by a function of their softmax, and then tokens among the blocks."""

    keyword = "two_stages"

    def lower(self, g, x):
        q, (k, v) = project(g, "q", x, 4, 8), (project(g, name, x, 2, 8) for name in "kv")
        functions = {"score": lambda share: share.apply("sqrt"), "pool": add}
        traced = {name: trace_elementwise(g.recorder, function) for name, function in functions.items()}
        means, rows = block_means(g, "means", project(g, "index", x, 1, 8), 2), (g.past, g.lengths)
        forced = {"initial": 1, "local": 1, "unfinished": True}
        blocks = select(q, means, *rows, top=5, lists=1, rate=2, block=3, softmax=True, **forced, **traced)
        tokens = select(q, cached(g, "index_keys", k), *rows, top=7, lists=2, among=blocks, among_block=6)
        return project(g, "out", attention(g, q, k, v, selection=tokens), *x.shape)


SPEC = model((TwoStages(), None))


def test_a_scaled_cache_leaves_a_softmax_as_it_is():
    options, ids = Options(max_context=256, cache_scales={"layers.0.mixer.means": 0.125}), prompts()
    scaled = Model(Eager(optimize(lower(SPEC, options), Context(options, Seeded(0))), Seeded(0)), 256)
    np.testing.assert_allclose(logits(scaled, ids), logits(eager(SPEC), ids), atol=2e-4)


def test_the_graph_that_tensorrt_is_given_matches_eager_over_many_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("archc.plugins.select.portable.ENTRIES", 14)
    graph, ids = written(SPEC, replace(OPTIONS, plugins=False), tmp_path), prompts()
    np.testing.assert_allclose(logits(graph, ids, "ragged"), logits(eager(SPEC), ids), atol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("plugins", [True, False], ids=["plugins", "standard"])
def test_an_engine_builds(plugins, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(limits, "local_sm", lambda: None)
    job = job_for(SPEC, replace(OPTIONS, dtype="bfloat16", plugins=plugins), tmp_path, BACKEND.formats)
    assert BACKEND.write(job)["layers"].get("plugin select") == (2 if plugins else None)
