"""The TensorRT plugin's enqueue on real device pointers, with this test in the engine's place.

It needs no TensorRT: the plugin is made from the bytes that an engine stores, on stand-ins for its interfaces.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from archc.backends.tensorrt.backend import BACKEND
from archc.backends.tensorrt.graph import EngineWriter
from archc.codegen.gpu.plan import operands
from archc.graph.eager import Eager
from archc.options import Options
from archc.runtime.device import Gpu
from archc.runtime.model import Model
from archc.runtime.tensorrt.plugin import _plugin_class
from archc.runtime.tensorrt.settings import KERNELS, Settings
from tests.backends.onnx_graphs import job_for
from tests.gpu.harness import needs_gpu
from tests.zoo import ZOO, eager, logits, prompts

INTERFACES = ("IPluginV3", "IPluginV3OneCore", "IPluginV3OneBuildV2", "IPluginV3OneRuntime")
Plugin = _plugin_class(SimpleNamespace(**{name: type(name, (), {}) for name in INTERFACES}))
ROWS, TOKENS = 8, 256  # the engine's largest call, which sizes the workspace


class Engine(Eager):
    """Runs plugin nodes on the TensorRT runner's own memory and stream, and the other nodes by their definitions."""

    def __init__(self, job, gpu):
        writer = EngineWriter(job, Settings("tensorrt", [gpu.sm], ROWS, TOKENS, []))
        writer.write()
        writer.write_kernels()
        super().__init__(job.graph, job.source)
        self.gpu, self.enqueued = gpu, set()
        self.plugins = {
            node: Plugin((job.folder / KERNELS / f"{node.target}_{index}.plan").read_bytes())
            for index, node in enumerate(writer.plugin_nodes)
        }

    def _call(self, node, values, observe):
        if not (plugin := self.plugins.get(node)):
            return super()._call(node, values, observe)
        arrays = [
            (self._weight(it, node) if it.op == "get_attr" else values[it]).contiguous().numpy()
            for _, it in operands(node)
        ]
        inputs = [self.gpu.allocate(array.nbytes) for array in arrays]
        for buffer, array in zip(inputs, arrays, strict=True):
            self.gpu.upload(buffer.address, array)
        batch, tokens = arrays[plugin.kernel.plan.sized_by].shape[:2]
        results = [
            np.empty((batch, *([-(-tokens // it.rate)] if it.rate else []), *it.shape), port.dtype)
            for it, port in zip(plugin.kernel.results, plugin.kernel.plan.outputs, strict=True)
        ]
        aliases = map(plugin.get_aliased_input, range(len(results)))
        outputs = [
            inputs[at] if at >= 0 else self.gpu.allocate(it.nbytes) for at, it in zip(aliases, results, strict=True)
        ]
        given = [SimpleNamespace(dims=array.shape, max=(ROWS, TOKENS)) for array in arrays]
        workspace = self.gpu.allocate(max(1, plugin.get_workspace_size(given, None)))
        addresses = ([buffer.address for buffer in side] for side in (inputs, outputs))
        plugin.enqueue(given, None, *addresses, workspace.address, self.gpu.stream)
        for buffer, array in zip(outputs, results, strict=True):
            self.gpu.download(array, buffer.address)
        self.enqueued.add(node)
        made = tuple(map(torch.from_numpy, results))
        return made if isinstance(node.meta["type"], tuple) else made[0]


@needs_gpu
@pytest.mark.parametrize("name", ["compressed", "sparse", "delta", "state_space"])
def test_a_model_whose_plugins_are_enqueued_matches_eager(name, tmp_path):
    job = job_for(ZOO[name], Options(target="tensorrt", max_context=256), tmp_path, BACKEND.formats)
    engine, ids = Engine(job, Gpu()), prompts()
    actual = logits(Model(engine, 256), ids, "ragged")
    assert engine.enqueued == set(engine.plugins) != set()
    np.testing.assert_allclose(actual, logits(eager(ZOO[name]), ids), atol=1e-3)
