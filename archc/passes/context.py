"""What passes may know."""

from dataclasses import dataclass

from archc.options import Options
from archc.weights.source import Source


@dataclass(frozen=True)
class Context:
    options: Options
    source: Source  # asked only how weights are stored
    formats: frozenset[str] = frozenset()  # the quantised formats that the target holds
    fuses_tokenwise: bool = False  # whether it takes runs of primitives as `tokenwise` nodes
    expands_latents: bool = False  # whether it takes `attend_latent` where there is no selection
    narrows_activations: bool = False  # whether its kernels pass activations to each other in 16 bits
    widens_matrices: bool = False  # whether its kernels multiply a 16-bit matrix in float32 where asked
    mixes_activations: bool = False  # whether `--activations` may leave out matrices in a checkpoint's own format
    cuts: tuple[int, ...] = ()  # the layers that begin a pipeline stage; the graph was lowered with the same
