"""Rank 0's runner and memory, which stand for those of every rank."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import numpy as np

from archc.ir.onnx_types import numpy_dtype
from archc.ir.signature import Signature
from archc.ir.types import State
from archc.runtime.distributed.lanes import Lane, Lanes, Reply
from archc.runtime.distributed.links import Values
from archc.runtime.distributed.share import ON_HOST, REACH
from archc.runtime.runners.base import Arrays, Memory, Runner
from archc.runtime.runners.tensor_parallel import SplitMemory, require_agreement
from archc.runtime.state.journal import journal_of
from archc.runtime.state.memory import Span


class Held:
    """Stands for something that every rank of these lanes holds, and frees it there when it goes."""

    def __init__(self, *lanes: Lane, number: int) -> None:
        self._lanes, self.number = lanes, number

    def __del__(self) -> None:
        for lane in self._lanes:
            lane.freed.append(self.number)


class LaneMemory(Memory):
    def __init__(self, lane: Lane, held: Held, tensors: Mapping[str, State], batch: int) -> None:
        super().__init__(tensors, batch)
        self.lane, self.held_as = lane, held

    def empty(self) -> Self:
        held = Held(self.lane, number=next(self.lane.lanes.numbers))
        self.lane.call("empty", memory=self.held_as.number, new=held.number)
        return type(self)(self.lane, held, self.tensors, self.batch)

    def read(self, name: str, row: int, entries: slice = slice(None)) -> np.ndarray:
        return self.read_spans(row, [self.span_read(name, entries)])[name]

    def read_spans(self, row: int, spans: Sequence[Span]) -> Arrays:
        parts = self.lane.call("read", memory=self.held_as.number, row=int(row), spans=spans) if spans else {}
        return {name: parts[name].view(numpy_dtype(self.tensors[name].dtype)) for name, _, _ in spans}

    def write(self, name: str, row: int, start: int, values: np.ndarray) -> None:
        content = {name: np.array(values, order="C").view(np.uint8)}  # a copy, since it is sent later
        self._tell("write", content, row=int(row), span=self.span_written(name, int(start), values))

    def copy_from(self, source: Self, source_row: int, row: int, spans: Sequence[Span]) -> None:
        self._tell("copy", {}, source=source.held_as.number, rows=[source_row, row], spans=spans)

    def erase(self, row: int, spans: Sequence[Span]) -> None:
        if spans:
            self._tell("erase", {}, row=row, spans=spans)

    def clear(self, row: int) -> None:
        self._tell("clear", {}, row=row)

    def _tell(self, do: str, values: Values, **request: Any) -> None:
        self.lane.tell(do, values, memory=self.held_as.number, **request)


class JobRunner(Runner):
    """Rank 0 runs its own part of a step before it returns, and the later stages run theirs meanwhile."""

    fresh_outputs = True

    def __init__(self, lanes: Lanes, signature: Signature, *, head: bool, **options: Any) -> None:
        self.signature, self._lanes, self._taps = signature, lanes, options["taps"]
        self._held = Held(*lanes.all, number=(number := next(lanes.numbers)))
        build = lanes.share.whole.checksum
        with lanes.together():
            lanes.ask_all("open", {}, reply=False, new=number, build=build, head=head, options=options)
        described = [reply.result() for reply in lanes.ask_all("describe", {}, reply=True, runner=number)]
        self.cut_calls_as(own := lanes.share.held[number])
        self.chooser = None if self._taps or any(ON_HOST in lane for lane in described) else own.chooser
        self.reach = described[0][REACH].item() if REACH in described[0] else None
        self.depth, self.ended = lanes.share.grid.stages, lanes.watch.ended
        self.lookahead = 2 * self.depth

    def allocate(self, batch: int) -> Memory:
        memories = []
        for lane in self._lanes.all:
            held = Held(lane, number=next(self._lanes.numbers))
            made = lane.call("allocate", runner=self._held.number, new=held.number, batch=int(batch))
            shapes = {name: tuple(shape.tolist()) for name, shape in made.items()}
            tensors = {name: replace(state, shape=shapes.pop(name)) for name, state in self.signature.state.items()}
            journals = {name: journal_of(name, shape) for name, shape in sorted(shapes.items())}
            memories.append(LaneMemory(lane, held, tensors | journals, batch))
        return SplitMemory(memories, self.signature.state) if len(memories) > 1 else memories[0]

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        return next(self.steps([inputs], memory))

    def steps(self, calls: Sequence[Arrays], memory: Memory) -> Iterator[Arrays]:
        results = self.resident_steps(calls, memory)
        if not (chooser := self.chooser):
            return results
        return ({name: chooser.on_host(value) for name, value in outputs.items()} for outputs in results)

    def resident_steps(self, calls: Sequence[Arrays], memory: Memory) -> Iterator[Values]:
        unsent = iter(calls)
        begun = deque(self._begin(inputs, memory) for inputs in islice(unsent, self.lookahead))

        def results() -> Iterator[Values]:
            for inputs in calls:
                begun.extend(self._begin(later, memory) for later in islice(unsent, 1))
                outputs = [reply.result() for reply in begun.popleft()]
                if len(outputs) > 1:
                    require_agreement(outputs, inputs, self.signature)
                yield outputs[0]

        return results()

    def _begin(self, inputs: Arrays, memory: Memory) -> list[Reply]:
        """Every lane comes to the same results, so only a verifier is sent those of any but the first."""
        lanes, request = self._lanes, {"runner": self._held.number, "resident": self.chooser is not None}
        replies = []
        with lanes.together():
            for part in reversed(memory.ranks if isinstance(memory, SplitMemory) else [memory]):
                assert isinstance(part, LaneMemory)
                wanted = self._taps or not part.lane.index
                reply = part.lane.ask("step", inputs, reply=wanted, memory=part.held_as.number, **request)
                replies += [reply] * wanted
        return replies[::-1]
