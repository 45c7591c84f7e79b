"""How a prediction head is built, given how its model is."""

from dataclasses import replace

from archc.blocks.model import PREDICTION
from archc.checkpoints.reader import weights_of
from archc.compiler.subject import Subject
from archc.options import Options


def rounds_head(subject: Subject, options: Options) -> bool:
    """Whether the head gets int8 matrices where its model has 16 bits.

    On the CPU a guess costs the bytes that it reads. The model checks every guess, so the rounding changes no answer.
    """
    predictor = subject.model.predictor
    on_cpu_kernels = options.target == "onnxruntime" and options.device is None
    if not (predictor and on_cpu_kernels) or options.quantize or options.dtype == "float32":
        return False
    return not any(map(subject.source.format, weights_of(predictor).values()))  # else they are packed already


def head_options(subject: Subject, options: Options) -> Options:
    """A head's cache is never float8, since no scale is measured for it."""
    return replace(
        options,
        quantize="int8" if rounds_head(subject, options) else options.quantize,
        cache_dtype=options.dtype if options.cache_dtype == "float8" else options.cache_dtype,
        wide_blocks=tuple(scope.removeprefix(PREDICTION) for scope in options.wide_blocks if PREDICTION in scope),
        wide_caches=(),
        cache_scales={},
        triton_server=False,
    )
