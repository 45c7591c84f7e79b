"""The stages of a bundle, run one after another in one process."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from archc.ir.signature import AHEAD, CARRY, SLOTS, Signature
from archc.runtime.runners.base import Arrays, Memory, Profile, Runner
from archc.runtime.state.journal import REPLAY
from archc.runtime.state.memory import Span


def joined(stages: Sequence[Signature]) -> Signature:
    """The signature of the whole model."""
    return Signature(
        inputs={name: type for stage in stages for name, type in stage.inputs.items() if not name.startswith(CARRY)},
        outputs={name: type for stage in stages for name, type in stage.outputs.items() if not name.startswith(CARRY)},
        state={name: state for stage in stages for name, state in stage.state.items()},
        taps={name: tap for stage in stages for name, tap in stage.taps.items()},
    )


def through(stage: Runner, values: Arrays, memory: Memory, *, resident: bool = False) -> Arrays:
    """`values`, with what the stage makes of them. With `resident`, that stays on the stage's GPU."""
    if resident:
        (outputs,) = stage.resident_steps([_inputs(stage, values)], memory)
        return values | outputs
    return values | stage.step(_inputs(stage, values), memory)


def _inputs(stage: Runner, values: Arrays) -> Arrays:
    optional = (SLOTS, REPLAY) if stage.reach is None else (SLOTS, REPLAY, AHEAD)
    return {name: value for name, value in values.items() if name in stage.signature.inputs or name in optional}


def spans_in(memory: Memory, spans: Iterable[Sequence[Any]]) -> list[Span]:
    """Those of one stage's tensors."""
    return [Span(*span) for span in spans if span[0] in memory.tensors]


def results(values: Arrays, whole: Signature) -> Arrays:
    return {name: value for name, value in values.items() if name in whole.outputs or name in whole.taps}


class StagedMemory(Memory):
    def __init__(self, parts: list[Memory]) -> None:
        super().__init__({name: tensor for part in parts for name, tensor in part.tensors.items()}, parts[0].batch)
        self.parts, self._part_of = parts, {name: part for part in parts for name in part.tensors}

    def empty(self) -> Self:
        return type(self)([part.empty() for part in self.parts])

    def read(self, name: str, row: int, entries: slice = slice(None)) -> np.ndarray:
        return self._part_of[name].read(name, row, entries)

    def write(self, name: str, row: int, start: int, values: np.ndarray) -> None:
        self._part_of[name].write(name, row, start, values)

    def copy_from(self, source: Self, source_row: int, row: int, spans: Sequence[Span]) -> None:
        for part, origin in zip(self.parts, source.parts, strict=True):
            part.copy_from(origin, source_row, row, spans_in(part, spans))

    def erase(self, row: int, spans: Sequence[Span]) -> None:
        for part in self.parts:
            part.erase(row, spans_in(part, spans))

    def clear(self, row: int) -> None:
        for part in self.parts:
            part.clear(row)


class Chain(Runner):
    def __init__(self, stages: Sequence[Runner]) -> None:
        self.stages = stages
        self.cut_calls_as(stages[0])
        self.fresh_outputs, self.chooser = stages[-1].fresh_outputs, stages[-1].chooser
        self.reach = max((stage.reach for stage in stages if stage.reach is not None), default=None)
        self.signature = joined([stage.signature for stage in stages])

    def allocate(self, batch: int) -> StagedMemory:
        return StagedMemory([stage.allocate(batch) for stage in self.stages])

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        outputs = self._through_all(inputs, memory, resident=False)
        return {name: self.chooser.on_host(value) for name, value in outputs.items()} if self.chooser else outputs

    def resident_steps(self, calls: Sequence[Arrays], memory: Memory) -> Iterator[dict[str, Any]]:
        return (self._through_all(inputs, memory, resident=True) for inputs in calls)

    def _through_all(self, values: Arrays, memory: Memory, *, resident: bool) -> Arrays:
        """On a GPU, what crosses a cut stays there. With `resident`, so do the last stage's outputs."""
        assert isinstance(memory, StagedMemory)
        for stage, part in zip(self.stages[:-1], memory.parts[:-1], strict=True):
            values = through(stage, values, part, resident=stage.chooser is not None)
        return results(through(self.stages[-1], values, memory.parts[-1], resident=resident), self.signature)

    def profile(self, calls: Sequence[Arrays], memory: Memory, past: Sequence[int]) -> Profile:
        assert isinstance(memory, StagedMemory)
        total = Profile()
        for stage, part in zip(self.stages, memory.parts, strict=True):
            total += stage.profile(calls, part, past)
            scratch = part.copy(past)
            calls = [through(stage, values, scratch) for values in calls]
        return total
