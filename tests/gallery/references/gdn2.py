"""Gated DeltaNet-2 around flash-linear-attention's naive form."""

from torch.nn.functional import linear, rms_norm, softplus

from tests.gallery.naive import convolved, naive, unit

VARIANTS = [{"heads": 3, "head_dim": 10, "negative_eigenvalues": True}]


def gdn2(block, w, x, layer, shared):
    def by_head(y):
        return y.unflatten(-1, (block.heads, block.head_dim))

    q, k, v = map(by_head, convolved(x @ w["qkv"].T, w["conv"]).chunk(3, -1))
    decay = -w["a_log"].exp()[:, None] * by_head(softplus(linear(x @ w["step_down"].T, w["step"], w["step_bias"])))
    erase, write = (by_head(x @ w[name].T).sigmoid() for name in ("erase", "write"))
    erase = erase * (1 + block.negative_eigenvalues)
    y, _ = naive("gdn2", "naive_recurrent_gdn2")(q=unit(q), k=unit(k), v=v, g=decay, b=erase, w=write)
    gate = linear(x @ w["gate_down"].T, w["gate"], w["gate_bias"]).sigmoid()
    return (rms_norm(y.double(), [block.head_dim], w["norm"], 1e-6).flatten(-2) * gate) @ w["out"].T
