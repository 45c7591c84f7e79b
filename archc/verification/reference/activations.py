"""How the references round activations, for a build whose activations are int8.

They round the same operands in the same groups as archc's kernels and ONNX Runtime's. An input that differs in its last
bit may still fall on the other side of a tie, and the next product then meets more such ties, so the two never agree
more closely than the rounding itself allows. That is why such a build has a row of its own in the tolerances.
"""

from functools import partial
from typing import Any

from torch import fx

from archc.ir.op import traits_of
from archc.options import Options
from archc.plugins.experts import experts
from archc.weights.quantize import round_activations
from archc.weights.source import Source


def integer_type(node: fx.Node, options: Options, source: Source) -> str | None:
    """What the node's products round their inputs to, if they are products of integers."""
    traits = traits_of(node)
    if not (options.activations and traits.matrix and traits.multiplies):
        return None
    weight: Any = node.kwargs[traits.matrix]
    if not weight.meta["recipe"].rounded_to(source, options.quantize):
        return None
    return options.wide_activations if node.meta["place"].block in options.wide_blocks else options.activations


def with_rounded_activations(node: fx.Node, arguments: dict[str, Any], kind: str) -> dict[str, Any]:
    """The arguments for the operator's definition."""
    if node.target is experts:
        return arguments | {"rounded": partial(round_activations, kind=kind)}
    return arguments | {"x": round_activations(arguments["x"], kind)}
