"""What the operator means. Activations are [batch, tokens, ...] and the state is [batch, ...]."""

import torch
from torch import Tensor


def wkv7(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    reads = []
    for t in range(r.shape[1]):
        erased = b[:, t, ..., None] * (a[:, t, :, None] @ state)
        new = w[:, t, ..., None] * state + erased + k[:, t, ..., None] * v[:, t, :, None]
        reads.append((r[:, t, :, None] @ new)[:, :, 0])
        state = new.where((t < lengths)[:, None, None, None], state)  # padding leaves a row's state alone
    return torch.stack(reads, 1), state
