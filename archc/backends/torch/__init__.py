"""The `torch` target: the fused graph as data, and its weights. Kernels are compiled for the GPU that loads it."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor, fx

from archc.backends.base import GpuBackend, Job
from archc.backends.torch.runner import GRAPH_FILE
from archc.errors import ArchcError
from archc.graph.external import lacks_kernel
from archc.graph.serialize import to_json
from archc.options import Options
from archc.passes.reach import longest_reach
from archc.weights.packing import pack
from archc.weights.quantize import Quantized


class Torch(GpuBackend):
    graph_file = GRAPH_FILE

    def check(self, options: Options) -> None:
        if not options.plugins:
            raise ArchcError("--target torch has no form without plugins; --device cpu runs their definitions")

    def write(self, job: Job) -> dict[str, Any]:
        def pieces(node: fx.Node) -> Iterator[Tensor]:
            for piece in node.meta["recipe"].pieces(job.source, node.meta["storage"]):
                yield pack(piece) if isinstance(piece, Quantized) else piece

        weights = () if job.options.graph_only else job.graph.find_nodes(op="get_attr")
        locations = {node.name: asdict(job.store.add(node.name, partial(pieces, node))) for node in weights}
        content = {"graph": to_json(job.graph), "weights": locations}
        (job.folder / GRAPH_FILE).write_text(json.dumps(content), encoding="utf-8")
        calls = (node for node in job.graph.nodes if not lacks_kernel(node, "gpu"))
        plugins = {node.target.plugin for node in calls if hasattr(node.target, "plugin")}
        details = {"plugins": sorted(plugins), "dtype": job.options.dtype, "narrowed": True}
        return details | {"reach": longest_reach(job.graph)}


BACKEND = Torch()
