"""The generated kernels, node by node on whole graphs, and the fused graph's storage."""

from dataclasses import replace

import pytest
from torch import fx
from torch.utils._pytree import tree_leaves

from archc import blocks
from archc.codegen.gpu.nodes import storage
from archc.graph.eager import Eager, torch_dtype
from archc.graph.lower import lower, results
from archc.options import Options
from archc.passes import Context, optimize
from archc.plugins.tokenwise import tokenwise
from archc.runtime.model import Model
from archc.weights.source import Seeded
from tests.gpu.harness import check_node
from tests.zoo import ZOO, prompts


def fused(spec, options):
    return optimize(lower(spec, options), Context(options, Seeded(0), fuses_tokenwise=True, narrows_activations=True))


class Checked(Eager):
    """Checks the plan of each token-wise node on the operands that it gets."""

    options, checked = None, frozenset()

    def call(self, node, arguments):
        if self.options and node.target.plugin == "tokenwise" and not node.target.traits.primitive:
            pairs = zip(tree_leaves(node.kwargs), tree_leaves(arguments), strict=True)
            given = {operand: x for operand, x in pairs if isinstance(operand, fx.Node)}
            check_node(
                node, self.options, {operand: x.to(torch_dtype(storage(operand))) for operand, x in given.items()}
            )
            self.checked |= {node}
        return super().call(node, arguments)


# Its streams together are longer than a tile, so the kernels that norm them give their other results larger tiles.
MODELS = ZOO | {
    "wide streams": replace(ZOO["dense"], width=1100, residual=blocks.HyperConnections(streams=3, rounds=3))
}


@pytest.mark.parametrize("name", MODELS)
def test_generated_kernels_match_the_primitives(name):
    options = Options(max_context=256)
    runner = Checked(fused(MODELS[name], options), Seeded(0))
    model, ids = Model(runner, 256), prompts()
    model([ids[0, :39], ids[1, :3]], state := model.new_state(2))
    runner.options = options
    model([ids[0, :2], ids[1, :1]], state)
    bodies = set(runner.graph.find_nodes(op="call_function", target=tokenwise))
    assert len(bodies) > len(MODELS[name].layers) and bodies < runner.checked


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_results_routers_and_sums_are_never_narrowed(name, dtype):
    graph = fused(ZOO[name], Options(dtype=dtype, cache_dtype=dtype, max_context=256))
    narrowed = {node for node in graph.nodes if node.op == "call_function" and "storage" in node.meta}
    assert {node.meta["storage"] for node in narrowed} == {dtype}
    assert all(storage(node) == node.meta["type"].dtype for node in results(graph).values())
    weights = [node for node in graph.find_nodes(op="get_attr") if node.meta["recipe"].role == "exact"]
    exact = [user for node in weights for user in node.users if str(user.target) == "linear"]
    assert exact or not any(str(node.target) == "choose" for node in lower(ZOO[name], Options()).nodes)
    assert all(storage(node.kwargs["x"]) == storage(node) == "float32" for node in exact)
    # What one token-wise kernel passes to another, as the residual stream is passed.
    read = [
        operand for node in graph.find_nodes(op="call_function", target=tokenwise) for operand in node.all_input_nodes
    ]
    passed = [operand for operand in read if operand.args and operand.args[0].target is tokenwise]
    assert passed and not narrowed.intersection(passed if dtype == "bfloat16" else read)
