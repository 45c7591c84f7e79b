"""Index scores and top-k: which cache entries each query attends to."""

from typing import Any

from archc.ir.op import Traits
from archc.ir.types import Type
from archc.ir.value import Value

LARGEST = 3.4028234663852886e38  # float32. Scores are held within it, so only a forced run is infinite.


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
    initial: int = 0,
    unfinished: bool = False,
    lists: int | None = None,
    scale: float = 1.0,
    softmax: bool = False,
    score: Any = None,
    pool: Any = None,
    among: Value | None = None,
    among_block: int = 1,
) -> Type:
    """The `top` best runs of `block` entries of keys [key heads, capacity, width] for q [heads, width].

    Position p sees entries below (p + 1) // rate. Consecutive heads share a list, and consecutive lists a key head.
    By default there is a list for each key head if there are `weights` [heads], and otherwise one for each head.

    A head's product with an entry is scale * q . key or, with `softmax`, its softmax over the visible entries.
    An entry scores the sum of score(product, weight) over the list's heads. By default that function is
    weight * relu(product); without `weights` it takes the product alone, and by default returns it. A run's score
    starts as its first entry's, and pool(so far, next) adds each further visible one; by default it is the maximum.
    Both functions are graphs from `trace_elementwise`.

    The first `initial` and the last `local` visible runs always win. With `unfinished`, the last run is the one that
    holds position p, even if it has no entry yet. Ties go to the lower index.

    `among` [1, n] lists runs of `among_block` entries, as this operator gives them. Only their entries are scored.

    The result [lists, top] is in any order, with -1 where fewer than `top` runs are visible, and for padding.
    `top` is at most the number of runs that can be visible.
    """
    heads, key_heads = q.shape[0], keys.shape[0]
    lists = count_lists(heads, key_heads, weights, lists)
    assert q.shape[1] == keys.shape[2], f"the queries {q.shape} and the keys {keys.shape} differ in width"
    assert heads % lists == lists % key_heads == 0, f"{heads} heads cannot make {lists} lists of {key_heads} key heads"
    assert weights is None or weights.shape == (heads,), f"`weights` must have one number for each of {heads} heads"
    for name, function, operands in ("score", score, 1 + bool(weights)), ("pool", pool, 2):
        taken = len(function.find_nodes(op="placeholder")) if function else operands
        assert taken == operands, f"`{name}` takes {taken} operands, and must take {operands} here"
    assert local or not unfinished, "an `unfinished` run has no score, so `local` must force it"
    if among is not None:
        assert among.shape[0] == 1, "`among` must be one list"
        assert block == 1 and not local + initial, "`among` cannot be combined with `block`, `local` or `initial`"
    return Type((lists, top), q.type.lead, "int32")


def count_lists(heads: int, key_heads: int, weights: object, lists: int | None) -> int:
    return lists or (heads if weights is None else key_heads)
