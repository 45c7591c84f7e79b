"""What the hashes mean."""

import torch
from torch import Tensor
from torch.nn import functional

from archc.plugins.cache.definition import recent, spans
from archc.plugins.ngrams import DIGIT_BITS, DIGITS


def hash_ngrams(
    new: Tensor,
    ring: Tensor,
    multipliers: Tensor,
    past: Tensor,
    lengths: Tensor,
    *,
    sizes: tuple[int, ...],
    stop: int,
    pad: Tensor | None = None,
) -> Tensor:
    factors = (multipliers[:].long() << DIGIT_BITS * torch.arange(DIGITS, device=new.device)).sum(-1)
    order, size = len(factors), torch.tensor(sizes, device=new.device)
    missing = stop if pad is None else int(pad)
    out = new.new_zeros(*new.shape[:2], len(sizes), dtype=torch.int32)
    for rows, start, end in spans(past, lengths):
        first = start - order + 1
        ids = recent(ring[rows], new[rows], start, max(first, 0), end)[:, 0, :, 0].long()
        grams = functional.pad(ids, (max(-first, 0), 0), value=missing).unfold(1, order, 1).flip(-1)  # latest first
        hashes, stopped = [grams[..., 0] * factors[0]], torch.zeros_like(grams[..., 0], dtype=torch.bool)
        for back in range(1, order):
            stopped |= grams[..., back] == stop
            hashes.append(hashes[-1] ^ grams[..., back].masked_fill(stopped, stop) * factors[back])
        of_heads = torch.stack(hashes[1:], -1).repeat_interleave(len(sizes) // (order - 1), -1)
        out[rows, : end - start] = (of_heads % size + size.cumsum(0) - size).int()
    return out
