"""From stored bytes back to a weight's rows, for each way that a backend lays them out.

These undo what the backends' packers do without calling them, so a packer's mistake shows too.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor

from archc.backends.onnx_matrices import TRANSPOSED
from archc.codegen.cpu.packing import panel_bytes
from archc.codegen.cpu.processors import LANES, OFFSET, QUAD
from archc.ir.types import Shape
from archc.verification.weights.stored import Stored
from archc.weights.formats import FORMATS, Format, element_bits
from archc.weights.packing import SCALE_DTYPES, RowLayout, unpack, unpack_nibbles
from archc.weights.quantize import Quantized, joined

PANELS = ".panels"  # ends the name of a matrix that is laid out for the CPU kernels
ENDINGS = (".scales", ".zeros", ".global")  # of the tensors beside a quantised matrix's codes in a standard graph

Rows = Tensor | Quantized


@dataclass(frozen=True)
class Layout:
    tensors: tuple[Stored, ...]
    read: Callable[[int, int], Rows]  # a range of the weight's first axis


def weight_name(tensor: Stored) -> str:
    """Of the weight whose first tensor this is. A tensor that is not the first keeps its own name."""
    return tensor.name.removesuffix(PANELS).removesuffix(f"{TRANSPOSED}.0").removesuffix(TRANSPOSED)


def layouts(tensor: Stored, named: Mapping[str, Stored], shape: Shape, storage: str) -> Iterator[Layout]:
    """Each way in which the tensor may hold a weight of this shape and storage. `named` has the bundle's others."""
    format, rows = FORMATS.get(storage), prod(shape[:-1])
    if tensor.name.endswith(PANELS):
        yield from _in_panels(tensor, shape, storage)
    elif TRANSPOSED in tensor.name:
        if format:
            yield from _transposed(tensor, named, shape, format)
    elif not format:
        if tensor.length * 8 == prod(shape) * element_bits(storage) and tensor.units == shape[0]:
            yield Layout((tensor,), lambda *span: tensor.read(*span).view(getattr(torch, storage)).view(-1, *shape[1:]))
    elif f"{tensor.name}.scales" in named:
        if tensor.length * 8 == rows * format.groups(shape[-1]) * format.group * format.bits:
            parts = (tensor, *(named[name] for ending in ENDINGS if (name := tensor.name + ending) in named))
            yield Layout(parts, partial(_from_parts, parts, shape, format))
    elif tensor.length == rows * (row := RowLayout(storage, shape[-1])).bytes:
        yield Layout((tensor,), lambda *span: unpack(tensor.read(*span).view(-1, *shape[1:-1], row.bytes), row))


def _from_parts(parts: tuple[Stored, ...], shape: Shape, format: Format, start: int, stop: int) -> Quantized:
    """A graph of standard operators has a tensor for the codes, one for the scales, and so on."""
    codes, scales, *others = (part.read(start, stop).view(stop - start, *shape[1:-1], -1) for part in parts)
    widened = scales.shape[-1] == 4 * format.groups(shape[-1])
    return Quantized(
        format.name,
        _codes(codes, format)[..., : shape[-1]],
        scales.view(torch.float32 if widened else SCALE_DTYPES[format.scale]).float(),
        others[0].view(torch.int8) if format.zero_point else None,
        others[-1].view(torch.float32) if format.global_scale else None,
    )


def _transposed(first: Stored, named: Mapping[str, Stored], shape: Shape, format: Format) -> Iterator[Layout]:
    """For fused products, each part is [inputs or groups, outputs], and each matrix of a stack has its own."""
    *stack, outputs, inputs = shape
    stems = [f"{weight_name(first)}{TRANSPOSED}.{index}" for index in range(prod(stack))] if stack else [first.name]
    endings = [
        ending
        for ending, held in zip(("", *ENDINGS), (1, 1, format.zero_point, format.global_scale), strict=True)
        if held
    ]
    if not all(stem + ending in named for stem in stems for ending in endings):
        return
    nibbles = first.length < first.units * outputs  # otherwise even 4-bit codes have a byte each

    def columns(name: str, dtype: torch.dtype, start: int, stop: int) -> Tensor:
        part = named[name]
        data = np.memmap(part.path, np.uint8, "r", part.offset, part.length)
        if dtype == torch.int8 and nibbles:
            places = np.arange(part.units)[:, None] * outputs + np.arange(start, stop)
            codes = data[places >> 1] >> (places.astype(np.uint8) % 2 * 4) & 15
            return (torch.from_numpy(codes).view(dtype).T ^ 8) - 8
        return torch.from_numpy(np.array(data.reshape(part.units, outputs, -1)[:, start:stop])).flatten(1).view(dtype).T

    def rows(stem: str, *span: int) -> Quantized:
        return Quantized(
            format.name,
            columns(stem, torch.int8, *span)[:, :inputs],
            columns(f"{stem}.scales", SCALE_DTYPES[format.scale], *span).float(),
            columns(f"{stem}.zeros", torch.int8, *span) if format.zero_point else None,
            columns(f"{stem}.global", torch.float32, *span) if format.global_scale else None,
        )

    def matrices(start: int, stop: int) -> Quantized:
        return joined([rows(stem, 0, outputs).map_rows(lambda part: part[None]) for stem in stems[start:stop]])

    tensors = tuple(named[stem + ending] for stem in stems for ending in endings)
    yield Layout(tensors, matrices if stack else partial(rows, first.name))


def _codes(packed: Tensor, format: Format) -> Tensor:
    codes = unpack_nibbles(packed) if format.bits == 4 else packed.view(torch.int8)
    return (codes ^ 8) - 8 if format.code == "int4" else codes


def _in_panels(tensor: Stored, shape: Shape, storage: str) -> Iterator[Layout]:
    """See `archc.codegen.cpu.packing`. A bundle does not record which kind of product a matrix is laid out for."""
    *stack, outputs, inputs = shape
    columns, spare = divmod(tensor.length // tensor.units, panel_bytes(inputs, storage, 1))
    if spare or not columns or tensor.units != prod(stack) * -(-outputs // columns):
        return

    def read(decode: Callable[[Tensor], Rows], start: int, stop: int) -> Rows:
        if stack:
            first, last = (index * tensor.units // stack[0] for index in (start, stop))
            lead, kept = (stop - start, *stack[1:]), slice(outputs)
        else:
            first, last = start // columns, -(-stop // columns)
            lead, kept = (), slice(start % columns, start % columns + stop - start)

        def unpadded(panels: Tensor) -> Tensor:
            return panels.reshape(*lead, -1, panels.shape[-1])[..., kept, :]

        panels = decode(tensor.read(first, last))
        return unpadded(panels) if isinstance(panels, Tensor) else panels.map_rows(unpadded)

    decoders: list[Callable[..., Rows]]
    if storage in FORMATS:
        format = FORMATS[storage]
        integers = (False, True) if storage in ("int8", "int4") else (False,)
        decoders = [partial(_quantized_panels, format=format, in_quads=in_quads) for in_quads in integers]
    else:
        dtype = getattr(torch, storage)
        words = (dtype, torch.int32) if dtype == torch.bfloat16 else (dtype,)
        decoders = [partial(_plain_panels, dtype=dtype, word=word) for word in words]
    for decode in decoders:
        yield Layout((tensor,), partial(read, partial(decode, columns=columns, inputs=inputs)))


def _by_column(panels: Tensor, word: torch.dtype, columns: int) -> Tensor:
    """From the bytes of [panels, ..., columns] words to the words [panels, columns, ...]."""
    return panels.contiguous().view(word).view(len(panels), -1, columns).mT.flatten().view(len(panels), columns, -1)


def _plain_panels(panels: Tensor, *, dtype: torch.dtype, word: torch.dtype, columns: int, inputs: int) -> Tensor:
    return _by_column(panels, word, columns).view(dtype)[..., :inputs]


def _quantized_panels(panels: Tensor, *, format: Format, in_quads: bool, columns: int, inputs: int) -> Quantized:
    end = panels.shape[1] - 4 * columns * format.global_scale
    groups = panels[:, :end].unflatten(1, (format.groups(inputs), -1))
    sizes = (format.scale_bytes, format.zero_point, format.group * format.bits // 8)
    scales, zeros, codes = groups.split([columns * size for size in sizes], -1)
    scales = _by_column(scales, SCALE_DTYPES[format.scale], columns).float()
    if in_quads:
        if format.bits == 4:
            shared = codes.reshape(len(panels), -1, QUAD * LANES)
            codes = torch.stack([shared & 0xF0, shared << 4], 2)
        codes = _by_column(codes - OFFSET, torch.int32, columns).view(torch.int8) >> (8 - format.bits)
        scales = scales * 2 ** (8 - format.bits)
    elif format.bits == 4:
        codes = _codes(_by_column(codes, torch.int32, columns), format).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)
    else:
        codes = _by_column(codes, torch.int8, columns)
    return Quantized(
        format.name,
        codes[..., :inputs],
        scales,
        _by_column(zeros, torch.int8, columns) if format.zero_point else None,
        _by_column(panels[:, end:], torch.float32, columns) if format.global_scale else None,
    )
