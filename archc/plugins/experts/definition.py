"""What a mixture of experts means."""

from collections.abc import Callable

import torch
from torch import Tensor, fx

from archc.plugins.tokenwise.definition import tokenwise


def experts(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    *,
    gate: Tensor | None,
    up: Tensor,
    down: Tensor,
    activation: fx.Graph,
    weigh_input: bool,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    order: Tensor | None,
    hidden_order: Tensor | None,
    rounded: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """`rounded` is no operand: it lets the verifier round the inputs of every product, as some kernels do."""
    pairs = _Pairs(ids)
    tokens, share = pairs.places // ids.shape[-1], shares.flatten()[pairs.places, None]
    inputs = x.flatten(0, 1).index_select(0, tokens)

    def products(vectors: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = pairs.products(rounded(vectors), weight)
        return result if bias is None else result + bias[pairs.experts].to(result.dtype)

    inputs = pairs.reordered(inputs * share if weigh_input else inputs, order)
    expanding = (gate, gate_bias), (up, up_bias)
    expanded = tuple(products(inputs, weight, bias) for weight, bias in expanding if weight is not None)
    (hidden,) = tokenwise(expanded, activation)
    results = products(pairs.reordered(hidden, hidden_order), down, down_bias)
    results = results if weigh_input else results * share
    return torch.zeros_like(x).flatten(0, 1).index_add(0, tokens, results).view_as(x)


def expert_linear(x: Tensor, ids: Tensor, weight: Tensor, order: Tensor | None) -> Tensor:
    pairs = _Pairs(ids)
    inputs = x.flatten(0, -2).index_select(0, pairs.places if x.ndim == 4 else pairs.places // ids.shape[-1])
    results = pairs.products(pairs.reordered(inputs, order), weight)
    return results.index_select(0, pairs.places.argsort()).unflatten(0, ids.shape)


class _Pairs:
    """A pair is a token and one of its experts. Sorted by expert, each expert's pairs are one matrix product."""

    def __init__(self, ids: Tensor) -> None:
        self.experts, self.places = ids.flatten().sort(stable=True)
        self._used, self._counts = (part.tolist() for part in self.experts.unique_consecutive(return_counts=True))

    def products(self, vectors: Tensor, weight: Tensor) -> Tensor:
        # Indexing a stack that needs a gradient would make a whole stack of zeros for each expert.
        matrices = weight.unbind() if getattr(weight, "requires_grad", False) else weight
        parts = zip(self._used, vectors.split(self._counts), strict=True)
        return torch.cat([part @ matrices[expert].T for expert, part in parts])

    def reordered(self, vectors: Tensor, orders: Tensor | None) -> Tensor:
        return vectors if orders is None else vectors.gather(1, orders[self.experts].long())
