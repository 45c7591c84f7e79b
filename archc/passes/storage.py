"""Decide how each weight is stored."""

from torch import fx

from archc.graph.lower import GraphRecorder
from archc.passes.context import Context
from archc.plugins.tokenwise import embed
from archc.weights.formats import plain_storage, quantized_as
from archc.weights.recipes import Original, Recipe


def choose_storage(graph: fx.Graph, context: Context) -> None:
    """Give every weight a "storage": a dtype's name or a quantised format.

    `--quantize` comes first, then the checkpoint's own FP8 or FP4 if the target holds it, then the build's dtype.
    Tables that are looked up are never quantised, so a tied embedding and its quantised head part ways.
    """
    recorder = GraphRecorder(graph)
    for node in graph.find_nodes(op="get_attr"):
        recipe = node.meta["recipe"]
        wide = any(user.meta["place"].wide for user in node.users)
        plain = plain_storage(recipe.role, "float32" if wide else context.options.dtype)
        node.meta["storage"] = _quantized(recipe, context) or plain
        for user in [user for user in node.users if user.target is embed and node.meta["storage"] != plain]:
            with recorder.before(user):
                table = recorder.recipe(recipe).node
            table.meta["storage"] = plain
            user.replace_input_with(node, table)


def _quantized(recipe: Recipe, context: Context) -> str | None:
    if requested := quantized_as(recipe.role, context.options.quantize):
        return requested
    if isinstance(recipe, Original) and recipe.role == "matrix":
        stored = context.source.format(recipe.weight)
        return stored if stored in context.formats else None
    return None
