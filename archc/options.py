"""The choices that shape a build."""

from collections.abc import Collection
from dataclasses import dataclass, field

from archc.errors import ArchcError

DTYPES = ("float32", "bfloat16", "float16")
CACHE_DTYPES = (*DTYPES, "float8")  # E4M3, saturating at 448 times the cache's scale
QUANTIZATIONS = ("int8", "int4")
ACTIVATIONS = ("int8", "float32")  # float32 becomes None in `Options`
MOST_RANKS = 256  # of `--tensor-parallel`
BITS = {
    "float32": 32,
    "int32": 32,
    "bfloat16": 16,
    "float16": 16,
    "float8": 8,
    "int8": 8,
    "fp8": 8,
    "int4": 4,
    "fp4": 4,
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Build options with every default resolved."""

    target: str = "onnxruntime"
    dtype: str = "float32"  # of matrices, and of the operands of their products
    cache_dtype: str = "float32"
    quantize: str | None = None
    activations: str | None = None  # what the inputs of quantised matrices are rounded to, if anything
    max_context: int = 1024
    plugins: bool = True
    graph_only: bool = False
    cpu: str | None = None  # the instruction set of native kernels; None is this machine's
    sm: tuple[int, ...] = ()  # CUDA compute capabilities, such as 90
    device: str | None = None  # "cuda", if a graph for ONNX Runtime is made for its CUDA provider
    packed_lookups: bool = False  # whether a tied embedding is looked up in its quantised head, and so stored once
    mixed_int4: bool = False  # whether `--quantize int4` takes the most sensitive matrices to int8
    tensor_parallel: int = 1  # the ranks that share each stage's weights
    # The most that one call of an engine takes. None is the target's default.
    max_rows: int | None = None
    max_tokens: int | None = None  # of each row
    max_wanted: int | None = None  # tokens of each row whose logits it gives
    triton_server: bool = False  # whether an engine's bundle has a model repository for that server
    genai: bool = False  # whether the bundle also has the files that ONNX Runtime GenAI opens
    # What the build found that the model needs. A block is named by its scope, such as "layers.3.mixer".
    wide_blocks: tuple[str, ...] = ()  # whose plain matrices, products and caches are float32
    wide_caches: tuple[str, ...] = ()  # blocks whose caches are in `dtype`, and not in `cache_dtype`
    wide_activations: str | None = None  # what `activations` is in the wide blocks: "int16", or nothing
    cache_scales: dict[str, float] = field(default_factory=dict, hash=False)  # by state; powers of two
    calibrated: dict[str, str] = field(default_factory=dict, hash=False)  # a digest of each that `--calibrate` rounded


def one_of(what: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and not (isinstance(value, str) and value in choices):
        raise ArchcError(f"unknown {what} `{value}`; choose from {', '.join(choices)}")
