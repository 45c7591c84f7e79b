"""The reference with a build's rounding and nothing else, which shows how much a model amplifies rounding."""

from collections import ChainMap
from typing import Any

import torch
from torch import Tensor, fx

from archc.graph.eager import Eager, Observer
from archc.ir.ops import phases
from archc.ir.signature import Signature
from archc.runtime.runner import Arrays, Memory

# Significant bits of a product's operands. For float32, two fewer stand in for another order of summation.
BITS = {"float32": 22, "float16": 11, "bfloat16": 8}
PRODUCTS = ("linear", "experts", "attend", "select", "recur")  # plugins


class Rounded(Eager):
    """A runner with taps, for rows of at most `length` tokens. `signature` has the build's own cache dtype.

    It can stand for a `foreign` implementation, which is also taken to compute rotary angles in float32.
    """

    def __init__(self, reference: Eager, signature: Signature, dtype: str, length: int, foreign: bool = False) -> None:
        vars(self).update(vars(reference))  # so that the two share the weights that are in memory
        self.signature, self._scale, self._length, self._foreign = signature, 2.0 ** BITS[dtype], length, foreign

    def step(self, inputs: Arrays, memory: Memory, observe: Observer | None = None) -> Arrays:
        taps = {}

        def keep(name: str, node: fx.Node, arguments: dict[str, Any], value: Tensor) -> Tensor:
            taps[name] = value.numpy()
            return value

        return super().step(inputs, memory, keep) | taps

    def _call(self, node: Any, values: Any, observe: Observer | None) -> Any:
        if self._foreign and node.target is phases:
            angles = values[node.kwargs["positions"]][..., None] * torch.tensor(node.kwargs["frequencies"])
            return node.kwargs["amplitude"] * torch.stack([angles.cos(), angles.sin()], -2)
        if getattr(node.target, "plugin", None) in PRODUCTS and not _has_exact_weight(node):
            activations = [it for name in ("x", "q", "k", "v") if (it := node.kwargs.get(name))]
            values = ChainMap({it: self._round(values[it]) for it in activations}, values)
        return super()._call(node, values, observe)

    def _round(self, x: Tensor) -> Tensor:
        mantissa, exponent = x.frexp()
        return torch.ldexp((mantissa * self._scale).round() / self._scale, exponent)


def _has_exact_weight(node: fx.Node) -> bool:
    """Routers, for one, multiply in float32 at any dtype."""
    weight = node.kwargs.get("weight")
    return isinstance(weight, fx.Node) and weight.meta["recipe"].role == "exact"
