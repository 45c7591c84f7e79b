"""What the primitives mean. Activations arrive as [batch, length, *shape] and weights as [*shape]."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from archc.errors import ArchcError
from archc.ir.types import Shape

UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "sin": torch.sin,
    "cos": torch.cos,
    "abs": torch.abs,
    "floor": torch.floor,
    "reciprocal": torch.reciprocal,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "softplus": functional.softplus,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "float": Tensor.float,
}
BINARY: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "min": torch.clamp_max,
    "max": torch.clamp_min,
    "less": lambda x, y: (x < y).to(x.dtype),
    "less_equal": lambda x, y: (x <= y).to(x.dtype),
    "greater": lambda x, y: (x > y).to(x.dtype),
    "greater_equal": lambda x, y: (x >= y).to(x.dtype),
    "equal": lambda x, y: (x == y).to(x.dtype),
    "then": lambda x, y: torch.where(x == 0, torch.zeros_like(x), y),
    "otherwise": lambda x, y: torch.where(x == 0, y, torch.zeros_like(x)),
}


def unary(x: Tensor, fn: str) -> Tensor:
    return UNARY[fn](x)


def binary(x: Tensor, y: Tensor | float, fn: str) -> Tensor:
    return BINARY[fn](x, y)


def reshape(x: Tensor, shape: Shape, rank: int) -> Tensor:
    return x.reshape(*x.shape[: x.ndim - rank], *shape)


def narrow(x: Tensor, axis: int, start: int, size: int) -> Tensor:
    return x.narrow(axis, start, size)


def concat(parts: tuple[Tensor, ...], axis: int) -> Tensor:
    return torch.cat(parts, axis)


def total(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def rms(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def mix(weights: Tensor, rows: Tensor) -> Tensor:
    return weights.mT @ rows


def sinkhorn(x: Tensor, rounds: int, eps: float) -> Tensor:
    for axis in [-2] + [-1, -2] * (rounds - 1):
        x = x / (x.sum(axis, keepdim=True) + eps)
    return x


def rotate(x: Tensor, phases: Tensor, start: int, stride: int, gap: int, inverse: bool) -> Tensor:
    cos, sin = (part.reshape(*x.shape[:2], *[1] * (x.ndim - 3), -1) for part in phases.unbind(-2))
    sin = -sin if inverse else sin
    end = start + stride * phases.shape[-1]
    first, second = slice(start, end, stride), slice(start + gap, end + gap, stride)
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


def phases(positions: Tensor, frequencies: tuple[float, ...], amplitude: float, log_factors: Tensor | None) -> Tensor:
    speeds = torch.tensor(frequencies, dtype=torch.float64, device=positions.device)
    angles = positions[..., None] * (speeds if log_factors is None else speeds * log_factors.double().exp())
    return (amplitude * torch.stack([angles.cos(), angles.sin()], -2)).float()


def best(scores: Tensor, top: int) -> Tensor:
    """The indices of the greatest scores on the last axis. Ties go to the lower index."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :top].int()


def eligible(scores: Tensor, among: Tensor | None, groups: int) -> Tensor:
    """`scores` with -inf outside the listed groups."""
    if among is None:
        return scores
    group = torch.arange(scores.shape[-1], device=scores.device) // (scores.shape[-1] // groups)
    return scores.masked_fill((group[:, None] != among[..., None, :]).all(-1), -torch.inf)


def choose(scores: Tensor, top: int, among: Tensor | None, groups: int) -> Tensor:
    return best(eligible(scores, among, groups), top)


def take(x: Tensor, ids: Tensor) -> Tensor:
    return x.expand(*ids.shape[:-1], -1).gather(-1, ids.long())


def tokenwise(operands: tuple[Tensor, ...], body: fx.Graph) -> tuple[Tensor, ...]:
    return fx.Interpreter(nn.Module(), graph=body).run(*operands)


def embed(ids: Tensor, table: Tensor) -> Tensor:
    if ids.min() < 0 or ids.max() >= len(table):
        raise ArchcError(f"token ids must be from 0 to {len(table) - 1}")
    return table[ids.long()]


def positions(ids: Tensor, past: Tensor, rate: int, offset: int, step: int, modulus: int) -> Tensor:
    entries = torch.arange(-(-ids.shape[1] // rate), dtype=torch.int32, device=ids.device)
    return ((past[:, None] // rate + entries) * rate + offset) // step % modulus


def pick(x: Tensor, wanted: Tensor) -> Tensor:
    return x[torch.arange(x.shape[0], device=x.device)[:, None], wanted.long()]
