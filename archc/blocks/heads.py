"""Prediction heads: small networks that guess later tokens from what the model has computed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from archc.blocks.base import Block, FeedForward, Mini, Mixer, Problem, Sublayer
from archc.blocks.mixers.attention import Attention
from archc.blocks.parts import project
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.linear import linear

MOST_HEAD_LAYERS = 64


@dataclass(frozen=True, kw_only=True)
class Head(Block):
    """It is compiled to a graph of its own, which takes the hidden states that the model's graph gives."""

    category = "head"

    mixer: Mixer | None = None
    ffn: FeedForward | None = None

    def mixers(self) -> list[Mixer | None]:
        """Of each of its layers, which all have `ffn` too."""
        return [self.mixer]

    def borrowers(self) -> list[Attention]:
        """One of its mixers for each kind of the model's keys and values that it reads."""
        return []

    def reads_stream(self) -> bool:
        """Whether its hidden states are from before the final norm."""
        return False

    def conflicts(self) -> Iterator[Problem]:
        if not (self.mixer or self.ffn):
            yield Problem("mixer", "or `ffn` must be given")
        if any(mixer and mixer.lookup for mixer in self.mixers()):
            yield Problem("mixer", "cannot have a `lookup` in a head")
        for option, block in self.options().items():
            for inner, _ in block.unmet([*self.borrowers()]) if isinstance(block, Sublayer) else ():
                yield Problem(
                    option, f"has `{inner}`, but `{self.keyword}` borrows nothing of that kind from the model"
                )

    def joined(self, g: Builder, embedding: Value, hidden: Value) -> Value:
        """What its first layer reads, from a token's embedding and the hidden state of the token before."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Mtp(Head):
    """One more layer, which reads the state at t and the token at t + 1, and predicts the token at t + 2.

    DeepSeek-AI, "DeepSeek-V3 Technical Report" (arXiv:2412.19437).
    """

    keyword = "mtp"

    reads: Literal["normed", "stream"] = "normed"  # what the output matrix reads, or the residual stream before that
    join: Literal["concat", "sum"] = "concat"  # one matrix for the embedding followed by the state, or one for each

    def reads_stream(self) -> bool:
        return self.reads == "stream"

    def joined(self, g: Builder, embedding: Value, hidden: Value) -> Value:
        (width,) = embedding.shape
        embedding, hidden = g.norm("embedding_norm", embedding), g.norm("hidden_norm", hidden)
        streams = [hidden] if hidden.shape == (width,) else hidden.split(*[1] * hidden.shape[0], axis=-2)
        if self.join == "concat":
            matrix = g.matrix("join", width, 2 * width)
            joined = [linear(ops.concat((embedding, stream.flatten()), -1), matrix) for stream in streams]
        else:
            token, matrix = project(g, "join_embedding", embedding, width), g.matrix("join_hidden", width, width)
            joined = [linear(stream.flatten(), matrix) + token for stream in streams]
        return joined[0] if hidden.shape == (width,) else ops.concat(tuple(x.reshape(1, -1) for x in joined), -2)


@dataclass(frozen=True, kw_only=True)
class Assistant(Head):
    """A narrow stack with its own output matrix, whose layers make only queries, for the model's keys and values."""

    keyword = "assistant"

    width: Annotated[int, Mini(48)]
    depth: Annotated[int, Mini(2)]
    last_mixer: Mixer | None = None  # `mixer` by default

    def mixers(self) -> list[Mixer | None]:
        return [*[self.mixer] * (self.depth - 1), self.last_mixer or self.mixer]

    def borrowers(self) -> list[Attention]:
        return list({mixer.layout: mixer for mixer in self.mixers() if isinstance(mixer, Attention)}.values())

    def conflicts(self) -> Iterator[Problem]:
        if self.depth > MOST_HEAD_LAYERS:
            yield Problem("depth", f"must be at most {MOST_HEAD_LAYERS}")
            return
        for option, mixer in (("mixer", self.mixer), ("last_mixer", self.last_mixer or self.mixer)):
            if not (isinstance(mixer, Attention) and mixer.shared_kv and not mixer.index):
                yield Problem(option, "must be an `mha`, `gqa` or `mqa` with `shared_kv` and no `index`")
                return
        yield from super().conflicts()

    def joined(self, g: Builder, embedding: Value, hidden: Value) -> Value:
        return project(g, "join", ops.concat((embedding, hidden), -1), self.width)
