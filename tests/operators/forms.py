"""The forms that are held to the definitions. To add one, put an instance of a `Form` in `FORMS`."""

import platform
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime as ort
import pytest
import torch

from archc.backends import onnx, onnxruntime
from archc.backends.base import Job
from archc.backends.onnxruntime.library import compiled
from archc.backends.onnxruntime.writer import OnnxRuntimeWriter
from archc.backends.weight_store import WeightStore
from archc.codegen.cpu.processors import processor
from archc.graph.eager import torch_dtype
from archc.graph.lower import signature
from archc.weights.quantize import Quantized
from archc.weights.recipes import Recipe
from tests.aarch64.emulator import MISSING, element_of, emulator, needs_emulator
from tests.gpu.harness import run_stored
from tests.operators.case import gather, scatter, scattered_slots


@dataclass(frozen=True)
class Form:
    name: str
    dtypes: tuple[str, ...]  # the builds that run by default, of an entry that has several; --sweep runs the rest
    options: dict = field(default_factory=dict)

    kind = None  # the module of a plugin that holds this form
    sizes = None  # which of the table's two sizes of entry run by default
    marks = ()  # of each of its tests

    def takes(self, entry, dtype):
        """Whether it runs this case at all."""
        return True

    def products(self, dtype):
        """The dtype that sets its tolerance in a build of this one."""
        return dtype

    def prepare(self, cases):
        """Do at once what would be slow for each case alone. `cases` yields those to be run, each with its node."""

    def run(self, case, node, shapes):
        """The node's results, which have these shapes."""
        raise NotImplementedError


class Gpu(Form):
    """The launch plan: on a GPU if there is one, and otherwise in Triton's interpreter."""

    kind, sizes = "gpu", "small"

    def run(self, case, node, shapes):
        return run_stored(node, case.options, case.values, shapes)


@dataclass(frozen=True, eq=False)
class Given(Recipe):
    content: torch.Tensor | Quantized

    def pieces(self, *_, **__):
        yield self.content

    def stored(self, source, storage, start, stop):
        return self.content.map_rows(lambda part: part[start:stop])


def _close_graph(case, node):
    """Give the case's weights their content, and make the node's results the graph's. Returns them by name."""
    for weight in node.graph.find_nodes(op="get_attr"):
        recipe = weight.meta["recipe"]
        weight.meta["recipe"] = Given(recipe.name, recipe.shape, recipe.role, case.values[weight])
    results = list(node.users) if isinstance(node.meta["type"], tuple) else [node]
    named = {f"y{index}": result for index, result in enumerate(results)}
    node.graph.output(named)
    return named


class OnnxFile(Form):
    """A graph of the one node as `backend` writes it, with the rows of its state scattered among others."""

    backend = None

    def run(self, case, node, shapes):
        graph, slots, results = node.graph, scattered_slots(case.batch), _close_graph(case, node)
        given = graph.find_nodes(op="placeholder")
        inputs = {operand.target: scatter(case.values[operand].contiguous(), operand, slots) for operand in given}
        inputs |= {"slots": slots} if signature(graph).state else {}
        outputs = {
            name: scatter(torch.full(shape, -7).to(torch_dtype(result.meta["type"].dtype)), result, slots)
            for (name, result), shape in zip(results.items(), shapes, strict=True)
        }
        with TemporaryDirectory() as name:
            folder = Path(name)
            details = self.backend.write(Job(graph, None, case.options, folder, WeightStore(folder)))
            self.execute(folder, details, inputs, outputs)
        return [gather(y, slots) if results[name].meta["type"].is_state else y for name, y in outputs.items()]

    def execute(self, folder, details, inputs, outputs):
        """Run the model in `folder`, and fill the `outputs` in place. A form for another machine replaces this."""
        settings = ort.SessionOptions()
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other tests need the cores
        if "library" in details:
            settings.register_custom_ops_library(str(folder / details["library"]))
        session = ort.InferenceSession(folder / "model.onnx", settings, ["CPUExecutionProvider"])
        binding = session.io_binding()
        for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, tensor in tensors.items():
                bind(name, "cpu", 0, element_of(tensor), tensor.shape, tensor.data_ptr())
        session.run_with_iobinding(binding)


class Portable(OnnxFile):
    kind, sizes, backend = "portable", "small", onnx.BACKEND

    def products(self, dtype):
        return "float32"


class Cpu(OnnxFile):
    kind, sizes, backend = "cpu", "large", onnxruntime.BACKEND

    def prepare(self, cases):
        """One compiler for all the kernels shares its start and their common routines."""
        target, kernels = processor(self.options["cpu"]), {}
        with TemporaryDirectory() as name:
            for case, node in cases:
                _close_graph(case, node)
                options, folder = replace(case.options, graph_only=True), Path(name)
                writer = OnnxRuntimeWriter(Job(node.graph, None, options, folder, WeightStore(folder)), target)
                writer.write()
                kernels |= writer.kernels
        compiled(kernels, target)


class OldCpu(Cpu):
    """An older processor's kernels. Without --sweep, only whole models run on them."""

    marks = (pytest.mark.sweep,)


class Emulated(Cpu):
    """The AArch64 kernels under QEMU. They run only under --sweep, and only in the form's own `dtypes`."""

    marks = needs_emulator, pytest.mark.sweep

    def takes(self, entry, dtype):
        """A long prompt over a long past takes minutes, and the small entries cross the edges of NEON's tiles too."""
        affordable = all(past * length < 10**5 for past, length in entry.rows)
        return affordable and (dtype in self.dtypes or entry.name.startswith(self.dtypes))  # a cache's own dtype

    def prepare(self, cases):
        if not MISSING:
            super().prepare(cases)

    def execute(self, folder, details, inputs, outputs):
        host = emulator(self.options["cpu"])
        host.open(folder, details)
        host.run(inputs, outputs)


OWN = processor(None).name
OLD = "avx2" if platform.machine() == "x86_64" else OWN

GPU_KERNELS = Gpu("gpu", ("float32", "float16", "bfloat16"))
CPU_KERNELS = Cpu("cpu", ("float32", "bfloat16"), {"cpu": OWN})
# The float kernels of lesser Arm processors differ from the best one's only where they meet bfloat16.
ARM = Emulated("aarch64-bf16", ("float32", "float16", "bfloat16"), {"cpu": "aarch64-bf16"})
OLD_ARM = Emulated("aarch64", ("bfloat16",), {"cpu": "aarch64"})
FORMS = [
    Portable("portable", ("bfloat16",)),
    CPU_KERNELS,
    *([OldCpu(OLD, ("bfloat16",), {"cpu": OLD})] if OLD != OWN else []),
    ARM,
    OLD_ARM,
    GPU_KERNELS,
]
