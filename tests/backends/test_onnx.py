from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
import pytest
import torch

from archc import blocks as b
from archc.backends.onnx import BACKEND, StandardWriter
from archc.backends.onnx_file import IR_VERSION, OPSET
from archc.codegen.onnx import storage
from archc.codegen.onnx.tensor import Dialect, Scope
from archc.errors import ArchcError
from archc.options import Options
from archc.plugins.cache.definition import narrowed
from archc.runtime.model import Model, feed
from archc.verification.reference.eager import Reference, reference_graph
from archc.weights.source import Seeded
from tests.backends.onnx_graphs import job_for, nodes, running
from tests.operators.operands import random_quantized
from tests.zoo import GQA, MLP, SCHEDULES, ZOO, eager, logits, model, prompts

OPTIONS = Options(target="onnx", max_context=150)


def built(spec, folder, options=OPTIONS, source=None, **settings):
    job = job_for(spec, options, folder, BACKEND.formats, source)
    details = BACKEND.write(job)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    return running(job, details, **settings)


def assert_same_state(got, expected, names):
    for name in names:
        np.testing.assert_allclose(got.memory.array(name), expected.memory.array(name), atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", ZOO)
def test_logits_and_state_match_eager_up_to_a_full_context(name, tmp_path):
    bundle, reference, ids = built(ZOO[name], tmp_path), eager(ZOO[name], options=OPTIONS), prompts(length=150)
    assert {node.domain for node in nodes(onnx.load(tmp_path / "model.onnx", load_external_data=False).graph)} == {""}
    expected = logits(reference, ids)
    for schedule in SCHEDULES:
        np.testing.assert_allclose(logits(bundle, ids, schedule), expected, atol=1e-4, err_msg=schedule)

    states = bundle.new_state(2), reference.new_state(2)
    for rows in ([ids[0, :140], ids[1, :3]], [[], ids[1, 3:50]], [ids[0, 140:], ids[1, 50:99]]):
        got, wanted = bundle.step(rows, states[0]), reference.step(rows, states[1])  # padded, with an idle row
        np.testing.assert_allclose(got["logits"][1], wanted["logits"][1], atol=1e-4)
        assert_same_state(*states, bundle.runner.signature.state)


@pytest.mark.parametrize(
    ("name", "most_tokens", "block"),  # a block of 10 divides the cache's capacity, and one of 8 does not
    [*product(["dense", "compressed", "sparse"], [None, 128], [10]), ("dense", None, 8)],
)
def test_loops_of_many_pieces_change_nothing(name, most_tokens, block, tmp_path, monkeypatch):
    monkeypatch.setattr("archc.plugins.attend.portable.KEYS", 20)
    monkeypatch.setattr("archc.plugins.select.portable.ENTRIES", 14)
    for name_of_limit, limit in (("QUERIES", 7), ("SCORES", 1000), ("GATHERED", 1000), ("BLOCK", block)):
        monkeypatch.setattr(f"archc.plugins.attend.portable_causal.{name_of_limit}", limit)
    job, ids = job_for(ZOO[name], OPTIONS, tmp_path), prompts(length=101)
    StandardWriter(job, Dialect(most_tokens=most_tokens, room=1024)).write()
    bundle, expected = running(job, {}), logits(eager(ZOO[name]), ids)
    for schedule in ("ragged", "token by token")[: 1 + (name == "dense")]:
        np.testing.assert_allclose(logits(bundle, ids, schedule), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "quantize"),
    [("bfloat16", "bfloat16", None), ("float16", "float16", "int8"), ("float32", "float8", "int4")],
)
def test_narrow_storage_matches_eager_on_the_same_rounding(dtype, cache_dtype, quantize, tmp_path):
    options, ids = replace(OPTIONS, dtype=dtype, cache_dtype=cache_dtype, quantize=quantize), prompts(length=45)
    expected = logits(eager(ZOO["shared"], options=options, quantize=quantize), ids)
    # An entry that lies between two of a cache's values may round either way.
    np.testing.assert_allclose(logits(built(ZOO["shared"], tmp_path, options), ids, "ragged"), expected, atol=2e-3)


def test_float8_rounds_ties_and_overflow_as_torch_does():
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    x = torch.cat([levels, (levels[1:] + levels[:-1]) / 2, torch.tensor([460.0, 1e9])])
    x = torch.cat([x, -x])
    scope = Scope(gs.Graph(opset=OPSET, ir_version=IR_VERSION), Dialect())
    result = storage.widened(storage.narrowed(scope.input("float32", x.shape), "uint8")).variable
    result.dtype, scope.graph.outputs = np.float32, [result]
    session = onnxruntime.InferenceSession(gs.export_onnx(scope.graph).SerializeToString())
    (got,) = session.run(None, {scope.graph.inputs[0].name: x.numpy()})
    np.testing.assert_array_equal(got, narrowed(x, torch.float8_e4m3fn).float())


@pytest.mark.parametrize("name", ["compressed", "sparse", "state_space"])
def test_a_context_shorter_than_every_window_rate_and_top_k(name, tmp_path):
    options, ids = replace(OPTIONS, max_context=2), prompts(length=2)
    got = logits(built(ZOO[name], tmp_path, options), ids, "token by token")
    np.testing.assert_allclose(got, logits(eager(ZOO[name], options=options), ids), atol=1e-4)


class Stored(Seeded):
    """Matrices as a quantised checkpoint holds them."""

    def __init__(self, stored_as):
        super().__init__(0)
        self.stored_as = stored_as

    def format(self, weight):
        return self.stored_as if weight.role == "matrix" else None

    def read_quantized(self, weight, start, stop):
        whole = random_quantized(self.stored_as, weight.shape, torch.Generator().manual_seed(len(weight.name)))
        return replace(whole, scales=whole.scales / (1 if whole.zeros is None else 8)).map_rows(lambda x: x[start:stop])

    def read(self, weight, start, stop):
        if self.format(weight):
            return self.read_quantized(weight, start, stop).dequantize()
        return super().read(weight, start, stop)


@pytest.mark.parametrize("stored_as", ["fp8", "fp4", "fp4-float8-g16-global"])
def test_a_checkpoints_own_formats_stay_narrow(stored_as, tmp_path):
    spec, source = model((b.Gqa(**GQA), b.Moe(experts=4, active=2, width=150, shared=1))), Stored(stored_as)
    ids = prompts(length=9)
    got = logits(built(spec, tmp_path, source=source), ids)
    np.testing.assert_allclose(got, logits(eager(spec, source), ids), atol=1e-4)
    weights = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph.initializer
    assert {it.name: it.data_type for it in weights}["layers.0.ffn.experts.up"] == onnx.TensorProto.UINT8


def stock_operators(folder):
    """How many of each operator are left once a session with default options has optimised the graph."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    return Counter(node.op_type for node in nodes(onnx.load(folder / "optimized.onnx", load_external_data=False).graph))


MIXTURE = model((b.Gqa(**GQA), b.Moe(experts=4, active=2, width=151, shared=1)))


@pytest.mark.parametrize("stored_as", ["int4-float16-g64-zero", "int4-float8-g16-global", "int8-float32-g128-zero"])
def test_a_checkpoints_own_integers_are_fused_and_stay_exact(stored_as, tmp_path):
    source, ids = Stored(stored_as), prompts(length=9)
    got = logits(built(MIXTURE, tmp_path, source=source), ids, "ragged")
    np.testing.assert_allclose(got, logits(eager(MIXTURE, source), ids), atol=1e-4)
    operators = stock_operators(tmp_path)
    assert (operators["MatMulNBits"], operators["DequantizeLinear"]) == (2 + 4 * 3 + 2, 0)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantised_products_are_fused_and_round_as_the_reference_does(quantize, tmp_path):
    options, ids = BACKEND.adopt(replace(OPTIONS, quantize=quantize)), prompts(length=9)
    bundle = built(MIXTURE, tmp_path, options)
    loaded = logits(bundle, ids)
    bundle.runner.session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    got = logits(bundle, ids)
    np.testing.assert_allclose(loaded, got, atol=1e-5)
    operators = stock_operators(tmp_path)
    values_apart = quantize == "int4"  # the shared values are int8, and so a product of their own
    assert (operators["MatMulNBits"], operators["DequantizeLinear"]) == (2 + values_apart + 4 * 3 + 2 + 1, 0)
    rounding = Model(Reference(reference_graph(MIXTURE, options), Seeded(0), options), options.max_context)
    references = rounding, eager(MIXTURE, quantize=quantize)
    # A tie that falls the other way moves some tokens, so the median is what shows the same rounding.
    alike, unrounded = (np.median(np.abs(got - logits(reference, ids))) for reference in references)
    assert alike < 1e-5 and unrounded > 1e-3


def test_a_plain_layer_is_standard_operators_under_its_own_name(tmp_path):
    BACKEND.write(
        job_for(model(*[(b.Gqa(**GQA, rope=b.Rope()), MLP)] * 3), replace(OPTIONS, graph_only=True), tmp_path)
    )
    every = list(nodes(onnx.load(tmp_path / "model.onnx").graph))
    mixer = Counter(node.op_type for node in every if node.name.startswith("layers.1/mixer/"))
    assert (mixer["RMSNormalization"], mixer["RotaryEmbedding"], mixer["Attention"], mixer["Split"]) == (1, 2, 2, 1)
    folders = {node.name.partition("/")[0] for node in every}
    assert folders == {"inputs", "embedding", "layers.0", "layers.1", "layers.2", "final", "logits"}


def test_a_call_in_which_every_row_is_idle_writes_nothing(tmp_path):
    runner = built(model((b.Gqa(**GQA), MLP)), tmp_path).runner
    memory = runner.allocate(1)
    for ids in ([1], [1, 2]):
        inputs = feed([np.array(ids)], np.zeros(1, np.int32), all_logits=False) | {"lengths": [0]}
        assert np.isfinite(runner.step(inputs, memory)["logits"]).all()
    assert not any(memory.array(name).any() for name in runner.signature.state)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"input_ids": [[1, 97]]}, "token ids must be from 0 to 96"),
        ({"input_ids": [[-1, 2]]}, "token ids must be from 0 to 96"),
        ({"past": [149]}, "the context is full"),
        ({"past": [-1]}, "the context is full"),
        ({"lengths": [3]}, "`lengths` must be from 0 to the number of tokens"),
        ({"wanted": [[2]]}, "`wanted` is out of range"),
        ({"slots": [1]}, "`slots` must name"),
        ({"slots": [-1]}, "`slots` must name"),
        ({"slots": [0, 0]}, "`slots` must name"),
    ],
)
def test_the_graph_itself_refuses_bad_input(changed, message, tmp_path):
    runner = built(model((b.Gqa(**GQA, window=5), MLP)), tmp_path).runner
    memory = runner.allocate(1)
    with pytest.raises(ArchcError, match=message):
        runner.step(feed([np.array([1, 2])], np.zeros(1, np.int32), all_logits=False) | changed, memory)
    assert not any(memory.array(name).any() for name in runner.signature.state)


def test_layers_share_their_arithmetic_on_sizes(tmp_path):
    layers = (b.GatedDeltaNet(key_heads=2, value_heads=2, head_dim=12), MLP), (b.Gqa(**GQA), MLP)

    def ranges(repeats):
        (folder := tmp_path / str(repeats)).mkdir()
        BACKEND.write(job_for(model(*layers * repeats), replace(OPTIONS, graph_only=True), folder))
        return sum(node.op_type == "Range" for node in onnx.load(folder / "model.onnx").graph.node)

    assert ranges(3) == ranges(1) > 0


def test_the_same_job_gives_the_same_bytes(tmp_path):
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        BACKEND.write(job_for(ZOO["compressed"], OPTIONS, folder))
    assert (tmp_path / "a/model.onnx").read_bytes() == (tmp_path / "b/model.onnx").read_bytes()


def test_without_weights_they_are_inputs(tmp_path):
    BACKEND.write(job_for(ZOO["sparse"], replace(OPTIONS, graph_only=True), tmp_path))
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert "layers.1.ffn.experts.up" in {it.name for it in graph.input}
    assert not list(tmp_path.glob("*.bin"))
