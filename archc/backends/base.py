"""What a target gives the compiler."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from archc.errors import ArchcError
from archc.options import Options

if TYPE_CHECKING:
    from torch import fx

    from archc.backends.weight_store import WeightStore
    from archc.passes.context import Context
    from archc.weights.source import Source

# The options that only some backends take, and where to send a user who gave one to another.
OWN_OPTIONS = {
    "cpu": "--target onnxruntime on a CPU",
    "activations": "--target onnxruntime on a CPU; no other kernels have integer products",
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
    store: WeightStore  # writes to `folder`
    status: Callable[[str], None] = lambda _: None  # says what is being done now


class Backend(ABC):
    formats: ClassVar[frozenset[str]] = frozenset()  # the quantised formats that it can hold
    fuses_tokenwise: ClassVar[bool] = False  # whether it takes runs of primitives as `tokenwise` nodes
    expands_latents: ClassVar[bool] = False  # whether it takes `attend_latent` where there is no selection
    narrows_activations: ClassVar[bool] = False  # whether its kernels pass activations to each other in 16 bits
    widens_matrices: ClassVar[bool] = False  # whether its kernels multiply a 16-bit matrix in float32 where asked
    weight_copies: ClassVar[int] = 1  # in a bundle
    own_options: ClassVar[frozenset[str]] = frozenset()  # those of `OWN_OPTIONS` that it takes
    builds_for_cuda: ClassVar[bool] = (
        False  # whether `--device cuda` changes what it writes, and not only where it runs
    )

    def context(self, options: Options, source: Source, cuts: Sequence[int] = ()) -> Context:
        """What the passes need to know to make this target's graph."""
        from archc.passes.context import Context  # imports torch, which opening a bundle must not

        return Context(
            options,
            source,
            self.formats,
            fuses_tokenwise=self.fuses_tokenwise,
            expands_latents=self.expands_latents,
            narrows_activations=self.narrows_activations,
            widens_matrices=self.widens_matrices,
            cuts=tuple(cuts),
        )

    def for_options(self, options: Options) -> Backend:
        """The backend that serves these options, where a target has one for each device."""
        return self

    def adopt(self, options: Options) -> Options:
        """The user's options as this target builds with them. Refuses another target's, before the model is fetched."""
        for name, owners in OWN_OPTIONS.items():
            if getattr(options, name) and name not in self.own_options:
                raise ArchcError(f"--{name.replace('_', '-')} is for {owners}")
        return replace(options, device="cuda" if self.builds_for_cuda and options.device == "cuda" else None)

    def check(self, options: Options) -> None:  # noqa: B027
        """Refuse, before any work, options that the target or this machine cannot serve, with the model's dtypes."""

    def check_memory(self, weight_bytes: int) -> None:  # noqa: B027
        """Refuse, before any weight is written, a graph with more of them than writing it could hold in memory."""

    @abstractmethod
    def write(self, job: Job) -> dict[str, Any]:
        """Write the target's files. The result goes in the manifest as "details", for the runner.

        Its "plugins", if present, lists the plugins that run as kernels of archc's own.
        """
