"""The plugin library from end to end, with Triton's interpreter behind a stand-in driver."""

import sys
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from math import prod
from unittest.mock import Mock, patch

import numpy as np
import onnx
import onnxruntime
import pytest

import archc
from archc import grammar
from archc.backends.gpu_plugins import write_library
from archc.backends.onnxruntime.cuda import CudaWriter, OnnxRuntimeCuda
from archc.backends.tensorrt.graph import EngineWriter, plugin_nodes
from archc.codegen.gpu.library import TENSORRT_TYPES, launchers, link
from archc.codegen.gpu.plan import compile_plans
from archc.errors import UnavailableError
from archc.graph.lower import signature
from archc.ir.signature import NEXT, SLOTS
from archc.options import Options
from archc.runtime.cuda.device import Gpu
from archc.runtime.generation.sampling import Sampler, Sampling
from archc.runtime.model import Model
from archc.runtime.runners.base import Runner
from archc.runtime.runners.tensorrt.settings import Settings
from archc.weights.formats import FORMATS
from archc.weights.packing import RowLayout
from tests.backends.onnx_graphs import job_for, nodes
from tests.building import EXAMPLES, FLAGSHIPS
from tests.gpu import plugin_host, stand_in
from tests.gpu.harness import GPU
from tests.gpu.test_choosing import assert_same
from tests.runtime.fake_tensorrt import open_engine
from tests.zoo import ZOO, eager

pytestmark = pytest.mark.skipif(GPU, reason="the real driver would be loaded in the stand-in's place")
needs_provider = pytest.mark.skipif(not stand_in.PROVIDER.exists(), reason="needs onnxruntime-gpu")
CONTEXT, BFLOAT16 = 64, onnx.TensorProto.BFLOAT16
SIZE_ARITHMETIC = {"Range", "Mul", "Add", "Sub", "Div", "Min", "Max", "Unsqueeze", "Concat"}
CALLS = [(9, 2), (1, 1), (1, 1), (1, 1), (0, 3)]  # new tokens in each of two rows
SCATTERED = [0, 9, 18, 27]  # rows of a server's state


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    """Calls a function of this module in the stand-in's process."""
    with stand_in.process(tmp_path_factory.mktemp("cuda")) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def spec_of(name):
    return ZOO.get(name) or grammar.read(EXAMPLES / f"{name}.arch", ["prediction_head=none"]).miniature()


def assert_matches_eager(model, spec, options, rows):
    """Each of `CALLS` goes to these two rows of a state."""
    reference, random = eager(spec, options=options, quantize=options.quantize), np.random.default_rng(0)
    state, reference_state = model.new_state(rows[-1] + 1), reference.new_state(2)
    tolerance = 1e-3 if options.cache_dtype == options.dtype == "float32" else 3e-2
    for lengths in CALLS:
        ids = [random.integers(spec.vocab, size=length) for length in lengths]
        got, expected = model(ids, state, rows=rows, all_logits=True), reference(ids, reference_state, all_logits=True)
        np.testing.assert_allclose(np.concatenate(got), np.concatenate(expected), atol=tolerance)


class GatheringServer(Runner):
    """Calls an engine as Triton Inference Server does: on a copy of the batch's rows, with two buffers for each."""

    def __init__(self, engine, interface):
        self.engine, self.signature = engine, interface

    def step(self, inputs, memory):
        rows = inputs[SLOTS]
        given = {name: np.ascontiguousarray(x) for name, x in inputs.items()}
        given |= {name: memory.array(name)[rows] for name in self.signature.state}
        given[SLOTS] = np.arange(len(rows) + 1, dtype=np.int32)
        results = {name + NEXT: plugin_host.guarded(given[name].shape, np.float32) for name in self.signature.state}
        results["logits"] = np.empty((*inputs["wanted"].shape, *self.signature.outputs["logits"].shape), np.float32)
        addresses = {name: x.ctypes.data for name, x in (given | results).items()}
        self.engine({name: x.shape for name, x in given.items()}, addresses)
        for name in self.signature.state:
            memory.array(name)[rows] = results[name + NEXT]
        return {"logits": results["logits"]}


def tensorrt_host(spec, options, folder):
    """The graph with its plugin library, and the runner that a bundle of them would get."""
    job, settings = job_for(spec, options, folder), Settings("tensorrt", [89], 4, 16, [], 16, 64)
    library = write_library(job, plugin_nodes(job.graph, options), settings.sm)
    EngineWriter(job, settings, library.version).write()
    interface, engine = signature(job.graph), Mock(wraps=plugin_host.Engine(folder, library.path))
    details = {"settings": asdict(settings), "plugins": ["attend"], "in_place": list(interface.state)}
    return engine, open_engine(engine, stand_in.driver, Gpu(), interface, details)[0]


def through_tensorrt(name, buffers, changes, folder):
    spec, options = spec_of(name), Options(target="tensorrt", max_context=CONTEXT, **changes)
    engine, runner = tensorrt_host(spec, options, folder)
    runner = runner if buffers == 1 else GatheringServer(engine, runner.signature)
    assert_matches_eager(Model(runner, CONTEXT), spec, options, SCATTERED[1::2])


@pytest.mark.parametrize(
    ("name", "buffers", "changes"),
    [
        ("compressed", 1, {}),
        ("delta", 2, {}),
        ("shared", 1, {"quantize": "int4", "packed_lookups": True, "cache_dtype": "float8"}),
        *(sweep(name, buffers, {}) for name in FLAGSHIPS for buffers in (1, 2)),
    ],
)
def test_tensorrts_entry_points_match_eager(on_gpu, name, buffers, changes, tmp_path):
    on_gpu(through_tensorrt, name, buffers, changes, tmp_path)


def built(spec, folder, device="cuda", **flags):
    (source := folder / "model.arch").write_text(grammar.render(spec))
    return archc.build(
        source, folder / "bundle", device=device, size="full", max_context=CONTEXT, verify=False, **flags
    )


def through_onnxruntime(name, buffers, flags, folder):
    model = archc.load(built(spec_of(name), folder, **flags))
    if buffers == 2:  # as a host that knows no `slots`, and as the runner drives a bundle that has none
        model.runner.in_place, model.runner.reads_only_tokens, model.runner.takes_slots = set(), False, False
        del model.runner._dtypes[SLOTS]
    parts = model.runner.session.get_provider_graph_assignment_info()
    assert {part.ep_name for part in parts} == {"CUDAExecutionProvider"}
    with patch.object(model.runner, "session", Mock(wraps=model.runner.session)) as session:
        assert_matches_eager(model, spec_of(name), model.bundle.options, SCATTERED[1::2] if buffers == 1 else [0, 1])
    assert session.run_with_iobinding.call_count == len(CALLS)
    stand_in.downloads.clear()
    model([[5]])
    assert stand_in.downloads == [4 * model.vocab]  # the logits


@needs_provider
@pytest.mark.parametrize(
    ("name", "buffers", "flags"),
    [
        ("state_space", 1, {}),
        ("sparse", 2, {"dtype": "float16", "quantize": "int8"}),
        *(sweep(name, 1, {}) for name in FLAGSHIPS),
    ],
)
def test_the_cuda_provider_matches_eager_and_copies_only_logits_to_the_host(on_gpu, name, buffers, flags, tmp_path):
    on_gpu(through_onnxruntime, name, buffers, flags, tmp_path)


def scattered_rows(host, folder):
    spec, options = (
        replace(ZOO["delta"], layers=ZOO["delta"].layers[::3]),
        Options(target="tensorrt", max_context=CONTEXT),
    )
    if host == "tensorrt":
        calls, runner = tensorrt_host(spec, options, folder)
        model = Model(runner, CONTEXT)
    else:
        model = archc.load(built(spec, folder))
        model.runner.session = Mock(wraps=model.runner.session)
        calls = model.runner.session.run_with_iobinding
    reference = eager(spec, options=options)
    state, reference_state = model.new_state(32), reference.new_state(32)
    for step, rows in enumerate([SCATTERED, SCATTERED, [0, 5, 18, 31], [9, 18, 27, 31]], 1):
        ids = [[step + row] * (3 if step == 1 else 1) for row in rows]
        np.testing.assert_allclose(model(ids, state, rows=rows), reference(ids, reference_state, rows=rows), atol=1e-3)
        assert calls.call_count == step
    for name, row in product(model.runner.signature.state, range(32)):
        np.testing.assert_allclose(state.memory.read(name, row), reference_state.memory.read(name, row), atol=1e-3)


@pytest.mark.parametrize("host", ["tensorrt", pytest.param("onnxruntime", marks=needs_provider)])
def test_scattered_rows_take_one_call_and_leave_the_others_alone(on_gpu, host, tmp_path):
    on_gpu(scattered_rows, host, tmp_path)


def choosing_in_onnxruntime(stages, folder):
    def answer(model):
        stand_in.downloads.clear()
        sampler, state = Sampler(Sampling(temperature=1.0, seed=0, logprobs=2), []), model.new_state(40)
        # Each call's logits must outlast the later calls.
        kept = [model.advance(ids, state, rows=[39, 0]) for ids in ([[1, 2], [3, 4]], [[5], [6]])]
        return [model.chooser.choose([sampler], logits)[0] for rows in kept for logits in rows]

    bundle = built(ZOO["dense"], folder, set=[f"depth={stages}"], stages=stages)
    expected = answer(archc.load(bundle))
    assert len(stand_in.downloads) == 2 * stages
    with pytest.MonkeyPatch.context() as monkeypatch:
        stand_in.pretend_torch_has_cuda(monkeypatch)
        tokens = answer(model := archc.load(bundle))
        assert not stand_in.downloads and isinstance(model([[1]]), np.ndarray)
        assert_same(tokens, expected)
        monkeypatch.setitem(sys.modules, "archc.runtime.cuda.torch_placement", None)  # as if PyTorch were missing
        assert archc.load(bundle).runner.chooser is None


@needs_provider
@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.sweep)])
def test_with_pytorch_the_cuda_provider_leaves_its_results_on_the_gpu(on_gpu, stages, tmp_path):
    on_gpu(choosing_in_onnxruntime, stages, tmp_path)


def placed(name, device, folder):
    bundle = built(spec_of(name), folder, device, target="onnx", dtype="bfloat16", cache_dtype="float8")

    class Saving(onnxruntime.SessionOptions):
        def __init__(self):
            super().__init__()
            self.optimized_model_filepath = str(folder / "placed.onnx")

    with patch.object(onnxruntime, "SessionOptions", Saving):
        archc.load(bundle, device="cuda")
    graphs = [
        onnx.load(path, load_external_data=False).graph for path in (bundle / "model.onnx", folder / "placed.onnx")
    ]
    written, kept = (
        sum(prod(weight.dims) for weight in graph.initializer if weight.data_type == BFLOAT16) for graph in graphs
    )
    assert kept == written > 0
    on_host = {node.output[0] for node in nodes(graphs[1]) if node.op_type == "MemcpyToHost"}
    readers = {node.op_type for node in nodes(graphs[1]) if on_host & set(node.input[:1])}
    assert readers <= SIZE_ARITHMETIC | {"Loop", "If"}
    assert not any(node.op_type == "GatherND" and on_host & set(node.input) for node in nodes(graphs[1]))


@needs_provider
@pytest.mark.parametrize(
    ("name", "device"), [("compressed", "cuda"), ("delta", None), *(sweep(name, "cuda") for name in FLAGSHIPS)]
)
def test_the_onnx_target_keeps_its_weights_narrow_and_sends_only_sizes_to_the_host(on_gpu, name, device, tmp_path):
    on_gpu(placed, name, device, tmp_path)


def fused_plans(name, folder):
    """A plan for each kind of node, as the `torch` target has them."""
    options, backend = Options(max_context=CONTEXT), OnnxRuntimeCuda()
    job = job_for(spec_of(name), options, folder, backend.formats, fuses_tokenwise=True, expands_latents=True)
    kinds = {name: node for node, name in CudaWriter(job).operators.items()}
    return dict(zip(kinds, compile_plans(kinds.values(), options, [89], slots=True), strict=True))


def junk(port, sizes, random, **placement):
    shape = [-(-sizes[variable] // rate) for variable, rate in port.lead] + list(port.shape)
    if port.row_bytes or port.name == SLOTS:
        shape[0] = sizes["rows" if port.row_bytes else SLOTS]
    if port.dtype in FORMATS:
        shape[-1] = RowLayout(port.dtype, shape[-1]).bytes
    array = plugin_host.guarded(shape, plugin_host.TYPES[TENSORRT_TYPES.get(port.dtype, 2)], **placement)
    if port.dtype == "int32":
        edges = [-(2**31), -1, 0, 1, sizes["tokens"] + 1, CONTEXT - 1, CONTEXT, 2**30, 2**31 - 1]
        pools = random.integers(-128, 128, shape), random.choice(edges, shape), random.integers(-(2**31), 2**31, shape)
        array[...] = np.choose(random.integers(3, size=shape), pools)
    else:
        array.view(np.uint8)[...] = random.integers(256, size=array.view(np.uint8).shape)
    return array


def on_junk(name, rounds, folder):
    plans, random = fused_plans(name, folder), np.random.default_rng(0)
    for key, plugin in plugin_host.plugins(link(plans, folder).path).items():
        for turn in range(1 if key.startswith(("tokenwise", "linear")) else rounds):
            sizes, placement = {"batch": 3, "tokens": (1, 7)[turn // 2 % 2], "wanted": 2}, {"at_start": turn % 2 == 1}
            sizes |= {"rows": (5, 1, 3)[turn % 3], SLOTS: (3, 4, 3, 2)[turn % 4]}
            inputs = [junk(port, sizes, random, **placement) for port in plans[key].inputs]
            assert plugin(inputs, allocate=partial(plugin_host.guarded, **placement)), key


@pytest.mark.parametrize(
    ("name", "rounds"), [("compressed", 4), ("sparse", 4), ("state_space", 4), *(sweep(name, 12) for name in ZOO)]
)
def test_junk_inputs_stay_between_guard_pages(on_gpu, name, rounds, tmp_path):
    on_gpu(on_junk, name, rounds, tmp_path)


def through_python(folder):
    plan = next(plan for name, plan in fused_plans("dense", folder).items() if name.startswith("pick"))
    (launcher,), (width,) = launchers([plan]), plan.outputs[0].shape
    x, wanted, out = map(plugin_host.guarded, ([2, 5, width], [2, 3], [2, 3, width]), ("f4", "i4", "f4"))
    x[...], wanted[...] = np.arange(x.size).reshape(x.shape), [[4, 0, 1], [2, 2, 3]]
    launch = partial(launcher, workspace=0, stream=0, batch=2, tokens=5, wanted=3)
    launch([x.ctypes.data, wanted.ctypes.data], [out.ctypes.data])
    np.testing.assert_array_equal(out, x[[[0], [1]], wanted])
    with pytest.raises(UnavailableError, match="aligned to 16 bytes"):
        launch([x.ctypes.data + 4, wanted.ctypes.data], [out.ctypes.data])
    with pytest.raises(UnavailableError, match="built for SM 90 and this GPU is SM 89; build with --sm 89"):
        launchers([replace(plan, schedules={90: plan.schedules[89]})])
    (launch,) = (schedule := plan.schedules[89]).launches
    newer = replace(launch, kernel=replace(launch.kernel, image=b"Cuda compilation tools, release 13.0"))
    with pytest.raises(UnavailableError, match=r"for CUDA 13 \(release 580 or later\), and this one is for CUDA 12"):
        launchers([replace(plan, schedules={89: replace(schedule, launches=[newer])})])
    (plugin,) = plugin_host.plugins(link({"pick": plan}, folder).path).values()
    assert plugin([x, wanted]) and not plugin([x, wanted[:1]])  # the batches differ


def test_the_torch_targets_entry_points_and_the_launchers_refusals(on_gpu, tmp_path):
    on_gpu(through_python, tmp_path)
