"""What `linear` means."""

import torch
from torch import Tensor

PIECE = 2**24  # elements of a weight in memory at once, when it is read on demand


def linear(x: Tensor, weight: Tensor) -> Tensor:
    if isinstance(weight, Tensor):
        x = x.to(weight.dtype)
        return x @ weight.T if weight.ndim == 2 else torch.einsum("btgi,goi->btgo", x, weight)
    if len(weight.shape) == 3:
        return torch.stack([x[..., group, :] @ weight[group].T for group in range(len(weight))], -2)
    rows = max(1, PIECE // weight.shape[1])
    return torch.cat([x @ weight[start : start + rows].T for start in range(0, len(weight), rows)], -1)


def adapted_linear(
    x: Tensor, weight: Tensor, right: Tensor, left: Tensor, sizes: tuple[int, ...], ranks: tuple[int, ...]
) -> Tensor:
    runs = zip(linear(x, right).split(list(ranks), -1), left[:].split(list(sizes), -1), ranks, strict=True)
    return linear(x, weight) + torch.cat([reduced @ factor[:rank] for reduced, factor, rank in runs], -1)


def reorder(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(-1, order[:].long().expand_as(x))
