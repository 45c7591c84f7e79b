"""The stages of a bundle on torch.distributed, one rank each.

Rank 0 runs the user's program and the first stage. Each request goes round the ring of ranks, which apply it to
their own stage, and comes back with the results. Rank 0 does not wait for one chunk of a prompt before it begins
the next, so the ranks work on successive chunks at once.
"""

import atexit
import json
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from threading import Lock
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from safetensors.numpy import load, save

from archc.bundle import Bundle
from archc.errors import ArchcError, UnavailableError
from archc.ir.onnx_types import numpy_dtype
from archc.ir.types import State
from archc.runtime.runners.base import Arrays, Memory, Runner
from archc.runtime.runners.stages import spans_in, through
from archc.runtime.state.journal import journal_of
from archc.runtime.state.memory import Span

Request = dict[str, Any]  # plain JSON: nothing that crosses the network is unpickled
_rings: list["Ring"] = []  # this process's, once it has joined


def join(bundle: Bundle, open_runner: Callable[..., Runner]) -> "Ring":
    """Connect to the other ranks. Returns on rank 0; the others serve until it ends, and then exit."""
    if (ranks := int(os.environ["WORLD_SIZE"])) != len(bundle.stages):
        raise ArchcError(f"{bundle.path} has {len(bundle.stages)} stages, but torchrun started {ranks} ranks")
    if not _rings:
        stage = Stage(bundle, int(os.environ["RANK"]), open_runner)
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        if stage.rank:
            stage.serve()
            sys.exit(0)
        _rings.append(Ring(stage))
    if _rings[0].stage.whole.stages != bundle.stages:
        raise ArchcError("a torchrun job can run only one staged bundle")
    return _rings[0]


class Stage:
    """This rank's runners and memories, by the numbers that rank 0 gave them."""

    def __init__(self, whole: Bundle, rank: int, open_runner: Callable[..., Runner]) -> None:
        self.whole, self.rank, self.open_runner = whole, rank, open_runner
        self.bundle = whole.stage(rank)
        self.build = [manifest.xxh128 for manifest in whole.stages.values()]
        self.before, self.after = ((rank + step) % len(whole.stages) for step in (-1, 1))
        self.held: dict[int, Any] = {}

    def serve(self) -> None:
        while True:
            request, arrays = _receive(self.before)
            _send(self.after, request, self.apply(request, arrays))
            if request["do"] == "stop":
                return dist.destroy_process_group()

    def apply(self, request: Request, arrays: Arrays) -> Arrays:
        """Do this stage's part, and return what goes on to the next."""
        held = self.held
        for number in request["freed"]:
            held.pop(number, None)
        match request:
            case {"do": "open", "new": new, "build": build, "options": options}:
                if build != self.build:
                    raise ArchcError(f"{self.whole.path} on rank {self.rank} is not the build that rank 0 has")
                if options["taps"]:  # only a verifier asks for them, and it cannot see this machine's files
                    self.bundle.check_hashes()
                held[new] = self.open_runner(self.bundle, **options)
            case {"do": "allocate", "new": new, "runner": runner, "batch": batch}:
                memory = held[new] = held[runner].allocate(batch)
                return arrays | {name: np.array(memory.tensors[name].shape) for name in memory.journals}
            case {"do": "empty", "new": new, "memory": memory}:
                held[new] = held[memory].empty()
            case {"do": "copy", "memory": memory, "source": source, "rows": rows, "spans": spans}:
                held[memory].copy_from(held[source], *rows, spans_in(held[memory], spans))
            case {"do": "erase", "memory": memory, "row": row, "spans": spans}:
                held[memory].erase(row, spans_in(held[memory], spans))
            case {"do": "clear", "memory": memory, "row": row}:
                held[memory].clear(row)
            case {"do": "read", "memory": memory, "row": row, "span": [name, *entries]} if name in held[memory].tensors:
                return {name: held[memory].read(name, row, slice(*entries)).view(np.uint8)}
            case {"do": "write", "memory": memory, "row": row, "span": [name, start, _]} if (
                name in held[memory].tensors
            ):
                held[memory].write(name, row, start, arrays[name].view(numpy_dtype(held[memory].tensors[name].dtype)))
                return {}
            case {"do": "step", "runner": runner, "memory": memory}:
                last_reader = self.whole.details["last_reader"]
                values = through(held[runner], arrays, held[memory])
                return {name: value for name, value in values.items() if last_reader.get(name) != self.rank}
        return arrays


class Ring:
    """Rank 0's end of the ring."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.freed: deque[int] = deque()  # what the next request tells the stages to let go of
        self._numbers, self._lock, self._receiver = count(), Lock(), ThreadPoolExecutor(1)
        atexit.register(self._stop)

    def open(self, **options: Any) -> "RingRunner":
        return RingRunner(self, self.make("open", build=self.stage.build, options=options)[0])

    def make(self, do: str, **request: Any) -> tuple[int, Arrays]:
        """Have every stage make something, and return its number and what they say of it."""
        number = next(self._numbers)
        return number, self.ask(do, {}, new=number, **request).result()

    def ask(self, do: str, arrays: Arrays, **request: Any) -> Future[Arrays]:
        with self._lock:
            request |= {"do": do, "freed": [self.freed.pop() for _ in range(len(self.freed))]}
            _send(self.stage.after, request, self.stage.apply(request, arrays))
            return self._receiver.submit(lambda: _receive(self.stage.before)[1])

    def _stop(self) -> None:
        with suppress(UnavailableError):
            _send(self.stage.after, {"do": "stop", "freed": []}, {})
            _receive(self.stage.before)
            dist.destroy_process_group()


class Held:
    """Stands for something that every stage holds."""

    def __init__(self, ring: Ring, number: int) -> None:
        self.ring, self.number = ring, number

    def __del__(self) -> None:
        self.ring.freed.append(self.number)


class RingMemory(Held, Memory):
    """Tensors travel as bytes, since safetensors' NumPy reader knows neither bfloat16 nor float8."""

    def __init__(self, ring: Ring, number: int, tensors: Mapping[str, State], batch: int) -> None:
        Held.__init__(self, ring, number)
        Memory.__init__(self, tensors, batch)

    def empty(self) -> Self:
        return type(self)(self.ring, self.ring.make("empty", memory=self.number)[0], self.tensors, self.batch)

    def read(self, name: str, row: int, entries: slice = slice(None)) -> np.ndarray:
        content = self._ask("read", {}, row=int(row), span=self.span_read(name, entries))[name]
        return content.view(numpy_dtype(self.tensors[name].dtype))

    def write(self, name: str, row: int, start: int, values: np.ndarray) -> None:
        content = {name: np.ascontiguousarray(values).view(np.uint8)}
        self._ask("write", content, row=int(row), span=self.span_written(name, int(start), values))

    def copy_from(self, source: Self, source_row: int, row: int, spans: Sequence[Span]) -> None:
        self._ask("copy", {}, source=source.number, rows=[source_row, row], spans=spans)

    def erase(self, row: int, spans: Sequence[Span]) -> None:
        self._ask("erase", {}, row=row, spans=spans)

    def clear(self, row: int) -> None:
        self._ask("clear", {}, row=row)

    def _ask(self, do: str, arrays: Arrays, **request: Any) -> Arrays:
        return self.ring.ask(do, arrays, memory=self.number, **request).result()


class RingRunner(Held, Runner):
    def __init__(self, ring: Ring, number: int) -> None:
        super().__init__(ring, number)
        self.signature = ring.stage.whole.signature
        self.cut_calls_as(ring.stage.held[number])

    def allocate(self, batch: int) -> RingMemory:
        number, shapes = self.ring.make("allocate", runner=self.number, batch=int(batch))
        journals = {name: journal_of(name, tuple(shape.tolist())) for name, shape in shapes.items()}
        return RingMemory(self.ring, number, self.signature.state | journals, batch)

    def step(self, inputs: Arrays, memory: Memory) -> Arrays:
        return next(self.steps([inputs], memory))

    def steps(self, calls: Sequence[Arrays], memory: Memory) -> Iterator[Arrays]:
        assert isinstance(memory, RingMemory)
        pending: deque[Future[Arrays]] = deque()
        for inputs in calls:
            pending.append(self.ring.ask("step", inputs, runner=self.number, memory=memory.number))
            while pending and pending[0].done():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _send(rank: int, request: Request, arrays: Arrays) -> None:
    contents = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    message = bytearray(save(contents | {"request": np.frombuffer(json.dumps(request).encode(), np.uint8)}))
    with _talking_to(rank):
        dist.send(torch.tensor([len(message)]), rank)
        dist.send(torch.frombuffer(message, dtype=torch.uint8), rank)


def _receive(rank: int) -> tuple[Request, Arrays]:
    with _talking_to(rank):
        dist.recv(size := torch.tensor([0]), rank)
        dist.recv(message := torch.empty(int(size), dtype=torch.uint8), rank)
    arrays = load(message.numpy().tobytes())
    return json.loads(arrays.pop("request").tobytes()), arrays


@contextmanager
def _talking_to(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UnavailableError(f"lost stage {rank}: its process has ended or cannot be reached") from error
