"""Keep sensitive blocks in a wider type than the rest of the model."""

from dataclasses import replace

from torch import fx

from archc.passes.context import Context


def widen_blocks(graph: fx.Graph, context: Context) -> None:
    """Mark the nodes of `options.wide_blocks`, and give their caches and those of `options.wide_caches` wider types.

    Later passes and the backends read the mark, which is `Place.wide`.
    """
    options = context.options
    cache_dtypes = dict.fromkeys(options.wide_caches, options.dtype) | dict.fromkeys(options.wide_blocks, "float32")
    for node in graph.nodes:
        if (place := node.meta.get("place")) is None:
            continue
        if place.block in options.wide_blocks:
            node.meta["place"] = replace(place, wide=True)
        if "state" in node.meta and node.meta["state"].dtype == options.cache_dtype != "float32":
            _retype(node, cache_dtypes.get(place.block, options.cache_dtype))


def _retype(state: fx.Node, dtype: str) -> None:
    writes = [user for user in state.users if user.meta.get("type") == state.meta["type"]]
    for node in (state, *writes):
        node.meta["type"] = replace(node.meta["type"], dtype=dtype)
    state.meta["state"] = replace(state.meta["state"], dtype=dtype)
