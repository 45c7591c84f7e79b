"""What the cache writes mean. They update their first operand in place."""

from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from archc.errors import ArchcError


def spans(past: Tensor, lengths: Tensor) -> Iterator[tuple[slice, int, int]]:
    """(rows, first position, end position) of the new tokens. Neighbouring rows with the same span come together."""
    row = 0
    for (start, length), alike in groupby(zip(past.tolist(), lengths.tolist(), strict=True)):
        rows = slice(row, row := row + len(list(alike)))
        if length:
            yield rows, start, start + length


def recent(ring: Tensor, new: Tensor, start: int, first: int, end: int) -> Tensor:
    """Positions first..end as [rows, heads, positions, width]: from `ring` below `start`, then from `new`."""
    old = ring[:, :, torch.arange(first, start, device=ring.device) % ring.shape[2]]
    return torch.cat([old.to(new.dtype), narrowed(new[:, : end - start], ring.dtype).to(new.dtype).transpose(1, 2)], 2)


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to a cache's type, saturating."""
    most = min(torch.finfo(dtype).max, torch.finfo(x.dtype).max)
    return x.clamp(-most, most).to(dtype)


def append(cache: Tensor, new: Tensor, past: Tensor, lengths: Tensor, rate: int) -> Tensor:
    for rows, start, end in spans(past, lengths):
        first, last = start // rate, end // rate
        if last > cache.shape[2]:
            raise ArchcError("the context is full")
        cache[rows, :, first:last] = narrowed(new[rows, : last - first], cache.dtype).transpose(1, 2)
    return cache


def write_ring(ring: Tensor, new: Tensor, past: Tensor, lengths: Tensor, after: Tensor) -> Tensor:
    for rows, start, end in spans(past, lengths):
        kept = torch.arange(max(start, end - ring.shape[2]), end, device=ring.device)
        ring[rows, :, kept % ring.shape[2]] = narrowed(new[rows, kept - start], ring.dtype).transpose(1, 2)
    return ring


def read_rows(like: Tensor, state: Tensor, past: Tensor, lengths: Tensor, rate: int) -> Tensor:
    rows = state.float()
    if rate:
        reached = torch.arange(state.shape[2], device=state.device) < ((past + lengths) // rate)[:, None]
        rows = rows.where(reached[:, None, :, None], 0.0)
    return rows[:, None]


def write_rows(new: Tensor, state: Tensor) -> Tensor:
    return new[:, 0]
