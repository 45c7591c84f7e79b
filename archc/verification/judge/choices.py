"""Judging a bundle's discrete choices, which are top-k entries, groups and experts, by the reference's scores."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from archc.ir.ops import choose
from archc.plugins.select import select
from archc.plugins.select.definition import listed, run_scores
from archc.plugins.tokenwise.definition import eligible

RESOLUTION = 2.0**-22  # scores are float32 in every build, so two that are this close, for their size, are tied
REACH = 8  # a score competes if it is within this many times the distance from the cut that a quarter are within


class Verdict(NamedTuple):
    """Each is [batch, tokens]. Differences of scores are over their spread, or the largest if that is less."""

    flipped: Tensor  # the choice is not the reference's
    replaced: Tensor  # the share of its entries that are not the reference's, or 0 if they are tied with those
    regret: Tensor  # by how much the best score passed over beats the worst one chosen; inf if no scores allow it
    gap: Tensor  # by how much the reference's own choice won


def judge(
    node: fx.Node, arguments: dict[str, Any], own: Tensor, theirs: Tensor, rows: Sequence[tuple[int, bool]]
) -> Verdict:
    """`own` is what the node gave on these arguments. The order of a choice is free, and -1 is no entry.

    `rows` has the length of each leading row of the batch that is to be judged, and whether it repeats one token.
    The scores of such a row may have no spread but rounding, so its differences are relative to the largest score.
    """
    flipped = (own.sort().values != theirs.sort().values).flatten(2).any(-1)
    regret = torch.where(flipped, torch.inf, 0.0)  # stays so for a choice that has no scores, such as a hash
    gap, replaced = torch.full_like(regret, torch.inf), torch.zeros_like(regret)
    for row, tokens, scores in _scores(node, arguments, [length for length, _ in rows]):
        mine, chosen = (ids[row, tokens].reshape(*scores.shape[:2], -1).long() for ids in (own, theirs))
        best, taken, count = listed(mine, scores.shape[-1]), listed(chosen, scores.shape[-1]), (mine >= 0).sum(-1)
        valid = ((taken & (scores > -torch.inf)).sum(-1) == count) & ((chosen != -1).sum(-1) == count)
        cut = scores.masked_fill(~best, torch.inf).amin(-1).nan_to_num(0.0, 0.0, 0.0)
        peak, repeated = scores.nan_to_num(0.0, 0.0, 0.0).abs().amax(-1), rows[row][1]
        size = peak if repeated else _spread(scores, cut).minimum(peak)
        size = size.maximum(size.mean()).clamp_min(1e-30)  # a token's few scores may be close by chance
        tie = RESOLUTION * cut.abs()
        lost = (_regret(scores, taken).where(valid, torch.inf) - tie).clamp_min(0)
        regret[row, tokens] = (lost / size).amax(-1)
        gap[row, tokens] = ((-_regret(scores, best) - tie).clamp_min(0) / size).amin(-1)
        replaced[row, tokens] = ((taken & ~best).sum(-1) * (lost > 0) / count.clamp_min(1)).mean(-1)
    return Verdict(flipped, replaced, regret, gap)


def _scores(node: fx.Node, arguments: dict[str, Any], lengths: list[int]) -> Iterator[tuple[int, Any, Tensor]]:
    """(row, tokens, scores [tokens, lists, candidates]), with -inf for what cannot be chosen."""
    if node.target is select:
        scoring = {name: value for name, value in arguments.items() if name != "top"}
        yield from run_scores(**scoring | {name: arguments[name][: len(lengths)] for name in ("past", "lengths")})
    elif node.target is choose:
        scores = eligible(arguments["scores"], arguments["among"], arguments["groups"])
        yield from ((row, slice(length), scores[row, :length, None]) for row, length in enumerate(lengths) if length)


def _spread(scores: Tensor, cut: Tensor) -> Tensor:
    """The range of the scores that compete. `cut` is the worst one that is rightly chosen.

    An offset that they share cannot change a choice, so it does not count. Nor does a score so far from the cut that
    it is always chosen or never. Equal scores count once, since a ReLU or an empty cache makes many.
    """
    ordered = scores.sort().values
    counts = ordered.isfinite() & (ordered.diff(prepend=torch.full_like(cut[..., None], -torch.inf)) != 0)
    distances = (ordered - cut[..., None]).abs().masked_fill(~counts, torch.inf)
    quarter = (counts.sum(-1, keepdim=True) // 4).clamp_min(2).clamp_max(scores.shape[-1] - 1)
    apart = ~counts | (distances > REACH * distances.sort().values.gather(-1, quarter))
    highest, lowest = ordered.masked_fill(apart, -torch.inf).amax(-1), ordered.masked_fill(apart, torch.inf).amin(-1)
    return (highest - lowest).clamp_min(0)


def _regret(scores: Tensor, taken: Tensor) -> Tensor:
    """Negative for the best choice."""
    regret = scores.masked_fill(taken, -torch.inf).amax(-1) - scores.masked_fill(~taken, torch.inf).amin(-1)
    return regret.nan_to_num(torch.inf, torch.inf, -torch.inf)
