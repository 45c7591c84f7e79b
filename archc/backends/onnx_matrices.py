"""Weights as the initializers of a graph of standard operators."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from math import prod

import torch
from torch.nn import functional

from archc.backends.onnx_file import OnnxWriter
from archc.codegen.onnx.integers import IntegerMatrices
from archc.codegen.onnx.storage import Matrix, widened
from archc.codegen.onnx.tensor import Scope, Tensor, op
from archc.weights.formats import FORMATS
from archc.weights.packing import narrow_scales, pack_nibbles, packed_codes
from archc.weights.quantize import Quantized, joined
from archc.weights.recipes import Recipe

TRANSPOSED = ".transposed"  # follows the name of a matrix that is stored as [inputs, outputs]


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


def declare_integers(writer: OnnxWriter, scope: Scope, recipe: Recipe, storage: str, terms: int) -> IntegerMatrices:
    """Write an integer weight for fused products: transposed, and each matrix of a stack as tensors of its own.

    Transposing holds one matrix in memory, as its codes.
    """
    format, source, (*stack, outputs, inputs) = FORMATS[storage], writer.job.source, recipe.shape
    groups, code = format.groups(inputs), format.code
    # Zero points must have the type of the codes, and GPTQ can give one that is just outside int4.
    if format.zero_point and any(_exceeds_int4(piece) for piece in recipe.pieces(source, storage)):
        code = "int8"

    together = recipe.piece_rows()

    @lru_cache(1)
    def piece_from(start: int) -> Quantized:
        piece = recipe.stored(source, storage, start, min(start + together, recipe.shape[0]))
        assert isinstance(piece, Quantized)
        return piece

    def declared(index: int) -> Tensor:
        @cache
        def whole() -> Quantized:
            if stack:
                return piece_from(index - index % together).map_rows(lambda part: part[index % together])
            return joined([piece_from(start) for start in range(0, outputs, together)])

        def tensor(ending: str, dtype: str, rows: int, part: Callable[[Quantized], torch.Tensor | None]) -> Tensor:
            def pieces() -> Iterator[torch.Tensor]:
                values = part(whole())
                assert values is not None
                flat = functional.pad(values, (0, rows - values.shape[1])).T.flatten()
                yield pack_nibbles(functional.pad(flat, (0, len(flat) % 2))) if dtype == "int4" else flat

            name = recipe.name + TRANSPOSED + (f".{index}" if stack else "") + ending
            return Tensor(scope, writer.weight(name, dtype, (rows, outputs), pieces), dtype)

        codes = tensor("", code, groups * format.group, lambda matrix: matrix.codes)
        scales = widened(
            tensor(".scales", "uint8" if format.scale == "float8" else format.scale, groups, narrow_scales)
        )
        zeros = [tensor(".zeros", code, groups, lambda matrix: matrix.zeros)] if format.zero_point else []
        if format.global_scale:
            scales = scales * tensor(".global", "float32", 1, lambda matrix: matrix.global_scales)
        return op("DequantizeLinear", codes, scales, *zeros, dtype="float32", axis=0, block_size=format.group)

    return IntegerMatrices([declared(index) for index in range(prod(stack))], recipe.shape, format.group, terms)


def _exceeds_int4(piece: torch.Tensor | Quantized) -> bool:
    return (
        isinstance(piece, Quantized)
        and piece.zeros is not None
        and not torch.equal(piece.zeros.clamp(-8, 7), piece.zeros)
    )


def _with_positive_scales(piece: Quantized) -> Quantized:
    """The same values. TensorRT takes no other scales for int8."""
    if piece.format != "int8":
        return piece
    signs = piece.for_each_input(piece.scales.sign().to(torch.int8))
    return Quantized("int8", piece.codes * signs, piece.scales.abs().where(piece.scales != 0, 1.0))
