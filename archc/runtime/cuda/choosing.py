"""Choosing tokens on the device that computed the logits. Only ids and a few numbers for each answer leave it."""

from collections.abc import Sequence
from math import inf

import numpy as np
import torch
from torch import Tensor

from archc.runtime.generation.choosing import Chooser


class TorchChooser(Chooser):
    """Takes all the rows of a step at once."""

    library, most_rows = torch, 2**31

    def on_host(self, array: Tensor | np.ndarray) -> np.ndarray:
        return torch.as_tensor(array).cpu().numpy()

    def _beside(self, other: Tensor, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(other.device)

    def _stack(self, logits: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(logits))

    def _likeliest(self, scores: Tensor) -> tuple[list[int], list[float]]:
        peaks, ids = scores.max(1)
        return ids.tolist(), peaks.tolist()

    def _ranked(self, scores: Tensor, count: int) -> Tensor:
        return scores.sort(descending=True, stable=True).indices[:, :count]  # `topk` would leave equals in any order

    def _keep_top(self, scores: Tensor, counts: list[int]) -> tuple[Tensor, None]:
        rank = self._column(scores, counts) - 1
        least = scores.topk(max(counts)).values.gather(1, rank.clamp(min=0))
        return scores.masked_fill_((scores < least) & (rank >= 0), -inf), None

    def _exp(self, scores: Tensor) -> Tensor:
        return scores.exp_()

    def _least_in_nucleus(self, weights: Tensor, top_p: list[float]) -> Tensor:
        least, rows = torch.zeros_like(weights[:, :1]), [row for row, share in enumerate(top_p) if share < 1]
        heavy = weights[rows].sort(descending=True).values
        ends = _running_sums(heavy)
        last = torch.searchsorted(ends, (self._column(ends, [top_p[row] for row in rows]) * ends[:, -1:]).long())
        least[rows] = heavy.gather(1, last.clamp(max=weights.shape[1] - 1))
        return least

    def _locate(self, weights: Tensor, fractions: list[float]) -> list[int]:
        ends = _running_sums(weights)
        point = torch.minimum((self._column(ends, fractions) * ends[:, -1:]).long(), ends[:, -1:] - 1)
        return torch.searchsorted(ends, point, right=True)[:, 0].tolist()

    def _column(self, other: Tensor, values: Sequence[float]) -> Tensor:
        return self._beside(other, np.array(values)[:, None])


def _running_sums(weights: Tensor) -> Tensor:
    """Of weights of at most 1, as integers, so that a draw does not depend on the order in which a GPU adds."""
    return (weights * 2.0 ** (62 - weights.shape[1].bit_length())).long().cumsum(1)
