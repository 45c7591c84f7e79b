"""How the references round activations, for a build with `--activations int8`.

They round the same operands in the same groups as the kernels. An input that differs in its last bit may still fall on
the other side of a tie, and the next product then meets more such ties, so the two never agree more closely than the
rounding itself allows. That is why such a build has a row of its own in the tolerances.
"""

from typing import Any

from torch import fx

from archc.options import Options
from archc.plugins.experts import experts
from archc.plugins.linear import linear
from archc.weights.formats import quantized_as
from archc.weights.quantize import round_activations


def has_integer_products(node: fx.Node, options: Options) -> bool:
    if (
        not options.activations
        or node.target not in (linear, experts)
        or node.meta["place"].block in options.wide_blocks
    ):
        return False
    weight: Any = node.kwargs["weight" if node.target is linear else "up"]
    return bool(quantized_as(weight.meta["recipe"].role, options.quantize))


def with_rounded_activations(node: fx.Node, arguments: dict[str, Any], options: Options) -> dict[str, Any]:
    """The arguments for the operator's definition."""
    if not has_integer_products(node, options):
        return arguments
    if node.target is experts:
        return arguments | {"rounded": round_activations}
    return arguments | {"x": round_activations(arguments["x"])}
