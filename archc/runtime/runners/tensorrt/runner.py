"""Driving an engine.

One with plugins takes `slots`, so a call works on any rows of the state. One without, or from a release before that
input, is bound to a few consecutive rows in each call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np

from archc.errors import ArchcError, UnavailableError
from archc.ir.signature import NEXT, SLOTS, Signature
from archc.ir.types import TOKENS, WANTED, Shape
from archc.runtime.cuda.memory import EVERYTHING, DeviceMemory, window_block
from archc.runtime.cuda.placement import HOST, Placement, PlacingRunner
from archc.runtime.runners.base import Arrays, Memory
from archc.runtime.runners.batching import in_windows, slots_of
from archc.runtime.runners.exchange import Exchange
from archc.runtime.runners.onnx_format import lead_sizes, sized
from archc.runtime.runners.tensorrt import package
from archc.runtime.runners.tensorrt.contexts import Contexts
from archc.runtime.runners.tensorrt.settings import Settings

if TYPE_CHECKING:
    from archc.runtime.cuda.device import Gpu


class EngineRunner(PlacingRunner):
    """Threads take turns at it."""

    gpu: Gpu

    def __init__(
        self, contexts: Contexts, gpu: Gpu, signature: Signature, details: dict[str, Any], *, taps: bool
    ) -> None:
        self.contexts, self.gpu, self.signature = contexts, gpu, signature
        self.settings, self.in_place = Settings(**details["settings"]), set(details["in_place"])
        self._results = signature.outputs | (signature.taps if taps else {})
        self._lock, self._plugins = Lock(), bool(details["plugins"])
        self.chunk = self.most_tokens = self.settings.tokens
        self.full_rows, self.most_wanted = self.settings.rows, self.settings.wanted
        self._dtypes = {name: type.dtype for name, type in signature.inputs.items()}
        self._dtypes |= {SLOTS: "int32"} if self.settings.state_rows else {}

    def allocate(self, batch: int) -> DeviceMemory:
        block = min(batch, self.settings.state_rows) or window_block(self.signature.state, self.settings.rows)
        return DeviceMemory(self.gpu, self.signature.state, batch, block)

    def step(self, inputs: Arrays, memory: Memory, placement: Placement = HOST) -> Arrays:
        assert isinstance(memory, DeviceMemory)
        if all(type.lead != WANTED for type in self._results.values()):  # a stage that gives no logits
            inputs = inputs | {"wanted": inputs["wanted"][:, :1]}
        with self._lock:
            self.gpu.enter()
            run = partial(self._in_pieces, memory, placement)
            cut = _in_groups if self.settings.state_rows else in_windows
            return cut(inputs, run, placement, self.settings.rows, memory.block)

    def _in_pieces(self, memory: DeviceMemory, placement: Placement, inputs: Arrays, first: int) -> Arrays:
        """A call that wants more logits than the engine gives at once is cut along its tokens."""
        wanted, most = inputs["wanted"], self.settings.wanted
        if wanted.shape[1] <= most:
            return self._call(memory, placement, inputs, first)
        sizes, rows = lead_sizes(self.signature.inputs, inputs), np.arange(len(wanted))[:, None]
        results = self._empty_results(placement, sizes)
        for start, end in _pieces(wanted, sizes["tokens"], most):
            inside = (wanted >= start) & (wanted < end)
            distinct = [np.unique(row[mask]) for row, mask in zip(wanted, inside, strict=True)]
            by_token = (name for name, type in self.signature.inputs.items() if type.lead == TOKENS)
            piece = inputs | {name: inputs[name][:, start:end] for name in by_token}
            piece["lengths"] = np.clip(inputs["lengths"] - start, 0, end - start)
            piece["past"] = inputs["past"] + np.minimum(inputs["lengths"], start)
            piece["wanted"] = np.array([np.pad(indices - start, (0, most - len(indices))) for indices in distinct])
            places = np.array(list(map(np.searchsorted, distinct, wanted)))
            for name, x in self._call(memory, placement, piece, first).items():
                if self._results[name].lead == WANTED:
                    results[name][inside] = x[np.broadcast_to(rows, inside.shape)[inside], places[inside]]
                else:
                    results[name][:, start:end] = x
        return results

    def _call(self, memory: DeviceMemory, placement: Placement, inputs: Arrays, first: int) -> Arrays:
        sizes = lead_sizes(self.signature.inputs, inputs)
        rows = (first + slots_of(inputs)).tolist()
        bound_rows = min(memory.block, memory.batch - first) if self.settings.state_rows else len(rows)
        # TensorRT's own layers copy a whole cache, where the plugins read only what a row holds.
        memory.prepare(rows, (inputs["past"] + sizes["tokens"]).tolist() if self._plugins else [EVERYTHING] * len(rows))
        state: dict[str, tuple[int, Shape | None]] = {}
        for name, type in self.signature.state.items():
            state[name] = memory.address(name, first), (bound_rows, *type.shape)
            state[name + NEXT] = memory.next_address(name, first, self.in_place), None
        arrays = {name: self.as_input(inputs[name], dtype) for name, dtype in self._dtypes.items()}
        results = self._empty_results(placement, sizes)
        with memory.copying_back(first, bound_rows):
            self.contexts.run(arrays, state, results, placement, decode=sizes["tokens"] == sizes["wanted"] == 1)
        return results

    def _empty_results(self, placement: Placement, sizes: dict[str, int]) -> Arrays:
        return {name: placement.empty(sized(type, sizes), type.dtype) for name, type in self._results.items()}


def _in_groups(
    inputs: Arrays, run: Callable[[Arrays, int], Arrays], placement: Placement, most: int, block: int
) -> Arrays:
    """A step as calls of at most `most` rows, each within one `block` of the state's rows.

    `run(inputs, first)` is such a call, whose `slots` count from the block's first row.
    """
    slots, parts, start = slots_of(inputs), [], 0
    while start < len(slots):
        first = int(slots[start]) // block * block
        end = min(start + most, int(np.searchsorted(slots, first + block)))
        parts.append(run({name: x[start:end] for name, x in inputs.items()} | {SLOTS: slots[start:end] - first}, first))
        start = end
    if len(parts) == 1:
        return parts[0]
    return {name: placement.concatenate([part[name] for part in parts]) for name in parts[0]}


def _pieces(wanted: np.ndarray, tokens: int, most: int) -> Iterator[tuple[int, int]]:
    """The longest runs of tokens in which no row wants more than `most`."""
    start = 0
    while start < tokens:
        ahead = (np.unique(row[row >= start]) for row in wanted)
        end = min((int(indices[most]) for indices in ahead if len(indices) > most), default=tokens)
        yield start, end
        start = end


def load_engine(
    path: Path, gpu: Gpu, signature: Signature, details: dict[str, Any], *, taps: bool, exchange: Exchange | None = None
) -> EngineRunner:
    settings, communicator = Settings(**details["settings"]), exchange and exchange.communicator()
    gpu.require_driver(details.get("cuda", {}))
    trt = package.load(settings.package)
    log = package.logger(trt, "ERROR")
    runtime = trt.Runtime(log)
    runtime.engine_host_code_allowed = bool(details["plugins"])  # the plugin library is in the engine
    engine = runtime.deserialize_cuda_engine(np.memmap(path, mode="r"))
    if engine is None:
        raise UnavailableError(
            f"{settings.package} {trt.__version__} cannot load this engine, which {details['version']} built: "
            f"{log.errors()}"
        )
    # TensorRT's own layers for attention and experts are loops that it steers from the host, which no graph can hold.
    replays = details.get("replays", bool(details["plugins"]))
    contexts = Contexts(trt, runtime, engine, log, gpu, replays=replays, communicator=communicator)
    return EngineRunner(contexts, gpu, signature, details, taps=taps)


def gpu_for(settings: Settings, device: str | None) -> Gpu:
    if device not in (None, "cuda"):
        raise ArchcError(f"a TensorRT engine runs only on a GPU, not on `{device}`")
    package.load(settings.package)
    if not package.installed("cuda"):
        raise package.missing("cuda-bindings", settings.package)
    from archc.runtime.cuda.device import gpu_among

    return gpu_among(settings.sm, "the engine is")
