"""The reference with a build's rounding and nothing else, which shows how much a model amplifies rounding."""

from typing import Any

import torch
from torch import Tensor, fx

from archc.graph.eager import Eager, Observer, torch_dtype
from archc.ir.op import traits_of
from archc.ir.ops import phases
from archc.ir.types import Weight
from archc.options import Options
from archc.runtime.runners.base import Arrays, Memory
from archc.verification.reference.activations import integer_type, with_rounded_activations
from archc.weights.branches import Branch
from archc.weights.formats import plain_storage, quantized_as
from archc.weights.source import Source

# Sums in float32 depend on their order. Operands that lose two bits stand in for that.
FLOAT32_BITS = 22


class Rounded(Eager):
    """A runner with taps. `graph` has the build's wide blocks and cache scales.

    Two kernels round differently, by chance. Each `draw` is another such chance. A `foreign` implementation is also
    taken to compute rotary angles in float32.
    """

    def __init__(
        self, graph: fx.Graph, source: Source, options: Options, *, draw: int = 0, foreign: bool = False
    ) -> None:
        super().__init__(graph, _RoundedWeights(source, graph, options), quantize=options.quantize)
        self._room = 0  # it is called too few times for large weights to be worth keeping
        self._source, self._options, self._foreign = source, options, foreign
        self._dither = 2.0 ** (draw * 0.382 % 1)  # moves the grid that operands round to

    def step(self, inputs: Arrays, memory: Memory, observe: Observer | None = None) -> Arrays:
        taps = {}

        def keep(name: str, node: fx.Node, arguments: dict[str, Any], value: Tensor) -> Tensor:
            taps[name] = value.numpy()
            return value

        return super().step(inputs, memory, keep) | taps

    def call(self, node: Any, arguments: dict[str, Any]) -> Any:
        if self._foreign and node.target is phases:
            speeds, learned = torch.tensor(arguments["frequencies"]), arguments["log_factors"]
            angles = arguments["positions"][..., None] * (speeds if learned is None else speeds * learned.exp())
            return arguments["amplitude"] * torch.stack([angles.cos(), angles.sin()], -2)
        integers = integer_type(node, self._options, self._source)
        if multiplied := traits_of(node).multiplies:
            dtype = "float32" if _has_exact_weight(node) else node.meta["place"].within(self._options).dtype
            if integers == "int8":
                dtype = "bfloat16"  # which tips some ties at every token, as a kernel's own inputs may
            given = (name for name in multiplied if arguments[name] is not None)
            arguments = arguments | {name: self._round(arguments[name], dtype) for name in given}
        return super().call(node, with_rounded_activations(node, arguments, integers) if integers else arguments)

    def _round(self, x: Tensor, dtype: str) -> Tensor:
        if dtype != "float32":
            return (x / self._dither).to(torch_dtype(dtype)).float() * self._dither
        mantissa, exponent = (x / self._dither).frexp()
        return torch.ldexp((mantissa * 2**FLOAT32_BITS).round(), exponent - FLOAT32_BITS) * self._dither


class _RoundedWeights(Source):
    """Rounds each weight to the dtype that a bundle stores it in. Eager itself rounds those that are quantised."""

    def __init__(self, source: Source, graph: fx.Graph, options: Options) -> None:
        self.source, self.calibrated, self.importance = source, source.calibrated, source.importance
        self.dtypes = {
            node.target: torch_dtype(plain_storage(role, node.meta["place"].within(options).dtype))
            for node in graph.find_nodes(op="get_attr")
            if not quantized_as(role := node.meta["recipe"].role, options.quantize)
        }

    def read(self, weight: Weight, start: int, stop: int) -> Tensor:
        if branch := self.branch(weight):
            return branch.added_to(self.read(branch.base, start, stop), start, stop)
        rows = self.source.read(weight, start, stop)
        return rows if self.is_replaced(weight) else rows.to(self.dtypes.get(weight.name, rows.dtype))

    def branch(self, weight: Weight) -> Branch | None:
        return self.source.branch(weight)

    def is_replaced(self, weight: Weight) -> bool:
        return self.source.is_replaced(weight)


def _has_exact_weight(node: Any) -> bool:
    """Routers, for one, multiply in float32 at any dtype."""
    matrix = traits_of(node).matrix
    return matrix is not None and node.kwargs[matrix].meta["recipe"].role == "exact"
