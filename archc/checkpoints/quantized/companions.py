"""Finding the tensors that go with a quantised matrix's codes, and the one declared scheme that they all fit."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from archc.checkpoints.quantized.agreement import disagreement
from archc.checkpoints.quantized.coded import SCALES, Awq, Coded, Gptq, GptqV2, grid
from archc.checkpoints.quantized.schemes import UNDECLARED, Quantization, Scheme
from archc.checkpoints.tensors.shards import Entry
from archc.checkpoints.tensors.stored import FLOATS, INTEGERS, Stored
from archc.errors import ArchcError
from archc.ir.types import Shape
from archc.options import BITS

# For the matrix `{name}`, which is `{module}.weight`, `{module}_blocks` or a stack of experts named `{module}`.
SPELLINGS = {
    "scales": (
        "{name}_scale_inv",
        "{name}_scale",
        "{module}.scale",
        "{module}.scales",
        "{module}_scales",
        "{module}_weight_scale",
    ),
    "zeros": ("{name}_zero_point", "{module}.qzeros"),
    "group_index": ("{name}_g_idx", "{module}.g_idx"),
    "global_scale": ("{name}_scale_2", "{name}_global_scale"),
    "shape": ("{name}_shape",),
}
HOLDS = {"F8_E4M3": ("fp8",), "U8": ("fp4",), "I8": ("fp4", "int8")}  # the codes that a tensor of each type may hold
PACKINGS: dict[str | None, type[Coded]] = {"gptq": Gptq, "gptq_v2": GptqV2, "awq": Awq}


class Shapes(NamedTuple):
    """Those that each tensor may have, the usual one first."""

    codes: Shape
    scales: list[Shape]
    packed_zeros: list[Shape]


def holds_codes(entry: Entry) -> bool:
    return len(entry.shape) >= 2 and (entry.dtype in HOLDS or _is_words(entry))


def _is_words(entry: Entry) -> bool:
    return entry.dtype == "I32" and entry.name.endswith(("_packed", ".qweight"))


def open_coded(
    name: str, entry: Entry, shape: Shape, quantization: Quantization, take: Callable[[Iterable[str]], Entry | None]
) -> Coded:
    """The matrices of this shape whose codes are `entry`. `take` claims the first of some names that is there."""
    module = name.removesuffix(".weight").removesuffix("_blocks")
    names = {part: [form.format(name=name, module=module) for form in forms] for part, forms in SPELLINGS.items()}
    scales, zeros, group_index, global_scale, stated = map(take, names.values())
    if scales is None:
        spellings = ", ".join(f"`{spelling}`" for spelling in names["scales"][:4])
        raise ArchcError(f"`{entry.name}` is stored as {entry.dtype}, but its scales are missing (one of {spellings})")
    reader = PACKINGS.get(quantization.packing) if entry.name.endswith(".qweight") else Coded
    if reader is None:
        raise ArchcError(f"`{entry.name}` needs a `quantization_config` that says whether it is GPTQ or AWQ")
    _require(scales, SCALES, [scales.shape], entry)
    schemes, shapes = _schemes(entry, scales, shape, reader, quantization.schemes or UNDECLARED)

    if zeros and schemes[0].code.startswith("fp"):
        raise ArchcError(f"`{zeros.name}` is a zero point of floating-point codes, which archc does not implement")
    if zeros:
        unpacked = zeros.dtype == "I8" and reader is Coded
        _require(zeros, ["I8" if unpacked else "I32"], shapes.scales if unpacked else shapes.packed_zeros, entry)
    if group_index:
        _require(group_index, INTEGERS, [shape[-1:]], entry)
    if global_scale:
        _require(global_scale, FLOATS, [(), (1,), shape[:-2]], entry)
    if stated:
        _require(stated, INTEGERS, [(len(shape),)], entry)
        if (sizes := Stored(stated).flat().tolist()) != list(shape):
            raise ArchcError(f"`{stated.name}` is {sizes}, but the model needs {list(shape)}")
    divides = bool(global_scale and global_scale.name.endswith("_global_scale"))
    problems = []
    for scheme in schemes:
        matrix = reader(entry, shape, scheme, scales, zeros, group_index, global_scale, divides)
        if not (problem := disagreement(matrix)):
            return matrix
        problems.append(problem)
    raise ArchcError(problems[0])


def _schemes(
    entry: Entry, scales: Entry, shape: Shape, reader: type[Coded], declared: Collection[Scheme]
) -> tuple[list[Scheme], Shapes]:
    """Those that give the codes and the scales these shapes. They all read the tensors in the same way."""
    codes = ("int4", "int8") if _is_words(entry) else HOLDS[entry.dtype]
    of_codes = sorted((scheme for scheme in declared if scheme.code in codes), key=str)
    fitting = {scheme: _shapes(entry, shape, scheme, reader) for scheme in of_codes}
    if not fitting:
        raise ArchcError(f"`{entry.name}` is stored as {entry.dtype}, but the config declares no such quantisation")
    _require(entry, [entry.dtype], [shapes.codes for shapes in fitting.values()], None)
    fitting = {scheme: shapes for scheme, shapes in fitting.items() if entry.shape == shapes.codes}
    _require(scales, SCALES, [shape for shapes in fitting.values() for shape in shapes.scales], entry)
    schemes = [scheme for scheme, shapes in fitting.items() if scales.shape in shapes.scales]
    if len({(scheme.code, *map(min, scheme.block, shape[-2:])) for scheme in schemes}) > 1:
        raise ArchcError(f"`{scales.name}` fits more than one of the block sizes that the config declares")
    return schemes, fitting[schemes[0]]


def _shapes(entry: Entry, shape: Shape, scheme: Scheme, reader: type[Coded]) -> Shapes:
    *stack, outputs, inputs = shape
    blocks, count = grid(shape, scheme.block), (32 if _is_words(entry) else 8) // BITS[scheme.code]
    packed_inputs, packed_outputs = -(-inputs // count), -(-outputs // count)
    if reader is not Coded:
        codes = (inputs, packed_outputs) if reader is Awq else (packed_inputs, outputs)
        return Shapes((*stack, *codes), [blocks[::-1]], [(blocks[-1], packed_outputs)])
    if entry.name.endswith("_blocks"):  # a row's bytes come in one run for each group
        return Shapes((*stack, outputs, blocks[-1], scheme.block[1] // count), [blocks], [])
    scales = [blocks]
    if blocks[-1] == 1:  # scales for whole rows may leave out that axis
        scales.append(blocks[:-1])
    if scheme.block[0] >= outputs and scheme.block[1] >= inputs:
        scales += [tuple(stack), (), (1,)]
    return Shapes((*stack, outputs, packed_inputs), scales, [] if stack else [(packed_outputs, blocks[-1])])


def _require(entry: Entry, dtypes: Collection[str], shapes: list[Shape], owner: Entry | None) -> None:
    whose = f"`{owner.name}`" if owner else "the model"
    if entry.dtype not in dtypes:
        raise ArchcError(f"`{entry.name}` is stored as {entry.dtype}, but {whose} needs {' or '.join(dtypes)}")
    if entry.shape not in shapes:
        needed = " or ".join(str(list(shape)) for shape in list(dict.fromkeys(shapes))[:3]) or "none"
        raise ArchcError(f"`{entry.name}` has shape {list(entry.shape)}, but {whose} needs {needed}")
