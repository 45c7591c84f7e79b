"""How a prediction head is built, given how its model is."""

from dataclasses import replace

from archc.blocks.model import PREDICTION
from archc.checkpoints.reader import weights_of
from archc.compiler.subject import Subject
from archc.options import Options


def rounds_head(subject: Subject, options: Options) -> bool:
    """Whether the head gets int4 matrices where its model has 16 bits.

    On the CPU a guess costs the bytes that it reads. The model checks every guess, so the rounding changes no answer.
    """
    on_cpu_kernels = options.target == "onnxruntime" and options.device is None
    if not (subject.model.prediction_head and on_cpu_kernels) or options.quantize or options.dtype == "float32":
        return False
    read = (weight for name, weight in weights_of(subject.model).items() if not name.startswith("layers."))
    return not any(map(subject.source.format, read))  # a checkpoint's own format is kept


def head_options(subject: Subject, options: Options) -> Options:
    """A head's cache is never float8, since no scale is measured for it."""
    return replace(
        options,
        quantize="int4" if rounds_head(subject, options) else options.quantize,
        cache_dtype=options.dtype if options.cache_dtype == "float8" else options.cache_dtype,
        wide_blocks=_in_head(options.wide_blocks),
        wide_caches=_in_head(options.wide_caches),
        cache_scales={},
        triton_server=False,
    )


def _in_head(scopes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(scope.removeprefix(PREDICTION) for scope in scopes if scope.startswith(PREDICTION))
