"""Pieces of graph that many blocks share."""

from dataclasses import dataclass

from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.types import Role
from archc.ir.value import Value
from archc.plugins.cache import append, write_ring
from archc.plugins.compress import compress
from archc.plugins.linear import linear


def project(g: Builder, name: str, x: Value, *shape: int, bias: bool = False, role: Role = "matrix") -> Value:
    """A learned map from all of x to a value of this shape."""
    size = x.type.shaped(*shape).size
    y = linear(x.flatten(), g.matrix(name, size, x.type.size, role=role))
    return (y + g.weight(f"{name}_bias", size) if bias else y).reshape(*shape)


def stream_norm(g: Builder, name: str, x: Value) -> Value:
    """Norm each row of x [streams, width] by itself, with its own weights."""
    return ops.rms(x, g.eps) * g.gain(name, x.type.size).reshape(*x.shape)


def centered(x: Value) -> Value:
    """x less its mean over the last axis. Its rms is LayerNorm."""
    return x - ops.total(x) * (1 / x.shape[-1])


def layer_norm(g: Builder, name: str, x: Value, eps: float) -> Value:
    """With a weight, which never means 1 + w, and a bias."""
    return g.norm(name, centered(x), eps=eps, offset=False) + g.weight(f"{name}_bias", x.shape[-1])


def clipped(x: Value, length: float | None) -> Value:
    """x, with each row that is longer than `length` shortened to that."""
    if length is None:
        return x
    # The least square keeps the root's gradient finite for a row of zeros.
    return x / ((ops.total(x * x).clip(low=1e-30).apply("sqrt") + 1e-6) * (1 / length)).clip(low=1.0)


def scaled_and_clipped(g: Builder, name: str, x: Value, length: float | None) -> Value:
    """Where there is a `length`, x [heads, width] times a learned factor for each element, and then clipped."""
    return clipped(x * g.weight(name, *x.shape, mean=1.0), length) if length else x


def gate_logits(g: Builder, x: Value, y: Value, *, per_head: bool, bias: bool = False) -> Value:
    """A projection of x for each channel of y [heads, width], or for each head."""
    if per_head:
        return project(g, "gate", x, y.shape[0], 1, bias=bias, role="dense")
    return project(g, "gate", x, *y.shape, bias=bias)


def cached(g: Builder, name: str, new: Value, rate: int = 1, dtype: str | None = None) -> Value:
    """A cache with one entry for every `rate` tokens, after `new` [heads, width] has joined it."""
    capacity, dtype = max(1, g.options.max_context // rate), dtype or g.options.cache_dtype
    key, cache = g.state(name, new.shape[0], capacity, new.shape[1], kind="cache", dtype=dtype)
    g.updates[key] = append(cache, new, g.past, g.lengths, rate)
    return g.updates[key]


@dataclass(frozen=True)
class Ring:
    """The last tokens of `new` [heads, width] before this call."""

    key: str
    old: Value
    new: Value

    @classmethod
    def of(cls, g: Builder, name: str, new: Value, capacity: int, dtype: str = "float32") -> "Ring":
        capacity = min(capacity, g.options.max_context)
        return cls(*g.state(name, new.shape[0], capacity, new.shape[1], kind="ring", dtype=dtype), new)

    def advance(self, g: Builder, after: Value) -> None:
        """Call after each read. The latest call's write is the one that stays in the graph."""
        g.updates[self.key] = write_ring(self.old, self.new, g.past, g.lengths, after)


def pooled(g: Builder, values: Value, gates: Value, bias: Value, *, overlap: bool = False) -> Value:
    """One entry [1, width] for each finished group of tokens, whose `values` are weighed by softmax(gates + bias).

    `bias` has a row for each token of a group. With `overlap`, an entry also pools the group before its own.
    """
    rate, token = bias.shape[0], ops.concat((values, gates), -1)
    ring = Ring.of(g, "tokens", token, (1 + overlap) * rate)
    entries = compress(token, ring.old, bias, g.past, g.lengths, rate=rate, overlap=overlap)
    ring.advance(g, entries)
    return entries.reshape(1, -1)


def block_means(g: Builder, name: str, new: Value, rate: int) -> Value:
    """A cache with the mean of `new` [heads, width] over each finished group of `rate` tokens."""
    ring = Ring.of(g, f"{name}_tokens", new.reshape(1, -1), rate)
    entries = compress(ring.new, ring.old, None, g.past, g.lengths, rate=rate, overlap=False)
    ring.advance(g, entries)
    return cached(g, name, entries.reshape(*new.shape), rate)
