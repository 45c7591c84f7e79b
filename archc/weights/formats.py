"""The quantised formats. They are all one scheme: value = (level(code) - zero point) * scale * global scale."""

from dataclasses import dataclass
from itertools import product

from archc.options import BITS

# The scale type and group size that go without saying in a format's name.
CODES = {"int8": ("bfloat16", 32), "int4": ("bfloat16", 32), "fp4": ("bfloat16", 32), "fp8": ("float32", 128)}
GROUPS = (128, 64, 32, 16)
SCALE_TYPES = ("float32", "bfloat16", "float16", "float8")
ACTIVATION_GROUP = 32  # consecutive inputs that share a scale under `--activations int8`
LEAST_PEAK = 1e-30  # that such a group is taken to have, so that its scale can be divided by
FRACTIONS = 128  # that int16 activations divide the step between two codes into
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclass(frozen=True)
class Format:
    code: str  # a two's complement integer, E2M1 (fp4) or E4M3 (fp8)
    scale: str  # the type of the scales
    group: int  # consecutive inputs of a row that share a scale
    zero_point: bool = False  # an int8 for each group
    global_scale: bool = False  # a float32 for each row, so that matrices with different ones can be stacked

    @property
    def name(self) -> str:
        """What a graph calls this storage: `int4`, `int4-float16-g128-zero`, `fp4-float8-g16-global`."""
        scales = [self.scale, f"g{self.group}"] * ((self.scale, self.group) != CODES[self.code])
        return "-".join([self.code, *scales, *["zero"] * self.zero_point, *["global"] * self.global_scale])

    @property
    def bits(self) -> int:
        """Of a code."""
        return BITS[self.code]

    @property
    def scale_bytes(self) -> int:
        return BITS[self.scale] // 8

    @property
    def nibble_levels(self) -> list[float]:
        """What each of the 16 codes of a 4-bit format stands for."""
        return list(FP4_VALUES) if self.code == "fp4" else [float((code ^ 8) - 8) for code in range(16)]

    def groups(self, inputs: int) -> int:
        """In a row. The last may be partial."""
        return -(-inputs // self.group)


_EVERY = product(CODES, SCALE_TYPES, GROUPS, (False, True), (False, True))
FORMATS = {format.name: format for format in (Format(*fields) for fields in _EVERY)}


def quantized_as(role: str, requested: str | None) -> str | None:
    """The format that `--quantize` gives a weight of this role where it is multiplied, if any."""
    return requested and {"matrix": requested, "sensitive": "int8", "head": "int8", "tied": "int8"}.get(role)


def plain_storage(role: str, dtype: str) -> str:
    """The dtype of a weight of this role that is not quantised, in a build of this dtype."""
    return {"exact": "float32", "ids": "int32"}.get(role, dtype)


def element_bits(storage: str) -> int:
    """Of an element of a dtype, or a code of a quantised format."""
    return FORMATS[storage].bits if storage in FORMATS else BITS[storage]


def stored_bits(storage: str) -> float:
    """For each element of a dtype or a quantised format, with its share of a group's scale and zero point."""
    if format := FORMATS.get(storage):
        return format.bits + 8 * (format.scale_bytes + format.zero_point) / format.group
    return BITS[storage]
