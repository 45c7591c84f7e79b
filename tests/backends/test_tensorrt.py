"""Real engines, built with no GPU, and the graph that they are built from, run in ONNX Runtime."""

from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
import pytest
import torch

import archc
from archc import blocks as b
from archc import grammar
from archc.backends.onnx_file import IR_VERSION, OPSET
from archc.backends.tensorrt import limits
from archc.backends.tensorrt.backend import BACKEND
from archc.backends.tensorrt.engine import build_engine, means_wrong_engine
from archc.backends.tensorrt.graph import EngineWriter
from archc.backends.tensorrt.layers import read_layers, require_state_in_plugins
from archc.backends.tensorrt.unpacking import unpacked
from archc.blocks.model import Layer
from archc.codegen.onnx.storage import Matrix
from archc.codegen.onnx.tensor import Dialect, Scope
from archc.errors import ArchcError, UnavailableError
from archc.graph.lower import signature
from archc.options import Options
from archc.runtime.runners.tensorrt.settings import Settings
from archc.weights.packing import pack
from tests.backends.onnx_graphs import job_for, running
from tests.building import FLAGSHIPS, python
from tests.operators.operands import random_quantized
from tests.zoo import GQA, MLP, ZOO, eager, logits, model, prompts

EXAMPLES = Path(__file__).parents[2] / "examples"
OPTIONS = Options(target="tensorrt", max_context=256, sm=(89,))
HALF = replace(OPTIONS, dtype="bfloat16", cache_dtype="bfloat16")
PLUGINS = {  # that each flagship needs besides attention
    "deepseek_v4": "append compress experts select write_ring",
    "kimi_k3": "append convolve experts recur write_ring",
    "glm_5_2": "append experts select",
    "minimax_m3": "append experts select",
    "llama4": "append experts write_ring",
    "qwen3_6": "append convolve experts recur write_ring",
    "gemma4": "append write_ring",
    "nemotron3": "append convolve experts recur write_ring",
}
SMALL = model((b.Gqa(**GQA, window=9), b.Moe(experts=4, active=2, width=32)))
CREATORS = """
import tensorrt_rtx as trt
runtime = trt.Runtime(logger := trt.Logger(trt.Logger.INTERNAL_ERROR))
runtime.engine_host_code_allowed = True
runtime.deserialize_cuda_engine(open(sys.argv[1], "rb").read())  # which stops later, if there is no driver
print(*(creator.name for creator in runtime.get_plugin_registry().all_creators if creator.plugin_namespace == "archc"))
"""
with_and_without = pytest.mark.parametrize("plugins", [True, False], ids=["plugins", "standard"])


@pytest.fixture
def rtx(monkeypatch):
    """TensorRT-RTX on a machine that shows no GPU."""
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(limits, "local_sm", lambda: None)


def assert_engine(spec, options, folder, needed):
    """The engine has a plugin layer for each such node of the graph, or none at all, and TensorRT's own products."""
    job = job_for(spec, options, folder, BACKEND.formats)
    layers = BACKEND.write(job)["layers"]
    calls = Counter(str(node.target) for node in job.graph.nodes if node.op == "call_function")
    expected = {f"plugin {name}": calls[name] for name in ["tokenwise", *needed.split()]} if options.plugins else {}
    if options.plugins and spec.tied:
        expected = {"plugin embed": 1, "plugin linear": 1} | expected
    assert {kind: count for kind, count in layers.items() if kind.startswith("plugin")} == expected
    assert ("gemm" in layers) != (options.plugins and "linear" in needed)
    assert options.plugins or "experts" not in needed or layers["cjmp"] > 0  # a loop, and not every expert
    return job


ALWAYS_BUILT = {("deepseek_v4", True), ("kimi_k3", True), ("kimi_k3", False)}


@pytest.mark.parametrize(
    ("name", "plugins"),
    [
        pytest.param(*it, marks=[pytest.mark.sweep] * (it not in ALWAYS_BUILT))
        for it in product(FLAGSHIPS, [True, False])
    ],
)
def test_each_flagship_builds(name, plugins, tmp_path, rtx):
    spec = grammar.read(EXAMPLES / f"{name}.arch").miniature()
    assert_engine(spec, replace(HALF, plugins=plugins), tmp_path, f"attend {PLUGINS[name]}")
    engine = (tmp_path / "model.engine").read_bytes()
    assert [library.read_bytes() in engine for library in tmp_path.glob("*.so")] == [True] * plugins
    if plugins:
        found = python(CREATORS, tmp_path / "model.engine", without=("archc",))
        functions = onnx.load(tmp_path / "model.onnx", load_external_data=False).functions
        assert sorted(found.stdout.split()) == sorted(function.name for function in functions), found.stderr


@pytest.mark.sweep
@with_and_without
def test_published_heads_top_k_and_expert_counts_build(plugins, tmp_path, rtx):
    def first(example, fits):
        return next(block for block in grammar.read(EXAMPLES / f"{example}.arch").blocks() if fits(block))

    experts = replace(first("kimi_k3", lambda block: block.keyword == "moe"), width=32, latent=32, shared=0)
    mixers = (
        replace(first("deepseek_v4", lambda block: getattr(block, "index", None)), q_rank=32, out_rank=32),
        first("kimi_k3", lambda block: block.keyword == "kda"),
        replace(first("glm_5_2", lambda block: block.keyword == "mla"), q_rank=32),
    )
    assert (experts.experts, mixers[0].head_dim, mixers[2].index.top) == (896, 512, 2048)
    spec = replace(SMALL, width=64, context=2**15, layers=(Layer(mixers[0], experts), *map(Layer, mixers[1:])))
    options = replace(HALF, max_context=2**15, plugins=plugins)
    assert_engine(spec, options, tmp_path, "append attend compress convolve experts recur select write_ring")


def test_packed_weights_and_a_float8_cache_build_and_so_does_the_engine_with_taps(tmp_path, rtx):
    spec, options = model((b.Gqa(**GQA, window=9), MLP)), replace(HALF, quantize="int4", cache_dtype="float8")
    job = assert_engine(spec, options, tmp_path, "attend linear write_ring")
    settings = limits.settings_for(job.graph, job.options)
    build_engine(tmp_path, tmp_path / "taps.engine", settings, *tmp_path.glob("*.so"), taps=True)
    assert next(iter(signature(job.graph).taps)).encode() in (tmp_path / "taps.engine").read_bytes()


def written(spec, options, folder):
    job = job_for(spec, options, folder, BACKEND.formats)
    EngineWriter(job, Settings("tensorrt_rtx", [89], 8, 256, [])).write()
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    return running(job, {})


@with_and_without
@pytest.mark.parametrize("name", ZOO)
def test_the_graph_that_tensorrt_is_given_matches_eager(name, plugins, tmp_path):
    graph, ids = written(ZOO[name], replace(OPTIONS, plugins=plugins), tmp_path), prompts()
    assert bool(onnx.load(tmp_path / "model.onnx", load_external_data=False).functions) == plugins
    np.testing.assert_allclose(logits(graph, ids, "ragged"), logits(eager(ZOO[name]), ids), atol=1e-4)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_packed_weights_match_eager(quantize, tmp_path):
    graph, ids = written(SMALL, replace(OPTIONS, quantize=quantize), tmp_path), prompts(length=9)
    np.testing.assert_allclose(logits(graph, ids), logits(eager(SMALL, quantize=quantize), ids), atol=1e-4)


@pytest.mark.parametrize(
    "format", ["int8", "fp8", "fp4", "int4-float16-g128-zero", "int8-float32-g16-zero", "fp4-float8-g16-global"]
)
def test_a_plugins_portable_form_reads_packed_rows(format):
    matrix = random_quantized(format, (5, 150), torch.Generator().manual_seed(0))
    scope = Scope(gs.Graph(opset=OPSET, ir_version=IR_VERSION), Dialect(most_tokens=1))
    rows = scope.input("uint8", tuple(pack(matrix).shape))
    scope.graph.outputs = [unpacked(Matrix(rows, (5, 150), format)).load().variable]
    scope.graph.outputs[0].dtype = np.float32
    session = onnxruntime.InferenceSession(gs.export_onnx(scope.graph).SerializeToString())
    (read,) = session.run(None, {rows.variable.name: pack(matrix).numpy()})
    rounding = 2**-22 if "global" in format else 0  # of two products, which are taken in another order
    np.testing.assert_allclose(read, matrix.dequantize(), rtol=rounding)


def test_with_no_gpu_a_build_is_not_executed_and_verify_cannot_be_done(tmp_path, rtx, monkeypatch):
    def no_gpu():
        raise UnavailableError("there is no NVIDIA GPU and driver here")

    monkeypatch.setattr("archc.runtime.cuda.device.Gpu", no_gpu)
    said, source = [], tmp_path / "small.arch"
    monkeypatch.setattr("archc.progress.Progress.say", lambda _, line: said.append(line))
    source.write_text(grammar.render(replace(model((None, MLP)), label="small")))
    bundle = archc.build(source, tmp_path / "bundle", target="tensorrt", plugins=False)
    assert said[-1].startswith("built, not executed: the engine is for SM 89, and there is no NVIDIA GPU")
    with pytest.raises(UnavailableError) as caught:
        archc.verify(bundle)
    assert caught.value.exit_status == 3


@pytest.mark.parametrize(
    ("spec", "changes", "message"),
    [
        (model((b.Gqa(**GQA, index=b.Dsa(heads=2, head_dim=8, top=4000)),)), {}, "3,840; build with plugins"),
        (SMALL, {"quantize": "int8"}, "int8 experts; build with plugins"),
        (SMALL, {"quantize": "int4"}, "signed scales; build with plugins"),
        (SMALL, {"cache_dtype": "float8"}, "float8 cache; build with plugins"),
        (SMALL, {"sm": (90,)}, r"SM 90 must be built on such a GPU, after `pip install \".\[tensorrt\]\"`"),
    ],
)
def test_limits_are_refused_before_any_work(spec, changes, message, tmp_path, rtx):
    options = replace(OPTIONS, **{"max_context": 4096, "plugins": False} | changes)
    with pytest.raises(ArchcError, match=message):
        BACKEND.check(options)
        BACKEND.write(job_for(spec, options, tmp_path, BACKEND.formats))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("absent", ["tensorrt_rtx", "triton"])
def test_a_missing_package_names_its_extra(absent, monkeypatch):
    monkeypatch.setattr(limits, "installed", lambda name: name not in ("tensorrt", absent))
    with pytest.raises(UnavailableError, match=r'pip install ".\[tensorrt-rtx\]"'):
        BACKEND.check(OPTIONS)


def test_an_input_that_tensorrt_drops_fails_the_build(tmp_path, rtx):
    job = job_for(model((None, MLP)), replace(OPTIONS, plugins=False), tmp_path)
    settings = limits.settings_for(job.graph, job.options)
    assert sorted(settings.unread) == ["lengths", "past"]
    EngineWriter(job, settings).write()
    with pytest.raises(ArchcError, match=r"would be wrong.*past"):
        build_engine(tmp_path, tmp_path / "model.engine", replace(settings, unread=["lengths"]))
    assert means_wrong_engine("Unused Input: nonpad_kv_seqlen", settings.unread)


def test_an_engine_in_which_tensorrt_itself_touches_state_fails_the_build(tmp_path, rtx):
    job = job_for(model((b.Gqa(**GQA, window=9), MLP)), HALF, tmp_path)
    details, state = BACKEND.write(job), next(iter(signature(job.graph).state))
    graph = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    graph.graph.node.append(onnx.helper.make_node("Neg", [state], ["negated"]))
    graph.graph.output.append(onnx.helper.make_tensor_value_info("negated", onnx.TensorProto.BFLOAT16, None))
    (tmp_path / "model.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(ArchcError, match=f"gave the state `{state}` to its own layer"):
        build_engine(tmp_path, tmp_path / "other", Settings(**details["settings"]), tmp_path / details["library"])


def test_the_listing_is_checked_in_every_profile_and_must_show_all_state():
    line = "Name: {0}, LayerType: {1}, Inputs: [ {{ Name: {2}, Datatype: Half }}], Outputs: [ {{ Name: {3}, Data }}]\n"
    safe = line.format("append_0", "PluginV3", "keys", "keys.next") + line.format("cast", "kgen", "keys_like", "y")
    copied = line.format("copy [profile 1]", "Reformat", "x", "keys.next [profile 1]")
    require_state_in_plugins(read_layers(safe), ["keys"])
    with pytest.raises(ArchcError, match=r"`keys\.next` to its own layer `copy \[profile 1\]`"):
        require_state_in_plugins(read_layers(safe + copied), ["keys"])
    with pytest.raises(ArchcError, match="does not show the state `values`"):
        require_state_in_plugins(read_layers(safe), ["keys", "values"])


def test_a_graph_that_tensorrt_cannot_parse_is_an_error(tmp_path, rtx):
    (tmp_path / "model.onnx").write_bytes(b"not a graph")
    with pytest.raises(ArchcError, match="TensorRT could not build the engine"):
        build_engine(tmp_path, tmp_path / "model.engine", Settings("tensorrt_rtx", [89], 8, 256, []))
