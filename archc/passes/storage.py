"""Decide how each weight is stored."""

from typing import Any

from torch import fx

from archc.errors import ArchcError
from archc.graph.lower import GraphRecorder
from archc.graph.memory import torch_dtype
from archc.ir.op import traits_of
from archc.passes.context import Context
from archc.plugins.experts import experts
from archc.plugins.tokenwise import embed
from archc.weights.formats import plain_storage, quantized_as
from archc.weights.recipes import AsStored, Original
from archc.weights.source import Source


def choose_storage(graph: fx.Graph, context: Context) -> None:
    """Give every weight a "storage": a dtype's name or a quantised format.

    `--quantize` comes first, then the checkpoint's own format if the target holds it, then the build's dtype.
    A tied embedding and its quantised head part ways, unless the target looks rows up in the packed table.
    """
    recorder = GraphRecorder(graph)
    for node in graph.find_nodes(op="get_attr"):
        recipe = node.meta["recipe"]
        wide = any(user.meta["place"].wide for user in node.users) and not _stays_narrow(node, context)
        plain = plain_storage(recipe.role, "float32" if wide else context.options.dtype)
        rounded = recipe.rounded_to(context.source, context.options.quantize)
        left_out = not rounded and quantized_as(recipe.role, context.options.quantize)
        if context.options.activations and left_out and not context.mixes_activations:
            raise ArchcError(
                f"--activations {context.options.activations} takes only matrices that --quantize has rounded, but "
                f"`{recipe.name}` stays in the checkpoint's own format; leave out --activations"
            )
        if kept := not rounded and _kept(node, context):
            node.meta["recipe"] = AsStored(recipe.name, recipe.shape, recipe.role, recipe.weight)
        node.meta["storage"] = rounded or kept or plain
        if recipe.role == "tied" or node.meta["storage"] == plain:
            continue
        for user in [user for user in node.users if user.target is embed]:
            with recorder.before(user):
                table = recorder.recipe(recipe).node
            table.meta["storage"] = plain
            user.replace_input_with(node, table)


def _stays_narrow(node: fx.Node, context: Context) -> bool:
    """Whether a wide block's matrix is exact in the build's dtype, and the target can widen it as it multiplies."""
    if not context.widens_matrices or not all(
        traits_of(user).matrix and traits_of(user).multiplies for user in node.users
    ):
        return False
    return node.meta["recipe"].read(context.source, 0, 1).dtype == torch_dtype(context.options.dtype)


def _kept(node: fx.Node, context: Context) -> str | None:
    """The checkpoint's own format, if the weight can stay in it."""
    recipe, source = node.meta["recipe"], context.source
    if not isinstance(recipe, Original) or recipe.role not in ("matrix", "sensitive", "head", "tied"):
        return None
    if (stored := source.format(recipe.weight)) not in context.formats:
        return None
    if recipe.role == "tied" and source.order(recipe.weight) is not None:
        return None  # a look-up would give its row in the order of the groups
    for user in node.users:
        pair = [user.kwargs.get(name) for name in ("gate", "up")]
        if user.target is experts and node in pair and all(pair) and not _alike(source, *pair):
            return None  # one kernel multiplies the same vectors by both
    return stored


def _alike(source: Source, *nodes: Any) -> bool:
    weights = [node.meta["recipe"].weight for node in nodes]
    orders = {order if order is None else order.numpy().tobytes() for order in map(source.order, weights)}
    return len(orders) == len(set(map(source.format, weights))) == 1
