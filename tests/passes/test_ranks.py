"""Tensor-parallel graphs, run on the operators' definitions with a thread for each rank."""

from dataclasses import replace
from math import prod
from random import Random

import pytest
import torch
from numpy.testing import assert_allclose

from archc import blocks as b
from archc import grammar
from archc.backends.torch.runner import CpuRunner
from archc.compiler.ranks import joined_ranks
from archc.compiler.summary import weight_bytes
from archc.cost import Ledger
from archc.graph.eager import Eager
from archc.graph.lower import lower, signature
from archc.ir.split import Split, rule_of
from archc.options import Options
from archc.passes import run_passes
from archc.passes.context import Context
from archc.passes.rank_share import share_of
from archc.plugins.attend import attend
from archc.plugins.collective import COLLECTIVE_OPS
from archc.plugins.experts import experts
from archc.runtime.model import Model
from archc.runtime.runners.tensor_parallel import Meeting, Team
from archc.weights.formats import FORMATS
from archc.weights.recipes import Part, Recipe
from archc.weights.source import Seeded
from tests import zoo
from tests.gpu.whole_graphs import check_plans
from tests.operators.test_forms import OPERATORS
from tests.packages import GALLERY, installed_gallery
from tests.stacks import random_model

SOURCE = Seeded(0)
GQA = b.Gqa(heads=8, kv_heads=2, head_dim=16, rope=b.Rope())


def split(spec, ranks, **flags):
    options = Options(max_context=256, tensor_parallel=ranks, quantize=flags.pop("quantize", None))
    return run_passes(lower(spec, options), Context(options, SOURCE, **flags))


class AsStored(Recipe):
    """What a bundle would hold."""

    def __init__(self, node):
        recipe = node.meta["recipe"]
        super().__init__(recipe.name, recipe.shape, recipe.role)
        stored = recipe.stored(SOURCE, node.meta["storage"], 0, recipe.shape[0])
        object.__setattr__(self, "values", stored.dequantize() if node.meta["storage"] in FORMATS else stored)

    def read(self, source, start, stop):
        return self.values[start:stop]


def running(graphs):
    for node in (node for graph in graphs for node in graph.find_nodes(op="get_attr")):
        node.meta["recipe"] = AsStored(node)
    if len(graphs) == 1:
        return Model(Eager(graphs[0], SOURCE), 256)
    meeting = Meeting(len(graphs))
    ranks = [CpuRunner(graph, taps=True, exchange=seat) for graph, seat in zip(graphs, meeting.exchanges, strict=True)]
    return Model(Team(ranks, meeting, joined_ranks(graphs), taps=True), 256)


def collectives(graph):
    return [node.target.name for node in graph.nodes if node.target in COLLECTIVE_OPS]


@pytest.mark.parametrize("ranks", [2, *(pytest.param(count, marks=pytest.mark.sweep) for count in (3, 4, 7))])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_any_model_keeps_its_logits(name, ranks):
    spec, ids = zoo.ZOO[name], zoo.prompts(length=45)
    graphs = split(spec, ranks, fuses_tokenwise=True, expands_latents=ranks == 3)
    assert len({tuple(collectives(graph)) for graph in graphs}) == 1
    assert list(signature(graphs[0]).taps) == list(signature(lower(spec, Options())).taps)
    models = running(graphs), zoo.eager(spec)
    assert_allclose(zoo.logits(models[0], ids, "ragged"), zoo.logits(models[1], ids), atol=2e-4)
    states = [model.new_state() for model in models]
    for model, state in zip(models, states, strict=True):
        model([ids[0]], state)
    for tensor in models[1].runner.signature.state:
        assert_allclose(*(state.memory.read(tensor, 0) for state in states), atol=2e-4, err_msg=tensor)


@pytest.mark.parametrize(
    "layer",
    [
        (GQA, b.Mlp(width=64)),
        (
            b.GatedDeltaNet(key_heads=4, value_heads=8, head_dim=16),
            b.Moe(experts=4, active=2, width=64, shared=1, shared_gate=True),
        ),
        (b.Mla(heads=8, head_dim=16, rope_dim=4, kv_rank=8, q_rank=8), b.Moe(experts=4, active=2, width=64)),
        (b.Mamba2(heads=8, head_dim=16, state=4, groups=4), b.Mlp(width=64)),
    ],
    ids=["gqa", "gdn", "mla", "mamba2"],
)
def test_a_block_takes_one_collective_and_little_is_repeated(layer):
    spec = replace(zoo.model(layer, layer), vocab=128)
    graphs = split(spec, 4)
    assert collectives(graphs[0]) == ["all_reduce"] * 5 + ["all_gather"]
    matrices = [
        sum(node.meta["type"].size for node in graph.find_nodes(op="get_attr") if node.meta["recipe"].role == "matrix")
        for graph in (*split(spec, 1), graphs[0])
    ]
    assert matrices[1] < 0.32 * matrices[0]


def test_a_key_head_is_on_each_rank_that_it_serves():
    graphs = split(zoo.model((GQA,)), 4)
    assert {state.shape[0] for state in signature(graphs[0]).state.values()} == {1}
    assert {state.runs for state in joined_ranks(graphs).state.values()} == {(((0, 1),),) * 2 + (((1, 2),),) * 2}


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_packed_weights_keep_their_codes(quantize, ranks):
    """96 inputs are three groups, which two ranks can share only by overlapping, or by taking whole experts."""
    spec = replace(zoo.model((GQA, b.Mlp(width=96)), (None, b.Moe(experts=5, active=2, width=96, bias=True))), width=64)
    (whole,), graphs, ids = (
        split(spec, 1, quantize=quantize),
        split(spec, ranks, quantize=quantize),
        zoo.prompts(length=45),
    )
    assert weight_bytes(graphs[0]) < 0.75 * weight_bytes(whole)
    parts = [node for node in graphs[-1].find_nodes(op="get_attr") if isinstance(node.meta["recipe"], Part)]
    packed = [node for node in parts if node.meta["storage"] in FORMATS]
    assert len(packed) == 6  # the others are merged
    for node in packed:
        part, storage = node.meta["recipe"], node.meta["storage"]
        source = SOURCE.with_importance({part.name: torch.arange(part.of_whole.shape[-1]) % 7})
        codes = part.of_whole.stored(source, storage, 0, part.of_whole.shape[0]).codes
        expected = codes.index_select(part.axis, torch.tensor(part.indices))
        assert torch.equal(part.stored(source, storage, 0, part.shape[0]).codes, expected)
    assert_allclose(zoo.logits(running(graphs), ids), zoo.logits(running([whole]), ids), atol=2e-4)


@pytest.mark.parametrize(("ranks", "groups"), [(2, [4, 3]), (4, [2, 1, 2, 2])])
def test_experts_whose_groups_the_ranks_do_not_divide_are_split_unevenly_by_width(ranks, groups):
    spec = replace(zoo.model((None, b.Moe(experts=4, active=2, width=7 * 32, bias=True))), width=64)
    whole, graphs, ids = split(spec, 1, quantize="int4"), split(spec, ranks, quantize="int4"), zoo.prompts(length=9)
    nodes = [node for graph in graphs for node in graph.find_nodes(op="call_function", target=experts)]
    assert [node.kwargs["down"].meta["type"].shape for node in nodes] == [(4, 64, 32 * count) for count in groups]
    assert_allclose(zoo.logits(running(graphs), ids), zoo.logits(running(whole), ids), atol=2e-4)


def test_an_argument_that_a_rule_does_not_know_keeps_its_node_whole(monkeypatch):
    rule = rule_of(attend)
    monkeypatch.setitem(vars(rule), "repeated", tuple(set(rule.repeated) - {"sinks"}))
    spec, ids = zoo.model((GQA,), (replace(GQA, sinks=True),)), zoo.prompts(length=45)
    graphs = split(spec, 2)
    assert [node.meta["type"].shape[0] for node in graphs[0].find_nodes(op="call_function", target=attend)] == [4, 8]
    assert_allclose(zoo.logits(running(graphs), ids, "ragged"), zoo.logits(zoo.eager(spec), ids), atol=2e-4)


def test_every_argument_of_a_split_operator_has_been_considered():
    for op in (op for op in OPERATORS if rule_of(op)):
        assert op.named().keys() <= {*rule_of(op).handled, *rule_of(op).repeated}, op


def test_layers_that_would_split_a_shared_cache_differently_keep_it_whole():
    first = b.Gqa(heads=12, kv_heads=3, head_dim=8, window=9)
    spec = zoo.model(
        (first,), (replace(first, heads=3, shared_kv=True, gate="sigmoid"),), (replace(first, heads=6, shared_kv=True),)
    )
    ids = zoo.prompts(length=45)
    for ranks in (2, 4):
        assert_allclose(
            zoo.logits(running(split(spec, ranks)), ids, "ragged"), zoo.logits(zoo.eager(spec), ids), atol=2e-4
        )


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(24))
def test_a_random_stack_keeps_its_logits(seed):
    spec = random_model(Random(seed))
    ids = zoo.prompts(spec.vocab, length=24)
    actual = zoo.logits(running(split(spec, 2 + seed % 3, fuses_tokenwise=True)), ids)
    assert_allclose(actual, zoo.logits(zoo.eager(spec), ids), atol=2e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_gallery_keeps_its_logits(ranks, tmp_path):
    with installed_gallery(tmp_path):
        for path in sorted((GALLERY / "models").glob("*.arch")):
            spec, ids = grammar.read(path).miniature(), zoo.prompts(length=45)
            actual, expected = (
                zoo.logits(model, ids, "ragged") for model in (running(split(spec, ranks)), zoo.eager(spec))
            )
            assert_allclose(actual, expected, atol=2e-4, err_msg=path.stem)


@pytest.mark.sweep
def test_the_gpu_plans_of_a_rank_match_their_definitions():
    """A rank slices a selection, renumbers tokens and experts, and masks what another rank has too."""
    sparse = replace(GQA, index=b.Msa(head_dim=16, block=4, top=3))
    spec = zoo.model((sparse, b.Moe(experts=5, active=2, width=3)), (None, b.Mlp(width=33)), tied=True)
    check_plans(spec, Options(target="torch", max_context=64, tensor_parallel=2), 40)


def test_a_rank_costs_what_its_graph_holds():
    spec = replace(zoo.model((GQA, b.Mlp(width=128)), (GQA, b.Moe(experts=4, active=2, width=128))), vocab=128)
    options = Options(max_context=256, tensor_parallel=4)
    share, graph = share_of(spec, options), split(spec, 4)[0]
    cost = Ledger(spec, options, share=share).total()
    own = [
        node for node in graph.find_nodes(op="get_attr") if node.target.startswith(("layers", "final", "embed", "head"))
    ]
    assert cost.weight_bytes == 4 * sum(node.meta["type"].size for node in own)
    assert cost.cache_bytes == 4 * sum(prod(state.shape) for state in signature(graph).state.values())
    assert (share.all_reduces, share.all_gathers) == ((40,) * 5, (32,))
    assert share.sent_bytes == 5 * 2 * 3 * 40 + 3 * 32 * 4


def test_even_splits_cover_the_axis():
    for size in range(2, 20):
        for ranks in range(2, 9):
            parts = Split.evenly(-1, size, ranks)
            assert parts.is_complete and parts.count == -(-size // ranks) and parts.indices.max() == size - 1
