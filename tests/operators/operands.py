"""Operators applied to seeded operands of any size."""

import torch
from torch.nn import functional

from archc.ir.types import WANTED, Type
from archc.plugins.attend import attend, attend_latent
from archc.plugins.attend.score import traced
from archc.plugins.cache import append, write_ring
from archc.plugins.compress import compress
from archc.plugins.experts import expert_linear, experts
from archc.plugins.linear import adapted_linear, linear, reorder
from archc.plugins.ngrams import hash_ngrams
from archc.plugins.recur import accumulate, convolve, recur, scan
from archc.plugins.select import select
from archc.plugins.tokenwise import pick, tokenwise
from archc.weights.formats import FORMATS
from archc.weights.packing import SCALE_DTYPES
from archc.weights.quantize import Quantized, quantize


def attention(
    case, heads=6, key_heads=1, width=20, value_dim=None, separate=True, cache=None, rate=1, slots=300, **more
):
    cache, value_dim = cache or case.options.dtype, value_dim or width
    window, top, block = more.get("window", 0), more.get("top"), more.get("block", 1)
    given = {"window": window, "chunked": more.get("chunked", False), "block": block}
    for name, size in {"keys": width, "values": value_dim}.items() if separate else [("keys", width)]:
        if rate:
            given |= {name: case.state(key_heads, slots // rate, size, dtype=cache), "rate": rate}
        if window:
            given[f"ring_{name}"] = case.state(key_heads, window, size, dtype=cache)
            given[f"new_{name}"] = case.activation(key_heads, size)
    if top:
        runs = case.randn(case.batch, case.tokens, more.get("lists", 1), slots // rate // block).argsort(-1)[..., :top]
        runs = runs.where((runs > 0) & (runs * block < case.positions[..., None, None] // rate), -1)
        runs[..., 1] = 0  # so that every query has a key
        given["selection"] = case.given(runs.int())
    if more.get("sinks"):
        given["sinks"] = case.activation(heads) if more["sinks"] == "by query" else case.weight(case.randn(heads))
    if extent := more.get("extent"):
        given |= {"relative": case.activation(heads, 5), "profiles": matrix(case, more.get("profiles"), extent, 5)}
    of_query, of_key = more.get("query_terms", 0), more.get("key_terms", 0)
    if score := more.get("score"):
        given["score"] = traced(case.recorder, score, of_query, of_key)
    if of_query:
        fixed = more.get("fixed_terms")
        given["query_terms"] = case.weight(case.randn(of_query, heads)) if fixed else case.activation(of_query, heads)
    if rows := of_key * more.get("term_heads", heads):
        if rate:
            given["key_terms"] = case.state(rows, slots // rate, 1)
        if window:
            given |= {"ring_terms": case.state(rows, window, 1), "new_terms": case.activation(rows, 1)}
    q = case.activation(heads, width)
    return attend(q, case.past, case.lengths, scale=width**-0.5, value_dim=value_dim, **given)


def latent_attention(case, heads=2, content=70, shared=6, value=14, rank=22, slots=100, cache=None, sinks=False):
    latents = case.state(1, slots, rank + shared, dtype=cache or case.options.dtype)
    up, q = matrix(case, case.options.dtype, heads, content + value, rank), case.activation(heads, content + shared)
    sinks = case.weight(case.randn(heads)) if sinks else None
    return attend_latent(
        q, case.past, case.lengths, cache=latents, up=up, scale=(content + shared) ** -0.5, sinks=sinks
    )


def selection(case, heads, weights=False, cache=None, width=12, slots=300, spread=2, **options):
    """Small whole numbers make every score exact, and make many of them tie."""

    def whole(x):
        return (x * spread).round()

    keys = case.state(1, slots // options.get("rate", 1), width, dtype=cache or case.options.dtype, then=whole)
    weights = case.activation(heads, then=whole) if weights else None
    return select(case.activation(heads, width, then=whole), keys, case.past, case.lengths, weights=weights, **options)


def recurrence(
    case, decays, delta, heads=2, key_heads=1, width=20, values=36, keys=lambda x: x, steep=0.1, erase=False, **options
):
    """With `erase`, the erase key is the key that writes, with each channel gated."""
    steps = options.get("steps", 1)
    q, k = (
        case.activation(count * key_heads, width, then=lambda x: functional.normalize(keys(x), dim=-1))
        for count in (1, steps)
    )
    decay = case.activation(heads, decays, then=lambda x: -steep * (2 * x).exp()) if decays else None
    beta = case.activation(steps * heads, then=lambda x: (x + 2).sigmoid()) if delta else None
    erase = case.activation(*k.shape, then=lambda x: case.values[k.node] * x.sigmoid()) if erase else None
    state, v = case.state(heads, width, values), case.activation(steps * heads, values)
    return recur(q, k, v, state, case.lengths, decay=decay, beta=beta, erase=erase, **options)


# Between them, every code, scale type and group size, and both optional parts.
QUANTIZED = ("int8", "int4", "fp4", "fp8", "fp4-float8-g16-global", "int4-float16-g64-zero")


def random_quantized(stored, shape, generator):
    format = FORMATS[stored]
    groups, most = (*shape[:-1], format.groups(shape[-1])), 2 ** (format.bits - 1)

    def integers(shape, low, high):
        return torch.randint(low, high, shape, generator=generator).to(torch.int8)

    codes = integers(shape, 0, 16) if format.code == "fp4" else integers(shape, -most, most)
    if format.code == "fp8":
        codes = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn).view(torch.int8)
    return Quantized(
        stored,
        codes,
        (torch.randn(groups, generator=generator) / 8).to(SCALE_DTYPES[format.scale]).float(),
        integers(groups, -8, 9) if format.zero_point else None,
        torch.rand(*shape[:-1], 1, generator=generator) + 0.5 if format.global_scale else None,
    )


def hashes(case, order=3, sizes=(20_000_003, 20_000_023, 53, 20_000_033), padded=False):
    """Ids and multipliers of every size, so that products wrap. About a third of the ids are the stop token."""

    def ids(x):
        return (x.abs() * 2**21).floor().where(x > -0.4, 5.0)

    multipliers = case.weight(torch.randint(2**16, (order, 4), generator=case.random, dtype=torch.int32), "int32")
    new, ring = case.activation(1, 1, then=ids), case.state(1, order - 1, 1, then=ids)
    start = {"pad": case.weight(torch.tensor([5.0]), "float32")} if padded else {"stop": 5}
    return hash_ngrams(new, ring, multipliers, case.past, case.lengths, sizes=sizes, **start)


def matrix(case, stored, *shape):
    """With no `stored`, it is in the build's dtype."""
    stored = stored or case.options.dtype
    content = case.randn(*shape) * shape[-1] ** -0.5
    if stored in ("int8", "int4"):
        content = quantize(content, stored)
    elif stored in FORMATS:
        content = random_quantized(stored, shape, case.random)
    return case.weight(content, stored)


def mixture(case, activation, stored=None, weigh_input=False, count=5, active=2, width=40, inner=18, **more):
    """`shares` makes them from normal numbers. By default a third are 0, as those of another rank's experts are."""
    bias, shuffled = more.get("bias"), more.get("shuffled")
    ids = (case.randn(case.batch, case.tokens, active).abs() * count / 3).int() % count  # uneven, and with repeats
    rising = {name: matrix(case, stored, count, inner, width) for name in activation.inputs}
    sizes = dict.fromkeys(rising, inner) | {"down": width} if bias else {}
    orders = {"order": width, "hidden_order": inner} if shuffled else {}
    return experts(
        case.activation(width),
        case.given(ids),
        case.activation(active, then=more.get("shares", lambda x: x.sigmoid() * (x > -0.43))),
        gate=rising.get("gate"),
        up=rising["up"],
        down=matrix(case, stored, count, width, inner),
        activation=case.recorder.trace(activation.lower, *[Type((inner,))] * len(rising)),
        weigh_input=weigh_input,
        **{f"{name}_bias": case.weight(case.randn(count, size)) for name, size in sizes.items()},
        **{name: case.weight(case.randn(count, size).argsort(-1), "int32") for name, size in orders.items()},
    )


def routed_projection(case, stored, each, shuffled, count=5, active=2, inputs=40, outputs=18):
    """With `each`, every chosen expert has an input of its own."""
    x, ids = case.activation(*[active] * each, inputs), case.ids(count, active)
    order = case.weight(case.randn(count, inputs).argsort(-1), "int32") if shuffled else None
    return expert_linear(x, ids, matrix(case, stored, count, outputs, inputs), order)


def projection(case, stored, shape):
    return linear(case.activation(*shape[:-2], shape[-1]), matrix(case, stored, *shape))


def adapted_projection(case, sizes=(70, 33, 40), ranks=(3, 0, 18), inputs=141):
    right, left = matrix(case, "float32", sum(ranks), inputs), matrix(case, "float32", max(ranks), sum(sizes))
    return adapted_linear(case.activation(inputs), matrix(case, None, sum(sizes), inputs), right, left, sizes, ranks)


def reordered(case, shape):
    return reorder(case.activation(*shape), case.weight(case.randn(*shape).argsort(-1), "int32"))


def _every_size(x):
    """Values that a narrow cache must round, flush and saturate."""
    return x * 10 ** (3 * x.roll(1))


def appended(case, cache, rate=1):
    case.ids(1)  # a graph takes the number of tokens from its first activation, which pooled entries cannot be
    new = case.given(_every_size(case.randn(case.batch, -(-case.tokens // rate), 3, 21)), rate=rate)
    return append(case.state(3, 300 // rate, 21, dtype=cache), new, case.past, case.lengths, rate)


def ring_written(case, cache="bfloat16"):
    new = case.activation(3, 21, then=_every_size)
    return write_ring(case.state(3, 7, 21, dtype=cache), new, case.past, case.lengths, new)


def compressor(case, rate, width, overlap):
    wide = width * (1 + overlap)
    ring, bias = case.state(1, rate * (1 + overlap), 2 * wide), case.weight(case.randn(rate, wide))
    return compress(case.activation(1, 2 * wide), ring, bias, case.past, case.lengths, rate=rate, overlap=overlap)


def averager(case, rate, width):
    new, ring = case.activation(1, width), case.state(1, rate, width)
    return compress(new, ring, None, case.past, case.lengths, rate=rate, overlap=False)


def convolution(case, width, bias=False, dilation=1):
    weight, bias = case.weight(case.randn(4, width)), case.weight(case.randn(width)) if bias else None
    new, ring = case.activation(1, width), case.state(1, 3 * dilation, width)
    return convolve(new, ring, weight, case.past, case.lengths, bias, dilation=dilation)


def scanned(case, size, width, then=lambda x: x):
    """`then` is applied to q, k and v."""
    q, k, v = (case.activation(count, then=then) for count in (size, size, width))
    step, rates = case.activation(width, then=torch.exp), case.weight(-case.randn(size, width).exp())
    return scan(q, k, v, step, rates, case.state(size, width), case.lengths)


def summed(case, width, wrap):
    """Wrapped sums start near 1e5, so that what is left of them shows every digit that a form loses."""
    state = case.state(2, width, then=lambda x: x * torch.tensor([[1e5 if wrap else 1.0], [1e-8]]))
    return accumulate(case.activation(width), state, case.lengths, wrap)


def picked(case):
    wanted = torch.randint(case.tokens, (case.batch, 5), generator=case.random).int()
    return pick(case.activation(3, 400), case.given(wanted, WANTED, name="wanted"))


def fused(case, function, operands):
    """A function of primitives as one node. An operand is an activation's shape, or a function of the case."""
    values = tuple(operand(case) if callable(operand) else case.activation(*operand) for operand in operands)
    return tokenwise(values, case.recorder.trace(function, *(value.type for value in values)))
