"""Eager execution as the verifier needs it: its graphs, and a look at each operator's operands."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from torch import fx

from archc.blocks.model import Model
from archc.graph.eager import Eager
from archc.graph.lower import lower, prune
from archc.options import Options
from archc.passes.cache_scales import scale_caches
from archc.passes.context import Context
from archc.passes.latents import absorb_latents
from archc.passes.widening import widen_blocks
from archc.plugins.tokenwise import positions
from archc.verification.reference.activations import integer_type, with_rounded_activations
from archc.weights.source import Source


class Reference(Eager):
    """A copy shares the weights that are in memory."""

    before: Callable[[fx.Node, dict[str, Any]], None] | None = None  # sees each operator's arguments

    _skip = 0

    def __init__(self, graph: fx.Graph, source: Source, options: Options) -> None:
        """Weights and activations are quantised as `options` say, until `quantize` is set to None."""
        super().__init__(graph, source, quantize=options.quantize)
        self._options = options

    def skipping(self, skip: int) -> "Reference":
        """A copy in which every call of a row but its first has positions that are `skip` ahead."""
        reference = copy(self)
        reference._skip = skip
        return reference

    def call(self, node: Any, arguments: dict[str, Any]) -> Any:
        if self._skip and node.target is positions:
            arguments = arguments | {"past": arguments["past"] + self._skip * arguments["past"].sign()}
        if self.before:
            self.before(node, arguments)
        # The rounding to int16 in a mended block was not asked for, so it counts as the bundle's error.
        if self.quantize and integer_type(node, self._options, self.source) == "int8":
            arguments = with_rounded_activations(node, arguments, "int8")
        return super().call(node, arguments)


def reference_graph(spec: Model, options: Options, cuts: Sequence[int] = ()) -> fx.Graph:
    """What the model means: no pass has touched it, and its caches are float32."""
    return lower(spec, replace(options, cache_dtype="float32"), cuts)


def far_graph(spec: Model, options: Options, cuts: Sequence[int]) -> fx.Graph:
    """The same for a few tokens far into the context, where expanding a whole cache of latents would take too long."""
    return _rewritten(reference_graph(spec, options, cuts), options, absorb_latents)


def built_graph(spec: Model, options: Options, cuts: Sequence[int]) -> fx.Graph:
    """The graph with the types that a build gives its products and caches."""
    return _rewritten(lower(spec, options, cuts), options, widen_blocks, scale_caches, absorb_latents)


def _rewritten(graph: fx.Graph, options: Options, *rewrites: Callable[[fx.Graph, Context], None]) -> fx.Graph:
    for rewrite in rewrites:
        rewrite(graph, Context(options, Source()))
    prune(graph)
    return graph
