"""What a mixture of experts means."""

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
) -> Tensor:
    # A pair is a token and one of its experts. Sorted by expert, each expert's pairs are one matrix product.
    chosen, pairs = ids.flatten().sort(stable=True)
    used, counts = (it.tolist() for it in chosen.unique_consecutive(return_counts=True))
    tokens, share = pairs // ids.shape[-1], shares.flatten()[pairs, None]
    inputs = x.flatten(0, 1).index_select(0, tokens)

    def products(vectors: Tensor, weight: Tensor) -> Tensor:
        # Indexing a stack that needs a gradient would make a whole stack of zeros for each expert.
        matrices = weight.unbind() if getattr(weight, "requires_grad", False) else weight
        return torch.cat([part @ matrices[expert].T for expert, part in zip(used, vectors.split(counts), strict=True)])

    inputs = inputs * share if weigh_input else inputs
    (hidden,) = tokenwise(tuple(products(inputs, weight) for weight in (gate, up) if weight is not None), activation)
    results = products(hidden, down) if weigh_input else products(hidden, down) * share
    return torch.zeros_like(x).flatten(0, 1).index_add(0, tokens, results).view_as(x)
