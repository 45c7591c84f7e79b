"""What a build says about itself."""

from collections.abc import Collection, Iterable, Iterator
from math import prod
from typing import Any

from torch import fx

from archc.compiler.subject import Subject
from archc.ir.op import is_external
from archc.options import Options
from archc.plugins.collective import COLLECTIVE_OPS
from archc.weights.formats import stored_bits


def headline(subject: Subject, options: Options) -> str:
    model, origin = subject.model, subject.origin
    what = f"a miniature of {subject.name}" if subject.miniature else f"{subject.name} at full size"
    if options.graph_only:
        weights = "with its weights as inputs"
    elif origin.checkpoint:
        weights = f"with the weights of {origin.checkpoint}"
        weights += f" and the adapter of {origin.adapter}" if origin.adapter else ""
    else:
        weights = f"with seeded random weights (seed {origin.seed})"
    precision = f"{options.dtype}, {options.quantize} weights" if options.quantize else options.dtype
    precision += f", {options.activations} activations" if options.activations else ""
    ranks = f", {options.tensor_parallel} ranks" * (options.tensor_parallel > 1)
    head = " and a prediction head" * bool(model.prediction_head)
    return (
        f"building {what} {weights}\n"
        f"  {len(model.layers)} layers of width {model.width}{head}, {precision}, context {options.max_context:,}, "
        f"target {options.target}{ranks}"
    )


def plugins_by_kind(graphs: Iterable[fx.Graph], kernels: Collection[str]) -> Iterator[str]:
    """One line for each kind of layer, which says which plugins are archc's own kernels."""
    kinds: dict[str, set[str]] = {}
    external: list[Any] = []
    for graph in graphs:
        external += [node.target for node in graph.nodes if is_external(node)]
        for node in graph.nodes:
            plugin = None if node.target in COLLECTIVE_OPS else getattr(node.target, "plugin", None)
            if plugin and node.meta["place"].kind:
                kinds.setdefault(node.meta["place"].kind, set()).add(plugin)
    for kind, plugins in kinds.items():
        forms = {"plugins": plugins & set(kernels), "standard operators": plugins - set(kernels)}
        parts = (f"{form}: {', '.join(sorted(names))}" for form, names in forms.items() if names)
        yield f"  {kind:<{max(map(len, kinds))}}  {'; '.join(parts)}"
    for op in dict.fromkeys(external):
        if kernels and op.plugin not in kernels:
            yield (
                f"note: `{op}` of the package `{op.package}` has no kernel for this target, "
                "so it runs as standard operators between archc's kernels"
            )


def weight_bytes(graph: fx.Graph) -> int:
    """Of a graph after the passes, leaving out a target's padding."""
    bits = 0.0
    for node in graph.find_nodes(op="get_attr"):
        bits += prod(node.meta["recipe"].shape) * stored_bits(node.meta["storage"])
    return int(bits / 8)
