"""Fused graphs written by a backend and opened in ONNX Runtime, without a bundle around them."""

from archc.backends.base import Job
from archc.backends.weight_store import WeightStore
from archc.graph.lower import lower, signature
from archc.passes import Context, optimize
from archc.runtime.model import Model
from archc.runtime.runners.onnxruntime import open_runner
from archc.targets import backend_of
from archc.weights.source import Seeded


def job_for(spec, options, folder, formats=frozenset(), source=None, fuses_tokenwise=False, **abilities):
    source = source or Seeded(0)
    context = Context(options, source, formats, fuses_tokenwise, **abilities)
    if options.target == "tensorrt":
        context = backend_of("tensorrt").context(options, source)
    graph = optimize(lower(spec, options), context)
    return Job(graph, source, options, folder, WeightStore(folder))


def running(job, details, threads=1, **settings):
    runner = open_runner(job.folder, signature(job.graph), details, threads=threads, **settings)
    return Model(runner, job.options.max_context)


def nodes(graph):
    """Every node of an ONNX graph or function, with those in loops and branches."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes(attribute.g)
