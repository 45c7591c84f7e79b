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
    # A pair is a token and one of its experts. Sorted by expert, each expert's pairs are one matrix product.
    chosen, pairs = ids.flatten().sort(stable=True)
    used, counts = (it.tolist() for it in chosen.unique_consecutive(return_counts=True))
    tokens, share = pairs // ids.shape[-1], shares.flatten()[pairs, None]
    inputs = x.flatten(0, 1).index_select(0, tokens)

    def products(vectors: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Indexing a stack that needs a gradient would make a whole stack of zeros for each expert.
        matrices = weight.unbind() if getattr(weight, "requires_grad", False) else weight
        parts = zip(used, rounded(vectors).split(counts), strict=True)
        result = torch.cat([part @ matrices[expert].T for expert, part in parts])
        return result if bias is None else result + bias[chosen].to(result.dtype)

    def reordered(vectors: Tensor, orders: Tensor | None) -> Tensor:
        return vectors if orders is None else vectors.gather(1, orders[chosen].long())

    inputs = reordered(inputs * share if weigh_input else inputs, order)
    expanding = (gate, gate_bias), (up, up_bias)
    (hidden,) = tokenwise(tuple(products(inputs, it, bias) for it, bias in expanding if it is not None), activation)
    results = products(reordered(hidden, hidden_order), down, down_bias)
    results = results if weigh_input else results * share
    return torch.zeros_like(x).flatten(0, 1).index_add(0, tokens, results).view_as(x)
