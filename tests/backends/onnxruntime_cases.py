"""Runs one node on its CPU kernel, in ONNX Runtime."""

from dataclasses import dataclass

import onnxruntime as ort
import torch

from archc.backends.base import Job
from archc.backends.onnxruntime import BACKEND
from archc.backends.weight_store import WeightStore
from archc.graph.eager import torch_dtype
from archc.ir.onnx_types import ELEMENT_TYPES
from archc.ir.types import State
from archc.weights.quantize import Quantized
from archc.weights.recipes import Recipe
from tests.gpu.harness import Case, gather, scatter, scattered_slots


@dataclass(frozen=True, eq=False)
class Given(Recipe):
    content: torch.Tensor | Quantized

    def pieces(self, *_, **__):
        yield self.content


class OnnxRuntimeCase(Case):
    def __init__(self, folder, options, *rows):
        super().__init__(options, *rows)
        self.folder, self.past.node.target = folder, "past"

    def state(self, *shape, dtype="float32", **settings):
        value = super().state(*shape, dtype=dtype, **settings)
        value.node.meta["state"] = State(value.node.target, shape, "cache", dtype)
        return value

    def run(self, node, shapes):
        graph, types = self.recorder.graph, node.meta["type"]
        results = [node] if len(shapes) == 1 and not isinstance(types, tuple) else list(node.users)
        for weight in graph.find_nodes(op="get_attr"):
            recipe = weight.meta["recipe"]
            weight.meta["recipe"] = Given(recipe.name, recipe.shape, recipe.role, self.values[weight])
        output = graph.output({f"y{i}": result for i, result in enumerate(results)})
        folder = self.folder / node.name
        folder.mkdir(parents=True)
        details = BACKEND.write(Job(graph, None, self.options, folder, WeightStore(folder)))
        graph.erase_node(output)

        settings = ort.SessionOptions()
        settings.register_custom_ops_library(str(folder / details["library"]))
        session = ort.InferenceSession(folder / "model.onnx", settings, ["CPUExecutionProvider"])
        binding = session.io_binding()
        slots, given = scattered_slots(self.batch), graph.find_nodes(op="placeholder")
        inputs = {it.target: scatter(self.values[it].contiguous(), it, slots) for it in given}
        inputs |= {"slots": slots} if session.get_overridable_initializers() else {}
        outputs = {
            f"y{i}": scatter(torch.full(shape, -7).to(torch_dtype(result.meta["type"].dtype)), result, slots)
            for i, (result, shape) in enumerate(zip(results, shapes, strict=True))
        }
        for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, tensor in tensors.items():
                dtype = "uint8" if tensor.itemsize == 1 else str(tensor.dtype).removeprefix("torch.")
                bind(name, "cpu", 0, ELEMENT_TYPES[dtype], tensor.shape, tensor.data_ptr())
        session.run_with_iobinding(binding)
        made = zip(outputs.values(), results, strict=True)
        return [gather(tensor, slots) if result.meta["type"].is_state else tensor for tensor, result in made]
