"""Reading the values between a model's blocks, in eager execution and in a bundle."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, fx

from archc.graph.lower import signature
from archc.options import Options
from archc.plugins.cache import append, write_ring
from archc.runtime.model import Model
from archc.runtime.runners.base import Arrays, Memory, Runner
from archc.verification.judge.findings import HEAD, LOGITS, RESIDUAL
from archc.verification.judge.locate import Locator
from archc.verification.reference.eager import Reference
from archc.verification.report.report import Block
from archc.verification.tracks import Track, begin, calls, record

TRACED = 56  # tokens of a row whose inner values are compared


@dataclass(frozen=True)
class Mark:
    """A residual, with the blocks that run since the one before. The last of a model's marks is its logits."""

    name: str
    layer: int
    blocks: tuple[Block, ...]


def values_name(layer: int) -> str:
    """For what a layer writes to its cache of values. Tools reorder the channels of keys, so those are not used."""
    return f"values.{layer}"


class Inside(ABC):
    marks: list[Mark]

    @abstractmethod
    def trace(self, tracks: list[Track], lengths: Sequence[int]) -> list[Arrays]:
        """For each track of a case, the inner values [tokens, width] of the last few of its first `lengths` tokens.

        Under `logits` are those of the last token that it was fed.
        """


class Tapped(Inside):
    """A runner's taps, over the case's own calls."""

    def __init__(self, runner: Runner, marks: list[Mark], context: int) -> None:
        self.runner, self.marks, self.context = runner, marks, context

    def trace(self, tracks: list[Track], lengths: Sequence[int]) -> list[Arrays]:
        model, tracks = Model(self.runner, self.context), [track.again() for track in tracks]
        traces: list[Arrays] = [{} for _ in tracks]
        for rows, state in calls(model, tracks, begin(model, tracks)):
            wanted = [max(length - track.fed, 0) for track, length in zip(tracks, lengths, strict=True)]
            if not any(wanted):
                break
            record(model, tracks, rows, state, self.context)  # a bundle's taps need every token's logits to be wanted
            for track, count, trace in zip(tracks, wanted, traces, strict=True):
                for name, (new,) in track.taps.items():
                    new = new.reshape(len(new), -1)[:count]
                    trace[name] = np.concatenate([trace.get(name, new[:0]), new])[-TRACED:].copy()
                track.taps.clear()
                if track.logits:
                    trace[LOGITS] = track.logits[max(track.logits)][None]
        return traces


class EagerInside(Inside):
    def __init__(self, reference: Reference, options: Options) -> None:
        self.reference, self.context = reference, options.max_context
        self.marks = marks_of(reference.graph, options)

    def trace(self, tracks: list[Track], lengths: Sequence[int]) -> list[Arrays]:
        tapped = Tapped(_Observed(self.reference.skipping(tracks[0].case.skip)), self.marks, self.context)
        rows = zip(tracks, lengths, strict=True)
        return [tapped.trace([track.alone(length)], [length])[0] if length else {} for track, length in rows]


class _Observed(Runner):
    """The reference as a runner whose taps are its residuals and the values that it caches."""

    def __init__(self, reference: Reference) -> None:
        self._reference, taps = copy(reference), reference.signature.taps
        self._writes = {
            node: values_name(node.meta["place"].layer)
            for node in reference.graph.nodes
            if node.target in (append, write_ring) and node.all_input_nodes[0].name.endswith("values")
        }
        taps = {name: type for name, type in taps.items() if name.endswith(RESIDUAL)}
        taps |= {name: node.kwargs["new"].meta["type"] for node, name in self._writes.items()}
        self.signature = replace(reference.signature, taps=taps)

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        taps = {}

        def keep(name: str, node: fx.Node, arguments: dict[str, Any], value: Tensor) -> Tensor:
            taps[name] = value.numpy()
            return value

        def keep_written(node: fx.Node, arguments: dict[str, Any]) -> None:
            if node in self._writes:
                keep(self._writes[node], node, arguments, arguments["new"])

        self._reference.before = keep_written
        return self._reference.step(inputs, memory, keep) | taps


def marks_of(graph: fx.Graph, options: Options) -> list[Mark]:
    taps = [name for name in signature(graph).taps if name.endswith(RESIDUAL)]
    locator = Locator(graph, options, taps)
    ends = ((LOGITS if name == HEAD else name, *locator.ending_at(name)) for name in (*taps, HEAD))
    return [Mark(name, layer, tuple(blocks)) for name, layer, blocks in ends]
