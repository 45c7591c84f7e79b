"""The `tensorrt` target: an ONNX graph in TensorRT's dialect, its plugin library, and the engine built from them."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from archc.backends.base import Backend, Job
from archc.backends.gpu_plugins import write_library
from archc.backends.row_copies import copy_rows
from archc.backends.tensorrt.engine import build_engine
from archc.backends.tensorrt.graph import EngineWriter, plugin_nodes
from archc.backends.tensorrt.limits import check_memory, check_options, settings_for
from archc.backends.tensorrt.triton_server import write_repository
from archc.graph.lower import signature
from archc.ir.op import is_external
from archc.ir.signature import HIDDEN, PREVIOUS
from archc.options import Options
from archc.passes.context import Context
from archc.runtime.runners.tensorrt.settings import ENGINE_FILE, GUESSING_ENGINE_FILE
from archc.weights.source import Source


class TensorRT(Backend):
    graph_file = None
    own_options = frozenset({"sm", "max_rows", "max_tokens", "max_wanted", "triton_server"})

    def context(self, options: Options, source: Source, cuts: Sequence[int] = ()) -> Context:
        context = super().context(options, source, cuts)
        if not options.plugins:
            return replace(context, formats=frozenset())
        # TensorRT's own fusion of the token-wise work takes minutes at full size, and keeps memory for every layer.
        return replace(context, fuses_tokenwise=True, narrows_activations=True)

    def adopt(self, options: Options) -> Options:
        return replace(super().adopt(options), packed_lookups=options.plugins)

    def weight_copies(self, *, with_head: bool) -> int:
        """One beside the graph, and one in each engine."""
        return 2 + with_head

    def check(self, options: Options) -> None:
        check_options(options)

    def check_memory(self, weight_bytes: int) -> None:
        check_memory(weight_bytes)

    def write(self, job: Job) -> dict[str, Any]:
        if job.options.plugins:
            copy_rows(job.graph)
        settings, plugins = settings_for(job.graph, job.options), plugin_nodes(job.graph, job.options)
        library = write_library(job, plugins, settings.sm) if plugins else None
        EngineWriter(job, settings, library.version if library else "").write()
        # Only a plugin or TensorRT's own cache layer may have an output in its input's memory.
        state = signature(job.graph).state
        details: dict[str, Any] = {
            "settings": asdict(settings),
            "plugins": sorted({node.target.plugin for node in plugins}),  # type: ignore[union-attr]
            "in_place": [name for name, type in state.items() if job.options.plugins or type.kind == "cache"],
        }
        if any(is_external(node) and node not in plugins for node in job.graph.nodes):
            details["replays"] = False  # its standard form may have a loop
        if library:
            details |= {"library": library.path.name, "cuda": library.cuda}
        job.status("building the engine")
        build = partial(build_engine, job.folder, settings=settings, library=library.path if library else None)
        # A host must bind every output of an engine, so one that knows no prediction head gets an engine without its.
        interface = signature(job.graph)
        for_head = [HIDDEN] if HIDDEN in interface.outputs and PREVIOUS not in interface.inputs else []
        details |= build(job.folder / ENGINE_FILE, without=for_head)
        if for_head:
            details |= build(job.folder / GUESSING_ENGINE_FILE) | {"engine": GUESSING_ENGINE_FILE}
        if job.options.triton_server:
            outputs = {name: type for name, type in interface.outputs.items() if name not in for_head}
            write_repository(job.folder, replace(interface, outputs=outputs), settings.rows)
        return details


BACKEND = TensorRT()
