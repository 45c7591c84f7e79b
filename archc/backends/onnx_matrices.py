"""Weights as the initializers of a graph of standard operators."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from archc.backends.onnx_file import OnnxWriter
from archc.codegen.onnx.storage import Matrix
from archc.codegen.onnx.tensor import Scope, Tensor
from archc.weights.formats import FORMATS
from archc.weights.packing import narrow_scales, packed_codes
from archc.weights.quantize import Quantized
from archc.weights.recipes import Recipe


def declare_matrix(writer: OnnxWriter, scope: Scope, recipe: Recipe, storage: str, *, indexed: bool) -> Matrix:
    """Write a weight as it is stored. `indexed` is for a stack of matrices that the graph gathers from."""

    def declared(suffix: str, dtype: str, last: int, part: Callable[..., torch.Tensor]) -> Tensor:
        def pieces() -> Iterator[torch.Tensor]:
            for piece in recipe.pieces(writer.job.source, storage):
                yield part(_with_positive_scales(piece) if isinstance(piece, Quantized) else piece)

        return Tensor(scope, writer.weight(recipe.name + suffix, dtype, (*recipe.shape[:-1], last), pieces), dtype)

    if not (format := FORMATS.get(storage)):
        return Matrix(declared("", storage, recipe.shape[-1], lambda piece: piece), recipe.shape)
    groups = format.groups(recipe.shape[-1])
    inputs = groups * format.group
    if format.code == "fp4" or (indexed and format.code != "int8"):
        codes = declared("", "uint8", inputs * format.bits // 8, partial(packed_codes, inputs=inputs))
    else:
        codes = declared("", format.code, inputs, partial(packed_codes, inputs=inputs))
    if storage == "int8":  # TensorRT's DequantizeLinear takes its scales straight from a float32 constant
        scales = declared(".scales", "float32", groups, lambda piece: piece.scales)
    else:
        scales = declared(".scales", "uint8" if format.scale == "float8" else format.scale, groups, narrow_scales)
    zeros = declared(".zeros", "int8", groups, lambda piece: piece.zeros) if format.zero_point else None
    shared = declared(".global", "float32", 1, lambda piece: piece.global_scales) if format.global_scale else None
    return Matrix(codes, recipe.shape, storage, scales, zeros, shared)


def _with_positive_scales(piece: Quantized) -> Quantized:
    """The same values. TensorRT takes no other scales for int8."""
    if piece.format != "int8":
        return piece
    signs = piece.for_each_input(piece.scales.sign().to(torch.int8))
    return Quantized("int8", piece.codes * signs, piece.scales.abs().where(piece.scales != 0, 1.0))
