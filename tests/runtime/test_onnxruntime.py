from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from archc.backends.onnx import BACKEND
from archc.errors import ArchcError, UnavailableError
from archc.options import Options
from archc.runtime.model import feed
from tests.backends.onnx_graphs import job_for, running
from tests.zoo import ZOO, eager, logits, prompts

OPTIONS = Options(target="onnx", max_context=256)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    job = job_for(ZOO["delta"], OPTIONS, tmp_path_factory.mktemp("graph"))
    return job, BACKEND.write(job)


def test_a_copy_resumes_and_a_cleared_row_starts_again(written):
    model, ids = running(*written), prompts(length=20)
    state = model.new_state(2)
    model(ids[:, :11], state)
    saved = state.copy()
    expected = model(ids[:, 11:], state)
    saved.reset(1)
    got = model(ids[:, 11:], saved)
    np.testing.assert_array_equal(got[0], expected[0])
    np.testing.assert_allclose(got[1], model(ids[1:, 11:])[0], atol=1e-5)


def test_threads_share_a_runner(written):
    model, batches = running(*written), [prompts(length=20, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda ids: logits(model, ids, "token by token"), batches))
    np.testing.assert_array_equal(together, [logits(model, ids, "token by token") for ids in batches])


def test_taps_are_outputs_only_when_asked_for(written):
    inputs, expected = feed(list(prompts(length=6)), np.zeros(2, np.int32), all_logits=True), {}
    reference = eager(ZOO["delta"]).runner
    reference.step(inputs, reference.allocate(2), lambda name, _, __, value: expected.setdefault(name, value))
    plain, tapped = running(*written).runner, running(*written, taps=True).runner
    assert list(plain.step(inputs, plain.allocate(2))) == ["logits"]
    got = tapped.step(inputs, tapped.allocate(2))
    assert set(got) == {"logits", *expected}
    for name, value in expected.items():
        np.testing.assert_allclose(np.sort(got[name]), np.sort(value), atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("needs", "message"),
    [({"machine": "s390x"}, "built for s390x"), ({"cpu_features": ["avx1024"]}, "lacks avx1024"), ({}, "cannot load")],
)
def test_a_library_that_cannot_run_here_is_refused(written, needs, message):
    with pytest.raises(UnavailableError, match=message):
        running(written[0], {"library": "missing.so"} | needs)


def test_cuda_never_falls_back_to_the_cpu(written, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    with pytest.raises(UnavailableError):
        running(*written, device="cuda")
    with pytest.raises(ArchcError, match="build it again with --device cuda"):
        running(written[0], {"library": "kernels.so"}, device="cuda")
