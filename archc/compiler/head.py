"""How a prediction head is built, given how its model is."""

from dataclasses import replace

from archc.blocks.model import PREDICTION
from archc.compiler.subject import Subject
from archc.cost import Ledger
from archc.options import Options
from archc.weights.formats import stored_bits


def head_options(subject: Subject, options: Options) -> Options:
    """A head's one cache is never float8, since no scale is measured for it."""
    return replace(
        options,
        cache_dtype=options.dtype if options.cache_dtype == "float8" else options.cache_dtype,
        wide_blocks=tuple(scope.removeprefix(PREDICTION) for scope in options.wide_blocks if PREDICTION in scope),
        wide_caches=(),
        cache_scales={},
        triton_server=False,
    )


def head_costs(subject: Subject, options: Options) -> dict[str, float]:
    """Estimates for the runtime, as shares of the same work by the model alone.

    A step is bound by the bytes that it reads, and a prompt by its arithmetic. For the head to read a prompt's token,
    the model must also finish its last layer and compute logits there, which is about as much again as the head's step.
    """
    model, predictor, own = subject.model, subject.model.predictor, head_options(subject, options)
    assert predictor
    share = Ledger(predictor, own).total().active_parameters / Ledger(model, options).total().active_parameters
    head_bits, model_bits = (stored_bits(built.quantize or built.dtype) for built in (own, options))
    return {"step_cost": share * head_bits / model_bits, "prompt_cost": 1.5 * share}
