from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from archc import passes
from archc.graph.check import BrokenGraphError
from archc.graph.eager import Eager
from archc.graph.lower import lower, results, signature
from archc.ir.op import traits_of
from archc.ir.types import WANTED
from archc.options import Options
from archc.passes import Context, optimize
from archc.plugins.linear import linear
from archc.plugins.tokenwise import pick
from archc.runtime.model import Model
from archc.weights.recipes import Stacked
from archc.weights.source import Seeded
from tests.zoo import ZOO, eager, logits, prompts

OPTIONS = Options(max_context=256)


def fused(spec, options=OPTIONS, fuse=True):
    return optimize(lower(spec, options), Context(options, Seeded(0), fuses_tokenwise=fuse))


def calls(graph):
    return Counter(str(node.target) for node in graph.nodes if node.op == "call_function" and not node.args)


@pytest.mark.parametrize("name", ZOO)
def test_passes_keep_the_meaning_and_the_interface(name):
    graph = fused(ZOO[name])
    before, after = signature(lower(ZOO[name], OPTIONS)), signature(graph)
    assert (after.inputs, after.outputs, after.state) == (before.inputs, before.outputs, before.state)
    assert list(after.taps) == list(before.taps)
    model, ids = Model(Eager(graph, Seeded(0)), 256), prompts(length=50)
    expected = logits(eager(ZOO[name]), ids)
    np.testing.assert_allclose(logits(model, ids, "ragged"), expected, atol=1e-4)
    np.testing.assert_allclose(model([ids[0], ids[1, :9]]), [expected[0, -1], expected[1, 8]], atol=1e-4)


@pytest.mark.parametrize("name", ZOO)
def test_only_reshapes_stay_outside_fused_nodes(name):
    graph = fused(ZOO[name])
    assert {str(node.target) for node in graph.nodes if traits_of(node).primitive} <= {"reshape"}
    assert not {"attend_latent", "phases"} & set(calls(graph))


def test_siblings_merge_unless_their_storage_differs():
    def merged(options):
        recipes = (node.meta["recipe"] for node in fused(ZOO["delta"], options).find_nodes(op="get_attr"))
        return {recipe.name for recipe in recipes if isinstance(recipe, Stacked)}

    assert "layers.0.mixer.step+qkv+beta+gate" in merged(OPTIONS)
    assert {"layers.0.mixer.step+beta", "layers.0.mixer.qkv+gate"} <= merged(Options(quantize="int8"))


def test_a_tied_embedding_is_not_quantised_with_its_head():
    nodes = fused(ZOO["shared"], Options(quantize="int4")).find_nodes(op="get_attr")
    assert sorted(node.meta["storage"] for node in nodes if node.target == "embedding") == ["float32", "int8"]


def test_the_last_feed_forward_sees_only_wanted_tokens():
    linears = [node for node in fused(ZOO["dense"], fuse=False).nodes if str(node.target) == "linear"]
    leads = {node.kwargs["weight"].target: node.meta["type"].lead[1] for node in linears}
    assert (leads["layers.1.ffn.down"], leads["layers.2.ffn.down"]) == ("tokens", "wanted")


def retype(graph, context):
    node = graph.find_nodes(op="call_function", target=linear)[0]
    node.meta["type"] = replace(node.meta["type"], lead=WANTED)


def mix_lengths(graph, context):
    picked = graph.find_nodes(op="call_function", target=pick)[0]
    gain = next(iter(next(iter(picked.users)).users))
    gain.update_kwarg("y", picked.kwargs["x"])


def swap_state(graph, context):
    graph.output_node().args = (results(graph) | {"layers.0.mixer.keys.next": results(graph)["logits"]},)


@pytest.mark.parametrize(
    ("fault", "message"), [(retype, "its type is"), (mix_lengths, "token by token"), (swap_state, "goes out as")]
)
def test_a_pass_that_breaks_a_type_is_named(fault, message, monkeypatch):
    monkeypatch.setattr(passes, "PASSES", (fault,))
    with pytest.raises(BrokenGraphError, match=f"after the pass {fault.__name__}, .*{message}"):
        fused(ZOO["dense"])
