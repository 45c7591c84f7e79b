"""Gather the primitives between two plugins into one node."""

from collections import defaultdict
from operator import getitem
from typing import NamedTuple

from torch import fx

from archc.graph.lower import GraphRecorder
from archc.ir import ops
from archc.ir.op import traits_of
from archc.passes.context import Context
from archc.plugins.tokenwise import tokenwise


class Rank(NamedTuple):
    round: int
    plugin: bool  # or else a primitive, which sorts first


def fuse_tokenwise(graph: fx.Graph, context: Context) -> None:
    """Primitives -> tokenwise(operands, body). Only reshapes, which move nothing, stay outside.

    Primitives that sit between the same two rounds of plugins become one body; see `_ranks`. Views (reshapes and
    slices) are repeated in each body that reads them.
    """
    if not context.fuses_tokenwise:
        return
    ranks = _ranks(graph)
    output = graph.output_node()
    regions = defaultdict(list)
    for node in sorted(ranks, key=ranks.__getitem__):
        if node.op == "call_function":
            output.prepend(node)
        if traits_of(node).primitive and (not traits_of(node).view or (node.target is ops.narrow and _escapes(node))):
            regions[ranks[node], node.meta["type"].lead].append(node)
    recorder = GraphRecorder(graph)
    first_of_rank = {
        ranks[node]: node for node in reversed(graph.nodes) if node.op == "call_function" and node in ranks
    }
    for (rank, _), members in regions.items():
        _fuse(recorder, members, first_of_rank[rank])


def _escapes(view: fx.Node) -> bool:
    """Whether something other than a primitive reads it, so that it has to exist in memory."""
    return any(not traits_of(user).primitive or (user.target is ops.reshape and _escapes(user)) for user in view.users)


def _ranks(graph: fx.Graph) -> dict[fx.Node, Rank]:
    """When each node runs. A round runs its primitives first, fused, and then the plugins that read them."""
    ranks: dict[fx.Node, Rank] = {}
    for node in graph.nodes:  # each as early as its operands allow
        if node.op == "output":
            continue
        latest = max((ranks[operand] for operand in node.all_input_nodes), default=Rank(-1, plugin=True))
        if node.op != "call_function" or node.target is getitem:
            ranks[node] = latest
        else:
            # What reads a plugin's result has to wait for the next round.
            ranks[node] = Rank(latest.round + latest.plugin, plugin=not traits_of(node).primitive)
    for node in reversed(ranks):  # then each primitive as late as its users allow, so that it fuses with them
        if traits_of(node).primitive and (users := [ranks[user] for user in node.users if user in ranks]):
            ranks[node] = Rank(min(users).round, plugin=False)
    return ranks


def _fuse(recorder: GraphRecorder, members: list[fx.Node], first: fx.Node) -> None:
    body, inside = GraphRecorder(), set(members)
    copies: dict[fx.Node, fx.Node] = {}
    operands: list[fx.Node] = []

    def copied(node: fx.Node) -> fx.Node:
        if node not in copies:
            if node in inside or traits_of(node).view:
                copies[node] = body.graph.node_copy(node, copied)
            else:
                copies[node] = body.input(f"x{len(operands)}", node.meta["type"]).node
                operands.append(node)
        return copies[node]

    def needed_outside(node: fx.Node) -> bool:
        return any(user not in inside and (not traits_of(user).view or needed_outside(user)) for user in node.users)

    kept = [node for node in members if needed_outside(node)]
    body.graph.output(tuple(map(copied, kept)))
    with recorder.before(first):
        recorder.place = members[-1].meta["place"]
        fused = tokenwise(tuple(map(recorder.value, operands)), body.graph)
    for node, value in zip(kept, fused, strict=True):
        node.replace_all_uses_with(value.node)
