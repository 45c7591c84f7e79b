"""How far a correct implementation may be from the float32 reference.

docs/contributing/verification.md says how this was measured.
"""

from typing import NamedTuple

from archc.options import Options


class Tolerance(NamedTuple):
    layer: float  # a token's error in one block, or in the head, over the size of that block's own update
    margin: float  # how much worse a chosen score may be than one passed over, over the spread of the scores
    logits: float  # a token's error after the whole model, over the size of its logits


TOLERANCES = {
    "float32": Tolerance(layer=1e-4, margin=1e-4, logits=5e-4),
    "float16": Tolerance(layer=0.005, margin=0.004, logits=0.015),
    "bfloat16": Tolerance(layer=0.04, margin=0.03, logits=0.1),
    "int8": Tolerance(layer=0.04, margin=0.03, logits=0.1),  # activations; the reference has the same weights
    "float8": Tolerance(layer=0.12, margin=0.2, logits=0.25),
}

# Some blocks, such as attention with large scores, amplify rounding. Their tolerance widens to this many times the
# worst error that rounding alone causes in the reference on the same tokens, but never past the ceiling.
# A block whose output is missing has an error of about 1.
HEADROOM = 4
CEILINGS = {
    "float32": Tolerance(layer=0.005, margin=0.004, logits=0.02),
    "float16": Tolerance(layer=0.05, margin=0.03, logits=0.05),
    "bfloat16": Tolerance(layer=0.25, margin=0.1, logits=0.1),
    "int8": Tolerance(layer=0.25, margin=0.1, logits=0.1),
    "float8": Tolerance(layer=0.4, margin=0.2, logits=0.25),
}

# A bundle's logits without taps against its own with them, by the build's dtype. These never widen. They leave room
# only for the last block and the head, whose products for one token and for many may round differently.
SHIPPED = {"float32": 1e-4, "float16": 0.003, "bfloat16": 0.03, "int8": 0.03}

# The share of a row's chosen entries that may differ from the reference's, however near each tie. These never widen.
FLIP_RATES = {"float32": 0.03, "float16": 0.03, "bfloat16": 0.05, "int8": 0.05, "float8": 0.2}
FEWEST_CHOICES = 96  # a shorter row counts as this long, so that a flip or two by chance is no high rate

# A stored row's distance from the source's, over its norm, by the type that it is stored in. The two are the same
# bits unless arithmetic made them, which another processor may round the other way. So this is about one step.
WEIGHTS = {"float32": 1e-5, "float16": 0.001, "bfloat16": 0.008, "int32": 0.0}


def coarsest(*dtypes: str) -> str:
    """The precision that decides the tolerance, of those that a graph computes or caches in."""
    return max(dtypes, key=TOLERANCES.__getitem__)


def product_precision(options: Options) -> str:
    """The row for a build's products, which its caches may make coarser."""
    return options.activations or options.dtype
