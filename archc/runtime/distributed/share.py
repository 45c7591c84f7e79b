"""What one rank does with each request."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from archc.bundle import Bundle
from archc.errors import ArchcError, describe
from archc.ir.onnx_types import numpy_dtype
from archc.runtime.distributed.cores import bind_to, own_cores
from archc.runtime.distributed.groups import Grid, has_own_gpu
from archc.runtime.distributed.links import Request, Sender, Values
from archc.runtime.runners.base import Runner
from archc.runtime.runners.exchange import Exchange
from archc.runtime.runners.stages import results, spans_in, through

# The reply to "describe" has the first if some rank cannot keep its results on a GPU, and the second if any has one.
ON_HOST, REACH = "on_host", "reach"


class Share:
    """This rank's runners and memories, by the numbers that rank 0 gave them.

    Tensors of state travel as bytes, since NumPy itself has no name for bfloat16 or float8.
    """

    def __init__(
        self, whole: Bundle, grid: Grid, rank: int, exchange: Exchange | None, open_graph: Callable[..., Runner]
    ) -> None:
        self.whole, self.grid, self.rank, self.exchange, self._open_graph = whole, grid, rank, exchange, open_graph
        self.stage, self.lane = divmod(rank, grid.lanes)
        self.name, self._cores = grid.name(rank), own_cores()
        self.held: dict[int, Any] = {}

    def relay(self, request: Request, values: Values, sender: Sender) -> None:
        """Apply a request and pass it on. At the end of a lane, it goes back to rank 0 only if that waits for it."""
        goes_on = request["reply"] or self.grid.after(self.rank)
        if goes_on and request["do"] == "open":  # first, so that the stages load at the same time
            sender.send(request, values)
            goes_on = False
        values = self.apply(request, values)
        if goes_on:
            sender.send(request, values)

    def apply(self, request: Request, values: Values) -> Values:
        """Do this rank's part, and return what goes on down the lane."""
        held = self.held
        for number in request["freed"]:
            held.pop(number, None)
        match request:
            case {"error": _}:  # of an earlier stage
                pass
            case {"do": "open", "new": new, "build": build, "head": head, "options": options}:
                try:
                    held[new] = self._open(build, head, options)
                except (ArchcError, OSError, MemoryError) as error:
                    if self.exchange:  # the stage's other ranks may be waiting to connect their GPUs to this one's
                        raise
                    held[new] = error  # rank 0 waits for no reply to this request, so the next one reports it
            case {"do": "describe", "runner": runner}:
                if isinstance(held[runner], Exception):
                    raise held[runner]
                return self._described(held[runner], values)
            case {"do": "allocate", "new": new, "runner": runner, "batch": batch}:
                memory = held[new] = held[runner].allocate(batch)
                return values | {name: np.array(tensor.shape) for name, tensor in memory.tensors.items()}
            case {"do": "empty", "new": new, "memory": memory}:
                held[new] = held[memory].empty()
            case {"do": "copy", "memory": memory, "source": source, "rows": rows, "spans": spans}:
                held[memory].copy_from(held[source], *rows, spans_in(held[memory], spans))
            case {"do": "erase", "memory": memory, "row": row, "spans": spans}:
                held[memory].erase(row, spans_in(held[memory], spans))
            case {"do": "clear", "memory": memory, "row": row}:
                held[memory].clear(row)
            case {"do": "read", "memory": memory, "row": row, "spans": spans}:
                parts = held[memory].read_spans(row, spans_in(held[memory], spans))
                return values | {name: part.view(np.uint8) for name, part in parts.items()}
            case {"do": "write", "memory": memory, "row": row, "span": [name, start, _]} if (
                name in held[memory].tensors
            ):
                held[memory].write(name, row, start, values[name].view(numpy_dtype(held[memory].tensors[name].dtype)))
                return {}
            case {"do": "step", "runner": runner, "memory": memory, "resident": resident}:
                return self._step(held[runner], values, held[memory], resident=resident)
        return values

    def _open(self, build: str, head: bool, options: dict[str, Any]) -> Runner:
        if build != self.whole.checksum:
            raise ArchcError(f"{self.whole.path} is not the build that rank 0 has")
        bundle = self.whole.head() if head else self.whole
        assert bundle
        bundle = bundle.stage(self.stage) if bundle.stages else bundle
        bundle = bundle.rank(self.lane) if bundle.ranks else bundle
        if options["taps"] and self.rank:  # only a verifier asks for them, and it cannot see this machine's files
            bundle.check_hashes()
        threads = options["threads"] or max(len(self._cores), 1)
        runner = self._open_graph(bundle, self.exchange, **options | {"threads": threads})
        if self.exchange and threads <= len(self._cores) and not runner.chooser and not getattr(runner, "gpu", None):
            bind_to(self._cores)
        return runner

    def _described(self, runner: Runner, values: Values) -> Values:
        if not (runner.chooser and has_own_gpu()):
            values = values | {ON_HOST: np.ones(1)}
        if runner.reach is not None:
            values = values | {REACH: np.maximum(values.get(REACH, 0), [runner.reach])}
        return values

    def _step(self, runner: Runner, values: Values, memory: Any, *, resident: bool) -> Values:
        with self.exchange.reporting() if self.exchange else nullcontext():
            values = through(runner, values, memory, resident=resident)
        if self.stage == self.grid.stages - 1:
            values = results(values, self.whole.signature if self.whole.stages else runner.signature)
        else:
            last_reader = self.whole.details["last_reader"]
            values = {name: value for name, value in values.items() if last_reader.get(name) != self.stage}
        return values if runner.fresh_outputs else {name: np.array(value) for name, value in values.items()}


def reason_of(error: BaseException) -> str:
    if isinstance(error, ArchcError):
        return str(error)
    return describe(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}".removesuffix(": ")
