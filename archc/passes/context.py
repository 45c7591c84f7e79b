"""What passes may know."""

from dataclasses import dataclass

from archc.options import Options
from archc.weights.source import Source


@dataclass(frozen=True)
class Context:
    options: Options
    source: Source  # asked only how weights are stored
    formats: frozenset[str] = frozenset()  # the quantised formats that the target holds
    fuses_tokenwise: bool = False
    expands_latents: bool = False
    narrows_activations: bool = False
    widens_matrices: bool = False
    cuts: tuple[int, ...] = ()  # the layers that begin a pipeline stage; the graph was lowered with the same
