"""RWKV-7 around flash-linear-attention's naive recurrence of a diagonal plus a matrix of rank one."""

from math import exp

from torch.nn.functional import group_norm, linear, normalize, pad

from tests.gallery.naive import naive

VARIANTS = [{"heads": 3, "head_dim": 10, "rank": 5}]


def blended(x, share):
    return x.lerp(pad(x, (0, 0, 1, -1)), share)


def rwkv7(block, w, x, layer, shared):
    def by_head(y):
        return y.unflatten(-1, (block.heads, block.head_dim))

    def low_rank_gate(name, y, between=lambda y: y):
        return by_head(linear(between(y @ w[f"{name}_down"].T), w[name], w[f"{name}_bias"])).sigmoid()

    xr, xw, xk, xv, xa, xg = (blended(x, w[f"shift_{name}"]) for name in "rwkvag")
    r, k, v = by_head(xr @ w["r"].T), by_head(xk @ w["k"].T), by_head(xv @ w["v"].T)
    decay, rate = -exp(-0.5) * low_rank_gate("decay", xw, lambda y: y.tanh()), low_rank_gate("rate", xa)
    if layer == 0:
        shared["value"] = v
    else:
        v = v.lerp(shared["value"], low_rank_gate("share", xv))
    kappa, k = normalize(k * w["removal"], dim=-1), k + k * (rate - 1) * w["replacement"]
    # The naive form scales its queries, and RWKV does not.
    operands = {"q": r * block.head_dim**0.5, "k": k, "v": v, "alpha": -kappa, "beta": kappa * rate, "gk": decay}
    rule = naive("generalized_delta_rule/dplr", "dplr_recurrence")
    y = rule(**{name: value.transpose(1, 2).float() for name, value in operands.items()})[0].transpose(1, 2).double()
    gain, bias = w["norm"].flatten(), w["norm_bias"].flatten()
    y = group_norm(y.flatten(0, 1).flatten(1), block.heads, gain, bias, block.norm_eps).reshape(v.shape)
    y = y + (r * k * w["bonus"]).sum(-1, keepdim=True) * v
    return (y.flatten(-2) * ((xg @ w["gate_down"].T).sigmoid() @ w["gate"].T)) @ w["out"].T


def rwkv7_ffn(block, w, x, layer, shared):
    return (blended(x, w["shift"]) @ w["up"].T).relu().square() @ w["down"].T
