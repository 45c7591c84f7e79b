"""A graph, at any point in the passes, as a torch.fx.GraphModule of `torch.ops.archc` calls."""

from collections.abc import Collection
from operator import getitem
from typing import Any

from torch import fx, nn

from archc.graph.library import as_torch_call
from archc.graph.lower import results
from archc.ir.signature import TAP
from archc.weights.source import Source


def graph_module(graph: fx.Graph, source: Source | None, outputs: Collection[str] = ()) -> fx.GraphModule:
    """A module from a dict of the inputs and the state to a dict of the `outputs`: by default, all but the taps.

    It holds the weights of `source` in float32. With no source it has no weights, and takes each in the same dict,
    under the name of its node. Inputs that no output needs may be left out.
    """
    root, copy = nn.Module(), fx.Graph()
    inputs = copy.placeholder("inputs")
    nodes: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node.op == "get_attr" and source is not None:
            root.register_buffer(f"weight_{node.name}", node.meta["recipe"].whole(source))
            nodes[node] = copy.create_node("get_attr", f"weight_{node.name}", name=node.name)
        elif node.op in ("placeholder", "get_attr"):
            key = node.target if node.op == "placeholder" else node.name
            nodes[node] = copy.create_node("call_function", getitem, (inputs, key), name=node.name)
        elif node.target is getitem:
            nodes[node] = copy.call_function(getitem, (nodes[node.args[0]], node.args[1]))
        elif node.op == "call_function":
            target, arguments = as_torch_call(node)
            kwargs: Any = fx.map_arg(arguments, nodes.__getitem__)
            nodes[node] = copy.create_node("call_function", target, kwargs=kwargs, name=node.name)
    named = results(graph)
    copy.output({name: nodes[named[name]] for name in outputs or [name for name in named if not name.startswith(TAP)]})
    copy.eliminate_dead_code()
    return fx.GraphModule(root, copy)
