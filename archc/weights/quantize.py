"""Matrices stored as small codes with one scale for each group of inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from archc.weights.formats import FORMATS, FP4_VALUES


@dataclass(frozen=True)
class Quantized:
    """Matrices in one of `FORMATS`. The scales are exact in that format's type."""

    format: str
    codes: Tensor  # int8 [..., outputs, inputs]: the integer itself, an index into FP4_VALUES, or E4M3 bits
    scales: Tensor  # float32 [..., outputs, ceil(inputs / group)]
    zeros: Tensor | None = None  # int8, shaped as the scales
    global_scales: Tensor | None = None  # float32 [..., outputs, 1]

    def dequantize(self) -> Tensor:
        values = levels(self.codes, FORMATS[self.format].code)
        if self.zeros is not None:
            values -= self.for_each_input(self.zeros)
        values *= self.for_each_input(self.scales)
        return values if self.global_scales is None else values.mul_(self.global_scales)

    def for_each_input(self, for_each_group: Tensor) -> Tensor:
        return for_each_group.repeat_interleave(FORMATS[self.format].group, -1)[..., : self.codes.shape[-1]]

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        """With the same change to the leading axes of every part."""
        return _combined([self], lambda parts: change(parts[0]))


def joined(pieces: Sequence[Quantized]) -> Quantized:
    """Along the first axis."""
    return pieces[0] if len(pieces) == 1 else _combined(pieces, torch.cat)


def _combined(pieces: Sequence[Quantized], combine: Callable[..., Tensor]) -> Quantized:
    parts = zip(*((it.codes, it.scales, it.zeros, it.global_scales) for it in pieces), strict=True)
    codes, scales, *optional = parts
    others = (None if part[0] is None else combine(part) for part in optional)
    return Quantized(pieces[0].format, combine(codes), combine(scales), *others)


def levels(codes: Tensor, code: str) -> Tensor:
    """The numbers that codes of this kind stand for, in float32."""
    if code == "fp4":
        return torch.tensor(FP4_VALUES)[codes.int()]
    return (codes.view(torch.float8_e4m3fn) if code == "fp8" else codes).float()


def quantize(matrix: Tensor, format: str) -> Quantized:
    """Round to int8 or int4. Each row is rounded alone, so pieces of a matrix round as the whole does."""
    inputs, group = matrix.shape[-1], FORMATS[format].group
    groups = functional.pad(matrix.float(), (0, -inputs % group)).unflatten(-1, (-1, group))
    peak = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    scales = _searched_scales(groups, peak) if format == "int4" else (peak / 127).bfloat16().float()
    codes = _codes(groups, scales, format).flatten(-2)[..., :inputs]
    return Quantized(format, codes.to(torch.int8), scales.squeeze(-1))


def _codes(groups: Tensor, scales: Tensor, format: str) -> Tensor:
    low, high = (-8, 7) if format == "int4" else (-127, 127)
    return (groups / scales).nan_to_num_(0.0).round_().clamp_(low, high)


def _searched_scales(groups: Tensor, peak: Tensor) -> Tensor:
    """With so few levels, it often pays to clip a group's peak or to leave room above it.

    Errors in large weights count for more, which costs a model less than plain least squares does.
    """
    squares = groups.square()
    importance = (squares + squares.mean(-1, keepdim=True)).sqrt()
    best, least = peak / -8, torch.full_like(peak, torch.inf)
    for level in (-8.6, -8.3, -8.0, -7.7, -7.4, -7.0, 7.0, 7.4):
        codes = _codes(groups, peak / level, "int4")
        weighted = importance * codes
        fit, norm = (weighted * groups).sum(-1, keepdim=True), (weighted * codes).sum(-1, keepdim=True)
        error = -fit * (fit / norm)  # up to a constant
        best, least = (fit / norm).where(error < least, best), error.where(error < least, least)
    return best.bfloat16().float()
