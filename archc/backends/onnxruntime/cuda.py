"""The `onnxruntime` target with `--device cuda`: every node is an operator of the GPU plugin library."""

import platform
from operator import getitem
from typing import Any

import onnx_graphsurgeon as gs
from onnx.helper import make_opsetid
from torch import fx

from archc.backends.base import GpuBackend, Job
from archc.backends.collectives import collective_library
from archc.backends.gpu_plugins import DEFAULT_SM, check_tools, local_sm, packed_weight, plugin_names, write_library
from archc.backends.onnx import StandardWriter
from archc.backends.onnxruntime.registration import DOMAIN
from archc.backends.row_copies import copy_rows
from archc.codegen.gpu.nodes import operands, result_types, takes_state
from archc.codegen.onnx.tensor import Dialect
from archc.graph.external import lacks_kernel
from archc.graph.lower import signature
from archc.ir import ops
from archc.ir.onnx_types import ELEMENT_TYPES
from archc.options import Options
from archc.plugins.collective import COLLECTIVE_OPS
from archc.weights.formats import FORMATS


class CudaWriter(StandardWriter):
    checks_inputs = False  # the host has, and a check would make it wait for the GPU

    def __init__(self, job: Job) -> None:
        copy_rows(job.graph)
        super().__init__(job, Dialect())
        calls = (node for node in job.graph.nodes if node.op == "call_function" and not lacks_kernel(node, "gpu"))
        self.operators = plugin_names(
            node for node in calls if node.target not in (getitem, ops.reshape, *COLLECTIVE_OPS)
        )
        self._written: dict[fx.Node, gs.Tensor] = {}
        self.graph.import_domains = [make_opsetid("", self.graph.opset), make_opsetid(DOMAIN, 1)]

    def translate(self, node: Any, arguments: dict[str, Any]) -> gs.Tensor | list[gs.Tensor]:
        if node.target is ops.reshape:
            return arguments["x"]  # kernels are compiled for their shapes
        if node not in self.operators:
            return super().translate(node, arguments)
        name = self.unique(f"layers.{node.meta['place'].layer}.{node.target.name}")
        outputs = [
            gs.Variable(f"{name}.{index}", ELEMENT_TYPES[self.held_as(type.dtype)], self.axes(type))
            for index, type in enumerate(result_types(node))
        ]
        workspace = gs.Variable(f"{name}.workspace", ELEMENT_TYPES["uint8"], (f"{name}.bytes",))
        inputs = [self._operand(operand) for _, operand in operands(node)]
        if takes_state(node):
            inputs.append(self.slots)
        self.graph.nodes.append(
            gs.Node(self.operators[node], name, inputs=inputs, outputs=[*outputs, workspace], domain=DOMAIN)
        )
        return outputs if isinstance(node.meta["type"], tuple) else outputs[0]

    def _operand(self, node: fx.Node) -> gs.Tensor:
        if node.op != "get_attr":
            return self.tensors[node]
        if node not in self._written:
            recipe, storage = node.meta["recipe"], node.meta["storage"]
            self._written[node] = (
                packed_weight(self, node)
                if storage in FORMATS
                else self.weight(recipe.name, storage, recipe.shape, lambda: recipe.pieces(self.job.source, storage))
            )
        return self._written[node]


class OnnxRuntimeCuda(GpuBackend):
    own_options = frozenset({"sm"})
    builds_for_cuda = True

    def check(self, options: Options) -> None:
        check_tools(_sms(options))

    def write(self, job: Job) -> dict[str, Any]:
        writer, sms = CudaWriter(job), _sms(job.options)
        library = write_library(job, writer.operators, sms)
        writer.write()
        return {
            "library": library.path.name,
            "machine": platform.machine(),
            "device": "cuda",
            "sm": sms,
            "cuda": library.cuda,
            "in_place": list(signature(job.graph).state),
            "plugins": sorted({node.target.plugin for node in writer.operators}),  # type: ignore[union-attr]
            **collective_library(job),
        }


def _sms(options: Options) -> list[int]:
    return sorted(set(options.sm)) or [local_sm() or DEFAULT_SM]
