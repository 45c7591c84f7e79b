"""What selection means."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from archc.plugins.tokenwise.definition import best

QUERIES = 64  # scored at once, which bounds memory


def run_scores(
    q: Tensor, keys: Tensor, past: Tensor, lengths: Tensor, *, weights: Tensor | None, rate: int, block: int, local: int
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """(row, tokens, scores [tokens, lists, runs]), with -inf for unseen runs and inf for forced ones."""
    for row, (start, end) in enumerate(zip(past.tolist(), (past + lengths).tolist(), strict=True)):
        if start == end:
            continue
        seen = keys[row, 0, : end // rate].to(q.dtype)
        entry = torch.arange(len(seen), device=q.device)
        for here in torch.arange(start, end, device=q.device).split(QUERIES):
            tokens, visible = here - start, (here[:, None, None] + 1) // rate
            scores = q[row, tokens] @ seen.T
            if weights is not None:
                scores = weights[row, tokens, None] @ scores.relu()
            scores = scores.masked_fill(entry >= visible, -torch.inf)
            scores = functional.pad(scores, (0, block - len(seen) % block), value=-torch.inf)
            scores = scores.unflatten(-1, (-1, block)).amax(-1)
            behind = (visible - 1) // block - torch.arange(scores.shape[-1], device=q.device)
            yield row, tokens, scores.masked_fill((behind >= 0) & (behind < local), torch.inf)


def select(q: Tensor, keys: Tensor, past: Tensor, lengths: Tensor, *, top: int, **scoring: Any) -> Tensor:
    lists = q.shape[2] if scoring["weights"] is None else 1
    out = q.new_full((*q.shape[:2], lists, top), -1, dtype=torch.int32)
    for row, tokens, scores in run_scores(q, keys, past, lengths, **scoring):
        chosen = best(scores, top)
        unseen = scores.gather(-1, chosen.long()) == -torch.inf
        out[row, tokens, :, : chosen.shape[-1]] = chosen.masked_fill(unseen, -1)
    return out
