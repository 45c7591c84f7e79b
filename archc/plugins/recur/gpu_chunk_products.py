"""The products of `gpu_chunks`, whose docstring names the matrices. `t` is its `ChunkTile`."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

SMALL_LEVELS = constexpr(4)
SMALL = constexpr(2**4)  # the side of the smallest product that tensor cores take


@triton.jit
def _operand(x: tensor, dtype: constexpr, precision: constexpr) -> tensor:
    """Tensor cores cut float32 down to tf32, which would bias every sum unless it is rounded first."""
    x = x.to(dtype)
    if dtype == tl.float32 and precision == "tf32":
        x = (x.to(tl.int32, bitcast=True) + 0x1000 & -0x2000).to(tl.float32, bitcast=True)
    return x


@triton.jit
def product(a: tensor, b: tensor, total: tensor, t: constexpr) -> tensor:
    a, b = _operand(a, t.dtype, t.precision), _operand(b, t.dtype, t.precision)
    return tl.dot(a, b, total, input_precision=t.precision)


@triton.jit
def fine_product(a: tensor, b: tensor, total: tensor, t: constexpr) -> tensor:
    a, b = _operand(a, t.fine_dtype, t.fine_precision), _operand(b, t.fine_dtype, t.fine_precision)
    return tl.dot(a, b, total, input_precision=t.fine_precision)


@triton.jit
def _across(level: constexpr, size: constexpr) -> tensor:
    """The pairs (i, j) with i in the second half and j in the first half of one block of 2^(level + 1) tokens."""
    i, j = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    return ((i ^ j) >> level == 1) & (i > j)


@triton.jit
def _doubled(inverse: tensor, lower: tensor, level: constexpr, t: constexpr) -> tensor:
    """From the inverses of diagonal blocks of 2^level tokens to those of twice as many."""
    corners = tl.where(_across(level, lower.shape[1]), -lower, 0.0)
    return fine_product(fine_product(inverse, corners, None, t), inverse, inverse, t)


@triton.jit
def invert(lower: tensor, t: constexpr) -> tensor:
    """(I + lower)^-1, by doubling the blocks on the diagonal. Unlike a power series, it is stable on repeated keys.

    The first levels work on the diagonal's SMALL x SMALL blocks alone, as one batched product.
    """
    count: constexpr = t.chunk // SMALL
    i, block = tl.arange(0, SMALL), tl.arange(0, count)
    diagonal = block[:, None, None, None] == block[None, None, :, None]
    small = tl.sum(tl.where(diagonal, tl.reshape(lower, [count, SMALL, count, SMALL]), 0.0), 2)
    inverse = tl.where(i[:, None] == i[None, :], 1.0, tl.where(_across(0, SMALL), -small, 0.0))
    for level in tl.static_range(1, SMALL_LEVELS):
        inverse = _doubled(inverse, small, level, t)
    inverse = tl.reshape(tl.where(diagonal, inverse[:, :, None, :], 0.0), [t.chunk, t.chunk])
    for level in tl.static_range(SMALL_LEVELS, t.levels):
        inverse = _doubled(inverse, lower, level, t)
    return inverse


@triton.jit
def _from_middle(g: tensor, level: constexpr, t: constexpr) -> tensor:
    """g less its value at the middle of each block of 2^level tokens."""
    blocks = tl.reshape(g, [t.chunk >> level, 1 << level, t.channels])
    early = 2 * tl.arange(0, 1 << level)[None, :, None] < (1 << level)
    return tl.reshape(blocks - tl.min(tl.where(early, blocks, 0.0), 1)[:, None, :], [t.chunk, t.channels])


@triton.jit
def add_channelwise(
    pairs: tensor, scores: tensor, query: tensor, key: tensor, eraser: tensor, g: tensor, delta: constexpr, t: constexpr
) -> tl.tuple:
    """Add some channels to A and P, where each channel has its own decay.

    A matrix product needs e^(g_i - g_j) as a factor for i times a factor for j, and e^-g_j alone would overflow. So
    each level takes the pairs that lie across the middle m of a block, as e^(g_i - g_m) e^(g_m - g_j), both at most 1.
    The first level takes every pair within a short block at once.
    """
    i, j = tl.arange(0, t.chunk)[:, None], tl.arange(0, t.chunk)[None, :]
    for level in tl.static_range(t.short_levels, t.levels + 1):
        offset = _from_middle(g, level, t)
        if level == t.short_levels:
            later, earlier, wanted = tl.exp2(offset), tl.exp2(-offset), ((i ^ j) >> level == 0) & (i >= j)
        else:
            later = tl.exp2(-tl.abs(offset))
            earlier, wanted = later, _across(level - 1, t.chunk)
        faded = tl.trans(key * earlier)
        if delta and (level > t.short_levels or t.fine_dtype == tl.float32):  # a short block's factors overflow float16
            scores = tl.where(wanted, fine_product(query * later, faded, scores, t), scores)
            pairs = tl.where(wanted, fine_product(eraser * later, faded, pairs, t), pairs)
        else:
            scores = tl.where(wanted, product(query * later, faded, scores, t), scores)
            if delta:
                pairs = tl.where(wanted, product(eraser * later, faded, pairs, t), pairs)
    return pairs, scores
