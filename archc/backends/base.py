"""What a target gives the compiler."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from torch import fx

from archc.backends.weight_store import WeightStore
from archc.errors import ArchcError
from archc.options import Options
from archc.passes.context import Context
from archc.runtime.runners.onnx_format import MODEL_FILE
from archc.weights.formats import FORMATS
from archc.weights.source import Source

# The options that only some backends take, and where to send a user who gave one to another.
OWN_OPTIONS = {
    "cpu": "--target onnxruntime on a CPU",
    "activations": "--target onnxruntime on a CPU, and for --target onnx; no other kernels have integer products",
    "sm": "--target tensorrt, and for --target onnxruntime with --device cuda",
    **dict.fromkeys(("max_rows", "max_tokens", "max_wanted", "triton_server"), "--target tensorrt"),
}


@dataclass(frozen=True)
class Job:
    """One graph, after the passes, to be written to a folder."""

    graph: fx.Graph
    source: Source
    options: Options
    folder: Path
    store: WeightStore  # writes to the folder that `Backend.graph_file` will be in
    status: Callable[[str], None] = lambda _: None  # says what is being done now


class Backend(ABC):
    formats: ClassVar[frozenset[str]] = frozenset(FORMATS)  # the quantised formats that it can hold
    graph_file: ClassVar[str | None] = MODEL_FILE  # that names the weights' places, unless the graph holds them itself
    own_options: ClassVar[frozenset[str]] = frozenset()  # those of `OWN_OPTIONS` that it takes
    looks_up_packed: ClassVar[bool] = False  # whether it can read a tied embedding from the quantised head
    builds_for_cuda: ClassVar[bool] = False  # whether `--device cuda` changes what it writes

    def context(self, options: Options, source: Source, cuts: Sequence[int] = ()) -> Context:
        """What the passes need to know to make this target's graph. A target with kernels sets the flags they allow."""
        return Context(options, source, self.formats, cuts=tuple(cuts))

    def for_options(self, options: Options) -> Backend:
        """The backend that serves these options, where a target has one for each device."""
        return self

    def adopt(self, options: Options) -> Options:
        """The user's options as this target builds with them. Refuses another target's, before the model is fetched."""
        for name, owners in OWN_OPTIONS.items():
            if getattr(options, name) and name not in self.own_options:
                raise ArchcError(f"--{name.replace('_', '-')} is for {owners}")
        if options.activations and not options.quantize:
            raise ArchcError(
                f"--activations {options.activations} needs integer weights; add --quantize int8 or --quantize int4"
            )
        if options.activations == "float32":
            options = replace(options, activations=None)
        packed_lookups = self.looks_up_packed and options.quantize is not None
        options = replace(options, packed_lookups=packed_lookups, mixed_int4=options.quantize == "int4")
        return replace(options, device="cuda" if self.builds_for_cuda and options.device == "cuda" else None)

    def weight_copies(self, *, with_head: bool) -> int:
        """In a bundle."""
        return 1

    def check(self, options: Options) -> None:  # noqa: B027
        """Refuse, before any work, options that the target or this machine cannot serve, with the model's dtypes."""

    def check_memory(self, weight_bytes: int) -> None:  # noqa: B027
        """Refuse, before any weight is written, a graph with more of them than writing it could hold in memory."""

    @abstractmethod
    def write(self, job: Job) -> dict[str, Any]:
        """Write the target's files. The result goes in the manifest as "details", for the runner.

        Its "plugins", if present, lists the plugins that run as kernels of archc's own.
        """


class GpuBackend(Backend):
    """A target that runs every node on the GPU kernels."""

    looks_up_packed = True

    def context(self, options: Options, source: Source, cuts: Sequence[int] = ()) -> Context:
        plain = super().context(options, source, cuts)
        return replace(plain, fuses_tokenwise=True, expands_latents=True, narrows_activations=True)
