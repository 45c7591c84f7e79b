"""Forgetting attention around flash-linear-attention's naive form."""

from torch.nn.functional import linear, logsigmoid

from tests.gallery.naive import naive

VARIANTS = [{"heads": 3, "head_dim": 10, "window": 21}]


def forgetting(block, w, x, layer, shared):
    q, k, v = ((x @ w[name].T).unflatten(-1, (block.heads, -1)) for name in "qkv")
    gates = logsigmoid(linear(x, w["forget"], w["forget_bias"]))
    y = naive("forgetting_attn", "naive_forgetting_attn")(q, k, v, gates, window_size=block.window)
    return y.double().flatten(-2) @ w["out"].T
