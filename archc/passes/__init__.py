"""The graph rewrites between lowering and a backend, in order."""

from collections.abc import Callable

from torch import fx

from archc.graph.check import check
from archc.graph.lower import prune
from archc.passes.adapters import branch_adapters
from archc.passes.cache_scales import scale_caches
from archc.passes.context import Context
from archc.passes.fold_constants import fold_constants
from archc.passes.fuse_tokenwise import fuse_tokenwise
from archc.passes.hoist_pick import hoist_pick
from archc.passes.latents import absorb_latents
from archc.passes.narrowing import narrow_activations
from archc.passes.phases import tabulate_phases
from archc.passes.projections import merge_projections
from archc.passes.ranks import split_ranks
from archc.passes.reach import limit_reach
from archc.passes.scattered_groups import sort_groups
from archc.passes.stages import cut_stages
from archc.passes.storage import choose_storage
from archc.passes.widening import widen_blocks

# A pass edits its graph in place, or returns the graphs that take its place.
PASSES: tuple[Callable[[fx.Graph, Context], list[fx.Graph] | None], ...] = (
    cut_stages,
    widen_blocks,
    scale_caches,
    branch_adapters,
    absorb_latents,
    tabulate_phases,
    fold_constants,
    hoist_pick,
    choose_storage,  # after every pass that makes a weight
    sort_groups,
    split_ranks,  # keeps the groups of a packed matrix whole, so needs to know the storage too
    merge_projections,  # needs to know the storage
    fuse_tokenwise,  # hides the primitives from later passes
    narrow_activations,  # of the fused nodes, whose results are what is stored
    limit_reach,  # of the nodes that will run
)


def run_passes(
    graph: fx.Graph, context: Context, after: Callable[[str, fx.Graph], None] = lambda *_: None
) -> list[fx.Graph]:
    """Run every pass, and return the graph of each rank of each stage. `after` sees each graph after each pass."""
    graphs = [graph]
    for rewrite in PASSES:
        graphs = [result for graph in graphs for result in rewrite(graph, context) or [graph]]
        for graph in graphs:
            prune(graph)
            after(rewrite.__name__, graph)  # first, so that a faulty graph can be dumped
            check(graph, f"after the pass {rewrite.__name__}")
    return graphs


def optimize(graph: fx.Graph, context: Context) -> fx.Graph:
    """Run every pass on a graph of one stage, in place."""
    (optimized,) = run_passes(graph, context)
    return optimized
