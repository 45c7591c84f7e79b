"""How sublayers read from and write to the residual stream."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from archc.blocks.base import Block, Mini, Problem, Sublayer
from archc.blocks.depthwise import Depthwise, convolved
from archc.blocks.mixers.attention import Attention
from archc.blocks.parts import centered, project, stream_norm
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.linear import linear


@dataclass(frozen=True, kw_only=True)
class Residual(Block):
    """The stream is a list of values; its last is the one that layers update."""

    category = "residual"

    def start(self, g: Builder, embedding: Value) -> list[Value]:
        return [embedding]

    def step(self, g: Builder, stream: list[Value], block: Sublayer, first: bool) -> list[Value]:
        """The stream after `block`, which is the `first` sublayer of its layer or the second."""
        raise NotImplementedError

    def finish(self, g: Builder, stream: list[Value]) -> Value:
        """What the head reads."""
        return g.norm("norm", stream[-1])


def _branch(g: Builder, x: Value, block: Sublayer) -> tuple[Value, Value]:
    """The block's input and its result, of which one is normed."""
    unweighted = ops.rms(x, g.eps)
    if block.norm_after:
        return x, g.norm("post_norm", block.branch(g, x, unweighted))
    normed = unweighted * g.gain("pre_norm", *x.shape)
    return normed, block.branch(g, normed, unweighted)


@dataclass(frozen=True, kw_only=True)
class Additive(Residual):
    """x + f(norm(x))."""

    keyword = "additive"

    norm: Literal["rms", "layer"] = "rms"  # `layer` subtracts the mean first; it holds for the final norm too
    norm_bias: bool = False
    post_norm: bool = False  # norm f's result too
    post_norm_weights: bool = True
    post_norm_eps: float | None = None  # the model's by default
    normed_skip: bool = False  # add it to norm(x), and not to x
    parallel: bool = False  # a layer's second block reads what its first one read
    conv: Depthwise | None = None  # of f's result
    blend: Literal["depth", "learned"] | None = None  # sqrt(1 - b^2) * x + b * f, which keeps the stream's variance
    blend_temperature: float = 1.0  # a learned b is sigmoid(w / blend_temperature)

    def conflicts(self) -> Iterator[Problem]:
        if self.parallel and self.normed_skip:
            yield Problem("normed_skip", "cannot be combined with `parallel`")
        if self.blend_temperature != 1 and self.blend != "learned":
            yield Problem("blend_temperature", "needs `blend = learned`")

    def step(self, g: Builder, stream: list[Value], block: Sublayer, first: bool) -> list[Value]:
        (x,) = stream
        if first or not self.parallel:
            unweighted = self._standardized(x, g.eps)
            g.shared[Additive] = x if block.norm_after else self._weighted(g, "pre_norm", unweighted), unweighted
        read, unweighted = g.shared[Additive]
        y = convolved(g, "result", self.conv, block.branch(g, read, unweighted), read)
        if self.post_norm or block.norm_after:
            y = self._standardized(y, self.post_norm_eps or g.eps)
            y = self._weighted(g, "post_norm", y) if self.post_norm_weights else y
        kept, added = self._blend(g, x, first)
        return [(read if self.normed_skip else x) * block.skip_gain * kept + y * block.branch_gain * added]

    def finish(self, g: Builder, stream: list[Value]) -> Value:
        return self._weighted(g, "norm", self._standardized(stream[-1], g.eps))

    def _standardized(self, x: Value, eps: float) -> Value:
        return ops.rms(centered(x) if self.norm == "layer" else x, eps)

    def _weighted(self, g: Builder, name: str, x: Value) -> Value:
        x = x * g.gain(name, *x.shape)
        return x + g.weight(f"{name}_bias", *x.shape) if self.norm_bias else x

    def _blend(self, g: Builder, x: Value, first: bool) -> tuple[Value | float, Value | float]:
        """The factors on the stream and on the block's result."""
        if self.blend == "depth":
            terms = 2 * g.layer + (2 if first else 3)  # the embedding, and two results for each layer
            return (1 - 1 / terms) ** 0.5, terms**-0.5
        if self.blend == "learned":
            logit = g.weight("blend", *x.shape) * (1 / self.blend_temperature)
            share = logit.apply("sigmoid")
            # This is 1 - share^2, in a form that keeps its digits where the share is near 1.
            return ((-logit).apply("sigmoid") * (share + 1.0)).clip(low=1e-3).apply("sqrt"), share
        return 1.0, 1.0


@dataclass(frozen=True, kw_only=True)
class Streams(Residual):
    """Several streams [streams, width], which begin as copies of the embedding."""

    streams: Annotated[int, Mini(4)] = 4

    def start(self, g: Builder, embedding: Value) -> list[Value]:
        return [ops.concat((embedding.reshape(1, -1),) * self.streams, -2)]

    def _mean(self, x: Value) -> Value:
        first, *others = x.split(*[1] * self.streams, axis=-2)
        return sum(others, first).flatten() * (1 / self.streams)


@dataclass(frozen=True, kw_only=True)
class HyperConnections(Streams):
    """Several streams, which each sublayer reads, mixes and writes with weights that depend on the token."""

    keyword = "hyper"

    mixing: bool = True  # otherwise each stream is carried over as it is
    rounds: Annotated[int, Mini(20)] = 20  # of Sinkhorn normalisation
    eps: float = 1e-6
    write_scale: float = 2.0  # a stream gains (write_scale * sigmoid(...) + write_eps) * f
    write_eps: float = 0.0
    merge: Literal["learned", "mean"] = "learned"  # how the head reads the streams
    lagged: bool = False  # a sublayer, and the head, reads with the weights that the sublayer before it computed

    def conflicts(self) -> Iterator[Problem]:
        if not self.mixing and self.rounds != HyperConnections.rounds:
            yield Problem("rounds", "needs `mixing`")

    def step(self, g: Builder, stream: list[Value], block: Sublayer, first: bool) -> list[Value]:
        (*earlier, x), n = stream, self.streams
        read, write, *mixing = self._coefficients(g, x, n, n, *[n * n] * self.mixing)
        if self.lagged and not earlier:
            merged = ops.narrow(x, -2, 0, 1).flatten()
        else:
            merged = self._merge(x, earlier[0] if self.lagged else read)
        _, y = _branch(g, merged, block)
        write = (write.apply("sigmoid").reshape(n, 1) * self.write_scale + self.write_eps) * block.branch_gain
        if mixing:
            x = ops.mix(ops.sinkhorn(ops.softmax(mixing[0].reshape(n, n)) + self.eps, self.rounds, self.eps), x)
        return [*[read] * self.lagged, x + write * y.reshape(1, -1)]

    def finish(self, g: Builder, stream: list[Value]) -> Value:
        *earlier, x = stream
        if self.merge == "mean":
            return g.norm("norm", self._mean(x))
        return g.norm("norm", self._merge(x, *(earlier or self._coefficients(g, x, self.streams))))

    def _coefficients(self, g: Builder, x: Value, *sizes: int) -> list[Value]:
        with g.scope("hyper"):
            raw = linear(ops.rms(x.flatten(), g.eps), g.matrix("project", sum(sizes), x.type.size, role="exact"))
            scales = g.weight("scale", len(sizes), mean=1.0).split(*[1] * len(sizes))
            biases = g.weight("bias", sum(sizes), spread=0.5).split(*sizes)
        return [part * scale + bias for part, scale, bias in zip(raw.split(*sizes), scales, biases, strict=True)]

    def _merge(self, x: Value, read: Value) -> Value:
        return ops.mix((read.apply("sigmoid") + self.eps).reshape(-1, 1), x).flatten()


@dataclass(frozen=True, kw_only=True)
class GatedStreams(Streams):
    """Several streams that never mix. A sublayer reads their gated mean, and adds to each with its own weight.

    Each stream is normed before it is read, and that takes the place of the sublayer's norm and of the final one.
    """

    keyword = "gated"

    rank: Annotated[int, Mini(24)]  # of the projection to the read gates

    def step(self, g: Builder, stream: list[Value], block: Sublayer, first: bool) -> list[Value]:
        (x,), n = stream, self.streams
        with g.scope("gated"):
            normed = stream_norm(g, "norm", x)
            read = self._read(g, normed)
            write = (project(g, "write", normed, n, 1, role="dense") * (1 / n)).apply("sigmoid")
        y = block.branch(g, read, read)
        if block.norm_after:
            y = g.norm("post_norm", y)
        return [x + write * (2 * block.branch_gain) * y.reshape(1, -1)]

    def finish(self, g: Builder, stream: list[Value]) -> Value:
        with g.scope("gated"):
            return self._read(g, stream_norm(g, "norm", stream[0]))

    def _read(self, g: Builder, normed: Value) -> Value:
        latent = (project(g, "down", normed, self.rank) * (1 / self.streams)).apply("silu")
        return self._mean(project(g, "up", latent, *normed.shape).apply("sigmoid") * normed)


@dataclass(frozen=True, kw_only=True)
class AttentionResiduals(Residual):
    """Each sublayer reads a softmax mixture of the finished blocks of layers and the running sum of its own."""

    keyword = "attention_residuals"

    block: Annotated[int, Mini(2)]  # layers
    normed: bool = False  # mix the normed candidates, by scores that are divided by sqrt(width)
    eps: float | None = None  # of the candidates' norm; the model's by default
    separate_reads: bool = False  # attention over the whole past reads once each for its queries, keys and values
    conv: Depthwise | None = None  # of each sublayer's result

    def step(self, g: Builder, stream: list[Value], block: Sublayer, first: bool) -> list[Value]:
        if self.separate_reads and isinstance(block, Attention) and _has_three_inputs(block):
            read, *others = (self._normed_read(g, f"{letter}_input", stream) for letter in "qkv")
            y = block.lower(g, read, *others)
        else:
            read, y = _branch(g, self._recall(g, stream), block)
        y = convolved(g, "result", self.conv, y, read) * block.branch_gain
        return [*stream, y] if first and g.layer % self.block == 0 else [*stream[:-1], stream[-1] + y]

    def finish(self, g: Builder, stream: list[Value]) -> Value:
        return g.norm("norm", self._recall(g, stream))

    def _normed_read(self, g: Builder, name: str, stream: list[Value]) -> Value:
        with g.scope(name):
            return g.norm("pre_norm", self._recall(g, stream))

    def _recall(self, g: Builder, stream: list[Value]) -> Value:
        (width,) = stream[0].shape
        if self.normed and len(stream) == 1:
            return stream[0]
        gain = width**-0.5 if self.normed else g.gain("recall_norm", width)
        query = gain * g.matrix("recall_query", width, role="exact")
        if len(stream) == 1:
            return stream[0]  # its weights are stored all the same
        candidates = ops.concat(tuple(x.reshape(1, -1) for x in stream), -2)
        normed = ops.rms(candidates, self.eps or g.eps)
        shares = ops.softmax(ops.total(normed * query).flatten())
        return ops.mix(shares.reshape(-1, 1), normed if self.normed else candidates).flatten()


def _has_three_inputs(attention: Attention) -> bool:
    return not (attention.window or attention.chunk or attention.shared_kv or attention.k_eq_v or attention.norm_after)
