"""Prediction heads: small networks that guess later tokens from what the model has computed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from archc.blocks.base import Block, FeedForward, Mixer, Problem
from archc.blocks.parts import project
from archc.ir import ops
from archc.ir.builder import Builder
from archc.ir.value import Value
from archc.plugins.linear import linear


@dataclass(frozen=True, kw_only=True)
class Head(Block):
    """It is compiled to a graph of its own, which takes the hidden states that the model's graph gives."""

    category = "head"

    mixer: Mixer | None = None
    ffn: FeedForward | None = None
    reads: Literal["normed", "stream"] = "normed"  # what the output matrix reads, or the residual stream before that

    def conflicts(self) -> Iterator[Problem]:
        if not (self.mixer or self.ffn):
            yield Problem("mixer", "or `ffn` must be given")
        for option, block in (("mixer", self.mixer), ("ffn", self.ffn)):
            for inner, message in block.unmet([]) if block else ():
                yield Problem(option, f"has `{inner}`, which {message}; a head borrows nothing from the model")
        if self.mixer and self.mixer.lookup:
            yield Problem("mixer", "cannot have a `lookup` in a head")

    def joined(self, g: Builder, embedding: Value, hidden: Value) -> Value:
        """What its layer reads, from a token's embedding and the hidden state of the token before."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Mtp(Head):
    """One more layer, which reads the state at t and the token at t + 1, and predicts the token at t + 2.

    DeepSeek-AI, "DeepSeek-V3 Technical Report" (arXiv:2412.19437).
    """

    keyword = "mtp"

    join: Literal["concat", "sum"] = "concat"  # one matrix for the embedding followed by the state, or one for each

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
