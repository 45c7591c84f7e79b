"""Which activations are stored in 16 bits: the operands of products and, in bfloat16, their results."""

from operator import getitem
from typing import Any

from torch import fx

from archc.codegen.gpu.nodes import operands, storage
from archc.ir import ops
from archc.ir.types import TOKENS, Type
from archc.options import Options
from archc.passes.context import Context

# The arguments that kernels take as operands of products in the build's dtype.
MULTIPLIED = {"attend": {"q"}, "attend_latent": {"q"}, "select": {"q"}}
# Those that they round as the named argument is stored.
ROUNDED_AS = {
    "linear": {"x": "weight"},
    "experts": {"x": "up"},
    "attend": {"new_keys": "ring_keys", "new_values": "ring_keys"},
    "append": {"new": "cache"},
    "write_ring": {"new": "ring"},
}


def narrow_activations(graph: fx.Graph, context: Context) -> None:
    """Give such nodes a "storage". The residual stream, router scores and logits stay float32."""
    if not context.narrows_activations or context.options.dtype == "float32":
        return
    options = context.options
    for node in graph.nodes:
        made = node.op == "call_function" and node.target is not ops.reshape and isinstance(node.meta["type"], Type)
        if made and (
            _readings(node, options) == {options.dtype} or (options.dtype == "bfloat16" and _is_product(node))
        ):
            node.meta["storage"] = options.dtype


def _is_product(node: Any) -> bool:
    """Whether it is a sum of products that stays inside the graph. Logits never are."""
    source = node.args[0] if node.target is getitem else node
    if node.meta["place"].wide or (source.target.name == "linear" and storage(source.kwargs["weight"]) == "float32"):
        return False
    inside = node.meta["type"].lead == TOKENS and not _leaves(node)
    return inside and source.target.name in ("linear", "experts", "attend", "attend_latent", "convolve", "recur")


def _leaves(node: fx.Node) -> bool:
    return any(user.op == "output" or (user.target is ops.reshape and _leaves(user)) for user in node.users)


def _readings(node: fx.Node, options: Options) -> set[str]:
    """The types that the node's readers round it to."""
    found = set()
    for user in node.users:
        if user.target is ops.reshape:
            found |= _readings(user, options)
        elif user.op == "output":
            found.add("float32")
        else:
            found |= {_reading(user, name, options) for name, it in operands(user) if it is node and name != "after"}
    return found


def _reading(user: Any, argument: str, options: Options) -> str:
    name, options = user.target.name, user.meta["place"].within(options)
    if argument in MULTIPLIED.get(name, ()) or (
        name == "recur" and argument in ("q", "k", "v") and options.dtype == "bfloat16"
    ):
        return options.dtype
    if other := ROUNDED_AS.get(name, {}).get(argument):
        stored = user.kwargs[other]
        if stored.op == "get_attr":
            return "float32" if storage(stored) == "float32" else options.dtype
        if storage(stored) == "bfloat16":  # the other caches saturate, which a plain store would not
            return "bfloat16"
    return "float32"
