"""A mixer that sees only the last few tokens."""

from dataclasses import dataclass

from archc.blocks.mixers.recurrent import Convolved, short_convolution
from archc.blocks.parts import project
from archc.ir.builder import Builder
from archc.ir.value import Value


@dataclass(frozen=True, kw_only=True)
class GatedConvolution(Convolved):
    """W (C * conv(B * u)), where B, C and u are projections of x (arXiv:2511.23404)."""

    keyword = "gated_conv"

    bias: bool = False  # on the convolution and both projections

    def lower(self, g: Builder, x: Value) -> Value:
        (width,) = x.shape
        b, c, u = project(g, "in", x, 3 * width, bias=self.bias).split(width, width, width)
        y = c * short_convolution(g, b * u, self.conv, bias=self.bias, silu=False)
        return project(g, "out", y, width, bias=self.bias)
