"""What selection means."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from archc.plugins.select import LARGEST, count_lists
from archc.plugins.tokenwise.definition import best, tokenwise

QUERIES = 64  # scored at once, which bounds memory


def select(q: Tensor, keys: Tensor, past: Tensor, lengths: Tensor, *, top: int, **scoring: Any) -> Tensor:
    lists = count_lists(q.shape[2], keys.shape[1], scoring["weights"], scoring["lists"])
    out = q.new_full((*q.shape[:2], lists, top), -1, dtype=torch.int32)
    for row, tokens, scores in run_scores(q, keys, past, lengths, **scoring):
        chosen = best(scores, top)
        unseen = scores.gather(-1, chosen.long()) == -torch.inf
        out[row, tokens, :, : chosen.shape[-1]] = chosen.masked_fill(unseen, -1)
    return out


def run_scores(
    q: Tensor,
    keys: Tensor,
    past: Tensor,
    lengths: Tensor,
    *,
    weights: Tensor | None,
    rate: int,
    block: int,
    local: int,
    initial: int,
    unfinished: bool,
    lists: int | None,
    scale: float,
    softmax: bool,
    score: fx.Graph | None,
    pool: fx.Graph | None,
    among: Tensor | None,
    among_block: int,
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """(row, tokens, scores [tokens, lists, runs]), with -inf for unseen runs and inf for forced ones."""
    lists = count_lists(q.shape[2], keys.shape[1], weights, lists)
    for row, (start, end) in enumerate(zip(past.tolist(), (past + lengths).tolist(), strict=True)):
        if start == end:
            continue
        held = keys[row, :, : end // rate].to(q.dtype)
        entry = torch.arange(held.shape[1], device=q.device)
        for here in torch.arange(start, end, device=q.device).split(QUERIES):
            tokens, position = here - start, here[:, None, None]
            hidden = entry >= (position + 1) // rate
            if among is not None:
                hidden = hidden | ~listed(among[row, tokens], len(entry) // among_block + 1)[..., entry // among_block]
            queries = q[row, tokens].unflatten(1, (len(held), -1)) * scale
            products = torch.einsum("tghd,gnd->tghn", queries, held).flatten(1, 2)
            if softmax:
                products = products.masked_fill(hidden, -torch.inf).softmax(-1)
            scores = _entry_scores(products, None if weights is None else weights[row, tokens], lists, score)
            scores = _pooled(scores, hidden, block, pool)
            last = position // (rate * block) if unfinished else ((position + 1) // rate - 1) // block
            run = torch.arange(scores.shape[-1], device=q.device)
            yield row, tokens, scores.masked_fill((run <= last) & ((run < initial) | (run > last - local)), torch.inf)


def listed(selection: Tensor, runs: int) -> Tensor:
    """[..., top] indices as a mask [..., runs]. Those outside it are ignored."""
    mask = selection.new_zeros(*selection.shape[:-1], runs + 2, dtype=torch.bool)
    return mask.scatter(-1, selection.long().clamp(-1, runs) + 1, True)[..., 1:-1]


def _entry_scores(products: Tensor, weights: Tensor | None, lists: int, score: fx.Graph | None) -> Tensor:
    """[tokens, lists, entries] from products [tokens, heads, entries] and weights [tokens, heads]."""
    if score is not None:
        (products,) = tokenwise((products,) if weights is None else (products, weights[..., None]), score)
    elif weights is not None:
        return (weights.unflatten(1, (lists, 1, -1)) @ products.relu().unflatten(1, (lists, -1)))[:, :, 0]
    return products.unflatten(1, (lists, -1)).sum(2)


def _pooled(scores: Tensor, hidden: Tensor, block: int, pool: fx.Graph | None) -> Tensor:
    """Each run's score from its entries'. The last run is not full, and may be empty."""
    padding = 0, block - scores.shape[-1] % block
    scores = functional.pad(scores, padding).unflatten(-1, (-1, block))
    hidden = functional.pad(hidden, padding, value=True).unflatten(-1, (-1, block))
    if pool is None:
        pooled = scores.masked_fill(hidden, -torch.inf).amax(-1)
    else:
        pooled = scores[..., 0]
        for member in range(1, block):
            pooled = pooled.where(hidden[..., member], tokenwise((pooled, scores[..., member]), pool)[0])
    largest = min(LARGEST, torch.finfo(scores.dtype).max)
    return pooled.clamp(-largest, largest).masked_fill(hidden[..., 0], -torch.inf)
