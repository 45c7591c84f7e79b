"""A collective node on PyTorch's tensors."""

from typing import Any

from torch import Tensor

from archc.ir.signature import COLLECTIVES
from archc.plugins.collective import all_gather
from archc.runtime.runners.exchange import Exchange


def exchanged(node: Any, x: Tensor, exchange: Exchange | None) -> Tensor:
    assert exchange, "a rank's graph runs only beside the other ranks"
    gathers = node.target is all_gather
    result = x.new_empty((exchange.ranks, *x.shape[:2], node.meta["type"].shape[1]) if gathers else x.shape)
    exchange(COLLECTIVES.index(node.target.name), x.contiguous(), result)
    return result.movedim(0, 2).contiguous() if gathers else result
