"""Mixture of block attention, as full attention under a mask. flash-linear-attention has only a kernel for it."""

import torch
from torch.nn.functional import scaled_dot_product_attention

VARIANTS = [{"heads": 3, "kv_heads": 3, "block": 7, "top": 2}, {"heads": 2, "kv_heads": 1, "block": 50, "top": 1}]


def rotated_heads(block, w, x):
    """q, k and v as [batch, tokens, heads, width]."""
    q, k, v = ((x @ w[name].T).unflatten(-1, (-1, block.head_dim)) for name in "qkv")
    speeds = block.rope.theta ** -(torch.arange(0, block.head_dim, 2).double() / block.head_dim)
    turns = (1j * torch.arange(x.shape[1])[:, None, None] * speeds).exp()
    q, k = (torch.complex(*y.chunk(2, -1)) * turns for y in (q, k))
    return torch.cat([q.real, q.imag], -1), torch.cat([k.real, k.imag], -1), v


def moba(block, w, x, layer, shared):
    q, k, v = (y.repeat_interleave(block.heads // y.shape[2], 2).transpose(1, 2) for y in rotated_heads(block, w, x))
    token = torch.arange(x.shape[1])
    means = torch.stack([keys.mean(2) for keys in k.split(block.block, 2)], 2)
    own = token // block.block
    earlier = torch.arange(means.shape[2]) < own[:, None]
    ranks = (q @ means.mT).masked_fill(~earlier, -torch.inf).argsort(descending=True).argsort()
    chosen = earlier & (ranks < block.top - 1)
    mask = chosen[..., own] | ((own == own[:, None]) & (token <= token[:, None]))
    return scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(-2) @ w["out"].T
