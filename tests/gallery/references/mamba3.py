"""Mamba-3, a token at a time. flash-linear-attention has no naive form of it.

The block turns keys and queries by a running angle. This keeps no angle: it turns a state of complex numbers.
"""

import torch
from torch.nn.functional import pad, rms_norm, silu, softplus

VARIANTS = [{"heads": 3, "head_dim": 10, "state": 12, "turn_all": True, "least_rate": 0.5}]


def mamba3(block, w, x, layer, shared):
    def complex_pairs(name):
        y = rms_norm(x @ w[name].T, [block.state], w[f"{name}_norm"], 1e-6)[:, :, None] + w[f"{name}_bias"]
        return torch.complex(y[..., 0::2], y[..., 1::2])

    v, gate = ((x @ w[name].T).unflatten(-1, (block.heads, -1)) for name in ("v", "gate"))
    b, c = complex_pairs("b"), complex_pairs("c")
    step = softplus((x @ w["step"].T)[..., None] + w["step_bias"])
    rate, blend = softplus(x @ w["rate"].T).clamp_min(block.least_rate), (x @ w["blend"].T).sigmoid()
    speed = pad(torch.pi * (x @ w["turn"].T).tanh(), (0, block.state // 2 - len(w["turn"])))
    factor = (-step * (rate[..., None] + 1j * speed[:, :, None])).exp()

    memory, previous, reads = 0, 0, []
    for t in range(x.shape[1]):
        written, size, share = b[:, t, :, :, None] * v[:, t, :, None], step[:, t, ..., None], blend[:, t, :, None, None]
        memory = factor[:, t, ..., None] * (memory + (1 - share) * size * previous) + share * size * written
        reads.append((c[:, t, ..., None].conj() * memory).sum(-2).real)
        previous = written
    return ((torch.stack(reads, 1) + w["skip"] * v) * silu(gate)).flatten(-2) @ w["out"].T
