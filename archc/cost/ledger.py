"""The weights, state and work that a model declares as it is lowered, added up."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import NamedTuple

from archc.blocks.model import Model
from archc.cost.ranks import UNSPLIT, RankShare
from archc.ir.builder import Place, Recorder
from archc.ir.types import State, Weight
from archc.options import BITS, Options
from archc.weights.formats import plain_storage, quantized_as, stored_bits

ENDS = "embedding and head"


@dataclass(frozen=True)
class Cost:
    """State is for one sequence at a full context, and FLOPs for decoding its last token."""

    parameters: int = 0
    active_parameters: int = 0
    weight_bytes: int = 0
    growing_bytes: int = 0  # caches
    fixed_bytes: int = 0  # windows and recurrent state
    decode_flops: int = 0

    @classmethod
    def sum(cls, costs: Iterable["Cost"]) -> "Cost":
        return cls(*map(sum, zip(*(vars(cost).values() for cost in costs), strict=True)))

    @property
    def cache_bytes(self) -> int:
        return self.growing_bytes + self.fixed_bytes

    def memory_bytes(self, batch: int) -> int:
        return self.weight_bytes + batch * self.cache_bytes


class Entry(NamedTuple):
    layer: int  # the embedding counts with the first, and the head with the last
    kind: str
    cost: Cost


class Ledger:
    """The costs of a model built with these options, and cut into stages before the layers in `cuts`.

    A bundle keeps recurrent state in float32. `state_dtype` prices it as other runtimes keep it. With a `share`,
    the bytes are those of one tensor-parallel rank.
    """

    def __init__(
        self,
        model: Model,
        options: Options,
        state_dtype: str = "float32",
        cuts: Collection[int] = (),
        share: RankShare = UNSPLIT,
    ) -> None:
        self.model, self.options, self.state_dtype, self.share = model, options, state_dtype, share
        self.entries: list[Entry] = []
        self.embedding_bytes = 0
        g, _ = model.lower(Recorder(), options, cuts)
        for weight, place in g.weights.items():
            is_table = weight.name == "embedding"
            cost = self._weight(weight, looked_up=(is_table and weight.role != "tied") or not weight.used)
            if not weight.name.startswith(model.owner):  # a prediction head uses it, and its model holds it
                self._add(place, replace(cost, parameters=0, weight_bytes=0))
                continue
            self._add(place, cost)
            self.embedding_bytes += cost.weight_bytes * is_table
            if is_table and weight.used and (cuts or (options.quantize and not options.packed_lookups)):
                # A tied head needs its own copy.
                self._add(Place(len(model.layers)), Cost(weight_bytes=self._bytes(weight, looked_up=False)))
        for state, place in g.states.items():
            self._add(place, self._state(state))
        for place, flops in g.work:
            self._add(place, Cost(decode_flops=flops))

    def total(self) -> Cost:
        return Cost.sum(entry.cost for entry in self.entries)

    def prediction_head(self) -> Cost | None:
        """What the model's head adds to `total`. Its arithmetic is that of one guess."""
        predictor, share = self.model.predictor, self.share.of_head or UNSPLIT
        return Ledger(predictor, self.options, self.state_dtype, share=share).total() if predictor else None

    def by_kind(self) -> dict[str, tuple[int, Cost]]:
        """For each block's name, in order of first use: how many layers have it, and what they cost together."""
        kinds: dict[str, list[Entry]] = defaultdict(list)
        for entry in sorted(self.entries, key=lambda entry: entry.kind == ENDS):
            kinds[entry.kind].append(entry)
        return {
            kind: (
                0 if kind == ENDS else len({entry.layer for entry in entries}),
                Cost.sum(entry.cost for entry in entries),
            )
            for kind, entries in kinds.items()
        }

    def by_layer(self) -> list[Cost]:
        layers: list[list[Cost]] = [[] for _ in self.model.layers]
        for entry in self.entries:
            layers[entry.layer].append(entry.cost)
        return [Cost.sum(costs) for costs in layers]

    def _add(self, place: Place, cost: Cost) -> None:
        depth = len(self.model.layers)
        kind = ENDS if place.layer in (None, depth) else place.kind
        self.entries.append(Entry(min(place.layer or 0, depth - 1), kind, cost))

    def _weight(self, weight: Weight, looked_up: bool) -> Cost:
        parameters = 0 if weight.buffer else prod(weight.shape)
        active = round(parameters * weight.used)
        return Cost(parameters, active, self._bytes(weight, looked_up), decode_flops=2 * active)

    def _bytes(self, weight: Weight, looked_up: bool) -> int:
        quantized = None if looked_up else quantized_as(weight.role, self.options.quantize)
        return ceil(self._held(weight) * stored_bits(quantized or plain_storage(weight.role, self.options.dtype)) / 8)

    def _held(self, tensor: Weight | State) -> int:
        """Its elements on one rank."""
        return round(prod(tensor.shape) * self.share.fractions.get(tensor.name, 1))

    def _state(self, state: State) -> Cost:
        size = self._held(state) * BITS[self.state_dtype if state.kind == "recurrent" else state.dtype] // 8
        return Cost(growing_bytes=size) if state.kind == "cache" else Cost(fixed_bytes=size)
