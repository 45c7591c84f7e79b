"""Trying the code that packages bring on a few tokens, so that its faults are found before any work."""

from pathlib import Path
from tempfile import TemporaryDirectory

from archc.backends.base import Job
from archc.backends.onnx import BACKEND
from archc.backends.weight_store import WeightStore
from archc.blocks.model import Model
from archc.graph.eager import Eager
from archc.graph.lower import lower
from archc.ir.faults import BlockError
from archc.ir.op import Op, is_external
from archc.options import Options
from archc.passes import optimize
from archc.runtime.model import Model as Running
from archc.weights.source import Seeded, Source

OPTIONS = Options(target="onnx", max_context=64, graph_only=True)


def try_definitions(model: Model, source: Source) -> None:
    """Run a ragged call, if a package brought any of the model's operators."""
    if any(op.external for op in Op.loaded()) and any(map(is_external, (graph := lower(model, OPTIONS)).nodes)):
        Running(Eager(graph, source), OPTIONS.max_context)([[0] * 3, [0]])


def try_miniature(model: Model) -> None:
    """Lower it, and run the definition and write the portable form of each operator that a package brought."""
    small, source = model.miniature(), Seeded(0)
    list(small.boundaries())
    try:
        graph = optimize(lower(small, OPTIONS), BACKEND.context(OPTIONS, source))
        try_definitions(small, source)
        with TemporaryDirectory() as name:
            BACKEND.write(Job(graph, source, OPTIONS, Path(name), WeightStore(Path(name))))
    except BlockError as error:
        error.use = f"in the model's miniature, {error.use}"
        raise
