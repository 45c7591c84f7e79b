"""What compression means."""

import torch
from torch import Tensor

from archc.plugins.cache.definition import recent, spans


def compress(
    new: Tensor, ring: Tensor, bias: Tensor | None, past: Tensor, lengths: Tensor, *, rate: int, overlap: bool
) -> Tensor:
    wide = new.shape[-1] if bias is None else bias.shape[1]
    width = wide // (1 + overlap)
    out = new.new_zeros(len(new), -(-new.shape[1] // rate), width)
    for rows, start, end in spans(past, lengths):
        first = max(0, start // rate - overlap)
        tokens = recent(ring[rows], new[rows], start, first * rate, end)[:, 0, : (end // rate - first) * rate]
        groups = tokens.unflatten(1, (-1, rate))
        pooled = (groups.mean(2) if bias is None else _gated(groups, bias, overlap))[:, start // rate - first :]
        out[rows, : pooled.shape[1]] = pooled
    return out


def _gated(groups: Tensor, bias: Tensor, overlap: bool) -> Tensor:
    values, gates = groups.chunk(2, -1)  # [rows, groups, rate, wide]
    gates = gates + bias
    if overlap:
        values, gates = _with_previous(values, 0.0), _with_previous(gates, -torch.inf)
    return (values * gates.softmax(2)).sum(2)


def _with_previous(groups: Tensor, missing: float) -> Tensor:
    early, late = groups.chunk(2, -1)
    return torch.cat([torch.cat([torch.full_like(early[:, :1], missing), early[:, :-1]], 1), late], 2)
