"""Memory follows the tokens held: on the host, and on a GPU that a fake driver stands for."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest

import archc
from archc import UnavailableError
from archc.backends.onnx import BACKEND
from archc.ir.types import State
from archc.options import Options
from archc.runtime.cuda.memory import DeviceMemory
from archc.runtime.state.memory import HostMemory, Span
from tests import zoo
from tests.backends.onnx_graphs import job_for, running
from tests.runtime.fake_driver import FakeDriver
from tests.runtime.state_walk import Walk

WIDE = """
model wide {
  vocab = 64
  width = 32
  context = 128K
  mixer attention = gqa(heads = 8, kv_heads = 8, head_dim = 128, rope = full)
  stack 2 { mixer = attention }
}
"""
TOKEN = 2 * 2 * 8 * 128 * 4  # bytes; a row's capacity is 2 GiB
TENSORS = {
    "cache": State("cache", (3, 900, 24), "cache", "bfloat16"),
    "ring": State("ring", (2, 7, 5), "ring", "float8"),
    "recurrent": State("recurrent", (40, 70), "recurrent", "float32"),
}


def anonymous():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize("target", ["onnxruntime", "onnx", "torch"])
def test_64_rows_at_128k_take_the_memory_of_their_tokens(target, tmp_path):
    (tmp_path / "wide.arch").write_text(WIDE)
    flags = {"target": target, "size": "full", "dtype": "float32", "max_context": "128K", "verify": False}
    model, held = (
        archc.load(archc.build(tmp_path / "wide.arch", tmp_path / "out", **flags), threads=1),
        64 * 100 * TOKEN,
    )
    before = anonymous()
    model(np.ones((64, 100), int), state := model.new_state(64))
    assert sum(map(state.nbytes, range(64))) == held
    assert held <= anonymous() - before < held + 100e6  # the rest is activations

    before = anonymous()
    copy = state.copy()
    copy.copy_row(0, 1)
    assert held * 0.95 < anonymous() - before < held * 1.05
    for row in range(64):
        copy.reset(row)
    assert anonymous() - before < held * 0.05


def test_addresses_that_the_system_will_not_reserve_are_an_error():
    with pytest.raises(UnavailableError, match="will not reserve"):
        HostMemory({"cache": State("cache", (1024, 2**30, 1024), "cache", "float32")}, 64)


@pytest.mark.parametrize("place", ["host", "gpu", "gpu in blocks"])
def test_reads_writes_copies_and_erasures_agree_with_plain_arrays(place, monkeypatch):
    monkeypatch.setattr("archc.runtime.state.memory.SMALL", 64)
    memory = HostMemory(TENSORS, 5)
    if place != "host":
        memory = DeviceMemory(FakeDriver().gpu(monkeypatch), TENSORS, 5, block=2 if "blocks" in place else None)
    random, plain = (
        np.random.default_rng(0),
        {name: np.zeros((5, *layout), np.uint8) for name, layout in memory.layouts.items()},
    )
    for _ in range(300):
        name, (row, other) = random.choice(list(TENSORS)), random.choice(5, 2, replace=False).tolist()
        start, stop = sorted(random.choice(plain[name].shape[2] + 1, 2, replace=False).tolist())
        part = plain[name][row, :, start:stop]
        match random.choice(["write", "write", "copy", "erase", "clear"]):
            case "write":
                part[...], like = random.integers(256, size=part.shape), memory.read(name, row, slice(start, stop))
                memory.write(name, row, start, part.copy().view(like.dtype).reshape(like.shape))
            case "copy":
                part[...] = plain[name][other, :, start:stop]
                memory.copy_from(memory, other, row, [Span(name, start, stop)])
            case "erase":
                part[...] = 0
                memory.erase(row, [Span(name, start, stop)])
            case "clear":
                for array in plain.values():
                    array[row] = 0
                memory.clear(row)
        assert all(memory.read(name, at).tobytes() == plain[name][at].tobytes() for at in range(5))


def test_a_gpu_maps_pages_as_rows_grow_and_gives_them_back(monkeypatch):
    driver = FakeDriver(page=2**16)
    tensors = {"keys": State("keys", (2, 2**17, 64), "cache", "float16")}  # 512 tokens to a page
    memory = DeviceMemory(driver.gpu(monkeypatch), tensors, 64)
    assert not driver.pages
    memory.prepare(range(64), [100] * 64)
    assert len(driver.pages) == 64 * 2
    memory.prepare([5], [1100])
    copy = memory.copy([0] * 5 + [1100] + [0] * 58)
    assert len(driver.pages) == 63 * 2 + 2 * (3 * 2)
    memory.clear(5)
    del copy
    gc.collect()
    assert len(driver.pages) == 63 * 2

    driver.most_pages = len(driver.pages) + 1
    with pytest.raises(UnavailableError, match="GPU is out of memory"):
        memory.prepare([5], [1])
    memory.clear(0)
    memory.prepare([5], [1])
    del memory
    gc.collect()
    assert not (driver.pages or driver.reserved or driver.handles)


@pytest.mark.parametrize("name", ["dense", "compressed", "sparse"])
def test_a_portable_graph_touches_only_the_pages_that_its_rows_have(name, tmp_path, monkeypatch):
    """ONNX Runtime's CPU provider works on the fake GPU's addresses, where a stray access is a segmentation fault."""
    monkeypatch.setattr("archc.runtime.cuda.memory.STRIDE", 1)
    job = job_for(zoo.ZOO[name], Options(target="onnx", max_context=4096), tmp_path)
    details = BACKEND.write(job)
    model, reference = running(job, details), running(job, details)
    model.runner.gpu = FakeDriver().gpu(monkeypatch)
    walk = Walk(model, tmp_path, seed=0, reference=reference)
    walk.call([1], [400])
    walk.run(26)
