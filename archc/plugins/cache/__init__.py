"""Writes to caches and rings, and copies of a state's rows."""

from archc.ir.op import Op, Traits
from archc.ir.types import Type
from archc.ir.value import Value


@Traits(writes="cache", rounds_like={"new": "cache"})
def append(cache: Value, new: Value, past: Value, lengths: Value, rate: int = 1) -> Type:
    """Write new [heads, width] to cache [heads, capacity, width], which holds one entry for every `rate` tokens.

    A row's first (past + length) // rate - past // rate entries go to the places from past // rate on. Running
    past the last place is an error. Readers take the result, never `cache`, so the two can share a buffer.
    """
    assert new.shape == (cache.shape[0], cache.shape[2]), "`new` must be [heads, width], as the cache's entries are"
    return cache.type


@Traits(writes="ring", rounds_like={"new": "ring"})
def write_ring(ring: Value, new: Value, past: Value, lengths: Value, after: Value) -> Type:
    """Write each token of new [heads, width] to place position % capacity of ring [heads, capacity, width].

    Readers take `ring` and `new`, never the result. `after` is the last reader's result: it is not read, but
    it holds the write back, so that `ring` and the result can share a buffer.
    """
    assert new.shape == (ring.shape[0], ring.shape[2]), "`new` must be [heads, width], as the ring's entries are"
    return ring.type


@Op
def read_rows(like: Value, state: Value, past: Value, lengths: Value, rate: int) -> Type:
    """The batch's rows of a state in float32, as [batch, 1, *shape]. `like` gives only the size of the batch.

    With a `rate`, the state is a cache or a ring with an entry for every `rate` tokens, and the places that a row has
    not reached by the end of this call read as zeros.
    """
    return Type.row_copy(state.shape)


@Op
def write_rows(new: Value, state: Value) -> Type:
    """Recurrent state, with new [batch, 1, *shape] in place of the batch's rows."""
    return state.type
