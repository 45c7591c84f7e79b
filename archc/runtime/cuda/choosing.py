"""Choosing tokens on the device that computed the logits. Only ids and the log-probabilities asked for leave it.

It makes the choices of `Sampler.choose` for many answers at once. A draw adds up its weights as integers, so it does
not depend on the order in which a GPU adds, nor on the other answers.
"""

from collections.abc import Sequence
from math import inf, isfinite

import numpy as np
import torch
from torch import Tensor

from archc.runtime.generation.sampling import Chooser, Sampler, Sampling, Sparse, Token, not_finite


class TorchChooser(Chooser):
    def choose(self, samplers: Sequence[Sampler], logits: Sequence[Tensor]) -> list[Token | Exception]:
        scores = torch.stack(list(logits))
        _adjust(scores, samplers)
        failures = _constrain(scores, samplers)
        best, ids = scores.max(1)  # the first of equals; a NaN counts as the greatest
        if drawing := [row for row, it in enumerate(samplers) if not it.is_greedy]:
            rows = _upload(drawing, scores)
            ids[rows] = _draw(scores[rows], best[rows], [samplers[row] for row in drawing])
        chosen = torch.where(best.isfinite(), ids, -1).tolist()
        failures = {row: not_finite() for row, id in enumerate(chosen) if id < 0} | failures

        counts = {row: count for row, it in enumerate(samplers) if (count := it.settings.logprobs) is not None}
        rows_scored = [row for row in counts if row not in failures]
        scored = _scored([logits[row] for row in rows_scored], [(chosen[row], counts[row]) for row in rows_scored])
        results: dict[int, Token | Exception] = {row: Token(id) for row, id in enumerate(chosen)}
        results |= dict(zip(rows_scored, scored, strict=True)) | failures
        for row, sampler in enumerate(samplers):
            if isinstance(results[row], Token):
                try:
                    sampler.accept(chosen[row])
                except Exception as error:  # its own grammar
                    results[row] = error
        return list(results.values())

    def on_host(self, array: Tensor | np.ndarray) -> np.ndarray:
        return torch.as_tensor(array).cpu().numpy()

    def score(self, sampler: Sampler, logits: Sequence[Tensor], ids: Sequence[int]) -> list[Token]:
        if (count := sampler.settings.logprobs) is None:
            return list(map(Token, ids))
        tokens = []
        for token in _scored(logits, [(id, count) for id in ids]):
            if isinstance(token, Exception):
                raise token
            tokens.append(token)
        return tokens


def _upload(values: Sequence[float] | np.ndarray, beside: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.as_tensor(values, dtype=dtype).to(beside.device)


def _adjust(scores: Tensor, samplers: Sequence[Sampler]) -> None:
    """Apply each row's bias and penalties, in place."""
    flat, vocab = scores.view(-1), scores.shape[1]

    def places(parts: dict[int, Sparse]) -> tuple[Tensor, Tensor]:
        at = np.concatenate([ids + row * vocab for row, (ids, _) in parts.items()])
        return _upload(at, scores), _upload(np.concatenate([it for _, it in parts.values()]), scores, torch.float64)

    if biases := {row: part for row, it in enumerate(samplers) if (part := it.biases())}:
        at, bias = places(biases)
        flat[at] = (flat[at] + bias).float()
    if repetitions := {row: part for row, it in enumerate(samplers) if (part := it.repetitions())}:
        at, penalty = places(repetitions)
        seen = flat[at]
        flat[at] = (seen * torch.where(seen < 0, penalty, 1 / penalty)).float()
    if deductions := {row: part for row, it in enumerate(samplers) if (part := it.deductions())}:
        at, deduction = places(deductions)
        flat[at] = (flat[at] - deduction).float()


def _constrain(scores: Tensor, samplers: Sequence[Sampler]) -> dict[int, Exception]:
    """Rule out, in place, the tokens that a row's constraint forbids. Returns the errors of those that failed."""
    masks, failures = {}, {}
    for row, sampler in enumerate(samplers):
        try:
            if sampler.constraint:
                masks[row] = sampler.constraint.allowed()
        except Exception as error:
            failures[row] = error
    if masks:
        rows = _upload(list(masks), scores)
        scores[rows] = torch.where(_upload(np.stack(list(masks.values())), scores, torch.bool), scores[rows], -inf)
    return failures


def _draw(scores: Tensor, best: Tensor, samplers: Sequence[Sampler]) -> Tensor:
    """An id for each row. It is in range even where the scores are not finite."""
    settings, vocab = [it.settings for it in samplers], scores.shape[1]
    numbers = [(it.settings.temperature, it.settings.min_p, it.settings.top_p, it.fraction()) for it in samplers]
    temperature, min_p, top_p, fraction = _upload(np.array(numbers), scores, torch.float64).split(1, 1)
    weights = ((scores - best[:, None]) / temperature.float()).exp().nan_to_num(0, 0)  # the likeliest is 1
    if any(it.top_k for it in settings):
        weights *= scores >= _least_in_top(scores, settings)
    units = (weights * 2.0 ** (62 - vocab.bit_length())).long()
    if cut := [row for row, it in enumerate(settings) if it.top_p < 1]:
        rows = _upload(cut, scores)
        units[rows] *= units[rows] >= _least_in_nucleus(units[rows], top_p[rows])
    if any(it.min_p for it in settings):
        units *= weights >= min_p.float()
    ends = units.cumsum(1)
    point = torch.minimum((fraction * ends[:, -1:]).long(), ends[:, -1:] - 1)
    return torch.searchsorted(ends, point, right=True)[:, 0].clamp(max=vocab - 1)


def _least_in_top(scores: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """The smallest of each row's `top_k` largest scores [rows, 1], or -inf for a row that keeps them all."""
    counts = [min(it.top_k, scores.shape[1]) for it in settings]
    rank = _upload(counts, scores)[:, None] - 1
    return torch.where(rank < 0, -inf, scores.topk(max(counts)).values.gather(1, rank.clamp(min=0)))


def _least_in_nucleus(units: Tensor, top_p: Tensor) -> Tensor:
    """The smallest weight [rows, 1] among the fewest tokens that hold `top_p` of their row's total."""
    heavy = units.sort(descending=True).values
    ends = heavy.cumsum(1)
    last = torch.searchsorted(ends, (top_p * ends[:, -1:]).long())
    return heavy.gather(1, last.clamp(max=units.shape[1] - 1))


def _scored(logits: Sequence[Tensor], asked: Sequence[tuple[int, int]]) -> list[Token | Exception]:
    """For each (id, count): that token with its log-probability, and with so many of the likeliest."""
    if not asked:
        return []
    (ids, counts), logprobs = zip(*asked, strict=True), torch.stack(list(logits)).log_softmax(1)
    places = _upload(ids, logprobs)[:, None]
    if most := max(counts):  # `topk` would leave equals in any order
        places = torch.cat([places, logprobs.sort(descending=True, stable=True).indices[:, :most]], 1)
    values, peaks = logprobs.gather(1, places).tolist(), logprobs.amax(1).tolist()
    return [
        Token(id, own, tuple(zip(top_ids, top, strict=True))[:count]) if isfinite(peak) else not_finite()
        for (id, *top_ids), (own, *top), peak, count in zip(places.tolist(), values, peaks, counts, strict=True)
    ]
