"""What the recurrences mean, a token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from archc.plugins.cache.definition import recent, spans


def convolve(
    new: Tensor,
    ring: Tensor,
    weight: Tensor,
    past: Tensor,
    lengths: Tensor,
    bias: Tensor | None,
    silu: bool,
    dilation: int,
) -> Tensor:
    out = torch.zeros_like(new[:, :, 0])
    for rows, start, end in spans(past, lengths):
        first = start - (len(weight) - 1) * dilation
        inputs = recent(ring[rows], new[rows], start, max(first, 0), end)[:, 0]
        inputs = functional.pad(inputs, (0, 0, max(-first, 0), 0))
        terms = (inputs.narrow(1, tap * dilation, end - start) * factor for tap, factor in enumerate(weight))
        out[rows, : end - start] = sum(terms, new.new_zeros(()) if bias is None else bias)
    return functional.silu(out) if silu else out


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
    batch, tokens, heads = *q.shape[:2], state.shape[1]

    def rows(x: Tensor, steps: int = steps) -> Tensor:
        """[batch, tokens, steps, heads, 1, width]."""
        x = x.unflatten(2, (steps, -1))
        return x.repeat_interleave(heads // x.shape[3], 3)[..., None, :]

    erase = k if erase is None and beta is not None else erase
    queries, keys, values = rows(q, 1), rows(k), rows(v)
    erasers, betas = (None if x is None else rows(x) for x in (erase, None if beta is None else beta[..., None]))
    out = v.new_zeros(batch, tokens, heads, v.shape[3])
    for t in range(tokens):
        s = state if decay is None else state * decay[:, t, ..., None].exp()
        for step in range(steps):
            write = values[:, t, step]
            if erasers is not None:
                write = write - erasers[:, t, step] @ (state if erase_first and step == 0 else s)
            s = s + keys[:, t, step].mT * (write if betas is None else betas[:, t, step] * write)
        out[:, t] = (queries[:, t, 0] @ s)[:, :, 0]
        state = s.where((t < lengths)[:, None, None, None], state)
    return out, state


def scan(
    q: Tensor, k: Tensor, v: Tensor, step: Tensor, rates: Tensor, state: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    out = []
    for t, (q_t, k_t, v_t, step_t) in enumerate(zip(*(x[:, :, None].unbind(1) for x in (q, k, v, step)), strict=True)):
        s = (rates * step_t).exp() * state + k_t.mT * (step_t * v_t)
        out.append(q_t @ s)
        state = s.where((t < lengths)[:, None, None], state)
    return torch.cat(out, 1), state


def accumulate(x: Tensor, state: Tensor, lengths: Tensor, wrap: bool) -> tuple[Tensor, Tensor]:
    real = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
    sums = state.double().sum(1, keepdim=True) + x.where(real[..., None], 0.0).double().cumsum(1)
    high = sums.to(state.dtype)
    low = (sums - high).to(state.dtype)
    return torch.stack([high - high.round() if wrap else high, low], 2), torch.stack([high[:, -1], low[:, -1]], 1)
