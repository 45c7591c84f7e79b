"""Faults planted in another tool's graph: each fails, and is named with its block and the graph's nodes there."""

import json
from xml.etree import ElementTree

import onnx
import pytest

import archc
from tests.building import cli
from tests.verification.exports import TRACER_WARNINGS, export, place, write_llama

pytestmark = TRACER_WARNINGS

MIXER, FFN = "global", "dense"
# The fault, its layer, the block that has it, a part of the name of a node there, and a case that shows it.
FAULTS = [
    ("a scaled matrix", 1, FFN, "layers.1/mlp/down_proj/MatMul", "one-shot"),
    ("another activation", 0, FFN, "layers.0/mlp/act_fn", "split"),
    ("the feed-forward's epsilon", 2, FFN, "layers.2/post_attention_layernorm/Add", "split"),
    ("the mixer's epsilon", 1, MIXER, "layers.1/input_layernorm/Add", "split"),
    ("the last epsilon", 3, "head", "/norm/Add", "split"),
    ("a scaled embedding", 0, "embedding", "embed_tokens/Gather", "split"),
    ("a transposed matrix", 1, MIXER, "layers.1/self_attn/o_proj/MatMul", "ragged"),
    ("a transposed query matrix", 2, MIXER, "layers.2/self_attn/q_proj/MatMul", "one-shot"),
    ("a window that the model lacks", 1, MIXER, "layers.1/self_attn/Softmax", "one-shot"),
    ("sees the next token", 2, MIXER, "layers.2/self_attn/Softmax", "one-shot"),
    ("ignores the mask", 1, MIXER, "layers.1/self_attn/Softmax", "left-padded"),
    ("ignores the positions", 2, MIXER, "rotary_emb", "offset"),
    ("ignores the positions", 1, MIXER, "rotary_emb", "right-padded"),
    ("positions that start again at each call", 1, MIXER, "rotary_emb", "token-by-token"),
    ("a table too short", 2, MIXER, "rotary_emb", "one-shot"),
    ("a stale cache", 1, MIXER, "layers.1/self_attn/Concat", "resumed"),
    ("a cache that does not grow", 2, MIXER, "layers.2/self_attn/Concat", "token-by-token"),
    ("reads the first row's cache", 1, MIXER, "layers.1/self_attn/Expand", "batch"),
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("every_case", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize(("fault", "layer", "block", "node", "case"), FAULTS, ids=[row[0] for row in FAULTS])
def test_a_fault_is_named_with_its_block(llama, fault, layer, block, node, case, every_case, tmp_path):
    path = export(tmp_path / "model.onnx", llama[1], fault, layer % 3)
    report = archc.verify(path, source=llama[0], cases=[] if every_case else [case])
    assert set(map(place, report.mismatches)) == {(layer, block)}, report.summary()
    nodes = report.mismatches[0].nodes
    assert any(node in name for name in nodes), nodes
    assert not any(f"layers.{other}/" in name for name in nodes for other in {0, 1, 2} - {layer})


def test_a_window_one_too_long_is_named_at_its_boundary(tmp_path):
    _, model = write_llama(tmp_path, model_type="mistral", sliding_window=12)
    path = export(tmp_path / "model.onnx", model, "a window one too long", 1)
    first = archc.verify(path, source=tmp_path, cases=["split"]).mismatches[0]
    assert (first.layer, first.position, len(first.blocks)) == (1, 12, 1)


def test_only_padding_and_offsets_show_a_graph_that_ignores_its_mask_and_positions(llama, tmp_path):
    report = archc.verify(export(tmp_path / "model.onnx", llama[1], "ignores both"), source=llama[0])
    assert {mismatch.case for mismatch in report.mismatches} == {"left-padded", "right-padded", "offset"}


def test_every_report_has_the_block_and_its_nodes_whatever_their_names(llama, tmp_path, capsys):
    model = onnx.load(path := export(tmp_path / "model.onnx", llama[1], "a scaled matrix", 1))
    kept = {value.name for value in (*model.graph.input, *model.graph.output, *model.graph.initializer)} | {""}
    names = {}
    for index, node in enumerate(model.graph.node):
        node.name = "<b>" if node.name.endswith("layers.1/mlp/down_proj/MatMul") else f"n{index}"
        for values in (node.input, node.output):
            values[:] = [name if name in kept else names.setdefault(name, f"v{len(names)}") for name in values]
    onnx.save(model, path, save_as_external_data=True)
    command = "verify", path, "--source", llama[0], "--case", "one-shot"
    status, summary, _ = cli(capsys, *command, "--junit", tmp_path / "j.xml", "--report", tmp_path / "r.html")
    failure, page = ElementTree.parse(tmp_path / "j.xml").find(".//failure"), (tmp_path / "r.html").read_text()
    assert status == 1 and "<b>" not in page
    for text in (summary, failure.get("message"), page.replace("&lt;b&gt;", "<b>")):
        assert "layer 1, position 0" in text and f"in `{FFN}`" in text and "<b>" in text
    (found,) = json.loads(cli(capsys, *command, "--json")[1])["mismatches"]
    assert (found["layer"], found["blocks"][0]["name"]) == (1, FFN) and "<b>" in found["nodes"]
    assert all(node in failure.text and f"<code>{node}</code>" in page for node in set(found["nodes"]) - {"<b>"})


def test_the_caches_bound_a_fault_in_a_branch_whose_values_cannot_be_read(llama, tmp_path):
    """optimum's merged decoders are like this."""
    model = onnx.load(path := export(tmp_path / "model.onnx", llama[1], "a scaled matrix", 1))
    graph, helper = model.graph, onnx.helper
    outputs = [value.name for value in graph.output]
    for node in graph.node:
        for values in (node.input, node.output):
            values[:] = [f"inner.{name}" if name in outputs else name for name in values]
    branch = helper.make_graph(graph.node, "branch", [], [onnx.ValueInfoProto(name=f"inner.{x}") for x in outputs])
    del graph.node[:]
    graph.node.append(helper.make_node("If", ["use_cache_branch"], outputs, then_branch=branch, else_branch=branch))
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    onnx.save(model, path)
    report = archc.verify(path, source=llama[0], cases=["split"])
    assert place(report.mismatches[0]) == (1, MIXER, FFN, MIXER), report.summary()
    assert "only the caches of values bound the fault" in report.summary()
