"""Cases of `select` that go beyond one key head and the default functions."""

from functools import partial
from operator import add

import torch

from archc.ir.tracing import trace_elementwise
from archc.ir.value import where
from archc.plugins.select import select


def selection(case, heads, key_heads=1, weights=False, width=12, slots=300, candidates=0, **options):
    """Small whole numbers make the products exact in any dtype, and make many of them tie."""

    def whole(x):
        return (x * 2).round()

    entries = slots // options.get("rate", 1)
    keys = case.state(key_heads, entries, width, dtype=case.options.dtype, then=whole)
    options |= {name: trace_elementwise(case.recorder, options[name]) for name in ("score", "pool") if name in options}
    if candidates:
        options["among"] = case.given(_shuffled_runs(case, -(-entries // options["among_block"]), candidates))
    weights = case.activation(heads, then=whole) if weights else None
    return select(case.activation(heads, width, then=whole), keys, case.past, case.lengths, weights=weights, **options)


def _shuffled_runs(case, runs, count):
    """In no order, with some that are not visible, and gaps."""
    listed = case.randn(case.batch, case.tokens, 1, runs).argsort()[..., :count]
    return listed.masked_fill(case.randn(*listed.shape) > 1, -1).to(torch.int32)


def _leaky(product, weight):
    return where(product > 0, product, product * 0.25) * weight + 1


_own_block = partial(selection, unfinished=True, local=1)
_softmax = partial(_own_block, softmax=True, scale=0.0625)
SELECTIONS = {
    "candidates": partial(selection, heads=4, weights=True, top=5, rate=2, block=4, local=1),
    "confined": partial(selection, heads=5, weights=True, top=9, rate=2, candidates=21, among_block=7),
    "confined lists": partial(selection, heads=4, key_heads=2, top=3, candidates=3, among_block=100),
    "weighted lists": partial(selection, heads=12, key_heads=2, lists=4, weights=True, top=5, rate=3, initial=2),
    "own block": partial(_own_block, heads=6, key_heads=2, top=3, rate=7),
    "softmax": partial(_softmax, heads=6, key_heads=2, lists=2, top=6, rate=8, initial=1, local=2),
    "functions": partial(selection, heads=3, weights=True, top=4, block=5, local=1, score=_leaky, pool=add),
    "last of a run": partial(_own_block, heads=2, top=4, block=3, rate=2, pool=lambda _, last: last),
    "overflow": partial(selection, heads=2, lists=1, top=4, block=2, local=1, score=lambda x: x.clip(0, 1) * 3e38),
}
