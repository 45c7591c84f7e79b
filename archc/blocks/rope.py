"""Rotary position embeddings and the scalings of their frequencies."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil, floor, log, sqrt, tau
from typing import Annotated, Literal, Self

from archc.blocks.base import LARGEST, Block, Boundary, Mini, Problem
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.tokenwise import positions


@dataclass(frozen=True, kw_only=True)
class Scaling(Block):
    """Slows some frequencies, to make the context `factor` times as long."""

    category = "scaling"

    factor: float

    def boundaries(self) -> Iterator[Boundary]:
        if original := self.options().get("original"):
            yield Boundary("original context", original, abrupt=False)

    def speed(self, pair: int, width: int, theta: float, max_context: int) -> float:
        """What multiplies the frequency of a pair of channels."""
        return 1 - self.slowed(pair, width, theta) * (1 - 1 / self.factor)

    def slowed(self, pair: int, width: int, theta: float) -> float:
        """How far, from 0 to 1, a pair of channels moves to its slowed frequency."""
        raise NotImplementedError

    def table_gain(self) -> float:
        return 1.0

    def score_gain(self) -> float:
        return 1.0


@dataclass(frozen=True, kw_only=True)
class LinearScaling(Scaling):
    """Slows every frequency."""

    keyword = "linear"

    def slowed(self, pair: int, width: int, theta: float) -> float:
        return 1.0


@dataclass(frozen=True, kw_only=True)
class Llama3Scaling(Scaling):
    """Slows pairs that turn fewer than `low` times in the original context, and leaves those over `high`."""

    keyword = "llama3"

    original: Annotated[int, Mini(128)]
    low: float = 1.0
    high: float = 4.0

    def conflicts(self) -> Iterator[Problem]:
        if self.high < self.low:
            yield Problem("high", f"must be at least `low` ({self.low})")

    def slowed(self, pair: int, width: int, theta: float) -> float:
        turns = self.original * theta ** (-2 * pair / width) / tau
        if self.high == self.low:
            return float(turns < self.low)
        return _clipped((self.high - turns) / (self.high - self.low))


@dataclass(frozen=True, kw_only=True)
class Yarn(Scaling):
    """A ramp between the pairs that turn `beta_fast` and `beta_slow` times in the original context.

    With a(m) = 1 + 0.1 m ln(factor), cosines and sines are multiplied by a(mscale) / a(score_mscale), or by
    `amplitude` if given, and attention scores by a(score_mscale) squared.
    """

    keyword = "yarn"
    may_be_zero = ("mscale",)

    original: Annotated[int, Mini(128)]
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True  # round the ramp's ends outwards to whole pairs
    mscale: float = 1.0
    score_mscale: float = 0.0
    amplitude: float | None = None

    def slowed(self, pair: int, width: int, theta: float) -> float:
        low, high = (
            width * log(self.original / (tau * turns), theta) / 2 for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = floor(low), ceil(high)
        low, high = max(low, 0), min(high, width - 1)
        return _clipped((pair - low) / (high - low or 0.001))

    def table_gain(self) -> float:
        return self.amplitude or self._gain(self.mscale) / self._gain(self.score_mscale)

    def score_gain(self) -> float:
        return self._gain(self.score_mscale) ** 2

    def _gain(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * log(max(self.factor, 1))


@dataclass(frozen=True, kw_only=True)
class LongRope(Scaling):
    """Divides each frequency by a number of its own (Ding et al., 2024, arXiv:2402.13753).

    Cached keys are already rotated, so one list serves every position: `long` if the bundle accepts more than
    `original` tokens, and `short` otherwise. Cosines and sines are multiplied by sqrt(1 + ln factor / ln original),
    or by `amplitude` if given.
    """

    keyword = "longrope"

    original: Annotated[int, Mini(128)]
    short: tuple[float, ...]  # from the fastest pair to the slowest; spread evenly if their numbers differ
    long: tuple[float, ...]
    amplitude: float | None = None

    def conflicts(self) -> Iterator[Problem]:
        if self.original < 2:
            yield Problem("original", "must be at least 2")
        for name in ("short", "long"):
            if not all(1e-30 <= divisor <= 1e30 for divisor in getattr(self, name)):
                yield Problem(name, "must hold numbers from 1e-30 to 1e30")
        if len(self.long) != len(self.short):
            yield Problem("long", f"must hold as many numbers as `short` ({len(self.short)})")

    def unchanged_up_to(self) -> int:
        return LARGEST if self.long == self.short else self.original

    def notes(self, max_context: int) -> Iterator[str]:
        if self.long == self.short:
            return
        original = f"{self.original:,}"
        if max_context > self.original:
            yield (
                f"longrope uses its long factors at every position, so a sequence of up to {original} tokens gets "
                f"other logits than the model's; for those, build with a --max-context of at most {original}"
            )
        else:
            yield (
                f"longrope uses its short factors, as the model does up to {original} tokens; a --max-context over "
                "that takes the long ones at every position, which changes the logits of short prompts too"
            )

    def speed(self, pair: int, width: int, theta: float, max_context: int) -> float:
        divisors = self.long if max_context > self.original else self.short
        return 1 / divisors[2 * pair * len(divisors) // width]

    def table_gain(self) -> float:
        return self.amplitude or sqrt(1 + log(max(self.factor, 1), self.original))


def _clipped(share: float) -> float:
    return min(max(share, 0.0), 1.0)


@dataclass(frozen=True, kw_only=True)
class Rope(Block):
    """Rotates every channel of a head. Pair i of n turns by theta^(-i / n) for each token."""

    category = "rope"
    keyword = "full"

    theta: float = 10000.0
    pairs: Literal["halves", "adjacent"] = "halves"
    scaling: Scaling | None = None
    learned: bool = False  # each frequency is multiplied by exp(w), with one w for all that turn as many pairs

    def conflicts(self) -> Iterator[Problem]:
        if self.theta <= 1:
            yield Problem("theta", "must exceed 1")

    def layout(self, head_dim: int) -> tuple[int, int, int]:
        """The first channel and the width of the range that holds the pairs, and how many of them turn."""
        return 0, head_dim, head_dim // 2

    def misfit(self, head_dim: int) -> Iterator[Problem]:
        start, width, turning = self.layout(head_dim)
        if width % 2 or turning < 1 or start < 0 or width > head_dim:
            yield Problem("rope", f"must rotate an even number of a head's {head_dim} channels, and at least 2")

    def rotate(self, g: Builder, x: Value, *, rate: int = 1, inverse: bool = False) -> Value:
        """Turn x [..., head_dim] to its position. With `rate`, x holds an entry for each group of tokens."""
        start, width, turning = self.layout(x.shape[-1])
        table = g.once((self, width, turning, rate), lambda: self._phases(g, x.shape[-1], rate))
        stride, gap = (2, 1) if self.pairs == "adjacent" else (1, width // 2)
        return ops.rotate(x, table, start, stride, gap, inverse)

    def frequencies(self, head_dim: int, max_context: int) -> tuple[float, ...]:
        """The angle by which each turning pair moves for a token."""
        _, width, turning = self.layout(head_dim)
        frequencies = [self.theta ** (-2 * pair / width) for pair in range(turning)]
        if self.scaling:
            for pair in range(turning):
                frequencies[pair] *= self.scaling.speed(pair, width, self.theta, max_context)
        return tuple(frequencies)

    def _phases(self, g: Builder, head_dim: int, rate: int) -> Value:
        gain = self.scaling.table_gain() if self.scaling else 1.0
        frequencies = self.frequencies(head_dim, g.options.max_context)
        pairs = len(frequencies)
        log_factors = g.once((Rope, pairs), lambda: g.weight("rope_log_factors", pairs)) if self.learned else None
        return ops.phases(positions(g.ids, g.past, rate), frequencies, gain, log_factors)


@dataclass(frozen=True, kw_only=True)
class PartialRope(Rope):
    """Rotates the first (or `last`) channels of a head, as if they were the whole head."""

    keyword = "partial"

    fraction: float | None = None
    channels: Annotated[int | None, Mini(16)] = None
    last: bool = False

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if (self.fraction is None) == (self.channels is None):
            yield Problem("fraction", "or `channels` must be given, and not both")

    def layout(self, head_dim: int) -> tuple[int, int, int]:
        width = self.channels or int(head_dim * (self.fraction or 0))
        return head_dim - width if self.last else 0, width, width // 2

    def miniature(self) -> Self:
        return replace(super().miniature(), fraction=self.fraction and _quarters(self.fraction))


@dataclass(frozen=True, kw_only=True)
class ProportionalRope(Rope):
    """p-RoPE: a full rotary embedding in which only the fastest `fraction` of the pairs turn."""

    keyword = "proportional"

    fraction: float

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if self.fraction > 1:
            yield Problem("fraction", "must be at most 1")

    def layout(self, head_dim: int) -> tuple[int, int, int]:
        return 0, head_dim, int(self.fraction * head_dim // 2)

    def miniature(self) -> Self:
        return replace(super().miniature(), fraction=_quarters(self.fraction))


def _quarters(fraction: float) -> float:
    return min(ceil(fraction * 4) / 4, 1.0)


def rotated(g: Builder, rope: Rope | None, x: Value, *, rate: int = 1, inverse: bool = False) -> Value:
    return rope.rotate(g, x, rate=rate, inverse=inverse) if rope else x


def misfit(rope: Rope | None, head_dim: int) -> Iterator[Problem]:
    if rope:
        yield from rope.misfit(head_dim)


def score_scale(rope: Rope | None, scale: float | None, key_width: int) -> float:
    return (scale or key_width**-0.5) * (rope.scaling.score_gain() if rope and rope.scaling else 1.0)
