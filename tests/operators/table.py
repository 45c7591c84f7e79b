"""The one table of cases, which holds every form of every operator to its definition."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import get_args

import torch

from archc import blocks
from archc.ir import ops
from archc.ir.op import Op
from archc.ir.value import where
from archc.plugins.attend import attend, attend_latent
from archc.plugins.attend.score import capped
from archc.plugins.cache import append, write_ring
from archc.plugins.compress import compress
from archc.plugins.experts import expert_linear, experts
from archc.plugins.linear import adapted_linear, linear, reorder
from archc.plugins.ngrams import hash_ngrams
from archc.plugins.recur import accumulate, convolve, recur, scan
from archc.plugins.select import select
from archc.plugins.tokenwise import embed, pick, positions, tokenwise
from tests.operators import operands as given
from tests.operators.operands import QUANTIZED
from tests.operators.selections import SELECTIONS

DTYPES = ("float32", "float16", "bfloat16")
HALF = ("float16", "bfloat16")
FLOAT32 = ("float32",)


@dataclass(frozen=True)
class Entry:
    """A case, which every form runs in each of its dtypes under --sweep.

    A default run is less. Small entries cross the edges of the GPU's tiles, and are as large as an interpreter
    can afford. Large ones cross the edges of the CPU's. A form runs those of its own size and those with no `size`.
    """

    operator: Op
    name: str
    build: Callable  # from a `Case` to the operator's result
    rows: tuple[tuple[int, int], ...]  # the (past, length) of each
    size: str | None = None
    dtypes: tuple[str, ...] = DTYPES  # of the builds, where that makes a difference
    options: dict = field(default_factory=dict)
    tolerances: dict = field(default_factory=dict)  # tighter than the dtype's, by the kind of form
    patches: dict = field(default_factory=dict)  # lowered thresholds, by which a small case takes a large one's path
    launches: tuple[str, ...] | None = None  # the GPU kernels that it must reach


DECODE, PREFILL = ((290, 1), (7, 0), (0, 1)), ((0, 19), (259, 37))
SHORT = {"decode": DECODE, "prefill": PREFILL}
LONG = {"decode": ((2900, 1), (7, 0), (0, 1)), "prefill": ((0, 19), (2590, 137))}
FEW = ((5, 3), (0, 2))
Small, Large = partial(Entry, size="small"), partial(Entry, size="large")


def one_row(tokens):
    return ((0, tokens),)


def of_everything(pair):
    """The logarithm is not finite for a key that comes after the query."""
    by_place = (pair.distance + 1.0).apply("log") * pair.query[0] + (pair.position * 0.01).apply("tanh") * pair.score
    return by_place + (pair.key[0] - pair.query[1]) * pair.key[1] / (pair.head + 1.0)


def of_sums_and_products(pair):
    """Each way that a row of scores can meet another row or a single number, and functions of single numbers."""
    near, number = pair.distance < 9.0, (pair.query[0].apply("tanh") - pair.head) * 0.2
    rows = (number - pair.score) * number * 0.5 - (pair.key[0] + pair.score * number) - (pair.key[0] - 0.3)
    return where(near, number + rows, number * rows - number) + near * near


def of_three_biases(pair):
    """On the CPU, two of these sums at a time share a pass."""
    biased = pair.score + (pair.query[0] - pair.key[0]) - pair.distance * 0.01
    biased = biased + (pair.key[0] + pair.head) * 0.3
    return biased + biased


def attention():
    terms = {"score": of_everything, "query_terms": 2, "key_terms": 2, "key_heads": 2}
    either = {
        "grouped": {"key_heads": 2},
        "window": {"key_heads": 2, "rate": 0, "window": 21, "sinks": True},
        "capped": {"key_heads": 2, "window": 21, "rate": 0, "value_dim": 12, "sinks": True, "score": capped(0.7)},
        "compressed": {"rate": 10, "window": 7, "separate": False, "sinks": True},
        "blocks": {"key_heads": 2, "top": 5, "block": 50, "lists": 2},
        "float8": {"cache": "float8", "window": 9, "rate": 2},
        "scored": terms | {"rate": 3, "window": 21, "sinks": "by query"},
        "relative": {"key_heads": 2, "extent": 70},
    }
    small = either | {
        "latent": {"width": 38, "value_dim": 22, "separate": False},
        "chunk": {"rate": 0, "window": 90, "chunked": True},
        "tokens": {"heads": 70, "rate": 4, "top": 9, "window": 7, "separate": False},
    }
    large = either | {
        "one head each": {"heads": 3, "key_heads": 3, "width": 64},
        "wide": {"heads": 17, "width": 330, "value_dim": 262, "separate": False},
        "chunk": {"rate": 0, "window": 900, "chunked": True, "width": 130},
        "tokens": {"heads": 70, "rate": 4, "top": 200, "window": 7, "separate": False, "width": 300},
    }
    for (kind, sizes), (step, rows) in product(small.items(), SHORT.items()):
        if rows is PREFILL and "top" in sizes:
            rows = (2, 3), (259, 2)  # on a GPU, each token is a program of its own
        yield Small(attend, f"{kind} {step}", partial(given.attention, **sizes), rows)
    for (kind, sizes), (step, rows) in product(large.items(), LONG.items()):
        dtypes = ("bfloat16",) if kind == "float8" else DTYPES
        yield Large(attend, f"{kind} long {step}", partial(given.attention, slots=3000, **sizes), rows, dtypes=dtypes)
    scored = {
        "scored blocks": terms | {"top": 3, "block": 20, "lists": 2, "term_heads": 2, "fixed_terms": True},
        "relative window": {"rate": 0, "window": 90, "extent": 90, "score": capped(2.0), "profiles": "float32"},
        "sums and products": {"score": of_sums_and_products, "query_terms": 1, "key_terms": 1},
        "three biases": {"score": of_three_biases, "query_terms": 1, "key_terms": 1},
        "head alone": {"heads": 2, "rate": 0, "window": 5, "sinks": True, "score": lambda pair: pair.head},
        "distance alone": {"heads": 1, "rate": 0, "window": 5, "score": lambda pair: pair.distance},
    }
    steep = {"key_heads": 2, "slots": 3000, "score": lambda pair: pair.score - pair.distance * (pair.head * 0.2)}
    yield Large(attend, "old keys weigh nothing", partial(given.attention, **steep), LONG["prefill"], dtypes=FLOAT32)
    for kind, sizes in scored.items():
        yield Entry(attend, kind, partial(given.attention, **sizes), ((2, 3), (259, 2)), dtypes=("bfloat16",))
    for step, rows in {"decode": ((3, 1), (2900, 1)), "prefill": ((0, 13), (2, 4))}.items():
        build = partial(given.attention, key_heads=2, rate=10, slots=3000)
        yield Entry(attend, f"no entry yet {step}", build, rows, dtypes=("bfloat16",))
    for past, splits in (500, 8), (600, 10), (2200, 35):
        build = partial(given.attention, heads=2, slots=64 * splits)
        yield Small(attend, f"{splits} splits", build, ((past, 1),), dtypes=HALF, launches=("flash", "merge"))
    build = partial(given.attention, heads=1, slots=4096)
    yield Small(attend, "a prompt in half tiles", build, ((30, 257),), dtypes=HALF, launches=("flash",))


def latent_attention():
    kinds = {
        "plain": ({}, DTYPES),
        "float8": ({"cache": "float8"}, HALF),
        "no shared channels": ({"shared": 0, "sinks": True}, FLOAT32),
    }
    patches = {"archc.plugins.attend.gpu.ABSORBED_TOKENS": 8}
    for (kind, (sizes, dtypes)), (step, rows) in product(kinds.items(), SHORT.items()):
        build, rows = partial(given.latent_attention, **sizes), [(past // 4, n // 2 or n) for past, n in rows]
        yield Small(attend_latent, f"{kind} {step}", build, tuple(rows), dtypes=dtypes, patches=patches)


def selection():
    small = {
        "weighted": {"heads": 5, "top": 9, "weights": True},
        "entries": {"heads": 16, "top": 5, "weights": True, "rate": 4, "cache": "float8"},
        "blocks": {"heads": 3, "top": 4, "block": 6, "local": 2},
        "long blocks": {"heads": 1, "top": 2, "block": 130, "local": 1},
    }
    large = {
        "weighted": {"heads": 5, "top": 90, "weights": True},
        "many heads": {"heads": 100, "top": 5, "weights": True, "rate": 4, "width": 40},
        "all tied": {"heads": 2, "top": 30, "weights": True, "spread": 0},
        "blocks": small["blocks"],
        "long blocks": {"heads": 1, "top": 2, "block": 700, "local": 1},
    }
    for (kind, sizes), (step, rows) in product(small.items(), (SHORT | {"prefill": ((6, 5), (270, 3))}).items()):
        yield Small(select, f"{kind} {step}", partial(given.selection, **sizes), rows)
    for (kind, sizes), (step, rows) in product(large.items(), LONG.items()):
        yield Large(select, f"{kind} long {step}", partial(given.selection, slots=3000, **sizes), rows)
    # Their scores are whole numbers, and so the same in any dtype.
    exact, weighted = partial(Small, select, dtypes=("float16",)), partial(given.selection, heads=2, weights=True)
    for ties, spread in {"all": 0, "many": 0.4, "few": 8}.items():
        build = partial(weighted, slots=2400, spread=spread, top=300)
        yield exact(f"more runs than a program holds, {ties} tied", build, ((2300, 1),))
    build = partial(given.selection, heads=1, slots=31024, spread=8, top=20)
    yield exact("more runs than a lane has flags", build, ((31000, 1),))
    patches = {"archc.plugins.select.gpu.SLAB": 200}
    yield exact("in turns when scratch is full", partial(weighted, slots=30, top=4), ((20, 7), (3, 4)), patches=patches)
    yield exact("confined, in turns", SELECTIONS["confined"], ((90, 3), (3, 2)), patches=patches)
    for kind, build in SELECTIONS.items():
        yield exact(f"{kind} decode", build, DECODE)
        yield exact(f"{kind} prefill", build, ((0, 4), (270, 5)))
        for step, rows in LONG.items():
            yield Large(select, f"{kind} long {step}", partial(build, slots=3000), rows, dtypes=("bfloat16",))


def caches():
    for (step, rows), cache in product(SHORT.items(), (*DTYPES, "float8")):
        entry = partial(Entry, rows=rows, dtypes=FLOAT32)
        yield entry(append, f"{cache} {step}", partial(given.appended, cache=cache))
        yield entry(append, f"pooled {cache} {step}", partial(given.appended, cache=cache, rate=3), size="small")
        yield entry(write_ring, f"{cache} {step}", partial(given.ring_written, cache=cache))
    yield Entry(write_ring, "less than a ring", given.ring_written, ((0, 3), (259, 37)), dtypes=FLOAT32)


def rings():
    """The operators besides attention that read a ring."""
    for step, rows in SHORT.items():
        for rate, overlap in (10, False), (3, True):
            build = partial(given.compressor, rate=rate, width=11, overlap=overlap)
            yield Entry(compress, f"rate {rate} {step}", build, (*rows, (29, 1)), dtypes=FLOAT32)
        build = partial(given.averager, rate=10, width=21)
        yield Entry(compress, f"mean {step}", build, (*rows, (29, 1)), dtypes=FLOAT32)
        for name, settings in {"plain": {}, "bias": {"bias": True}, "dilated": {"dilation": 7}}.items():
            build = partial(given.convolution, width=270, **settings)
            yield Entry(convolve, f"{name} {step}", build, (*rows, (1, 1)), dtypes=FLOAT32)
        hashes = partial(given.hashes, order=5)
        yield Small(hash_ngrams, step, hashes, (*rows, (1, 2)), dtypes=FLOAT32)
        yield Large(hash_ngrams, f"long {step}", hashes, (*LONG[step], (1, 2)), dtypes=FLOAT32)
        yield Entry(hash_ngrams, f"padded {step}", partial(hashes, padded=True), (*rows, (0, 1)), dtypes=FLOAT32)


def recurrences():
    entry = partial(Entry, recur, tolerances={"cpu": 2e-5})  # the CPU's is in float32 at any dtype
    kinds = {"no decay": (0, False), "by head": (1, False), "by channel": (20, False)}
    kinds |= {"delta by head": (1, True), "delta by channel": (20, True)}
    for kind, (decays, delta) in kinds.items():
        build = partial(given.recurrence, decays=decays, delta=delta)
        yield entry(f"{kind} decode", build, ((0, 3), (0, 0)), "small")
        yield entry(f"{kind} prefill", build, ((0, 70), (0, 5)), "small")
        yield entry(f"{kind} wide", partial(build, values=83), ((0, 70), (0, 1), (0, 0)), "large")
    wider = {  # three steps do not divide a chunk, so some tokens lie across two
        "two sums": {"decays": 1, "delta": False, "steps": 2},
        "three steps": {"decays": 1, "delta": True, "steps": 3},
        "an erase key": {"decays": 20, "delta": False, "erase": True},
        "erasing first": {"decays": 1, "delta": True, "erase": True, "erase_first": True, "steep": 3},
        "all by channel": {"decays": 20, "delta": False, "erase": True, "erase_first": True, "steps": 3, "steep": 3},
    }
    for kind, settings in wider.items():
        build = partial(given.recurrence, heads=4, key_heads=2, values=14, **settings)
        yield entry(f"{kind} decode", build, ((0, 2), (0, 0)), "small", dtypes=FLOAT32)
        yield entry(f"{kind} prefill", build, ((0, 70 // settings.get("steps", 1)), (0, 5)), "small")
        yield entry(f"{kind} wide", partial(build, values=83), ((0, 70), (0, 1), (0, 0)), "large")
    strains = {  # of the chunked delta rule: what becomes of random queries and keys, and the scale of the log decays
        "equal keys": (torch.ones_like, 1e-4),
        "a repeated token": (lambda x: x[:, :1].expand_as(x), 3e-3),
        "nearly a repeated token": (lambda x: x[:, :1] + x / 50, 1e-4),
        "steep decays": (torch.abs, 30),
    }
    for (strain, (keys, steep)), decays in product(strains.items(), (1, 20)):
        build = partial(given.recurrence, decays=decays, delta=True, keys=keys, steep=steep)
        yield entry(f"{strain}, {decays} decays", build, one_row(64), "small")
    build = partial(given.recurrence, decays=20, delta=False, keys=torch.ones_like, steep=1e-4, erase=True, steps=2)
    yield entry("equal keys, with an erase key", build, one_row(32), "small")
    yield Entry(scan, "ragged", partial(given.scanned, size=5, width=37), ((0, 9), (0, 4), (0, 0)), dtypes=FLOAT32)
    for name, wrap in {"plain": False, "wrapped far out": True}.items():
        build = partial(given.summed, width=83, wrap=wrap)
        yield Entry(accumulate, name, build, ((0, 135), (0, 4), (0, 0)), dtypes=FLOAT32)


def products():
    def entry(name, stored, tokens, shape, size="small", **more):
        """With no `stored`, the matrix is in the build's dtype."""
        dtypes = HALF if stored and size == "small" else DTYPES
        build, name = partial(given.projection, stored=stored, shape=shape), f"{name} {stored or 'plain'} {tokens}"
        return Entry(linear, name, build, one_row(tokens), size, **{"dtypes": dtypes} | more)

    for stored in (None, *QUANTIZED):
        yield from (entry("one matrix", stored, tokens, (70, 141)) for tokens in (1, 67))
        yield from (entry("wide", stored, tokens, (2, 270, 1141), "large") for tokens in (1, 2, 4, 9, 200))
    for tokens in 1, 131:
        yield entry("many groups", None, tokens, (50, 7, 9), dtypes=HALF)
    for outputs, tokens in product((4, 17, 40), (1, 7)):
        yield entry(f"{outputs} outputs", "float32", tokens, (outputs, 1141), "large", tolerances={"cpu": 2e-6})
    for stored, tokens, inputs, dtypes in (
        (None, 1, 8300, FLOAT32),
        ("int4", 2, 8300, HALF),
        (None, 3, 5000, FLOAT32),
        (None, 67, 700, HALF),
        ("int8", 67, 700, HALF),
    ):
        yield entry("split", stored, tokens, (2, 5, inputs), dtypes=dtypes, launches=("_multiply", "_add_splits"))
    yield entry("not worth splitting", None, 65, (50, 3, 520), dtypes=("float16",), launches=("_multiply",))
    unpacked = {"options": {"target": "torch"}, "patches": {"archc.plugins.linear.gpu.PACKED_ROWS": 4}}
    for stored in QUANTIZED:
        yield entry("unpacked first", stored, 5, (2, 35, 141), launches=("_unpack", "_multiply"), **unpacked)
    for tokens in 1, 67:
        yield Entry(adapted_linear, f"three runs {tokens}", given.adapted_projection, one_row(tokens))
    for shape in (1141,), (3, 37):
        yield Entry(reorder, f"rank {len(shape)}", partial(given.reordered, shape=shape), FEW, dtypes=FLOAT32)


def mixtures():
    clamped = {"activation": blocks.SwiGlu(limit=1.5, alpha=1.7, shift=1.0), "bias": True}
    weighed = {"activation": blocks.SquaredRelu(), "weigh_input": True, "bias": True}
    packed = {"stored": "int4", "activation": blocks.Situ(gate_cap=1.5, up_cap=2.5), "shuffled": True}
    small = {"clamped": (clamped, FLOAT32), "weighed": (weighed, HALF), "int4": (packed, HALF)}
    for (kind, (settings, dtypes)), tokens in product(small.items(), (1, 19, 45)):
        yield Small(experts, f"{kind} {tokens}", partial(given.mixture, **settings), one_row(tokens), dtypes=dtypes)
    for (kind, settings), tokens in product(
        {"clamped": clamped, "weighed": weighed | {"shuffled": True}}.items(), (1, 500)
    ):
        yield Large(
            experts, f"wide {kind} {tokens}", partial(given.mixture, width=150, inner=70, **settings), one_row(tokens)
        )
    for tokens in 1, 45:
        build = partial(given.routed_projection, stored=None, each=False, shuffled=False)
        yield Entry(expert_linear, f"one input {tokens}", build, one_row(tokens))
        build = partial(given.routed_projection, stored="int4", each=True, shuffled=True)
        yield Small(expert_linear, f"an input each {tokens}", build, one_row(tokens), dtypes=HALF)


def look_ups():
    entry = partial(Entry, rows=FEW, dtypes=FLOAT32)
    yield entry(embed, "plain", lambda case: embed(case.ids(50), given.matrix(case, "float32", 50, 1100)))
    yield entry(embed, "bfloat16", lambda case: embed(case.ids(50, 3), given.matrix(case, "bfloat16", 50, 21)))
    yield entry(embed, "ids", lambda case: embed(case.ids(50), case.weight(case.randn(50, 3) * 99, "int32")))
    yield entry(positions, "tokens", lambda case: positions(case.ids(9), case.past), rows=PREFILL)
    yield entry(positions, "entries", lambda case: positions(case.ids(9), case.past, 4, 3, 5, 7), rows=PREFILL)
    yield entry(pick, "unordered", given.picked, rows=PREFILL)


def primitives():
    """Each is the body of a `tokenwise` node, which is how kernels meet them."""

    def entry(operator, name, function, *shapes):
        return Entry(operator, name, partial(given.fused, function=function, operands=shapes), FEW, dtypes=FLOAT32)

    def positive(case):
        return case.activation(3, 37, then=torch.exp)

    def ids(count, *shape):
        return lambda case: case.ids(count, *shape)

    def weight(*shape):
        return lambda case: case.weight(case.randn(*shape))

    def tied(*shape):
        return lambda case: case.activation(*shape, then=torch.round)

    x = 3, 37
    for fn in get_args(ops.Unary):
        operand = {"log": positive, "sqrt": positive, "float": ids(999, 37)}.get(fn, x)
        yield entry(ops.unary, fn, partial(ops.unary, fn=fn), operand)
    for fn in get_args(ops.Binary):
        yield entry(ops.binary, fn, partial(ops.binary, fn=fn), tied(3, 1), positive if fn == "div" else tied(*x))
    yield entry(ops.binary, "a number on the left", lambda x, y: (1 - x) * (3 / y) + 2**x, x, positive)
    yield entry(ops.binary, "where, with a NaN not taken", lambda x: where(x > 0, x.apply("log"), -2.0), x)
    yield entry(ops.binary, "a weight and a number", lambda x, gain: x * gain + 0.5, x, weight(37))
    yield entry(ops.reshape, "between two others", lambda x: ops.total((x * 2.0).reshape(37, 3)), x)
    for axis in -1, -2:
        yield entry(ops.narrow, f"axis {axis}", partial(ops.narrow, axis=axis, start=1, size=2), x)
    yield entry(ops.concat, "axis -1", lambda *parts: ops.concat(parts, -1), x, (3, 5))
    yield entry(ops.concat, "axis -2", lambda *parts: ops.concat(parts, -2), x, (2, 37))
    yield entry(ops.total, "rows", ops.total, x)
    yield entry(ops.rms, "rows", partial(ops.rms, eps=0.1), x)
    yield entry(ops.softmax, "rows", ops.softmax, x)
    yield entry(ops.mix, "rows", ops.mix, (3, 2), x)
    yield entry(ops.sinkhorn, "rounds", lambda x: ops.sinkhorn(x.apply("exp"), 4, 1e-3), (3, 3))
    yield entry(ops.rotate, "halves", partial(ops.rotate, start=2, stride=1, gap=11), x, (2, 9))
    yield entry(ops.rotate, "adjacent, back", partial(ops.rotate, start=5, stride=2, gap=1, inverse=True), x, (2, 9))
    yield entry(ops.choose, "ties", partial(ops.choose, top=5), tied(12))
    yield entry(ops.choose, "groups", lambda scores, among: ops.choose(scores, 2, among, 4), tied(12), ids(4, 2))
    yield entry(ops.take, "an activation", ops.take, (12,), ids(12, 5))
    yield entry(ops.take, "a weight", lambda ids, table: ops.take(table, ids), ids(12, 5), weight(12))
    yield entry(tokenwise, "a long norm", lambda x, y: ops.rms(x + y, 1e-6).apply("silu") * y, (1100,), (1100,))


GROUPS = attention, latent_attention, selection, caches, rings, recurrences, products, mixtures, look_ups, primitives
TABLE = [entry for group in GROUPS for entry in group()]
