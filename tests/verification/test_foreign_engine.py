"""Another tool's TensorRT engine with no GPU: a fake driver stands for the device, and ONNX Runtime for the engine."""

import ctypes
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import archc
from archc.runtime.runners.tensorrt import package
from tests.building import cli
from tests.runtime.fake_driver import FakeDriver
from tests.verification.exports import TRACER_WARNINGS, export, place, write_llama

pytestmark = TRACER_WARNINGS

MAGIC, ROWS, PROMPT, CONTEXT = b"ftrt", 4, 16, 48
TYPES = {"tensor(float)": ("FLOAT", np.float32), "tensor(int64)": ("INT64", np.int64)}


class Engine:
    """Its first profile is for decoding, and its second for prompts."""

    num_optimization_profiles = 2

    def __init__(self, driver, stored):
        self.driver, self.session = driver, onnxruntime.InferenceSession(bytes(stored)[len(MAGIC) :])
        self.inputs = {value.name: value for value in self.session.get_inputs()}
        self.tensors = self.inputs | {value.name: value for value in self.session.get_outputs()}
        self.num_io_tensors, self.get_tensor_name = len(self.tensors), list(self.tensors).__getitem__

    def get_tensor_mode(self, name):
        return SimpleNamespace(name="INPUT" if name in self.inputs else "OUTPUT")

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name=TYPES[self.tensors[name].type][0])

    def get_tensor_location(self, name):
        return SimpleNamespace(name="DEVICE")

    def get_tensor_shape(self, name):
        return [size if isinstance(size, int) else -1 for size in self.tensors[name].shape]

    def get_tensor_profile_shape(self, name, profile):
        ranges = {"batch": (1, ROWS), "tokens": (1, PROMPT if profile else 1), "total": (1, CONTEXT)}
        ranges["past"] = (0, CONTEXT - 1)
        least, most = zip(*(ranges.get(size, (size, size)) for size in self.tensors[name].shape), strict=True)
        return least, most, most

    def create_execution_context(self):
        return Context(self)


class Context:
    def __init__(self, engine):
        self.engine, self.shapes, self.addresses = engine, {}, {}

    def set_optimization_profile_async(self, profile, stream):
        self.profile = profile
        return True

    def set_input_shape(self, name, shape):
        least, _, most = self.engine.get_tensor_profile_shape(name, self.profile)
        self.shapes[name] = shape
        return all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))

    def get_tensor_shape(self, name):
        rows, tokens = self.shapes["input_ids"]
        if name == "logits":
            return rows, tokens, self.engine.get_tensor_shape(name)[-1]
        _, heads, past, width = self.shapes[name.replace("present", "past_key_values")]
        return rows, heads, past + tokens, width

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address in self.engine.driver.buffers

    def execute_async_v3(self, stream):
        self.engine.driver.enqueue(self._compute, stream)
        return True

    def _compute(self):
        feed = {}
        for name, value in self.engine.inputs.items():
            feed[name] = array = np.empty(self.shapes[name], TYPES[value.type][1])
            ctypes.memmove(array.ctypes.data, self.addresses[name], array.nbytes)
        for value, array in zip(self.engine.session.get_outputs(), self.engine.session.run(None, feed), strict=True):
            ctypes.memmove(self.addresses[value.name], array.ctypes.data, array.nbytes)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def engine(llama, monkeypatch, tmp_path):
    (driver := FakeDriver()).gpu(monkeypatch)
    runtime = SimpleNamespace(deserialize_cuda_engine=partial(Engine, driver))
    monkeypatch.setattr(package, "installed", lambda name: True)
    monkeypatch.setattr(package, "load", lambda name: SimpleNamespace(Runtime=lambda log: runtime))
    monkeypatch.setattr(package, "logger", lambda trt, severity: SimpleNamespace(lines=[], errors=lambda: "refused"))

    def built(*fault):
        (path := tmp_path / "model.plan").write_bytes(MAGIC + export(tmp_path / "x", llama[1], *fault).read_bytes())
        return path

    return built


def test_an_engine_runs_the_cases_within_its_profiles(engine, llama):
    report = archc.verify(engine(), source=llama[0])
    assert (report.passed, report.unasked) == (True, {}), report.summary()
    assert report.cases["one-shot"] == [CONTEXT] and report.jumps == [CONTEXT - 8]


def test_an_engines_caches_bound_its_fault(engine, llama):
    report = archc.verify(engine("a scaled matrix", 0), source=llama[0], cases=["split"])
    assert place(report.mismatches[0]) == (0, "global", "dense", "global")


def test_an_engine_exits_with_3_without_a_gpu(llama, monkeypatch, tmp_path, capsys):
    def no_driver(flags):
        raise RuntimeError("libcuda.so.1 is not there")

    monkeypatch.setattr("archc.runtime.cuda.device.driver", SimpleNamespace(cuInit=no_driver))
    (tmp_path / "model.engine").write_bytes(MAGIC)
    status, _, err = cli(capsys, "verify", tmp_path, "--source", llama[0])
    assert status == 3 and "is a TensorRT engine, which needs a GPU" in err
    assert cli(capsys, "verify", tmp_path, "--source", llama[0], "--device", "cpu")[0] == 2
