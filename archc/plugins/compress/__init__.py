"""Gated or mean pooling of groups of tokens into cache entries."""

from archc.ir.op import Op
from archc.ir.types import Type
from archc.ir.value import Value


@Op
def compress(
    new: Value, ring: Value, bias: Value | None, past: Value, lengths: Value, *, rate: int, overlap: bool
) -> Type:
    """Pool each group of `rate` tokens that this call completes: entry i is group past // rate + i, or zeros.

    A token of new [1, 2 * wide] is its values and then its gates; `ring` holds the earlier tokens. `bias`
    [rate, wide] is added to the gates by position % rate, and each channel takes its own softmax over the group.
    With `overlap`, an entry has wide / 2 channels and pools the first half of the previous group's channels, if
    there is a previous group, together with the second half of its own.

    Without `bias` there are no gates and no `overlap`: a token of new [1, wide] is its values, and an entry their mean.
    """
    if bias is None:
        assert not overlap, "`overlap` needs gates"
        return Type.entries(new.shape[1:], rate)
    assert new.shape == (1, 2 * bias.shape[1]) and bias.shape[0] == rate, (
        "it takes new [1, 2 * wide] and bias [rate, wide]"
    )
    return Type.entries((bias.shape[1] // (1 + overlap),), rate)
