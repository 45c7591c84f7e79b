"""Trying a model's blocks and operators on a few tokens, to find their faults without a build."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from archc.backends.base import Job
from archc.backends.onnx import BACKEND
from archc.backends.weight_store import WeightStore
from archc.blocks.model import Model
from archc.graph.eager import Eager
from archc.graph.lower import lower
from archc.ir.op import is_external
from archc.options import Options
from archc.passes import optimize
from archc.runtime.model import Model as Running
from archc.weights.source import Seeded

OPTIONS = Options(target="onnx", max_context=64)


def rehearse(model: Model) -> None:
    """Lower the miniature. If a package brought any of its operators, run their definitions and portable forms."""
    small, source = model.miniature(), Seeded(0)
    list(small.boundaries())
    graph = lower(small, OPTIONS)
    if any(map(is_external, graph.nodes)):
        Running(Eager(graph, source), OPTIONS.max_context)([[0] * 3, [0]])
        with TemporaryDirectory() as name:
            graph, folder = optimize(graph, BACKEND.context(OPTIONS, source)), Path(name)
            BACKEND.write(Job(graph, source, replace(OPTIONS, graph_only=True), folder, WeightStore(folder)))
