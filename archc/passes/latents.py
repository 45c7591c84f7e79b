"""Attend to MLA's latents directly."""

from torch import fx

from archc.graph.lower import GraphRecorder
from archc.ir import ops
from archc.passes.context import Context
from archc.plugins.attend import attend, attend_latent
from archc.plugins.linear import linear
from archc.weights.recipes import Computed, Recipe


def absorb_latents(graph: fx.Graph, context: Context) -> None:
    """attend_latent(q, cache, [K; V]) -> V attend([K'q_content, q_shared], cache).

    The cache is never expanded, and every head reads the same keys. The matrices are sliced and not multiplied
    into their neighbours, so nothing is rounded twice.
    """
    recorder = GraphRecorder(graph)
    for node in graph.find_nodes(op="call_function", target=attend_latent):
        is_wider = node.kwargs["up"].meta["recipe"].role == "exact"  # with an adapter; only `linear` takes such
        if context.expands_latents and node.kwargs["selection"] is None and not is_wider:
            continue  # the target chooses between the two forms at each call
        given = recorder.arguments(node)
        q, cache, up = given.pop("q"), given.pop("cache"), given.pop("up")
        rank = up.shape[2]
        shared = cache.shape[2] - rank
        with recorder.before(node):
            to_latent, to_value = map(recorder.recipe, _halves(up.node.meta["recipe"], q.shape[1] - shared))
            if shared:
                content, rotary = q.split(q.shape[1] - shared, shared)
                absorbed = ops.concat((linear(content, to_latent), rotary), -1)
            else:
                absorbed = linear(q, to_latent)
            mixed = attend(absorbed, keys=cache, value_dim=rank, **given)
            node.replace_all_uses_with(linear(mixed, to_value).node)


def _halves(up: Recipe, content: int) -> tuple[Recipe, Recipe]:
    heads, rows, rank = up.shape
    return (
        Computed(f"{up.name}.keys", (heads, rank, content), up.role, lambda *at: up.read(*at)[:, :content].mT),
        Computed(f"{up.name}.values", (heads, rows - content, rank), up.role, lambda *at: up.read(*at)[:, content:]),
    )
