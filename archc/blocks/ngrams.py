"""Large tables that a layer looks up by the last few tokens, and adds to the residual stream."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from math import isqrt
from typing import Annotated, Any

from archc.blocks.base import Lookup, Mini, Problem
from archc.blocks.mixers.recurrent import short_convolution
from archc.blocks.parts import Ring, project, stream_norm
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.ngrams import DIGIT_BITS, DIGITS, hash_ngrams
from archc.plugins.tokenwise import embed

MOST_ROWS = 2**30  # of a table, before its sizes are rounded up to primes; a row's number has 32 bits
MOST_HEADS = 256  # of all orders together, since kernels unroll them


@dataclass(frozen=True, kw_only=True)
class Ngrams(Lookup):
    """Rows of a table, found by hashing the n-grams that end at a token, and let into each stream by a gate.

    With `classes`, a `pad` and no `conv`, this is DeepSeek-V4.1's Engram.
    """

    keyword = "ngrams"
    may_be_zero = ("stop", "pad")
    may_be_large = ("buckets",)

    order: Annotated[int, Mini(4)] = 3  # the longest n-gram; the shortest has 2 tokens
    heads: Annotated[int, Mini(2)]  # rows looked up for each length of n-gram
    head_dim: Annotated[int, Mini(16)]  # channels of a row
    buckets: Annotated[int, Mini(101)]  # each head has a different prime number of rows, from this up
    multiple: Annotated[int, Mini(16)] = 1  # the table is padded to a multiple of this many rows
    stop: Annotated[int | None, Mini(2)] = None  # the token that no n-gram looks back past
    classes: Annotated[int | None, Mini(300)] = None  # a table sorts tokens into this many, which are hashed instead
    pad: Annotated[int | None, Mini(2)] = None  # the token whose class stands for those before the first
    conv: int | None = 4  # taps, which lie `order` tokens apart

    def conflicts(self) -> Iterator[Problem]:
        for name in ("order", "conv"):
            if not 2 <= (getattr(self, name) or 2) <= 16:
                yield Problem(name, "must be from 2 to 16")
        if (self.stop is None) == (self.classes is None):
            yield Problem("classes", "or `stop` must be given, and not both")
        elif (self.pad is None) != (self.classes is None):
            yield Problem("pad", "and `classes` must be given together")
        if (heads := (self.order - 1) * self.heads) > MOST_HEADS:
            yield Problem("heads", f"must be at most {MOST_HEADS} over all orders, not {heads:,}")
        elif heads * self.buckets > MOST_ROWS:
            yield Problem("buckets", f"must be at most {MOST_ROWS:,} over all heads")

    def sizes(self) -> tuple[int, ...]:
        """Each head's number of rows."""
        primes = (n for n in count(max(self.buckets, 2)) if all(n % factor for factor in range(2, isqrt(n) + 1)))
        return tuple(islice(primes, (self.order - 1) * self.heads))

    def lower(self, g: Builder, stream: Value) -> Value:
        width = stream.shape[-1]
        found, streams = self._look_up(g), stream.reshape(-1, width)
        keys = stream_norm(g, "k_norm", project(g, "k", found, *streams.shape))
        match = ops.total(keys * stream_norm(g, "q_norm", streams)) * width**-0.5
        gated = _signed_root(match).apply("sigmoid") * project(g, "v", found, 1, width)
        if not self.conv:
            return gated.reshape(*stream.shape)
        smoothed = short_convolution(g, stream_norm(g, "conv_norm", gated), self.conv, dilation=self.order)
        return (gated.flatten() + smoothed).reshape(*stream.shape)

    def _look_up(self, g: Builder) -> Value:
        """[all heads, head_dim]. Ids are at most 2^24, so a float32 ring holds them exactly."""
        ids, start = self._hashed_ids(g)
        sizes, ring = self.sizes(), Ring.of(g, "ids", ids.apply("float"), self.order - 1)
        multipliers = g.weight("multipliers", self.order, DIGITS, role="ids", spread=2**DIGIT_BITS, used=0, buffer=True)
        rows = hash_ngrams(ring.new, ring.old, multipliers, g.past, g.lengths, sizes=sizes, **start)
        ring.advance(g, rows)
        padded = sum(sizes) + -sum(sizes) % self.multiple
        return embed(rows, g.weight("table", padded, self.head_dim, role="dense", spread=1.0, used=0))

    def _hashed_ids(self, g: Builder) -> tuple[Value, dict[str, Any]]:
        """Each token's id or class [1, 1], and the argument of `hash_ngrams` that says how a text begins."""
        if self.pad is None:
            return g.ids.reshape(1, 1), {"stop": self.stop}
        classes = g.weight("classes", g.vocab, 1, 1, role="ids", spread=self.classes, used=0, buffer=True)
        return embed(g.ids, classes), {"pad": ops.narrow(classes, -3, self.pad, 1).apply("float")}


def _signed_root(x: Value) -> Value:
    """sign(x) * sqrt(max(|x|, 1e-6))."""
    size = abs(x)
    return x / size.clip(low=1e-30) * size.clip(low=1e-6).apply("sqrt")
