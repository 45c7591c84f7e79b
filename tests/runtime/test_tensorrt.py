"""The engine runner with no GPU: a fake driver stands for the device, and ONNX Runtime for the execution context."""

import ctypes
import gc
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch

from archc.backends.tensorrt.graph import EngineWriter
from archc.errors import ArchcError, UnavailableError
from archc.graph.lower import signature
from archc.options import Options
from archc.runtime.cuda import graph_cache
from archc.runtime.cuda.choosing import TorchChooser
from archc.runtime.cuda.torch_placement import choose_on_gpu
from archc.runtime.model import Model, feed
from archc.runtime.runners.tensorrt.settings import DECODE, PREFILL, Settings
from tests.backends.onnx_graphs import job_for
from tests.gpu.stand_in import pretend_torch_has_cuda
from tests.runtime.fake_driver import OK, FakeDriver
from tests.runtime.fake_tensorrt import Context, open_engine
from tests.zoo import ZOO, eager, logits, prompts

SPEC = replace(ZOO["delta"], layers=ZOO["delta"].layers[::3])  # a ring, recurrent state and a cache
SETTINGS = Settings("tensorrt_rtx", [89], rows=2, tokens=16, unread=[], wanted=5)
STATE_ROWS = 4


def compute(session, shapes, addresses):
    binding, outputs = session.io_binding(), session.get_outputs()
    for value in session.get_inputs():
        dtype = np.int32 if value.type == "tensor(int32)" else np.float32
        binding.bind_input(value.name, "cpu", 0, dtype, shapes[value.name], addresses[value.name])
    for value in outputs:
        binding.bind_output(value.name)
    session.run_with_iobinding(binding)
    for value, array in zip(outputs, binding.copy_outputs_to_cpu(), strict=True):
        ctypes.memmove(addresses[value.name], array.ctypes.data, array.nbytes)


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """By whether they have plugins, and so take `slots`."""

    def written(plugins):
        options = Options(target="tensorrt", max_context=256, plugins=plugins)
        job = job_for(SPEC, options, tmp_path_factory.mktemp("graph"))
        return onnxruntime.InferenceSession(EngineWriter(job, SETTINGS).write()), signature(job.graph)

    return {plugins: written(plugins) for plugins in (False, True)}


@pytest.fixture
def engine(graphs, monkeypatch):
    def opened(*, plugins=False, slots=None):
        """With plugins and no `slots`, it is an engine that an earlier release stored."""
        slots = plugins if slots is None else slots
        session, interface = graphs[slots]
        details = {
            "settings": asdict(replace(SETTINGS, state_rows=STATE_ROWS * slots)),
            "plugins": ["attend"] * plugins,
            "in_place": [name for name, state in interface.state.items() if plugins or state.kind == "cache"],
        }
        driver = FakeDriver(page=2**21)  # ONNX Runtime reads whole caches, and one page holds them all
        runner, engine = open_engine(partial(compute, session), driver, driver.gpu(monkeypatch), interface, details)
        return Model(runner, 256), engine

    return opened


each_kind = pytest.mark.parametrize(
    "kind", [{}, {"plugins": True}, {"plugins": True, "slots": False}], ids=["standard", "plugins", "stored"]
)


@each_kind
def test_long_ragged_calls_are_cut_to_the_profile_and_state_carries(engine, kind):
    (model, fake), ids = engine(**kind), prompts()
    np.testing.assert_allclose(logits(model, ids, "ragged"), logits(eager(SPEC), ids), atol=1e-4)
    assert {context.profile for context in fake.enqueued} == {PREFILL, DECODE}
    context = fake.enqueued[-1]
    shared = {
        name for name in model.runner.signature.state if context.addresses[name] == context.addresses[f"{name}.next"]
    }
    assert shared == model.runner.in_place


@each_kind
def test_a_batch_larger_than_the_engines_is_copied_reset_and_read(engine, kind):
    model, reference = engine(**kind)[0], eager(SPEC)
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


def test_a_call_that_tensorrt_refuses_is_an_error(engine, monkeypatch):
    runner = engine()[0].runner
    monkeypatch.setattr(Context, "execute_async_v3", lambda *_: False)
    with pytest.raises(ArchcError, match="could not run the engine: the reason"):
        runner.step(feed([np.arange(3)], np.zeros(1, np.int32), all_logits=False), runner.allocate(1))


@each_kind
def test_more_logits_than_a_call_gives_come_from_several(engine, kind):
    (model, fake), rows = engine(**kind), [np.arange(16), np.arange(11) + 3]
    for got, expected in zip(model(rows, last=[7, 9]), eager(SPEC)(rows, last=[7, 9]), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)
    assert len(fake.enqueued) > 1


def test_one_graph_decodes_any_rows_of_a_state(engine):
    (model, fake), reference = engine(plugins=True), eager(SPEC)
    state, reference_state = model.new_state(STATE_ROWS), reference.new_state(STATE_ROWS)
    for token, rows in enumerate([[0, 3], [1, 2], [0, 2], [1, 3], [0, 3]]):
        ids = [[token], [token + 1]]
        np.testing.assert_allclose(model(ids, state, rows=rows), reference(ids, reference_state, rows=rows), atol=1e-4)
    assert len(fake.enqueued) == 2  # the first step, and the capture


def test_a_stored_engine_replays_a_graph_for_each_set_of_rows(engine, monkeypatch):
    monkeypatch.setattr(graph_cache, "GRAPHS", 2)
    (model, fake), reference = engine(plugins=True, slots=False), eager(SPEC)
    states = model.new_state(3), reference.new_state(3)
    for token, row in enumerate([0, 1] * 5 + [2, 0, 1, 1, 1, 1]):
        got, expected = (
            run([[token]], state, rows=[row]) for run, state in zip((model, reference), states, strict=True)
        )
        np.testing.assert_allclose(got, expected, atol=1e-4)
        if token == 9:
            assert len(fake.enqueued) == 4  # each row's first step, and its capture
    assert len(set(fake.enqueued)) == 2


@pytest.mark.parametrize("plugins", [False, True], ids=["enqueued", "replayed"])
def test_with_pytorch_logits_stay_on_the_gpu_and_outlast_later_calls(engine, plugins, monkeypatch):
    def conversation(model):
        """More rows and more logits than one call takes, and then enough steps for a graph to be replayed."""
        state = model.new_state(5)
        kept = model.advance([np.arange(16), np.arange(14) + 3, np.arange(15)], state, rows=[0, 1, 4], last=[7, 9, 1])
        kept += [model.advance([[token]], state, rows=[1])[0] for token in range(4)]
        return np.array([np.asarray(logits) for row in kept for logits in row])

    (model, fake), expected = engine(plugins=plugins), conversation(eager(SPEC))
    stream, fake.driver.cuMemcpyDtoHAsync = pretend_torch_has_cuda(monkeypatch), None
    choose_on_gpu(runner := model.runner, 0)
    np.testing.assert_allclose(conversation(Model(runner, 256)), expected, atol=1e-4)
    assert isinstance(runner.chooser, TorchChooser) and stream.synchronize.call_count >= len(fake.enqueued)


@each_kind
def test_an_input_that_is_on_the_gpu_does_not_cross_the_host(engine, kind, monkeypatch):
    """The token ids stand in for the values that an earlier stage has left there."""
    runner, uploaded = engine(**kind)[0].runner, []
    inputs = feed([np.arange(6), np.arange(4), np.arange(5)], np.zeros(3, np.int32), all_logits=True)
    inputs["slots"] = np.array([0, 2, 3], np.int32)
    expected = runner.step(inputs, runner.allocate(4))["logits"]
    pretend_torch_has_cuda(monkeypatch)
    choose_on_gpu(runner, 0)
    upload = runner.gpu.upload
    monkeypatch.setattr(runner.gpu, "upload", lambda at, array: uploaded.append(array.ndim) or upload(at, array))
    got = runner.step(inputs | {"input_ids": torch.from_numpy(inputs["input_ids"])}, runner.allocate(4))["logits"]
    np.testing.assert_array_equal(got, expected)
    assert uploaded.count(2) == uploaded.count(1) // (3 if runner.settings.state_rows else 2)  # only `wanted`


def test_another_state_can_be_changed_while_a_step_is_captured(engine, monkeypatch):
    model, fake = engine(plugins=True)
    state, other, execute = model.new_state(), model.new_state(2), Context.execute_async_v3
    model([[1, 2], [3]], other)

    def as_another_thread_would(context, stream):
        if fake.driver.captured:
            other.copy_row(0, 1)
        return execute(context, stream)

    monkeypatch.setattr(Context, "execute_async_v3", as_another_thread_would)
    for token in 5, 6:
        model([[token]], state)
    np.testing.assert_allclose(model([[4], [4]], other), eager(SPEC)([[1, 2, 4]] * 2), atol=1e-4)
    assert gc.isenabled()


def test_a_dropped_state_keeps_its_pages_until_a_failed_calls_work_has_ended(engine, monkeypatch):
    (model, fake), execute = engine(plugins=True), Context.execute_async_v3
    monkeypatch.setattr(Context, "execute_async_v3", lambda *given: not execute(*given))
    with suppress(ArchcError):
        model([[1, 2]])
    assert fake.enqueued and not fake.driver.pages and not any(fake.driver.queued.values())


def test_a_driver_that_is_too_old_for_this_gpus_kernels_is_refused(monkeypatch):
    gpu = FakeDriver().gpu(monkeypatch)
    gpu.require_driver({"89": 12, "120": 13})
    with pytest.raises(UnavailableError, match=r"for CUDA 13 \(release 580 or later\), and this one is for CUDA 12"):
        gpu.require_driver({"89": 13})


def test_under_torchrun_each_rank_takes_its_own_gpu(monkeypatch):
    driver, taken = FakeDriver(), []
    driver.cuDeviceGetCount = lambda: (OK, 4)
    driver.cuDeviceGet = lambda ordinal: (OK, taken.append(ordinal))
    for rank in "0", "3", "5":
        monkeypatch.setenv("LOCAL_RANK", rank)
        assert driver.gpu(monkeypatch).ordinal == taken[-1]
    assert taken == [0, 3, 1]
