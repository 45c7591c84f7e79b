"""The `onnxruntime` target as a whole."""

import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import archc
from archc.backends.onnxruntime import BACKEND
from archc.codegen.cpu.processors import processor
from archc.errors import ArchcError, UnavailableError
from archc.graph.lower import signature
from archc.options import Options
from archc.passes.hoist_pick import only_picked
from archc.plugins.attend import attend
from archc.runtime.model import feed
from tests.backends.onnx_graphs import job_for, running
from tests.building import TINY, tiny
from tests.zoo import SCHEDULES, ZOO, eager, logits, prompts

OPTIONS = Options(max_context=150)


def onnxruntime_job(name, folder, options=OPTIONS):
    return job_for(ZOO[name], options, folder, BACKEND.formats, fuses_tokenwise=True)


@pytest.mark.parametrize("cpu", [None, "avx2"] if platform.machine() == "x86_64" else [None])
@pytest.mark.parametrize("name", ZOO)
def test_logits_and_state_match_eager_up_to_a_full_context(name, cpu, tmp_path):
    job, ids = onnxruntime_job(name, tmp_path, replace(OPTIONS, cpu=cpu)), prompts(length=150)
    bundle, reference = running(job, BACKEND.write(job)), eager(ZOO[name], options=OPTIONS)
    expected = logits(reference, ids)
    for schedule in SCHEDULES:
        np.testing.assert_allclose(logits(bundle, ids, schedule), expected, atol=1e-4, err_msg=schedule)

    states = bundle.new_state(2), reference.new_state(2)
    for rows in ([ids[0, :140], ids[1, :3]], [[], ids[1, 3:50]], [ids[0, 140:], ids[1, 50:99]]):
        got, wanted = bundle.step(rows, states[0]), reference.step(rows, states[1])  # padded, with an idle row
        np.testing.assert_allclose(got["logits"][1], wanted["logits"][1], atol=1e-4)
        for key in bundle.runner.signature.state:
            np.testing.assert_allclose(*(state.memory.array(key) for state in states), atol=1e-4, err_msg=key)


@pytest.mark.parametrize(
    ("name", "depth"), [("dense", 3), ("shared", 4), ("compressed", 2), ("sparse", 2), ("sparse", 3)]
)
def test_the_last_layer_attends_only_near_wanted_tokens_and_gives_the_same_logits(name, depth, tmp_path):
    spec, ids = replace(ZOO[name], layers=ZOO[name].layers[:depth]), prompts(length=1100)
    job = job_for(spec, Options(max_context=1100), tmp_path, BACKEND.formats, fuses_tokenwise=True)
    spared = [bool(only_picked(node)) for node in job.graph.nodes if node.target is attend]
    assert spared == [False] * (depth - 1) + [True]
    bundle, rows = running(job, BACKEND.write(job)), [ids[0], ids[1, :700]]
    some, every = bundle(rows, last=[1, 150]), bundle(rows, all_logits=True)
    for got, expected in zip(some, every, strict=True):
        np.testing.assert_allclose(got, expected[-len(got) :], atol=1e-5)


def test_logits_are_not_overwritten_by_the_next_step(tmp_path):
    job = onnxruntime_job("dense", tmp_path)
    bundle, ids = running(job, BACKEND.write(job)), prompts(length=4)
    state = bundle.new_state(2)
    steps = [bundle(column[:, None], state) for column in ids.T]
    np.testing.assert_allclose(np.stack(steps, 1), bundle(ids, all_logits=True), atol=1e-5)


@pytest.mark.sweep
@pytest.mark.skipif(not processor(None).avx512, reason="needs AVX-512")
def test_avx512_without_bfloat16_products_widens_weights_exactly(tmp_path):
    job, ids = onnxruntime_job("dense", tmp_path, replace(OPTIONS, cpu="avx512", dtype="bfloat16")), prompts()
    got = logits(running(job, BACKEND.write(job)), ids, "ragged")
    np.testing.assert_allclose(got, logits(eager(ZOO["dense"]), ids), atol=1e-4)


@pytest.mark.parametrize("name", ["compressed", "sparse", "delta"])
def test_results_do_not_depend_on_the_number_of_threads(name, tmp_path):
    job, ids = onnxruntime_job(name, tmp_path), prompts(length=150)
    details = BACKEND.write(job)
    np.testing.assert_array_equal(*(logits(running(job, details, threads), ids, "split") for threads in (1, 3)))


def test_threads_that_share_a_session_and_outnumber_the_cores_agree(tmp_path):
    job, ids = onnxruntime_job("compressed", tmp_path), prompts(length=40)
    model = running(job, BACKEND.write(job), 4)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: logits(model, ids, "split"), range(6))
    assert all(np.array_equal(first, it) for it in others)


def test_a_node_runs_four_layers(tmp_path):
    (tmp_path / "deep.arch").write_text(
        TINY.replace("stack 2", "stack 10").replace("[local, delta]", "local : delta = 1 : 1")
    )
    bundle = archc.build(tmp_path / "deep.arch", tmp_path / "out", size="full")
    nodes = onnx.load(bundle / "model.onnx", load_external_data=False).graph.node
    assert [node.op_type for node in nodes] == ["Size"] * 2 + ["Run"] * 3  # the sizes are of the journal's inputs


@pytest.fixture(scope="module", params=["compressed", "state_space"])
def bare(request, tmp_path_factory):
    """A plain session, and inputs that it accepts."""
    job = onnxruntime_job(request.param, tmp_path_factory.mktemp("onnxruntime"))
    settings = ort.SessionOptions()
    settings.log_severity_level = 4
    settings.register_custom_ops_library(str(job.folder / BACKEND.write(job)["library"]))
    inputs = feed(prompts(length=5), np.zeros(2, np.int32), all_logits=False)
    del inputs["slots"]  # it is optional
    inputs |= {name: np.zeros((2, *it.shape), np.float32) for name, it in signature(job.graph).state.items()}
    return ort.InferenceSession(job.folder / "model.onnx", settings, ["CPUExecutionProvider"]), inputs


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("input_ids", [[0] * 5, [0, 0, 97, 0, 0]], "token id is out of range"),
        ("input_ids", [[-1] * 5] * 2, "token id is out of range"),
        ("input_ids", [[0] * 5] * 3, "disagree"),
        ("input_ids", [[], []], "empty"),
        ("lengths", [5, 6], "`lengths` must be"),
        ("lengths", [-1, 5], "`lengths` must be"),
        ("lengths", [5], "disagree"),
        ("past", [0, -3], "must not be negative"),
        ("past", [146, 0], "context is full"),
        ("past", [0, 2**31 - 1], "context is full"),
        ("wanted", [[0], [5]], "`wanted` is out of range"),
        ("wanted", [[0]], "disagree"),
        ("slots", [0, 2], "`slots` must name"),
        ("slots", [-1, 0], "`slots` must name"),
        ("slots", [1, 1], "`slots` must name"),
        ("slots", [1], "`slots` must name"),
    ],
)
def test_a_host_with_bad_inputs_gets_an_error(name, value, message, bare):
    session, inputs = bare
    with pytest.raises(Exception, match=message):
        session.run(["logits"], inputs | {name: np.array(value, np.int32)})
    assert np.isfinite(session.run(["logits"], inputs)[0]).all()


def test_a_host_with_misshapen_state_gets_an_error(bare):
    session, inputs = bare
    for name in (name for name in inputs if name.startswith("layers")):
        for wrong, message in ((inputs[name][:1], "disagree"), (inputs[name][..., 1:], "invalid dimensions")):
            with pytest.raises(Exception, match=message):
                session.run(None, inputs | {name: np.ascontiguousarray(wrong)})


def test_state_that_is_not_a_number_cannot_crash_a_kernel(bare):
    session, inputs = bare
    poisoned = {name: np.full_like(array, np.nan) for name, array in inputs.items() if name.startswith("layers")}
    assert np.isnan(session.run(["logits"], inputs | poisoned | {"past": np.array([99, 50], np.int32)})[0]).all()


def test_an_unknown_processor_and_a_missing_linker_are_refused_up_front(monkeypatch):
    with pytest.raises(ArchcError, match="unknown --cpu `pentium`; choose from native, avx512-bf16"):
        BACKEND.check(Options(cpu="pentium"))
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(UnavailableError, match="needs `no-such-compiler`"):
        BACKEND.check(Options())


def test_a_bundle_rebuilt_in_place_runs_on_its_own_kernels(tmp_path):
    loaded = [archc.load(tiny(tmp_path, target="onnxruntime", dtype=dtype)) for dtype in ("float32", "bfloat16")]
    elsewhere = archc.load(tiny(tmp_path, "other", target="onnxruntime", dtype="bfloat16"))
    np.testing.assert_array_equal(loaded[1]([[5, 6, 7]]), elsewhere([[5, 6, 7]]))
