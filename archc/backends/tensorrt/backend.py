"""The `tensorrt` target: an ONNX graph in TensorRT's dialect, and the engine built from it."""

from dataclasses import asdict
from typing import Any

from archc.backends.base import Backend, Job
from archc.backends.tensorrt.engine import build_engine
from archc.backends.tensorrt.graph import LEFT_TO_TENSORRT, EngineWriter
from archc.backends.tensorrt.limits import check_options, settings_for
from archc.graph.lower import signature
from archc.options import Options
from archc.runtime.tensorrt.settings import ENGINE_FILE


class TensorRT(Backend):
    formats = frozenset({"int8"})
    fuses_sinkhorn = True

    def check(self, options: Options) -> None:
        check_options(options)

    def write(self, job: Job) -> dict[str, Any]:
        settings = settings_for(job.graph, job.options)
        writer = EngineWriter(job, settings)
        writer.write()
        # Only a plugin or TensorRT's own cache layer may have an output in its input's memory.
        state = signature(job.graph).state
        details = {
            "settings": asdict(settings),
            "plugins": sorted({node.target.plugin for node in writer.plugin_nodes} - {*LEFT_TO_TENSORRT}),
            "in_place": [name for name, it in state.items() if job.options.plugins or it.kind == "cache"],
        }
        if job.options.graph_only:
            return details
        writer.write_kernels()
        job.status("building the engine")
        return details | build_engine(job.folder, job.folder / ENGINE_FILE, settings)


BACKEND = TensorRT()
