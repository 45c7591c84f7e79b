"""What a checkpoint's configs say of its quantisation. Its tensors say which of them are quantised.

So the lists of targets and exclusions decide nothing, and a matrix may be in any of the schemes that are declared.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from archc.checkpoints.config.keys import Keys

ALL = 2**40  # the side of a block that covers a whole axis
ROW, TENSOR = (1, ALL), (ALL, ALL)
ACTIVATIONS = "activations are not quantised, so the checkpoint's activation scales go unused"
CACHE = "the cache's type is set by --cache-dtype, so the checkpoint's cache scales go unused"

# Types of scales, as safetensors spells them. A byte is an exponent only in a scheme that says so.
FLOAT_SCALES = ("F32", "BF16", "F16", "F8_E4M3", "F8_E8M0")
EXPONENTS = ("U8", "F8_E8M0")


class Scheme(NamedTuple):
    code: str  # as in `archc.weights.formats`
    block: tuple[int, int]  # the rows and inputs that share a scale
    scales: tuple[str, ...] = FLOAT_SCALES  # the types that they may have
    global_scale: bool = False
    # These two are None where the config does not say.
    symmetric: bool | None = None  # whether every zero point is in the middle of the codes' range
    scattered: bool | None = None  # whether the inputs were grouped in the order of their activations


NVFP4 = Scheme("fp4", (1, 16), ("F8_E4M3",), global_scale=True)
MXFP4, MXFP8 = Scheme("fp4", (1, 32), EXPONENTS), Scheme("fp8", (1, 32), EXPONENTS)
# Those of `quant_method: fp8`, whose powers of two some releases store as floats.
FP8_BLOCKS = Scheme("fp8", (128, 128), (*FLOAT_SCALES, "U8"))
FP4_EXPERTS = MXFP4._replace(scales=FP8_BLOCKS.scales)
# Where no config declares anything: those whose tensors can be read in only one way.
UNDECLARED = frozenset({FP4_EXPERTS, NVFP4, FP8_BLOCKS, Scheme("fp8", TENSOR)})


@dataclass
class Quantization:
    schemes: set[Scheme] = field(default_factory=set)
    packing: str | None = None  # of tensors named `qweight`: gptq, gptq_v2 or awq
    cache: bool = False  # whether the cache was calibrated too
    excluded: set[str] = field(default_factory=set)  # names and patterns of modules that are said to be unquantised

    def exclude(self, c: Keys, *keys: str) -> None:
        for key in keys:
            if isinstance(names := c.lookup(key)[1], list):
                self.excluded.update(name for name in names if isinstance(name, str))
