"""A whole model: an embedding, a list of layers, a residual scheme and a head."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from math import frexp, ldexp, prod
from typing import Annotated, ClassVar, Literal, Self, TypeVar

from archc.blocks.activation import GeGlu
from archc.blocks.base import LARGEST, Block, Boundary, FeedForward, Mini, Mixer, Problem, Sublayer
from archc.blocks.heads import Assistant, Head
from archc.blocks.mixers.attention import Attention
from archc.blocks.ngrams import Ngrams
from archc.blocks.parts import project
from archc.blocks.residual import Additive, Residual, Streams
from archc.ir import ops
from archc.ir.builder import Builder, Place, Recorder
from archc.ir.signature import HIDDEN, PREVIOUS
from archc.ir.types import Role, Shape, Type
from archc.ir.value import Value
from archc.options import Options
from archc.plugins.linear import linear
from archc.plugins.tokenwise import embed, pick, positions

B = TypeVar("B", bound=Block)

MOST_LAYERS = 1024
PREDICTION = "prediction."  # begins the names of a prediction head's own weights
SIGNIFICANT_BITS = {"float32": 24, "bfloat16": 8, "float16": 11}


@dataclass(frozen=True)
class Layer:
    mixer: Mixer | None = None
    ffn: FeedForward | None = None

    def sublayers(self) -> list[Sublayer]:
        return [block for block in (self.mixer, self.ffn) if block]


def _miniature(block: B | None) -> B | None:
    if not block:
        return None
    with block.blamed():
        return block.miniature()


@dataclass(frozen=True, kw_only=True)
class Model(Block):
    """Its `label` is the model's name."""

    category = keyword = "model"
    owner: ClassVar[str] = ""  # see `Builder.owner`
    output_role: ClassVar[Role] = "head"

    vocab: Annotated[int, Mini(512)]
    width: Annotated[int, Mini(128)]
    context: int
    layers: tuple[Layer, ...]
    residual: Residual = field(default=Additive())
    norm_eps: float = 1e-6
    norm_offset: bool = False  # a norm's weight w means 1 + w
    final_norm_offset: bool = True  # if not, the final norm is exempt from `norm_offset`
    tied: bool = False  # the head is the embedding
    scale_embedding: bool = False  # by sqrt(width), rounded to the build's dtype
    embedding_gain: float = 1.0
    embedding_norm: Literal["weighted", "unweighted"] | None = None
    learned_positions: bool = False  # row t of a table of `context` rows is added to the embedding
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
                if isinstance(block.lookup, Ngrams) and (block.lookup.pad or 0) >= self.vocab:
                    yield Problem("vocab", f"must exceed the `pad` token of `{block.label or block.keyword}`")
        if not isinstance(self.residual, Additive) and (
            self.layer_inputs or self.layer_scalars or any(block.skip_gain != 1 for block in self.blocks())
        ):
            yield Problem("residual", "must be `additive` for `layer_inputs`, `layer_scalars` or a `skip_gain`")
        if head := self.prediction_head:
            yield from (Problem("prediction_head", message) for message in self._misfits(head))

    def _misfits(self, head: Head) -> Iterator[str]:
        if any(self._lender(mixer) is None for mixer in head.borrowers()):
            yield "needs layers of the model with the same key heads, widths, window and chunk as its own"
        if isinstance(head, Assistant) and getattr(self.residual, "conv", None):
            yield "keeps no state of its own, so its `residual` cannot have a `conv`"
        if not isinstance(self.residual, Additive):
            if any(block and block.skip_gain != 1 for block in (*head.mixers(), head.ffn)):
                yield "has a `skip_gain`, which needs an `additive` residual"
            if head.reads_stream() and not isinstance(self.residual, Streams):
                yield f"cannot read the stream of `{self.residual.keyword}`"

    def _lender(self, borrower: Attention) -> int | None:
        """The last layer that makes keys and values of this kind."""
        mixers = reversed(list(enumerate(layer.mixer for layer in self.layers)))
        makers = (
            index
            for index, mixer in mixers
            if isinstance(mixer, Attention) and not mixer.shared_kv and mixer.layout == borrower.layout
        )
        return next(makers, None)

    @property
    def predictor(self) -> "Predictor | None":
        """Its prediction head, as a model that can be lowered."""
        if not (head := self.prediction_head):
            return None
        own = replace(self, layers=tuple(Layer(mixer, head.ffn) for mixer in head.mixers()), layer_inputs=None)
        return Predictor(
            **own.options(), lenders=tuple(map(self._lender, head.borrowers())), label=self.label, origin=head.origin
        )

    def blocks(self) -> list[Sublayer]:
        """Each distinct sublayer, in order of first use."""
        return list(dict.fromkeys(block for layer in self.layers for block in layer.sublayers()))

    def boundaries(self) -> Iterator[Boundary]:
        found: list[Boundary] = []
        for block in self.blocks():
            with block.blamed():
                found += block.boundaries()
        yield from dict.fromkeys(found)

    def unchanged_up_to(self) -> int:
        return min([self.longest, super().unchanged_up_to(), *(block.unchanged_up_to() for block in self.blocks())])

    @property
    def longest(self) -> int:
        """The longest `max_context` that it can have at all."""
        return self.context if self.learned_positions else LARGEST

    def miniature(self) -> Self:
        """Keeps the first layer of each kind, and the earliest others to make up four."""
        kept = {self.layers.index(layer) for layer in set(self.layers)}
        kept |= set([index for index in range(len(self.layers)) if index not in kept][: max(0, 4 - len(kept))])
        layers = (self.layers[index] for index in sorted(kept))
        small = tuple(Layer(_miniature(layer.mixer), _miniature(layer.ffn)) for layer in layers)
        return replace(super().miniature(), layers=small)

    def lower(self, recorder: Recorder, options: Options, cuts: Collection[int] = ()) -> tuple[Builder, Value]:
        """Record the model and return its logits. A new pipeline stage begins at each layer in `cuts`."""
        g = Builder(
            recorder, options, vocab=self.vocab, depth=len(self.layers), eps=self.norm_eps, norm_offset=self.norm_offset
        )
        spread = self.width**-0.5 if self.tied or self.scale_embedding else 1.0
        role: Role = "tied" if self.tied and options.packed_lookups else "head"
        table = g.weight(
            "embedding", self.vocab, self.width, role=role, spread=spread, used=float(self._multiplies_table)
        )
        embedding = self._embedding(g, table)
        g.owner = self.owner
        stream = self._start(g, embedding)
        g.tap("residual", stream[-1])
        for index, layer in enumerate(self.layers):
            g.stage += index in cuts
            with g.scope(f"layers.{index}", Place(index, "layer", self.origin)):
                stream = self._layer(g, stream, layer, embedding)
                g.tap("residual", stream[-1])
        with g.scope("final", Place(len(self.layers), "head", self.origin)):
            g.norm_offset &= self.final_norm_offset
            x = self.residual.finish(g, picked := [pick(x, g.wanted) for x in stream])
            if head := self.prediction_head:
                hidden = picked[-1] if head.reads_stream() else self._passed_on(g, x)
                lent = [pick(new, g.wanted).flatten() for mixer in head.borrowers() for new in g.shared[mixer.layout]]
                g.outputs[HIDDEN] = ops.concat((hidden, *lent), -1) if lent else hidden
            return g, self._logits(g, x, table)

    @property
    def _multiplies_table(self) -> bool:
        return self.tied

    def _embedding(self, g: Builder, table: Value) -> Value:
        x = embed(g.ids, table)
        if self.embedding_norm:
            x = g.norm("embedding_norm", x) if self.embedding_norm == "weighted" else ops.rms(x, g.eps)
        x = self._scaled(g, x) * self.embedding_gain
        if not self.learned_positions:
            return x
        rows = g.weight("positions", self.context, self.width, role="dense", spread=0.1, used=0)
        return x + embed(positions(g.ids, g.past, modulus=self.context), rows)  # padding may lie past the last row

    def _passed_on(self, g: Builder, normed: Value) -> Value:
        """The hidden state for a head."""
        return normed

    def _logits(self, g: Builder, x: Value, table: Value) -> Value:
        g.owner = ""
        head = table if self.tied else g.matrix("head", self.vocab, self.width, role=self.output_role)
        return linear(x * self.logit_gain, head).soft_cap(self.logit_cap)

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
    """A prediction head as a model of its own, which has its model's embedding.

    With each token it takes the hidden state of the token before. It gives one of its own, to guess further from. A
    head that borrows keys and values gets those of that earlier token after the hidden state, and passes them on. It
    holds them in state of the same names as the model's, so that a host may fill it from there.
    """

    owner = PREDICTION
    output_role = "matrix"  # a guess needs only the likeliest token, so this may go below 8 bits

    lenders: tuple[int | None, ...] = ()  # the model's layer for each of `Head.borrowers`

    @property
    def head(self) -> Head:
        assert self.prediction_head
        return self.prediction_head

    @property
    def hidden_shape(self) -> Shape:
        if self.head.reads_stream() and isinstance(self.residual, Streams):
            return self.residual.streams, self.width
        return (self.width + sum(self._lent_sizes),)

    @property
    def _lent_sizes(self) -> list[int]:
        return [prod(shape) for mixer in self.head.borrowers() for shape in mixer.kv_shapes]

    @property
    def _multiplies_table(self) -> bool:
        return self.tied and not isinstance(self.head, Assistant)

    def _previous(self, g: Builder) -> Value:
        return g.recorder.input(PREVIOUS, Type(self.hidden_shape))

    def _start(self, g: Builder, embedding: Value) -> list[Value]:
        hidden = self._previous(g)
        if self.lenders:
            hidden, *lent = hidden.split(self.width, *self._lent_sizes)
            for mixer, layer in zip(self.head.borrowers(), self.lenders, strict=True):
                g.shared[mixer.layout] = tuple(lent.pop(0).reshape(*shape) for shape in mixer.kv_shapes)
                with g.scope(f"layers.{layer}.mixer"):
                    mixer.held(g, *g.shared[mixer.layout])
        x = self.head.joined(g, embedding, hidden)
        return self.residual.start(g, x) if len(x.shape) == 1 else [x]

    def _passed_on(self, g: Builder, normed: Value) -> Value:
        return project(g, "widen", normed, self.width) if isinstance(self.head, Assistant) else normed

    def _logits(self, g: Builder, x: Value, table: Value) -> Value:
        if isinstance(self.head, Assistant):
            return project(g, "head", x, self.vocab, role=self.output_role)
        return super()._logits(g, x, table)
