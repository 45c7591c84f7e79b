"""Which activations are stored in 16 bits: the operands of products and, in bfloat16, their results."""

from operator import getitem
from typing import Any

from torch import fx

from archc.codegen.gpu.nodes import operands, storage
from archc.ir import ops
from archc.ir.op import traits_of
from archc.ir.types import TOKENS, Type
from archc.options import Options
from archc.passes.context import Context
from archc.plugins.collective import COLLECTIVE_OPS


def narrow_activations(graph: fx.Graph, context: Context) -> None:
    """Give such nodes a "storage". The residual stream, router scores and logits stay float32."""
    if not context.narrows_activations or context.options.dtype == "float32":
        return
    options = context.options
    for node in graph.nodes:
        made = node.op == "call_function" and node.target is not ops.reshape and isinstance(node.meta["type"], Type)
        if (
            made
            and node.target not in COLLECTIVE_OPS
            and (_readings(node, options) == {options.dtype} or (options.dtype == "bfloat16" and _is_product(node)))
        ):
            node.meta["storage"] = options.dtype


def _is_product(node: Any) -> bool:
    """Whether it is a sum of products that stays inside the graph. Logits never are."""
    source = node.args[0] if node.target is getitem else node
    traits = traits_of(source)
    if node.meta["place"].wide or (traits.matrix and storage(source.kwargs[traits.matrix]) == "float32"):
        return False
    return traits.sums_products and node.meta["type"].lead == TOKENS and not _leaves(node)


def _leaves(node: fx.Node) -> bool:
    return any(
        user.op == "output" or user.target in COLLECTIVE_OPS or (user.target is ops.reshape and _leaves(user))
        for user in node.users
    )


def _readings(node: fx.Node, options: Options) -> set[str]:
    """The types that the node's readers round it to."""
    found = set()
    for user in node.users:
        if user.target is ops.reshape:
            found |= _readings(user, options)
        elif user.op == "output":
            found.add("float32")
        else:
            arguments = {name for name, operand in operands(user) if operand is node} - {"after"}
            found |= {_reading(user, argument, options) for argument in arguments}
    return found


def _reading(user: Any, argument: str, options: Options) -> str:
    traits, options = traits_of(user), user.meta["place"].within(options)
    if argument in traits.multiplies and options.dtype in traits.narrows_in:
        return options.dtype
    if other := traits.rounds_like.get(argument):
        stored = user.kwargs[other]
        if stored.op == "get_attr":
            return "float32" if storage(stored) == "float32" else options.dtype
        if storage(stored) == "bfloat16":  # the other caches saturate, which a plain store would not
            return "bfloat16"
    return "float32"
