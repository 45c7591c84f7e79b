"""Large tables that a layer looks up by the last few tokens, and adds to the residual stream."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from math import isqrt
from typing import Annotated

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
    """Rows of a table, found by hashing the n-grams that end at a token, and let into each stream by a gate."""

    keyword = "ngrams"
    may_be_zero = ("stop",)
    may_be_large = ("buckets",)

    order: Annotated[int, Mini(4)] = 3  # the longest n-gram; the shortest has 2 tokens
    heads: Annotated[int, Mini(2)]  # rows looked up for each length of n-gram
    head_dim: Annotated[int, Mini(16)]  # channels of a row
    buckets: Annotated[int, Mini(101)]  # each head has a different prime number of rows, from this up
    multiple: Annotated[int, Mini(16)] = 1  # the table is padded to a multiple of this many rows
    stop: Annotated[int, Mini(2)]  # the token that no n-gram looks back past
    conv: int = 4  # taps, which lie `order` tokens apart

    def conflicts(self) -> Iterator[Problem]:
        for name in ("order", "conv"):
            if not 2 <= getattr(self, name) <= 16:
                yield Problem(name, "must be from 2 to 16")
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
        smoothed = short_convolution(g, stream_norm(g, "conv_norm", gated), self.conv, dilation=self.order)
        return (gated.flatten() + smoothed).reshape(*stream.shape)

    def _look_up(self, g: Builder) -> Value:
        """[all heads, head_dim]. Ids are at most 2^24, so a float32 ring holds them exactly."""
        sizes, ring = self.sizes(), Ring.of(g, "ids", g.ids.reshape(1, 1).apply("float"), self.order - 1)
        multipliers = g.weight("multipliers", self.order, DIGITS, role="ids", spread=2**DIGIT_BITS, used=0, buffer=True)
        rows = hash_ngrams(ring.new, ring.old, multipliers, g.past, g.lengths, stop=self.stop, sizes=sizes)
        ring.advance(g, rows)
        padded = sum(sizes) + -sum(sizes) % self.multiple
        return embed(rows, g.weight("table", padded, self.head_dim, role="dense", spread=1.0, used=0))


def _signed_root(x: Value) -> Value:
    """sign(x) * sqrt(max(|x|, 1e-6))."""
    size = abs(x)
    return x / size.clip(low=1e-30) * size.clip(low=1e-6).apply("sqrt")
