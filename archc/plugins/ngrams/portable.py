"""The hashes in standard ONNX. TensorRT has no XOR and nothing promises that products wrap, so this works on bits."""

import numpy as np

from archc.codegen.onnx.tensor import Tensor, concat, maximum, op, where
from archc.plugins.cache.portable import recent
from archc.plugins.ngrams import DIGIT_BITS, DIGITS

PLACES = [2**bit for bit in range(63)] + [-(2**63)]  # what each bit of a signed integer is worth


def hash_ngrams(
    new: Tensor,
    ring: Tensor,
    multipliers: Tensor,
    past: Tensor,
    lengths: Tensor,
    *,
    sizes: tuple[int, ...],
    stop: int,
    pad: Tensor | None,
) -> Tensor:
    order, factors = multipliers.shape[0], multipliers.to("int64")
    here = past[:, None] + new.scope.arange(new.dim(1))
    ones = _product_bits(new.reshape(0, 0, 1).to("int64"), factors.take(0))  # odd where the XOR has a 1
    stopped, hashes, missing = new.scope.constant(0), [], float(stop) if pad is None else pad
    for back, own in enumerate(np.reshape(sizes, (order - 1, -1)).tolist(), 1):
        ids = recent(ring, new, past, here - back)
        stopped = maximum(stopped, maximum(ids.equals(stop).to("float32"), (here < back).to("float32")[..., None]))
        ones += _product_bits(where(stopped > 0, missing, ids).to("int64"), factors.take(back))
        worth = np.array([[place % size for place in PLACES] for size in own])
        hashes.append(op("ReduceSum", (ones % 2)[:, :, None] * worth, [-1], keepdims=0) % np.array(own))
    live = here < (past + lengths)[:, None]
    return where(live[..., None], (concat(hashes, -1) + np.cumsum((0, *sizes[:-1]))).to("int32"), 0)


def _product_bits(ids: Tensor, factor: Tensor) -> Tensor:
    """The low 64 bits [..., 64] of ids [..., 1] times a factor [DIGITS], by long multiplication."""
    sums = [ids * factor.take(0)]
    for digit in range(1, DIGITS):
        sums.append(ids * factor.take(digit) + sums[-1] // 2**DIGIT_BITS)
    return concat([digit // 2 ** np.arange(DIGIT_BITS) for digit in sums], -1) % 2
