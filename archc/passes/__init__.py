"""The graph rewrites between lowering and a backend, in order."""

from collections.abc import Callable

from torch import fx

from archc.graph.lower import prune
from archc.passes.cache_scales import scale_caches
from archc.passes.context import Context
from archc.passes.fold_constants import fold_constants
from archc.passes.fuse_tokenwise import fuse_tokenwise
from archc.passes.hoist_pick import hoist_pick
from archc.passes.latents import absorb_latents
from archc.passes.phases import tabulate_phases
from archc.passes.projections import merge_projections
from archc.passes.storage import choose_storage
from archc.passes.widening import widen_blocks

PASSES: tuple[Callable[[fx.Graph, Context], None], ...] = (
    widen_blocks,
    scale_caches,
    absorb_latents,
    tabulate_phases,
    fold_constants,
    hoist_pick,
    choose_storage,  # after every pass that makes a weight
    merge_projections,  # needs to know the storage
    fuse_tokenwise,  # last, since it hides the primitives
)


def optimize(graph: fx.Graph, context: Context, after: Callable[[str, fx.Graph], None] = lambda *_: None) -> fx.Graph:
    """Run every pass on the graph, in place. `after` sees it after each."""
    for rewrite in PASSES:
        rewrite(graph, context)
        prune(graph)
        graph.lint()
        after(rewrite.__name__, graph)
    return graph
