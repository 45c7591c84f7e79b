"""Faults in rows and experts that no prompt touches."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import archc
from archc import blocks as b
from archc import grammar, passes
from archc.blocks.model import Layer, Model
from archc.bundle import Bundle
from archc.codegen.cpu.packing import pack, panel_bytes
from archc.sources import reference
from archc.verification.weights.audit import audit
from archc.verification.weights.layouts import layouts
from archc.verification.weights.stored import Stored, stored_tensors
from archc.weights import recipes
from archc.weights.formats import FORMATS
from archc.weights.quantize import Quantized
from tests.verification.faults import LAYER, MLP, build_with, weight

MOE = b.Moe(experts=6, active=2, width=40, score="sigmoid", router_bias=True)
ATTENTION = b.Gqa(heads=2, kv_heads=1, head_dim=16, rope=b.Rope())
SPEC = Model(vocab=1001, width=64, context=8, tied=True, layers=(Layer(ATTENTION, MLP), Layer(None, MOE)), label="m")
BUILDS = [
    {"target": "onnxruntime"},
    {"target": "onnxruntime", "dtype": "bfloat16", "stages": 2},
    {"target": "onnx", "dtype": "float16"},
    {"target": "onnx", "quantize": "int4"},
    {"target": "torch", "dtype": "bfloat16", "quantize": "int4"},
    pytest.param({"target": "onnxruntime", "quantize": "int4"}, marks=pytest.mark.sweep),
    pytest.param({"target": "onnxruntime", "quantize": "int8", "activations": "int8"}, marks=pytest.mark.sweep),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its source, and weights under which expert 4 is never chosen."""
    (arch := tmp_path_factory.mktemp("model") / "m.arch").write_text(grammar.render(SPEC))
    tensors = archc.module(arch, size="full").state_dict()
    tensors[f"layers.{LAYER}.ffn.router_bias"][4] = -2
    save_file(tensors, weights := arch.with_name("weights.safetensors"))
    return arch, {"size": "full", "weights": weights}


def audited(path):
    bundle = Bundle.open(path)
    return audit(bundle, *reference(bundle), bundle.details.get("cuts", ()), lambda _: None)


def times(index, factor):
    return lambda tensor: tensor.index_copy(0, torch.tensor([index]), tensor[index : index + 1] * factor)


def spoil(graph):
    weight("ffn.experts.down", times(4, -30))(graph)
    weight("embedding", times(1000, 0), scope="")(graph)


@pytest.mark.parametrize("options", BUILDS, ids=lambda options: "-".join(map(str, options.values())))
def test_every_row_is_read_back_and_only_the_wrong_ones_fail(options, model, tmp_path, monkeypatch):
    monkeypatch.setattr(recipes, "PIECE", 5000)  # so that a weight is several pieces, which end inside panels
    covered, mismatches = audited(build_with(spoil, model[0], tmp_path, **model[1], **options))
    assert covered.unread == []
    assert {(mismatch.weight, mismatch.tokens) for mismatch in mismatches} == {
        ("embedding[1000]", 1),
        ("layers.1.ffn.experts.down[4][0]", 64),
    }


def test_a_build_fails_on_a_pass_that_spoils_an_expert_which_is_never_chosen(model, tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "PASSES", (lambda graph, _: spoil(graph), *passes.PASSES))
    with pytest.raises(archc.MismatchError, match=r"layer 1, `layers.1.ffn.experts.down\[4\]\[0\]` .* off by 31 "):
        archc.build(model[0], tmp_path / "bundle", target="onnx", **model[1])


def test_weights_that_were_changed_with_their_hashes_fail(model, tmp_path):
    bundle = Bundle.open(archc.build(model[0], tmp_path / "bundle", target="onnx", verify=False, **model[1]))
    (experts,) = (tensor for tensor in stored_tensors(bundle) if tensor.name.endswith("experts.up"))
    with experts.path.open("r+b") as file:
        file.seek(experts.offset + experts.length // 6 * 5 - 4)
        file.write(b"\xff" * 4)
    (bundle.path / "manifest.json").unlink()
    bundle.save({})
    report = archc.verify(bundle.path, cases=["split"])
    assert [mismatch.weight for mismatch in report.mismatches] == ["layers.1.ffn.experts.up[4][39]"]
    assert "NaN or infinite" in report.summary()
    assert report.reproduce(report.mismatches[0]) == f"archc verify {bundle.path}"


@pytest.mark.parametrize(
    ("storage", "operand"),
    [
        *((dtype, dtype) for dtype in ("float32", "float16", "bfloat16")),
        ("bfloat16", "float32"),
        *((storage, operand) for storage in ("int8", "int4") for operand in ("float32", "int8")),
        *((storage, "float32") for storage in ("fp8", "int4-float16-g128-zero", "fp4-float8-g16-global")),
    ],
)
@pytest.mark.parametrize("shape", [(70, 136), (3, 70, 136), (3, 2, 70, 136)])
def test_each_layout_of_panels_reads_back(storage, operand, shape, tmp_path):
    torch.manual_seed(0)
    if format := FORMATS.get(storage):
        low = -8 if format.code == "int4" else 0 if format.code in ("fp4", "fp8") else -127
        groups = (*shape[:-1], format.groups(shape[-1]))
        codes, scales = torch.randint(low, 8, shape, dtype=torch.int8), torch.randint(1, 9, groups).float()
        matrix = Quantized(storage, codes, scales)
        matrix = replace(matrix, zeros=torch.randint(8, groups, dtype=torch.int8)) if format.zero_point else matrix
        matrix = replace(matrix, global_scales=torch.rand(*shape[:-1], 1)) if format.global_scale else matrix
    else:
        matrix = torch.randn(shape).to(getattr(torch, storage))
    (path := tmp_path / "weights").write_bytes(data := pack(matrix, 32, operand).numpy().tobytes())
    tensor = Stored("w.panels", path, 0, len(data), len(data) // panel_bytes(shape[-1], storage, 32))
    values, start = Quantized.dequantize if format else torch.clone, shape[0] // 2
    readings = (values(layout.read(start, shape[0])) for layout in layouts(tensor, {}, shape, storage))
    assert sum(torch.equal(reading, values(matrix)[start:]) for reading in readings) == 1
