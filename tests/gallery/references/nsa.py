"""Native sparse attention, from flash-linear-attention's naive forms of its first two branches and its choice."""

import sys
from importlib import import_module
from unittest.mock import Mock, patch

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.gallery.naive import naive
from tests.gallery.references.moba import rotated_heads

VARIANTS = [{"heads": 3, "kv_heads": 1, "block": 7, "top": 4, "window": 5}]
KERNELS = ("fla", "fla.ops", "fla.ops.utils", "fla.ops.utils.pooling", "flash_attn")  # which those forms never call


def nsa(block, w, x, layer, shared):
    import_module("einops")  # before the patch, which forgets every module that is imported under it
    with patch.dict(sys.modules, dict.fromkeys(KERNELS, Mock())):
        compression, topk, selection = (
            naive("nsa", f"naive_nsa_{part}") for part in ("compression", "topk", "selection")
        )
    (q, k, v), scale = rotated_heads(block, w, x), block.head_dim**-0.5
    keys, values = (torch.stack([part.mean(1) for part in y.split(block.block, 1)], 1) for y in (k, v))
    coarse, _ = compression(q, keys, values, block.block, scale)
    fine = selection(q, k, v, topk(q, keys, block.top, block.block, scale), block.block, scale)
    behind = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
    heads_first, window = (y.transpose(1, 2) for y in (q, k, v)), (behind >= 0) & (behind < block.window)
    near = scaled_dot_product_attention(*heads_first, window, enable_gqa=True).transpose(1, 2)
    gates = (x @ w["gates"].T).sigmoid().unflatten(-1, (-1, 1, 3))
    return (torch.stack([coarse, fine, near], -1) * gates).sum(-1).flatten(-2) @ w["out"].T
