"""The `onnxruntime` target: a graph of a few custom nodes, and a library of the kernels that they run."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from archc.backends.base import Backend, Job
from archc.backends.collectives import collective_library
from archc.backends.onnxruntime.library import link, linker
from archc.backends.onnxruntime.writer import OnnxRuntimeWriter
from archc.codegen.cpu.processors import processor
from archc.errors import ArchcError, UnavailableError
from archc.graph.lower import signature
from archc.options import Options
from archc.passes.context import Context
from archc.passes.reach import longest_reach
from archc.weights.source import Source


class OnnxRuntime(Backend):
    looks_up_packed = True
    own_options = frozenset({"cpu", "activations"})

    def context(self, options: Options, source: Source, cuts: Sequence[int] = ()) -> Context:
        return replace(super().context(options, source, cuts), fuses_tokenwise=True, widens_matrices=True)

    def for_options(self, options: Options) -> Backend:
        if not options.plugins:
            raise ArchcError("--no-plugins is for --target tensorrt; for standard operators only, use --target onnx")
        if options.device != "cuda":
            return self
        if find_spec("triton") is None:
            raise UnavailableError('the GPU kernels need Triton; run `pip install ".[gpu]"` in a clone of archc')
        from archc.backends.onnxruntime.cuda import OnnxRuntimeCuda

        return OnnxRuntimeCuda()

    def check(self, options: Options) -> None:
        linker(processor(options.cpu))

    def write(self, job: Job) -> dict[str, Any]:
        target = processor(job.options.cpu)
        writer = OnnxRuntimeWriter(job, target)
        writer.write()
        return {
            "library": link(list(writer.kernels), target, job.folder, job.status),
            "machine": target.machine,
            "cpu_features": list(target.flags),
            "in_place": list(signature(job.graph).state),
            "plugins": sorted(writer.plugins),
            "steps": writer.timed,
            "reach": longest_reach(job.graph),
            **collective_library(job, linker(target)),
        }


BACKEND = OnnxRuntime()
