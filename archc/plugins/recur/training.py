"""`recur` a chunk of tokens at a time, for `archc.module`. The tests hold it and its gradients to the definition.

Tensors are [batch, heads, chunks, tokens, ...]. Every decay is the exponential of a sum of logs that are not
positive, and never a quotient, so nothing overflows or cancels.
"""

import torch
from torch import Tensor
from torch.nn import functional

CHUNK = 32
CHANNEL_CHUNK = 8  # where channels decay apart, a chunk takes tokens x tokens x channels of memory
FORGOTTEN = -200.0  # a log decay whose exponential is zero


def recur(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor, lengths: Tensor, *, decay: Tensor | None, beta: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens, heads = v.shape[1:3]
    by_channel = decay is not None and decay.shape[-1] > 1
    size = CHANNEL_CHUNK if by_channel else CHUNK
    real = (torch.arange(tokens, device=v.device) < lengths[:, None])[..., None, None]

    def chunks(x: Tensor) -> Tensor:
        """Padding becomes zeros, which neither write nor decay."""
        x = functional.pad(x.where(real, 0.0), (0, 0, 0, 0, 0, -tokens % size))
        return x.unflatten(1, (-1, size)).permute(0, 3, 1, 2, 4).repeat_interleave(heads // x.shape[2], 1)

    q, k, v = chunks(q), chunks(k), chunks(v)
    logs = torch.zeros_like(v[..., :1]) if decay is None else chunks(decay.clamp_min(FORGOTTEN))
    upto = torch.ones(size, size, dtype=v.dtype, device=v.device).tril()  # [i, j]: j is at or before i
    from_start, to_end = (upto @ logs).exp(), ((1 - upto) @ logs).exp()
    between = upto[:, None] * (1 - upto)  # [i, j, t]: j < t <= i
    fading = (between.flatten(0, 1) @ logs).exp().unflatten(-2, (size, size))

    def overlaps(x: Tensor) -> Tensor:
        """x[i] . k[j] times the decay from token j to token i, for j <= i."""
        if by_channel:
            return (x[..., None, :] * k[..., None, :, :] * fading).sum(-1) * upto
        return (x @ k.mT) * fading[..., 0] * upto

    # A chunk's tokens write v - erased @ S, where S is the state at its start.
    erased = None
    if beta is not None:
        beta = chunks(beta[..., None])
        system, sides = (beta * overlaps(k)).tril(-1), beta * torch.cat([v, k * from_start], -1)
        solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
        v, erased = solved[..., : v.shape[-1]], solved[..., v.shape[-1] :].unbind(2)

    starts, writes = [], []
    steps = (x.unbind(2) for x in (v, (k * to_end).mT, from_start[..., -1, :, None]))
    for index, (write, keys, kept) in enumerate(zip(*steps, strict=True)):
        starts.append(state)
        writes.append(write if erased is None else write - erased[index] @ state)
        state = state * kept + keys @ writes[-1]
    out = (q * from_start) @ torch.stack(starts, 2) + overlaps(q) @ torch.stack(writes, 2)
    return out.flatten(2, 3)[:, :, :tokens].transpose(1, 2), state
