"""Differential attention as transformers' DiffLlama has it."""

import torch
from transformers import DiffLlamaConfig
from transformers.models.diffllama.modeling_diffllama import DiffLlamaAttention, DiffLlamaRotaryEmbedding

VARIANTS = [{"heads": 2, "kv_heads": 2}]


def differential(block, w, x, layer, shared):
    config = DiffLlamaConfig(
        hidden_size=x.shape[-1],
        num_attention_heads=block.heads,
        num_key_value_heads=block.kv_heads,
        head_dim=block.head_dim,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": block.rope.theta},
        attn_implementation="eager",
    )
    module, tokens = DiffLlamaAttention(config, layer).double().requires_grad_(False), x.shape[1]
    matrices = {f"{name[0]}_proj.weight": w[name] for name in ("q", "k", "v", "out")}
    module.load_state_dict(matrices | {name: tensor for name, tensor in w.items() if name.startswith("lambda")})
    angles = DiffLlamaRotaryEmbedding(config)(x, torch.arange(tokens)[None])
    return module(x, angles, attention_mask=x.new_full((1, 1, tokens, tokens), -torch.inf).triu(1))[0]
