"""Gated linear attention, a token at a time."""

import torch
from torch.nn.functional import logsigmoid, rms_norm, silu

VARIANTS = [{"heads": 3, "head_dim": 10, "slowness": 1.0}]


def gla(block, w, x, layer, shared):
    q, k, v, keep, gate = ((x @ w[name].T).unflatten(-1, (block.heads, -1)) for name in ("q", "k", "v", "keep", "gate"))
    memory, reads = x.new_zeros(len(x), block.heads, block.head_dim, block.head_dim), []
    for t in range(x.shape[1]):
        decay = (logsigmoid(keep[:, t]) / block.slowness).exp()
        memory = decay[..., None] * memory + k[:, t, :, :, None] * v[:, t, :, None, :]
        reads.append(torch.einsum("bhk,bhkv->bhv", q[:, t], memory) * block.head_dim**-0.5)
    y = rms_norm(torch.stack(reads, 1), [block.head_dim], w["norm"], 1e-6)
    return (y * silu(gate)).flatten(-2) @ w["out"].T
