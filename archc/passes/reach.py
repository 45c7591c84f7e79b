"""Find the nodes that only a prompt's last tokens need.

A node's *reach* is how many tokens it has to be computed for, counting back from an *observed* token: one whose logits
are wanted, or after which the state is kept. A call that ends further before the next such token may leave it out.

One call learns of an earlier one only through state, so this needs to know little about operators. Caches and
recurrent state remember every token. A ring forgets all but its last few, so each ring that lies between a node and
the logits only adds its length to the node's reach.
"""

from collections import defaultdict
from math import inf
from typing import Any

from torch import fx

from archc.graph.lower import results
from archc.ir.op import is_external, traits_of
from archc.ir.signature import TAP
from archc.ir.types import WANTED
from archc.passes.context import Context
from archc.plugins.attend import attend
from archc.plugins.cache import write_ring


def limit_reach(graph: fx.Graph, context: Context) -> None:
    """Give a "reach" to each node that has one shorter than the context.

    Leaves alone a graph in which that would spare nothing before the last layer, which `hoist_pick` sees to.
    """
    limited = {
        node: int(reach)
        for node, reach in _reaches(graph).items()
        if node.op == "call_function" and reach < context.options.max_context
    }
    head = max(node.meta["place"].layer or 0 for node in graph.nodes if node.op != "output")
    if any(traits_of(node).multiplies and (node.meta["place"].layer or 0) < head - 1 for node in limited):
        for node, reach in limited.items():
            node.meta["reach"] = reach


def longest_reach(graph: fx.Graph) -> int | None:
    """Of the writes to rings that a call may leave out: 0 if there are none, and None if it must run every node."""
    limited = [node for node in graph.nodes if "reach" in node.meta]
    return max((node.meta["reach"] for node in limited if node.target is write_ring), default=0) if limited else None


def _reaches(graph: fx.Graph) -> dict[fx.Node, float]:
    reach, writes = defaultdict[fx.Node, float](int), _ring_writes(graph)
    for name, node in results(graph).items():
        if node in writes.values():
            reach[node] = node.meta["type"].shape[1]  # the whole ring is kept
        else:  # a tap is read only from calls in which every token is observed
            limited = name.startswith(TAP) or node.meta["type"].lead == WANTED
            reach[node] = max(reach[node], 1 if limited else inf)
    for node in reversed(graph.nodes):
        if is_external(node):  # nothing says that it can take operands that were left out
            reach[node] = inf
        for operand in _read_by(node):
            if (write := writes.get(operand)) and write is not node:
                # The write comes after its readers, and so has had its turn. What it writes comes before them.
                reach[write] = max(reach[write], reach[node] + _looks_back(node, operand))
                for written in _read_by(write):
                    reach[written] = max(reach[written], reach[write])
            reach[operand] = max(reach[operand], reach[node])
    return reach


def _ring_writes(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Each ring's write, if the new tokens are made before the ring is first read."""
    writes: list[Any] = graph.find_nodes(op="call_function", target=write_ring)
    return {
        write.kwargs["ring"]: write
        for write in writes
        if all(write.kwargs["new"] < reader for reader in write.kwargs["ring"].users)
    }


def _read_by(node: Any) -> list[fx.Node]:
    """A ring's write does not read `after`, which only puts the two in order."""
    if node.target is write_ring:
        return [operand for name, operand in node.kwargs.items() if name != "after"]
    return [] if node.op == "output" else node.all_input_nodes


def _looks_back(reader: Any, ring: fx.Node) -> int:
    """How many earlier tokens a token reads from the ring. A window counts the token itself."""
    return reader.kwargs["window"] - 1 if reader.target is attend else ring.meta["type"].shape[1]
