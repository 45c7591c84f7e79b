"""A rank's share of a model, for `archc cost`."""

from collections import defaultdict

from archc.blocks.model import Model
from archc.cost.ranks import RankShare
from archc.graph.lower import lower, prune
from archc.options import Options
from archc.passes.context import Context
from archc.passes.ranks import rank_graphs
from archc.passes.storage import choose_storage
from archc.plugins.collective import all_gather, all_reduce
from archc.weights.recipes import Part
from archc.weights.source import Source


def share_of(model: Model, options: Options) -> RankShare:
    """It splits the model as a build does, but makes only the first rank's graph."""
    graph = lower(model, options)
    choose_storage(graph, Context(options, Source()))
    prune(rank := next(rank_graphs(graph, options.tensor_parallel)))
    fractions: dict[str, float] = defaultdict(float)
    for node in rank.find_nodes(op="get_attr"):
        recipe = node.meta["recipe"]
        part = len(recipe.indices) / recipe.of_whole.shape[recipe.axis] if isinstance(recipe, Part) else 1.0
        fractions[recipe.name] = max(fractions[recipe.name], part)
    whole = {node.target: node.meta["type"].size for node in graph.find_nodes(op="placeholder")}
    for node in rank.find_nodes(op="placeholder"):
        fractions[node.target] = node.meta["type"].size / whole[node.target]
    reduced, gathered = (
        tuple(node.all_input_nodes[0].meta["type"].size for node in rank.find_nodes(op="call_function", target=op))
        for op in (all_reduce, all_gather)
    )
    of_head = share_of(model.predictor, options) if not model.owner and model.predictor else None
    return RankShare(options.tensor_parallel, dict(fractions), reduced, gathered, of_head)
