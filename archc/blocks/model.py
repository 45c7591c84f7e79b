"""A whole model: an embedding, a list of layers, a residual scheme and a head."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from math import frexp, ldexp
from typing import Annotated, ClassVar, Self

from archc.blocks.activation import GeGlu
from archc.blocks.base import Block, Boundary, FeedForward, Mini, Mixer, Problem, Sublayer
from archc.blocks.heads import Head
from archc.blocks.parts import project
from archc.blocks.residual import Additive, Residual, Streams
from archc.ir import ops
from archc.ir.builder import Builder, Place, Recorder
from archc.ir.signature import HIDDEN, PREVIOUS
from archc.ir.types import Role, Shape, Type
from archc.ir.value import Value
from archc.options import Options
from archc.plugins.linear import linear
from archc.plugins.tokenwise import embed, pick

MOST_LAYERS = 1024
PREDICTION = "prediction."  # begins the names of a prediction head's own weights
SIGNIFICANT_BITS = {"float32": 24, "bfloat16": 8, "float16": 11}


@dataclass(frozen=True)
class Layer:
    mixer: Mixer | None = None
    ffn: FeedForward | None = None

    def sublayers(self) -> list[Sublayer]:
        return [block for block in (self.mixer, self.ffn) if block]


@dataclass(frozen=True, kw_only=True)
class Model(Block):
    """Its `label` is the model's name."""

    category = keyword = "model"
    owner: ClassVar[str] = ""  # see `Builder.owner`

    vocab: Annotated[int, Mini(512)]
    width: Annotated[int, Mini(128)]
    context: int
    layers: tuple[Layer, ...]
    residual: Residual = field(default=Additive())
    norm_eps: float = 1e-6
    norm_offset: bool = False  # a norm's weight w means 1 + w
    tied: bool = False  # the head is the embedding
    scale_embedding: bool = False  # by sqrt(width), rounded to the build's dtype
    embedding_gain: float = 1.0
    logit_gain: float = 1.0  # before the cap
    logit_cap: float | None = None
    layer_inputs: Annotated[int | None, Mini(16)] = None  # the width of each layer's own token embedding
    layer_inputs_share_norm: bool = False  # one weight norms every layer's projection of the main embedding
    layer_scalars: bool = False  # a stored number multiplies each layer's output
    prediction_head: Head | None = None

    def conflicts(self) -> Iterator[Problem]:
        if not 0 < len(self.layers) <= MOST_LAYERS:
            yield Problem("layers", f"must number from 1 to {MOST_LAYERS:,}")
            return
        if not all(layer.sublayers() for layer in self.layers):
            yield Problem("layers", "must each have a mixer or a feed-forward block")
        earlier: list[Mixer] = []
        for block in self.blocks():
            for option, message in block.unmet(earlier):
                yield Problem("layers", f"has `{block.label or block.keyword}`, whose `{option}` {message}")
            if isinstance(block, Mixer):
                earlier += block.parts()
        if not isinstance(self.residual, Additive) and (
            self.layer_inputs or self.layer_scalars or any(block.skip_gain != 1 for block in self.blocks())
        ):
            yield Problem("residual", "must be `additive` for `layer_inputs`, `layer_scalars` or a `skip_gain`")
        if (predictor := self.predictor) and not isinstance(self.residual, Additive):
            if any(block.skip_gain != 1 for block in predictor.blocks()):
                yield Problem("prediction_head", "has a `skip_gain`, which needs an `additive` residual")
            if predictor.head.reads == "stream" and not isinstance(self.residual, Streams):
                yield Problem("prediction_head", f"cannot read the stream of `{self.residual.keyword}`")

    @property
    def predictor(self) -> "Predictor | None":
        """Its prediction head, as a model that can be lowered."""
        if not (head := self.prediction_head):
            return None
        own = replace(self, layers=(Layer(head.mixer, head.ffn),), layer_inputs=None, layer_scalars=False)
        return Predictor(**own.options(), label=self.label, origin=head.origin)

    def blocks(self) -> list[Sublayer]:
        """Each distinct sublayer, in order of first use."""
        return list(dict.fromkeys(block for layer in self.layers for block in layer.sublayers()))

    def boundaries(self) -> Iterator[Boundary]:
        yield from dict.fromkeys(boundary for block in self.blocks() for boundary in block.boundaries())

    def unchanged_up_to(self) -> int:
        return min([super().unchanged_up_to(), *(block.unchanged_up_to() for block in self.blocks())])

    def miniature(self) -> Self:
        """Keeps the first layer of each kind, and the earliest others to make up four."""
        kept = {self.layers.index(layer) for layer in set(self.layers)}
        kept |= set([index for index in range(len(self.layers)) if index not in kept][: max(0, 4 - len(kept))])
        layers = (self.layers[index] for index in sorted(kept))
        small = tuple(
            Layer(layer.mixer and layer.mixer.miniature(), layer.ffn and layer.ffn.miniature()) for layer in layers
        )
        return replace(super().miniature(), layers=small)

    def lower(self, recorder: Recorder, options: Options, cuts: Collection[int] = ()) -> tuple[Builder, Value]:
        """Record the model and return its logits. A new pipeline stage begins at each layer in `cuts`."""
        g = Builder(
            recorder, options, vocab=self.vocab, depth=len(self.layers), eps=self.norm_eps, norm_offset=self.norm_offset
        )
        spread = self.width**-0.5 if self.tied or self.scale_embedding else 1.0
        role: Role = "tied" if self.tied and options.packed_lookups else "head"
        table = g.weight("embedding", self.vocab, self.width, role=role, spread=spread, used=float(self.tied))
        embedding = self._scaled(g, embed(g.ids, table)) * self.embedding_gain
        g.owner = self.owner
        stream = self._start(g, embedding)
        g.tap("residual", stream[-1])
        for index, layer in enumerate(self.layers):
            g.stage += index in cuts
            with g.scope(f"layers.{index}", Place(index, "layer", self.origin)):
                stream = self._layer(g, stream, layer, embedding)
                g.tap("residual", stream[-1])
        with g.scope("final", Place(len(self.layers), "head", self.origin)):
            x = self.residual.finish(g, picked := [pick(x, g.wanted) for x in stream])
            if self.prediction_head:
                g.outputs[HIDDEN] = x if self.prediction_head.reads == "normed" else picked[-1]
            g.owner = ""
            head = table if self.tied else g.matrix("head", self.vocab, self.width, role="head")
            return g, linear(x * self.logit_gain, head).soft_cap(self.logit_cap)

    def _start(self, g: Builder, embedding: Value) -> list[Value]:
        return self.residual.start(g, embedding)

    def _layer(self, g: Builder, stream: list[Value], layer: Layer, embedding: Value) -> list[Value]:
        for order, block in enumerate(layer.sublayers()):
            with g.scope(block.category, Place(g.layer, block.label or block.keyword, block.origin)):
                if isinstance(block, Mixer) and block.lookup:
                    with g.scope("lookup"):
                        stream = [*stream[:-1], stream[-1] + block.lookup.lower(g, stream[-1])]
                stream = self.residual.step(g, stream, block, first=order == 0)
                if block is not layer.sublayers()[-1]:  # the layer's own tap follows its last block
                    g.tap("residual", stream[-1])
        if self.layer_inputs:
            with g.scope("input"):
                stream = [stream[0] + self._layer_input(g, stream[0], embedding, self.layer_inputs)]
        if self.layer_scalars:
            stream = [stream[0] * g.weight("scalar", 1, mean=1.0, spread=0.1, buffer=True)]
        return stream

    def _layer_input(self, g: Builder, x: Value, embedding: Value, width: int) -> Value:
        table = g.weight("embedding", self.vocab, width, role="dense", spread=width**-0.5, used=0)
        projected = ops.rms(project(g, "project", embedding, width) * self.width**-0.5, g.eps)
        owner = None if self.layer_inputs_share_norm else g.layer
        projected = projected * g.once(("layer input norm", owner), lambda: g.gain("norm", width))
        own = (projected + self._scaled(g, embed(g.ids, table))) * 0.5**0.5
        return g.norm("post_norm", project(g, "out", GeGlu().lower(project(g, "gate", x, width), own), self.width))

    def _scaled(self, g: Builder, embedding: Value) -> Value:
        if not self.scale_embedding:
            return embedding
        digits = SIGNIFICANT_BITS[g.options.dtype]
        mantissa, exponent = frexp(embedding.type.size**0.5)
        return embedding * ldexp(round(mantissa * 2**digits), exponent - digits)


@dataclass(frozen=True, kw_only=True)
class Predictor(Model):
    """A prediction head as a model of one layer, which has its model's embedding and output matrix.

    With each token it takes the hidden state of the token before. It gives one of its own, to guess further from.
    """

    owner = PREDICTION

    @property
    def head(self) -> Head:
        assert self.prediction_head
        return self.prediction_head

    @property
    def hidden_shape(self) -> Shape:
        if self.head.reads == "stream" and isinstance(self.residual, Streams):
            return self.residual.streams, self.width
        return (self.width,)

    def _previous(self, g: Builder) -> Value:
        return g.recorder.input(PREVIOUS, Type(self.hidden_shape))

    def _start(self, g: Builder, embedding: Value) -> list[Value]:
        x = self.head.joined(g, embedding, self._previous(g))
        return self.residual.start(g, x) if x.shape == embedding.shape else [x]
