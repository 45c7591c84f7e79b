"""What the cache writes mean. They update their first operand in place."""

from collections.abc import Iterator

import torch
from torch import Tensor

from archc.errors import ArchcError


def spans(past: Tensor, lengths: Tensor) -> Iterator[tuple[int, int, int]]:
    """(row, first position, end position) of each row that has new tokens."""
    for row, (start, length) in enumerate(zip(past.tolist(), lengths.tolist(), strict=True)):
        if length:
            yield row, start, start + length


def recent(ring: Tensor, new: Tensor, start: int, first: int, end: int) -> Tensor:
    """One row's positions first..end as [heads, positions, width]: from `ring` below `start`, then from `new`."""
    old = ring[:, torch.arange(first, start, device=ring.device) % ring.shape[1]]
    return torch.cat([old.float(), narrowed(new[: end - start], ring.dtype).float().transpose(0, 1)], 1)


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to a cache's type, saturating."""
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def append(cache: Tensor, new: Tensor, past: Tensor, lengths: Tensor, rate: int) -> Tensor:
    for row, start, end in spans(past, lengths):
        first, last = start // rate, end // rate
        if last > cache.shape[2]:
            raise ArchcError("the context is full")
        cache[row, :, first:last] = narrowed(new[row, : last - first], cache.dtype).transpose(0, 1)
    return cache


def write_ring(ring: Tensor, new: Tensor, past: Tensor, lengths: Tensor, after: Tensor) -> Tensor:
    for row, start, end in spans(past, lengths):
        kept = torch.arange(max(start, end - ring.shape[2]), end, device=ring.device)
        ring[row][:, kept % ring.shape[2]] = narrowed(new[row, kept - start], ring.dtype).transpose(0, 1)
    return ring
