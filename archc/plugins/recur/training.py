"""`recur` a chunk of tokens at a time, for `archc.module`. The tests hold it and its gradients to the definition.

Tensors are [batch, heads, chunks, tokens, ...]. Every decay is the exponential of a sum of logs that are not
positive, and never a quotient, so nothing overflows or cancels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

CHUNK = 32
CHANNEL_CHUNK = 8  # where channels decay apart, a chunk takes tokens x tokens x channels of memory
FORGOTTEN = -200.0  # a log decay whose exponential is zero


def recur(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    lengths: Tensor,
    *,
    decay: Tensor | None,
    beta: Tensor | None,
    erase: Tensor | None,
    erase_first: bool,
    steps: int,
) -> tuple[Tensor, Tensor]:
    """Each step becomes a token of its own. The first has the decay, and the last one's output is kept."""

    def apart(x: Tensor | None) -> Any:
        return None if x is None else x.unflatten(2, (steps, -1)).flatten(1, 2)

    if decay is not None:
        decay = apart(functional.pad(decay, (0, 0, 0, (steps - 1) * decay.shape[2])))
    q, k, v, beta, erase = q.repeat_interleave(steps, 1), apart(k), apart(v), apart(beta), apart(erase)
    out, state = _by_chunks(q, k, v, state, lengths * steps, decay, beta, erase, erase_first)
    return out[:, steps - 1 :: steps], state


def _by_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    lengths: Tensor,
    decay: Tensor | None,
    beta: Tensor | None,
    erase: Tensor | None,
    erase_first: bool,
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

    def overlaps(x: Tensor, fading: Tensor) -> Tensor:
        """x[i] . k[j] times fading[i, j], for j <= i."""
        if by_channel:
            return (x[..., None, :] * k[..., None, :, :] * fading).sum(-1) * upto
        return (x @ k.mT) * fading[..., 0] * upto

    # A chunk's tokens write v - erased @ S, where S is the state at its start.
    erased = None
    if beta is not None or erase is not None:
        strength, erasers = 1.0 if beta is None else chunks(beta[..., None]), k if erase is None else chunks(erase)
        since, to_read = from_start, fading
        if erase_first:  # token i reads the state as token i - 1 left it
            since, to_read = (upto.tril(-1) @ logs).exp(), fading.roll(1, -3)
        system = (strength * overlaps(erasers, to_read)).tril(-1)
        sides = strength * torch.cat([v, erasers * since], -1)
        solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
        v, erased = solved[..., : v.shape[-1]], solved[..., v.shape[-1] :].unbind(2)

    starts, writes = [], []
    steps = (x.unbind(2) for x in (v, (k * to_end).mT, from_start[..., -1, :, None]))
    for index, (write, keys, kept) in enumerate(zip(*steps, strict=True)):
        starts.append(state)
        writes.append(write if erased is None else write - erased[index] @ state)
        state = state * kept + keys @ writes[-1]
    out = (q * from_start) @ torch.stack(starts, 2) + overlaps(q, fading) @ torch.stack(writes, 2)
    return out.flatten(2, 3)[:, :, :tokens].transpose(1, 2), state
