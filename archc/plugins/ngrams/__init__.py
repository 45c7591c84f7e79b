"""Hashes of the last few tokens, as rows of a table."""

from dataclasses import replace

from archc.ir.op import Op
from archc.ir.types import Type
from archc.ir.value import Value

DIGITS, DIGIT_BITS = 4, 16  # of a multiplier, since a graph's integers have only 32 bits
NO_STOP = -1  # which no id equals


@Op
def hash_ngrams(
    new: Value,
    ring: Value,
    multipliers: Value,
    past: Value,
    lengths: Value,
    *,
    sizes: tuple[int, ...],
    stop: int = NO_STOP,
    pad: Value | None = None,
) -> Type:
    """For each head, the row that a token's n-gram has in a table. Head h owns the next `sizes[h]` rows.

    `new` [1, 1] is the token's id as a float, and `ring` holds the earlier ids. The id j tokens back is multiplied
    by row j of `multipliers` [order, DIGITS], whose lowest digit comes first. A position below 0, or at or before
    an earlier `stop` token, reads as `stop`. Or there is no such token, and a position below 0 reads as the one float
    in the weight `pad`.

    The hash of n tokens is the XOR of their products, in signed 64-bit integers that wrap. The heads are divided
    equally among n = 2 to order, and each takes the hash modulo its size. Padding gets row 0.
    """
    assert (stop == NO_STOP) == (pad is not None), "it takes either `stop` or `pad`"
    assert len(sizes) % (multipliers.shape[0] - 1) == 0, f"{len(sizes)} heads cannot be shared equally among the orders"
    return replace(new.type, shape=(len(sizes),), dtype="int32")
