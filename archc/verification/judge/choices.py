"""Judging a bundle's discrete choices, which are top-k entries, groups and experts, by the reference's scores."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from archc.ir.ops import choose
from archc.plugins.select import select
from archc.plugins.select.definition import run_scores
from archc.plugins.tokenwise.definition import eligible


class Verdict(NamedTuple):
    """Each is [batch, tokens]. Differences of scores are relative to the size of the scores."""

    flipped: Tensor  # the choice is not the reference's
    regret: Tensor  # by how much the best score passed over beats the worst one chosen; inf if no scores allow it
    gap: Tensor  # by how much the reference's own choice won


def judge(node: fx.Node, arguments: dict[str, Any], own: Tensor, theirs: Tensor) -> Verdict:
    """`own` is what the node gave on these arguments. The order of a choice is free, and -1 is no entry."""
    flipped = (own.sort().values != theirs.sort().values).flatten(2).any(-1)
    regret = torch.where(flipped, torch.inf, 0.0)  # stays so for a choice that has no scores, such as a hash
    gap = torch.full_like(regret, torch.inf)
    for row, tokens, scores in _scores(node, arguments):
        peak = scores.nan_to_num(0.0, 0.0, 0.0).abs().amax(-1)
        size = peak.maximum(peak.mean()).clamp_min(1e-30)  # a token's few scores may all be small by chance
        mine, chosen = (ids[row, tokens].reshape(*scores.shape[:2], -1).long() for ids in (own, theirs))
        regret[row, tokens] = (_regret(scores, chosen, (mine >= 0).sum(-1)) / size).amax(-1).clamp_min(0)
        gap[row, tokens] = (-_regret(scores, mine, (mine >= 0).sum(-1)) / size).amin(-1)
    return Verdict(flipped, regret, gap)


def _scores(node: fx.Node, arguments: dict[str, Any]) -> Iterator[tuple[int, Any, Tensor]]:
    """(row, tokens, scores [tokens, lists, candidates]), with -inf for what cannot be chosen."""
    if node.target is select:
        yield from run_scores(**{name: value for name, value in arguments.items() if name != "top"})
    elif node.target is choose:
        for row, scores in enumerate(eligible(arguments["scores"], arguments["among"], arguments["groups"])):
            yield row, slice(None), scores[:, None]


def _regret(scores: Tensor, chosen: Tensor, count: Tensor) -> Tensor:
    """Negative for the best choice, and inf unless `chosen` is `count` distinct, visible candidates."""
    candidates = scores.shape[-1]
    listed = functional.pad(torch.zeros_like(scores, dtype=torch.bool), (1, 1))
    listed = listed.scatter(-1, chosen.clamp(-1, candidates) + 1, True)[..., 1:-1]
    valid = ((listed & (scores > -torch.inf)).sum(-1) == count) & ((chosen != -1).sum(-1) == count)
    regret = scores.masked_fill(listed, -torch.inf).amax(-1) - scores.masked_fill(~listed, torch.inf).amin(-1)
    return regret.nan_to_num(torch.inf, torch.inf, -torch.inf).where(valid, torch.inf)
