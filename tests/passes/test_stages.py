from itertools import combinations

import pytest
from numpy.testing import assert_allclose

from archc.graph.eager import Eager
from archc.graph.lower import lower, signature
from archc.ir import ops
from archc.options import Options
from archc.passes import run_passes
from archc.passes.context import Context
from archc.passes.stages import cut_stages
from archc.runtime.model import Model
from archc.runtime.runners.stages import Chain
from archc.weights.source import Seeded
from tests import zoo

OPTIONS = Options(max_context=256)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_any_cut_keeps_the_logits(name):
    spec, ids = zoo.ZOO[name], zoo.prompts(length=45)
    expected, inner = zoo.logits(zoo.eager(spec), ids), range(1, len(spec.layers))
    for cuts in [*combinations(inner, 1), tuple(inner)]:
        graphs = run_passes(lower(spec, OPTIONS, cuts), Context(OPTIONS, Seeded(0), fuses_tokenwise=True, cuts=cuts))
        chain = Chain([Eager(graph, Seeded(0)) for graph in graphs])
        assert_allclose(zoo.logits(Model(chain, 256), ids, "ragged"), expected, atol=2e-4)
        assert list(chain.signature.taps) == list(signature(lower(spec, OPTIONS)).taps)


def test_phases_are_made_again_and_selections_are_carried():
    second = cut_stages(lower(zoo.ZOO["sparse"], OPTIONS, [1]), Context(OPTIONS, Seeded(0), cuts=(1,)))[1]
    carried = [str(type) for name, type in signature(second).inputs.items() if name.startswith("carry.")]
    assert sorted(carried) == ["float32[batch, tokens, 40]", "int32[batch, tokens, 1, 9]"]
    assert second.find_nodes(op="call_function", target=ops.phases)
