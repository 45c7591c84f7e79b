"""The helper with which a mixer attends."""

import json

import pytest
import torch

from archc.blocks.mixers.softmax import attention
from archc.graph.listing import listing
from archc.graph.lower import GraphRecorder, lower
from archc.graph.serialize import from_json, to_json
from archc.ir.builder import Builder
from archc.ir.faults import UsageError
from archc.ir.types import Type
from archc.ir.value import where
from archc.options import Options
from archc.plugins.attend import attend
from tests.zoo import ZOO


def operands():
    g = Builder(GraphRecorder(), Options(max_context=8), vocab=5, depth=1, eps=1e-6, norm_offset=False)

    def given(*shape):
        return g.recorder.input(f"x{len(g.recorder.graph.nodes)}", Type(shape))

    return g, given, (given(4, 8), given(2, 8), given(2, 6))


def plain(pair):
    return pair.score


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (lambda given: {"query_terms": [given(4)]}, "need a `score`"),
        (lambda given: {"score": plain, "query_terms": [given(2)]}, r"must be \[4\]"),
        (lambda given: {"score": plain, "key_terms": [given(4), given(2)]}, r"all be \[4\] or all be \[2\]"),
        (lambda given: {"score": lambda pair: pair.score + given()}, "pass any other value in `query_terms`"),
        (lambda given: {"score": lambda pair: pair.score * (2 if pair.head else 1)}, "no truth value"),
        (lambda given: {"score": lambda pair: pair.score * (2 if pair.head == 0 else 1)}, "x.equals"),
        (lambda given: {"relative": given(4, 3)}, "go together"),
        (lambda given: {"sinks": given(2)}, "one for each head"),
        (lambda given: {"window": 4, "chunk": 4}, "cannot be combined"),
    ],
)
def test_operands_that_do_not_fit_are_refused(options, complaint):
    g, given, qkv = operands()
    with pytest.raises((AssertionError, UsageError), match=complaint):
        attention(g, *qkv, **options(given))


def test_a_querys_terms_may_be_weights_and_activations_together():
    g, given, qkv = operands()
    y = attention(g, *qkv, score=plain, query_terms=[g.weight("slopes", 4), given(4)])
    assert y.node.kwargs["query_terms"].meta["type"] == Type((2, 4))


def test_a_stored_graphs_score_cap_becomes_a_score_function():
    graph = lower(ZOO["hybrid"], Options())
    stored = json.loads(json.dumps(to_json(graph)))
    caps = iter([0.8, 1.5])  # of the model's two capped layers
    for node in stored:
        if node["op"] == "call_function" and node["target"]["operator"] == "attend":
            arguments = node["kwargs"]["named"]
            for added in ("relative", "profiles", "query_terms", "key_terms", "ring_terms", "new_terms"):
                del arguments[added]
            arguments["score_cap"] = arguments.pop("score") and next(caps)
    read, made = (
        [node.kwargs["score"] and listing(node.kwargs["score"]) for node in attending]
        for attending in (each.find_nodes(op="call_function", target=attend) for each in (from_json(stored), graph))
    )
    assert read == made and any(made)


def test_a_query_whose_score_function_hides_every_key_gives_zeros():
    g, _, qkv = operands()
    y = attention(g, *qkv, score=lambda pair: where(pair.distance > 0, pair.score, -torch.inf))
    q, keys = torch.ones(1, 2, 1, 3, requires_grad=True), torch.arange(6.0).view(1, 1, 2, 3)
    y = attend(q, torch.tensor([0]), torch.tensor([2]), scale=1.0, value_dim=3, keys=keys, score=y.node.kwargs["score"])
    y.sum().backward()
    assert y[0, :, 0].tolist() == [[0, 0, 0], [0, 1, 2]] and q.grad.isfinite().all()
