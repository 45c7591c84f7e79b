"""Matrices stored as small codes with one scale for each group of inputs."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from archc.weights.formats import (
    ACTIVATION_GROUP,
    FORMATS,
    FP4_VALUES,
    FRACTIONS,
    LEAST_PEAK,
)

GROUPS_FOR_TASK = 1000  # which stay in the cache, and which torch converts without starting threads of its own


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

    def where(self, kept: Tensor, other: "Quantized") -> "Quantized":
        """With the other's rows in place of those that are not `kept` [..., outputs]."""
        return _combined([self, other], lambda parts: torch.where(kept[..., None], parts[0], parts[1]))


def joined(pieces: Sequence[Quantized]) -> Quantized:
    """Along the first axis."""
    return pieces[0] if len(pieces) == 1 else _combined(pieces, torch.cat)


def _combined(pieces: Sequence[Quantized], combine: Callable[..., Tensor]) -> Quantized:
    parts = zip(*((piece.codes, piece.scales, piece.zeros, piece.global_scales) for piece in pieces), strict=True)
    codes, scales, *optional = parts
    others = (None if part[0] is None else combine(part) for part in optional)
    return Quantized(pieces[0].format, combine(codes), combine(scales), *others)


def levels(codes: Tensor, code: str) -> Tensor:
    """The numbers that codes of this kind stand for, in float32."""
    if code == "fp4":
        return torch.tensor(FP4_VALUES)[codes.int()]
    return (codes.view(torch.float8_e4m3fn) if code == "fp8" else codes).float()


def quantize(matrix: Tensor, format: str, octaves: Tensor | None = None) -> Quantized:
    """Round to int8 or int4. Each row is rounded alone, so pieces of a matrix round as the whole does.

    In int4, the squared error of each input counts 2 ** `octaves` [inputs] times. Those are whole numbers, so that
    every machine has the same powers.
    """
    from archc.weights import rounding  # importing Numba takes a while

    grouped = _in_groups(matrix.detach(), FORMATS[format].group)
    groups = grouped.flatten(0, -2).contiguous()
    scales, codes = torch.empty(len(groups), dtype=torch.float32), torch.empty(groups.shape, dtype=torch.int8)
    low, high = np.array((-8, 7) if format == "int4" else (-127, 127), np.float32)
    powers = None if octaves is None else torch.from_numpy(np.ldexp(np.float32(1), octaves.numpy()))

    def round_from(first: int) -> None:
        part = slice(first, first + GROUPS_FOR_TASK)
        values = groups[part].float()
        importance = _importance(values) if format == "int4" else values[:0]
        if powers is not None and format == "int4":
            of_inputs = _in_groups(powers, FORMATS[format].group)
            importance *= of_inputs[torch.arange(first, first + len(values)) % len(of_inputs)]
        rounding.choose_scales(values.numpy(), importance.numpy(), scales[part].numpy())
        scales[part] = scales[part].bfloat16()
        rounding.write_codes(values.numpy(), scales[part].numpy(), low, high, codes[part].numpy())

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(round_from, range(0, len(groups), GROUPS_FOR_TASK)))
    codes = codes.view(grouped.shape).flatten(-2)[..., : matrix.shape[-1]]
    return Quantized(format, codes.contiguous(), scales.view(grouped.shape[:-1]))


def _importance(groups: Tensor) -> Tensor:
    """Errors in large weights count for more, which costs a model less than plain least squares does."""
    squares = groups.square()
    return squares.add_(squares.mean(-1, keepdim=True)).sqrt_()


def round_activations(x: Tensor, kind: str = "int8") -> Tensor:
    """What an integer product takes x to be: codes with each group's peak at 127. Those of int16 have a fraction."""
    groups, fractions = _in_groups(x, ACTIVATION_GROUP), FRACTIONS if kind == "int16" else 1
    peaks = groups.abs().amax(-1, keepdim=True).clamp_min(LEAST_PEAK)
    codes = (groups * torch.full_like(peaks, 127 * fractions).div(peaks)).round()
    return (codes * (peaks * (1 / 127 / fractions))).flatten(-2)[..., : x.shape[-1]]


def _in_groups(x: Tensor, group: int) -> Tensor:
    padding = -x.shape[-1] % group
    return (functional.pad(x, (0, padding)) if padding else x).unflatten(-1, (-1, group))
