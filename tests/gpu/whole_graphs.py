"""Holds the launch plans of a whole model to the definitions, on the operands that each node really gets."""

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from archc.backends.gpu_plugins import plugin_names
from archc.backends.torch import BACKEND
from archc.codegen.gpu.nodes import storage
from archc.graph.eager import Eager, torch_dtype
from archc.graph.lower import lower
from archc.ir.op import Op, traits_of
from archc.ir.signature import NEXT
from archc.passes import run_passes
from archc.plugins.collective import COLLECTIVE_OPS, all_reduce
from archc.weights.source import Seeded
from tests.gpu.harness import check_node


class _Checking(Eager):
    options, lengths, unchecked = None, None, frozenset()

    def call(self, node, arguments):
        if node.target in COLLECTIVE_OPS:  # as if the other ranks had the same
            x = arguments["x"]
            return x if node.target is all_reduce else torch.stack([x.flatten(2)] * arguments["ranks"], 2)
        if node in self.unchecked:
            pairs = zip(tree_leaves(node.kwargs), tree_leaves(arguments), strict=True)
            given = {key: x.to(torch_dtype(storage(key))) for key, x in pairs if isinstance(key, fx.Node)}
            check_node(node, self.options, given, self.lengths)
            self.unchecked -= {node}
        return super().call(node, arguments)


def check_plans(spec, options, tokens):
    """Check one node of each kind in a ragged call and in a step of decoding, which end at `tokens` in one row."""
    graph = run_passes(lower(spec, options), BACKEND.context(options, Seeded(0)))[-1]  # of the last rank
    nodes = [node for node in graph.nodes if isinstance(node.target, Op) and not traits_of(node).primitive]
    nodes = [node for node in nodes if node.target not in COLLECTIVE_OPS]
    examples = frozenset({name: node for node, name in plugin_names(nodes).items()}.values())
    runner, random = _Checking(graph, Seeded(0)), torch.Generator().manual_seed(0)
    state = {
        name: torch.zeros(2, *type.shape, dtype=torch_dtype(type.dtype))
        for name, type in runner.signature.state.items()
    }
    past = torch.zeros(2, dtype=torch.int32)
    for counts, checked in (((tokens - 20, 0), False), ((19, 5), True), ((1, 1), True)):
        runner.options, runner.lengths = options, torch.tensor(counts, dtype=torch.int32)
        runner.unchecked = examples if checked else frozenset()
        ids = torch.randint(spec.vocab, (2, max(counts)), generator=random).int()
        wanted = (runner.lengths[:, None] - 1).clamp_min(0)
        outputs = runner.run(state | {"input_ids": ids, "lengths": runner.lengths, "past": past, "wanted": wanted})
        assert not runner.unchecked
        state, past = {name: outputs[name + NEXT] for name in state}, past + runner.lengths
