"""What calibration and the verifier agree on: how far a calibrated row may be from the source's, and its digest."""

from collections.abc import Iterable

from torch import Tensor
from xxhash import xxh3_64

from archc.weights.quantize import Quantized

FORMAT = "int4"  # of every calibrated matrix
FARTHEST = 2.5  # a row's error, over the error that plain rounding gives it


def distances(rows: Quantized, plain: Quantized, original: Tensor) -> Tensor:
    """How far each row is from the original, over how far the plainly rounded one is. 0 if it is exact."""
    error, usual = ((rounded.dequantize() - original).norm(dim=-1) for rounded in (rows, plain))
    return (error / usual).masked_fill(error == 0, 0)


def digest(pieces: Iterable[Quantized]) -> str:
    """Of a weight's values, however they were cut into pieces or laid out."""
    found = xxh3_64()
    for piece in pieces:
        found.update((piece.dequantize() + 0.0).numpy().tobytes())  # adding zero makes -0 into 0
    return found.hexdigest()
