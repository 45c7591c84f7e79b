"""The recurrences in standard ONNX. A loop carries the state from chunk to chunk, and a chunk is matrix products.

In a chunk, tensors are [batch, key heads, heads that share one, tokens, ...]. Every decay is the exponential of
a sum of logs that are not positive, and never a quotient, so nothing overflows or cancels.
"""

from dataclasses import replace

import numpy as np

from archc.codegen.onnx.control import TokenTile, by_tiles, loop
from archc.codegen.onnx.tensor import Tensor, concat, maximum, op, where
from archc.plugins.cache.portable import own_rows, with_rows
from archc.plugins.recur.rules import two_sum
from archc.plugins.tokenwise.portable import unary

CHUNK = 32
FORGOTTEN = -200.0  # a log decay whose exponential is zero
HALVES = [2**level for level in range(CHUNK.bit_length() - 1)]
SUMMED = 128  # tokens in a tile of a running sum
GRID = 2.0**10  # float32 adds multiples of 1 / GRID exactly, up to a sum of 2^14
ROW, COLUMN = np.indices((CHUNK, CHUNK))


def convolve(
    new: Tensor,
    ring: Tensor,
    weight: Tensor,
    past: Tensor,
    lengths: Tensor,
    bias: Tensor | None,
    silu: bool,
    dilation: int,
) -> Tensor:
    held, capacity = (weight.shape[0] - 1) * dilation, ring.shape[1]
    positions = past[:, None] + np.arange(-held, 0)
    earlier = own_rows(ring).reshape(0, capacity, -1).take_each(positions % capacity, 1)
    inputs = concat([earlier * (positions >= 0).to("float32")[..., None], new.reshape(0, 0, -1)], 1)
    terms = [inputs[:, at : at - held or None] * weight.take(at // dilation) for at in range(0, held + 1, dilation)]
    total = sum(terms[1:], terms[0] + bias if bias else terms[0])
    return unary(total, "silu") if silu else total


def recur(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    lengths: Tensor,
    *,
    decay: Tensor | None,
    beta: Tensor | None,
    erase: Tensor | None,
    erase_first: bool,
    steps: int,
) -> tuple[Tensor, Tensor]:
    groups, (heads, key_width, value_width), tokens = q.shape[0], state.shape, q.dim(1)
    if steps > 1:  # each step becomes a token of its own; the first has the decay, and the last one's output is kept
        each = q.scope.arange(tokens * steps)
        q, decay = _repeated(q, each // steps), decay and _repeated(decay, each // steps)
        decay = decay and replace(decay * (each % steps < 1).to("float32")[:, None, None], shape=decay.shape)
        k, v, beta, erase = (
            _apart(k, steps),
            _apart(v, steps),
            beta and _apart(beta, steps),
            erase and _apart(erase, steps),
        )

    def chunk(tile: TokenTile, s: Tensor) -> list[Tensor]:
        def part(x: Tensor) -> Tensor:
            return tile.of(x).reshape(0, 0, groups, x.shape[0] // groups, -1).transpose(0, 2, 3, 1, 4)

        real = tile.real(lengths * steps).to("float32")[:, None, None, :, None]
        logs = decay and maximum(part(decay), FORGOTTEN) * real
        within = Chunk(tile.size, part(k) * real, logs, by_channel=bool(decay and decay.shape[1] > 1))
        writes = part(v)
        if beta or erase:
            erasers, strength = part(erase) if erase else within.k, part(beta) if beta else 1
            decayed = COLUMN < ROW if erase_first else COLUMN <= ROW
            writes = (writes - within.faded(erasers, decayed) @ s) * strength
            writes = within.inverse(within.overlaps(erasers, decayed) * strength) @ writes
        reads = within.overlaps(part(q), COLUMN <= ROW, diagonal=True)
        out = within.faded(part(q), COLUMN <= ROW) @ s + reads @ writes
        kept = s * _flipped(logs.reduce("Sum", -2).exp()) if logs else s
        return [kept + _flipped(within.faded(within.k, COLUMN > ROW)) @ writes, out.transpose(0, 3, 1, 2, 4)]

    start = own_rows(state).reshape(0, groups, heads // groups, key_width, value_width)
    final, out = by_tiles(q, CHUNK, v.shape, chunk, start)
    if steps > 1:
        out = out.take(q.scope.arange(tokens) * steps + (steps - 1), 1)
    return out, with_rows(state, final.reshape(0, *state.shape))


def _repeated(x: Tensor, tokens: Tensor) -> Tensor:
    return replace(x.take(tokens, 1), shape=x.shape)


def _apart(x: Tensor, steps: int) -> Tensor:
    """[batch, tokens, steps * heads, ...] as [batch, tokens * steps, heads, ...]."""
    shape = x.shape[0] // steps, *x.shape[1:]
    return replace(x.reshape(0, -1, *shape), shape=shape)


class Chunk:
    """How the tokens of a chunk reach one another.

    Blocks of 1, 2, 4... tokens are joined in pairs. Any two tokens meet at exactly one level, where the later is in
    the second half of a pair and the earlier in the first.
    """

    def __init__(self, size: Tensor, k: Tensor, logs: Tensor | None, by_channel: bool) -> None:
        self.size, self.k, self.logs, self.by_channel = size, k, logs, by_channel

    def faded(self, x: Tensor, spans: np.ndarray) -> Tensor:
        """Each token of x times the decay over the tokens that its row of `spans` marks."""
        return x * (self._mask(spans) @ self.logs).exp() if self.logs else x

    def overlaps(self, x: Tensor, decayed: np.ndarray, diagonal: bool = False) -> Tensor:
        """The lower triangle of x k', each element times the decay since its key. Its diagonal counts only if asked.

        A row of `decayed` marks the tokens whose decay comes before that token of x reads the state.
        """
        if not self.by_channel:
            fading = self._mask(COLUMN <= ROW)
            if self.logs:
                fading = fading * (self._mask(decayed) @ (self.logs * self._mask(COLUMN < ROW))).exp()
            return (x @ _flipped(self.k)) * fading
        # Where channels decay apart, both tokens fade to the middle of the pair in which they meet.
        terms = [(x * self.k).reduce("Sum", -1) * self._mask(COLUMN == ROW)] if diagonal else []
        for half in HALVES:
            same_half, late = ROW // half == COLUMN // half, ROW // half % 2
            later = self.faded(x, same_half & np.where(late, decayed, COLUMN > ROW))
            earlier = self.faded(self.k, same_half & np.where(late, COLUMN <= ROW, COLUMN > ROW))
            terms.append((later @ _flipped(earlier)) * self._meeting(half))
        return sum(terms[1:], terms[0])

    def inverse(self, lower: Tensor) -> Tensor:
        """(I + what `lower` has below its diagonal)^-1, by doubling blocks. A series blows up on repeated keys."""
        inverse = self._mask(COLUMN == ROW) - lower * self._meeting(1)
        for half in HALVES[1:]:
            inverse = inverse - inverse @ (lower * self._meeting(half)) @ inverse
        return inverse

    def _meeting(self, half: int) -> Tensor:
        return self._mask((ROW // half % 2 == 1) & (COLUMN // half == ROW // half - 1))

    def _mask(self, marked: np.ndarray) -> Tensor:
        return self.size.scope.constant(marked)[: self.size, : self.size]


def _flipped(x: Tensor) -> Tensor:
    return x.transpose(0, 1, 2, 4, 3)


def scan(
    q: Tensor, k: Tensor, v: Tensor, step: Tensor, rates: Tensor, state: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """No product joins tokens whose every element decays apart, so this loop takes one at a time."""
    scope = q.scope
    step = step * (scope.arange(q.dim(1)) < lengths[:, None]).to("float32")[..., None]

    def token(t: Tensor, s: Tensor) -> list[Tensor]:
        s = (rates * step.take(t, 1)[:, None]).exp() * s + k.take(t, 1)[..., None] * (step * v).take(t, 1)[:, None]
        return [s, (q.take(t, 1)[:, None] @ s).reshape(0, -1)]

    final, out = loop(scope, q.dim(1), token, own_rows(state))
    return out.transpose(1, 0, 2), with_rows(state, final)


def accumulate(x: Tensor, state: Tensor, lengths: Tensor, wrap: bool) -> tuple[Tensor, Tensor]:
    """Some runtimes have no float64. So each term is cut into a part that adds exactly, and a tiny rest."""

    def some_tokens(tile: TokenTile, before: Tensor) -> list[Tensor]:
        terms = where(tile.real(lengths)[..., None], tile.of(x), 0.0)
        coarse = op("Round", terms * GRID) / GRID
        exact, rest = (op("CumSum", part, x.scope.constant(1, "int64")) for part in (coarse, terms - coarse))
        high, lost = two_sum(before[:, :1], exact)
        high, low = two_sum(high, lost + rest + before[:, 1:])
        after = concat([part.take(tile.size - 1, 1)[:, None] for part in (high, low)], 1)
        return [after, concat([high - op("Round", high) if wrap else high, low], -1)]

    final, out = by_tiles(x, SUMMED, state.shape, some_tokens, own_rows(state))
    return out, with_rows(state, final)
