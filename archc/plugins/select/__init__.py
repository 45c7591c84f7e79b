"""Index scores and top-k: which cache entries each query attends to."""

from archc.ir.op import Traits
from archc.ir.types import Type
from archc.ir.value import Value


@Traits(multiplies=("q",), narrows_in=("bfloat16", "float16"), keys=("keys",))
def select(
    q: Value,
    keys: Value,
    past: Value,
    lengths: Value,
    *,
    top: int,
    weights: Value | None = None,
    rate: int = 1,
    block: int = 1,
    local: int = 0,
) -> Type:
    """The `top` best runs of `block` entries of keys [1, capacity, width] for q [heads, width].

    Position p sees entries below (p + 1) // rate. With `weights` [heads] there is one list, and an entry scores
    sum(weights * relu(q . key)). Without, each head has its own list and scores q . key. A run scores the maximum
    of its visible entries, and the last `local` visible runs always win. Ties go to the lower index.

    The result [lists, top] is in any order, with -1 where fewer than `top` runs are visible, and for padding.
    `top` is at most the number of runs that the cache can hold.
    """
    return Type((q.shape[0] if weights is None else 1, top), q.type.lead, "int32")
