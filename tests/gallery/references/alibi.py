"""ALiBi as transformers' Bloom has it."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

VARIANTS = [{"heads": 4, "head_dim": 10}]


def alibi(block, w, x, layer, shared):
    q, k, v = ((x @ w[name].T).unflatten(-1, (block.heads, -1)).transpose(1, 2) for name in "qkv")
    bias = build_alibi_tensor(torch.ones(1, x.shape[1]), block.heads, x.dtype)
    future = x.new_full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
    return scaled_dot_product_attention(q, k, v, bias + future).transpose(1, 2).flatten(-2) @ w["out"].T
