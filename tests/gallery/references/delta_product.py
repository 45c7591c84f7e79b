"""Gated DeltaProduct around flash-linear-attention's naive form, which takes each step as a token."""

from torch.nn.functional import linear, rms_norm, silu, softplus

from tests.gallery.naive import convolved, naive, unit

VARIANTS = [{"heads": 3, "head_dim": 10, "steps": 3, "beta_scale": 1.0}]


def delta_product(block, w, x, layer, shared):
    batch, heads, steps, width = len(x), block.heads, block.steps, block.head_dim
    parts = convolved(x @ w["qkv"].T, w["conv"]).split([heads * width, *[steps * heads * width] * 2], -1)
    q, k, v = (part.reshape(batch, -1, heads, width) for part in parts)
    beta = block.beta_scale * (x @ w["beta"].T).sigmoid().reshape(batch, -1, heads)
    decay = -w["a_log"].exp() * softplus(linear(x, w["step"], w["step_bias"]))
    rule = naive("gated_delta_product", "naive_recurrent_gated_delta_product")
    y, _ = rule(q=unit(q), k=unit(k), v=v, g=decay, beta=beta, scale=width**-0.5, num_householder=steps)
    return (rms_norm(y, [width], w["norm"], 1e-6).flatten(-2) * silu(x @ w["gate"].T)) @ w["out"].T
