"""The tensor-parallel ranks of a stage: their state as one memory, and a runner that gives each rank a thread."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from threading import Barrier, BrokenBarrierError, Lock
from typing import Self, TypeVar

import numpy as np

from archc.errors import MismatchError
from archc.ir.signature import COLLECTIVES, IDS, LENGTHS, Signature, SplitState
from archc.ir.types import WANTED, State
from archc.runtime.runners.base import Arrays, Memory, Profile, Runner
from archc.runtime.runners.exchange import Exchange, combine
from archc.runtime.state.memory import Span

T = TypeVar("T")


class SplitMemory(Memory):
    """The whole of each tensor, from the ranks' parts of it. One that is no `SplitState` is the same on every rank."""

    def __init__(self, ranks: Sequence[Memory], whole: Mapping[str, State]) -> None:
        first = ranks[0]
        journals = {name: _joined(first.tensors[name], len(ranks)) for name in first.journals}
        super().__init__({**whole, **journals}, first.batch)
        self.ranks = ranks

    def empty(self) -> Self:
        return type(self)([rank.empty() for rank in self.ranks], self.tensors)

    def read(self, name: str, row: int, entries: slice = slice(None)) -> np.ndarray:
        return self.read_spans(row, [self.span_read(name, entries)])[name]

    def read_spans(self, row: int, spans: Sequence[Span]) -> Arrays:
        """Each rank is asked once, for all that is read from it."""
        holders = {span.name: _holders(self.tensors[span.name]) for span in spans}
        read = [
            rank.read_spans(row, [span for span in spans if index in holders[span.name]])
            for index, rank in enumerate(self.ranks)
        ]
        return {
            name: _whole(self.tensors[name], {rank: read[rank].pop(name) for rank in ranks})
            for name, ranks in holders.items()
        }

    def write(self, name: str, row: int, start: int, values: np.ndarray) -> None:
        state = self.tensors[name]
        for index, rank in enumerate(self.ranks):
            part = values.take(_indices(state.runs[index]), state.axis) if isinstance(state, SplitState) else values
            rank.write(name, row, start, part)

    def copy_from(self, source: Self, source_row: int, row: int, spans: Sequence[Span]) -> None:
        for rank, origin in zip(self.ranks, source.ranks, strict=True):
            rank.copy_from(origin, source_row, row, spans)

    def erase(self, row: int, spans: Sequence[Span]) -> None:
        for rank in self.ranks:
            rank.erase(row, spans)

    def clear(self, row: int) -> None:
        for rank in self.ranks:
            rank.clear(row)


def _joined(journal: State, ranks: int) -> SplitState:
    """No signature has the journals. Each rank's is its own, so they are joined as heads are."""
    runs = tuple(((rank, rank + 1),) for rank in range(ranks))
    return SplitState(**vars(replace(journal, shape=(ranks, *journal.shape[1:]))), axis=0, runs=runs)


def _holders(state: State) -> list[int]:
    """One rank for each different part of the tensor."""
    return sorted(set(map(state.runs.index, state.runs))) if isinstance(state, SplitState) else [0]


def _whole(state: State, parts: Mapping[int, np.ndarray]) -> np.ndarray:
    """From the parts that these ranks hold, which may overlap."""
    if not isinstance(state, SplitState):
        return parts[0]
    _, places = np.unique(np.concatenate([_indices(state.runs[rank]) for rank in parts]), return_index=True)
    return np.concatenate(list(parts.values()), state.axis).take(places, state.axis)


def _indices(runs: Sequence[tuple[int, int]]) -> np.ndarray:
    return np.concatenate([np.arange(*run) for run in runs])


def require_agreement(results: Sequence[Arrays], inputs: Arrays, signature: Signature) -> None:
    """Each rank makes every discrete choice and every output for itself, and must come to the same bits."""
    lengths, wanted, tokens = inputs[LENGTHS][:, None], inputs["wanted"], inputs[IDS].shape[1]
    taps = signature.taps if wanted.shape[1] == tokens else {}
    choices = {name: type for name, type in taps.items() if type.dtype.startswith("int") and type.rate == 1}
    for name, type in (choices | signature.outputs).items():
        real = (wanted if type.lead == WANTED else np.arange(tokens)) < lengths  # padding may hold anything
        first, *others = (result[name][real].tobytes() for result in results)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise MismatchError(f"tensor-parallel ranks 0 and {rank} differ at `{name}`, which must be the same")


class Meeting:
    """Where the threads of one process wait for one another. The last to arrive does the collective for all."""

    def __init__(self, ranks: int) -> None:
        self.barrier = Barrier(ranks, self._exchange)
        self.exchanges = [_Seat(self, rank, ranks) for rank in range(ranks)]
        self._brought: list[tuple[int, np.ndarray, np.ndarray] | None] = [None] * ranks

    def attend(self, rank: int, collective: tuple[int, np.ndarray, np.ndarray] | None) -> None:
        """None says that the rank has come to the end of its graph."""
        self._brought[rank] = collective
        self.barrier.wait()

    def _exchange(self) -> None:
        doing = [f"an {COLLECTIVES[own[0]]} of {own[1].size:,} values" if own else "its end" for own in self._brought]
        for rank, other in enumerate(doing):
            if other != doing[0]:
                raise MismatchError(f"tensor-parallel rank 0 has come to {doing[0]}, but rank {rank} to {other}")
        if not (brought := [own for own in self._brought if own]):
            return
        kinds, parts, (first, *others) = zip(*brought, strict=True)
        combine(kinds[0], parts, first)
        for result in others:
            result[...] = first


class _Seat(Exchange):
    def __init__(self, meeting: Meeting, rank: int, ranks: int) -> None:
        super().__init__(rank, ranks)
        self._meeting = meeting

    def on_host(self, kind: int, x: np.ndarray, result: np.ndarray) -> None:
        self._meeting.attend(self.rank, (kind, x, result))


class Team(Runner):
    """The ranks of a stage in one process. Threads take turns at it."""

    def __init__(self, ranks: Sequence[Runner], meeting: Meeting, signature: Signature, *, taps: bool) -> None:
        self.ranks, self.signature, self._meeting, self._taps = ranks, signature, meeting, taps
        self.cut_calls_as(ranks[0])
        self.fresh_outputs, self.reach = ranks[0].fresh_outputs, ranks[0].reach
        self._threads, self._lock = ThreadPoolExecutor(len(ranks), "rank"), Lock()

    def allocate(self, batch: int) -> SplitMemory:
        return SplitMemory([rank.allocate(batch) for rank in self.ranks], self.signature.state)

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        assert isinstance(memory, SplitMemory)
        results = self._together(lambda rank: self.ranks[rank].step(inputs, memory.ranks[rank]))
        if self._taps:
            require_agreement(results, inputs, self.signature)
        return results[0]

    def profile(self, calls: Sequence[Arrays], memory: Memory, past: Sequence[int]) -> Profile:
        """The first rank's."""
        assert isinstance(memory, SplitMemory)
        return self._together(lambda rank: self.ranks[rank].profile(calls, memory.ranks[rank], past))[0]

    def _together(self, work: Callable[[int], T]) -> list[T]:
        meeting = self._meeting

        def run(rank: int) -> T:
            try:
                with meeting.exchanges[rank].reporting():
                    result = work(rank)
                meeting.attend(rank, None)
            except BaseException:
                meeting.barrier.abort()  # or the others would wait for this rank for ever
                raise
            return result

        with self._lock:
            meeting.barrier.reset()
            futures = [self._threads.submit(run, rank) for rank in range(len(self.ranks))]
            try:
                wait(futures)
            except KeyboardInterrupt:  # no rank may outlive the call, since it writes to the caller's state
                meeting.barrier.abort()
                wait(futures)
                raise
        for future in futures:
            if (error := future.exception()) and not isinstance(error, BrokenBarrierError):
                raise error
        return [future.result() for future in futures]
