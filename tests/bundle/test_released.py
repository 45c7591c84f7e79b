"""Bundles and saved states of earlier releases, which every later one must open. `make_released.py` wrote them."""

import platform
import tarfile
from functools import partial

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import archc
from archc.bundle import Bundle
from archc.runtime.model import Model
from tests.building import ROOT
from tests.bundle.make_released import SAVED_LENGTHS
from tests.runtime.state_walk import Walk

NOT_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="its kernels are for x86-64")
BUILDS = [pytest.param("onnxruntime", marks=NOT_X86), "onnx", "torch", "staged"]


@pytest.fixture(scope="module", params=["format1", "format2"])
def released(request, tmp_path_factory):
    with tarfile.open(ROOT / f"tests/data/{request.param}.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp(request.param), filter="data")
    return folder


@pytest.mark.parametrize("build", BUILDS)
def test_it_gives_the_logits_that_its_release_gave(released, build):
    model, then = archc.load(released / build, device="cpu"), np.load(released / "logits.npz")
    assert_allclose(model(then["ids"], all_logits=True), then[build], atol=1e-5)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("released", ["format2"], indirect=True)
def test_a_state_that_its_release_saved_goes_on_as_it_did(released, build):
    model, then = archc.load(released / build, device="cpu"), np.load(released / "logits.npz")
    state = model.load_state(released / f"{build}.safetensors")
    assert state.past.tolist() == list(SAVED_LENGTHS)
    got = model([ids[length:] for ids, length in zip(then["ids"], SAVED_LENGTHS, strict=True)], state, all_logits=True)
    for row, length in enumerate(SAVED_LENGTHS):
        assert state.tokens(row).tolist() == then["ids"][row].tolist()
        assert_allclose(got[row], then[build][row, length:], atol=1e-5)


@pytest.mark.parametrize("build", BUILDS)
def test_it_verifies(released, build):
    report = archc.verify(released / build, quick=True, device="cpu")
    assert report.passed, report.summary()


@pytest.mark.parametrize("build", BUILDS[:3])
def test_its_state_does_all_that_a_new_ones_does(released, build, tmp_path):
    Walk(archc.load(released / build, threads=1, device="cpu"), tmp_path, seed=1).run(39)


def test_an_engines_manifest_is_read_and_its_runner_drives_its_graph(released, tmp_path, monkeypatch):
    """ONNX Runtime stands for the engine, on the graph that it was built from."""
    from tests.runtime.fake_driver import FakeDriver
    from tests.runtime.fake_tensorrt import open_engine
    from tests.runtime.test_tensorrt import compute

    bundle, then = Bundle.read(released / "tensorrt"), np.load(released / "logits.npz")
    session, driver = onnxruntime.InferenceSession(bundle.path / "model.onnx"), FakeDriver(page=2**21)
    runner, _ = open_engine(
        partial(compute, session), driver, driver.gpu(monkeypatch), bundle.signature, bundle.details
    )
    assert_allclose(Model(runner, 64)(then["ids"], all_logits=True), then["onnx"], atol=1e-4)
    Walk(Model(runner, 64), tmp_path, seed=1).run(13)
