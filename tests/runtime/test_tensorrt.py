"""The engine runner with no GPU: a fake driver stands for the device, and ONNX Runtime for the execution context."""

import ctypes
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from archc.backends.tensorrt.graph import EngineWriter
from archc.errors import ArchcError
from archc.graph.lower import signature
from archc.options import Options
from archc.runtime.model import Model, feed
from archc.runtime.tensorrt.runner import EngineRunner
from archc.runtime.tensorrt.settings import DECODE, PREFILL, Settings
from tests.backends.onnx_graphs import job_for
from tests.runtime.fake_driver import STREAM, FakeDriver
from tests.zoo import ZOO, eager, logits, prompts

SPEC = replace(ZOO["delta"], layers=ZOO["delta"].layers[::3])  # a ring, recurrent state and a cache
SETTINGS = Settings("tensorrt_rtx", [89], rows=2, tokens=16, unread=[])


class Context:
    """IExecutionContext by its documented rules: shapes lie in the profile, and a change of profile unsets them."""

    def __init__(self, session):
        self.session, self.active_optimization_profile = session, PREFILL
        self.shapes, self.addresses, self.profiles = {}, {}, []

    def set_optimization_profile_async(self, profile, stream):
        self.active_optimization_profile, self.shapes, self.addresses = profile, {}, {}
        return stream == STREAM

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        most = 1 if self.active_optimization_profile == DECODE else SETTINGS.tokens
        return shape[0] <= SETTINGS.rows and (name not in ("input_ids", "wanted") or shape[1] <= most)

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        binding, outputs = self.session.io_binding(), self.session.get_outputs()
        for it in self.session.get_inputs():
            dtype = np.int32 if it.type == "tensor(int32)" else np.float32
            binding.bind_input(it.name, "cpu", 0, dtype, self.shapes[it.name], self.addresses[it.name])
        for it in outputs:
            binding.bind_output(it.name)
        self.session.run_with_iobinding(binding)
        for it, array in zip(outputs, binding.copy_outputs_to_cpu(), strict=True):
            ctypes.memmove(self.addresses[it.name], array.ctypes.data, array.nbytes)
        self.profiles.append(self.active_optimization_profile)
        return stream == STREAM


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    job = job_for(SPEC, Options(target="tensorrt", max_context=256), tmp_path_factory.mktemp("graph"))
    return onnxruntime.InferenceSession(EngineWriter(job, SETTINGS).write()), signature(job.graph)


@pytest.fixture
def engine(graph, monkeypatch):
    def opened(in_place=("cache",)):
        session, interface = graph
        details = {
            "settings": asdict(SETTINGS),
            "plugins": [],
            "in_place": [n for n, it in interface.state.items() if it.kind in in_place],
        }
        log, gpu = SimpleNamespace(errors=lambda: "the reason"), FakeDriver().gpu(monkeypatch)
        return Model(EngineRunner(Context(session), log, gpu, interface, details, taps=False), 256)

    return opened


@pytest.mark.parametrize("in_place", [("cache",), ("cache", "ring", "recurrent")])
def test_long_ragged_calls_are_cut_to_the_profile_and_state_carries(engine, in_place):
    model, ids = engine(in_place), prompts()
    np.testing.assert_allclose(logits(model, ids, "ragged"), logits(eager(SPEC), ids), atol=1e-4)
    context = model.runner.context
    assert DECODE in context.profiles
    shared = {
        name for name in model.runner.signature.state if context.addresses[name] == context.addresses[f"{name}.next"]
    }
    assert shared == model.runner.in_place


def test_a_batch_larger_than_the_engines_is_copied_reset_and_read(engine):
    model, reference = engine(), eager(SPEC)
    rows = [np.arange(length) + row for row, length in enumerate((20, 3, 17, 1, 40))]
    results = []
    for running in (model, reference):
        state = running.new_state(5)
        first = running(rows, state)
        saved = state.copy()
        running(rows, state)
        saved.reset(3)
        last = running([[5]] * 5, saved)
        some = running([[5, 6], [7], [8, 9]], saved, rows=[4, 1, 2])
        tapped = running.step(rows, saved)["logits"], running.step(rows, saved, all_logits=True)["logits"][4]
        held = [saved.memory.read(name, row) for name in model.runner.signature.state for row in range(5)]
        results.append([first, last, some, *tapped, *held])
    for got, expected in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)


def test_a_call_that_tensorrt_refuses_is_an_error(engine):
    runner = engine().runner
    runner.context.execute_async_v3 = lambda _: False
    with pytest.raises(ArchcError, match="could not run the engine: the reason"):
        runner.step(feed([np.arange(3)], np.zeros(1, np.int32), all_logits=False), runner.allocate(1))


def test_the_plugin_hands_tensorrts_pointers_to_its_plan(monkeypatch):
    trt = pytest.importorskip("tensorrt_rtx")
    from archc.runtime.launch_plan import Plan, Port, Schedule
    from archc.runtime.tensorrt import kernel, plugin

    launched = []
    monkeypatch.setattr(kernel, "Launcher", lambda plan: lambda *arguments: launched.append((plan, arguments)))
    plan = Plan(
        [Port("cache", "float16"), Port("new", "float32")], [Port("out", "float16", 8, 0)], 1, {89: Schedule([], [], 1)}
    )
    built = plugin._plugin_class(trt)(kernel.Kernel(plan, [kernel.Result((4,), None, 0)]).to_bytes())
    plugin.register(trt)
    creator = trt.get_plugin_registry().get_creator(built.plugin_name, built.plugin_version, built.plugin_namespace)
    loaded = creator.create_plugin("layer", built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
    described = [SimpleNamespace(dims=trt.Dims(shape)) for shape in ((3, 4), (3, 5, 4))]
    loaded.attach_to_context(None).enqueue(described, described[:1], [256, 512], [256], 1024, 7)
    assert launched == [(plan, ([256, 512], [256], 1024, 7, 3, 5))]
