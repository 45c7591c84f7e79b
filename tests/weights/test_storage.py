"""Which weights `--quantize` stores in which format, and that a tied embedding is stored once."""

from dataclasses import replace

import pytest
import torch

import archc
from archc import blocks as b
from archc import grammar
from archc.backends.base import Backend
from archc.bundle import Bundle
from archc.cost import Ledger
from archc.graph.lower import lower
from archc.ir.types import Weight
from archc.options import Options
from archc.plugins.tokenwise import embed
from archc.verification.weights.stored import stored_tensors
from archc.weights.recipes import Original
from archc.weights.source import Source
from tests.operators.case import Case
from tests.operators.forms import CPU_KERNELS, OWN
from tests.operators.operands import random_quantized
from tests.zoo import MLP, model

GQA = b.Gqa(heads=2, kv_heads=1, head_dim=16)
TIED = replace(model((GQA, MLP), tied=True), context=16)


def sensitive(spec):
    weights = lower(spec, Options(quantize="int4", mixed_int4=True)).find_nodes(op="get_attr")
    return [node.target for node in weights if node.meta["recipe"].role == "sensitive"]


def test_values_that_heads_share_keep_eight_bits():
    assert sensitive(model((GQA, MLP), (b.Mha(heads=2, head_dim=16), MLP))) == ["layers.0.mixer.v"]


@pytest.mark.parametrize(("own", "rounded"), [(None, "int8"), ("fp8", "int8"), ("int8", None), ("fp4", None)])
def test_a_sensitive_matrix_that_the_checkpoint_has_in_few_bits_is_left_alone(own, rounded):
    source = Source()
    source.format = lambda weight: own
    assert Original.of(Weight("v", (8, 32), "sensitive")).rounded_to(source, "int4") == rounded


@pytest.mark.parametrize(
    ("stored", "activations"), [("int8", None), ("int8", "int8"), ("int8-float16-g64-zero-global", None)]
)
def test_the_cpu_looks_rows_up_in_packed_panels(stored, activations):
    case = Case(Options(cpu=OWN, quantize="int8", activations=activations), (0, 11))
    table, ids = random_quantized(stored, (150, 75), case.random), torch.arange(149, -1, -14).int()[None]
    (got,) = CPU_KERNELS.run(case, embed(case.given(ids), case.weight(table, stored)).node, [(1, 11, 75)])
    torch.testing.assert_close(got, table.dequantize()[ids], rtol=1e-6, atol=0)


def built(folder, **flags):
    (folder / "m.arch").write_text(grammar.render(TIED))
    return Bundle.open(archc.build(folder / "m.arch", folder / "out", size="full", quantize="int4", **flags))


def tables(bundle):
    return sum(tensor.name.startswith("embedding") for tensor in stored_tensors(bundle))


@pytest.mark.parametrize(
    "flags",
    [
        {"target": "torch"},
        pytest.param({"target": "onnxruntime"}, marks=pytest.mark.sweep),
        pytest.param({"target": "onnxruntime", "activations": "int8"}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_a_tied_embedding_is_stored_once(tmp_path, flags):
    bundle = built(tmp_path, **flags)
    assert tables(bundle) == 1
    once, twice = (Ledger(TIED, replace(bundle.options, packed_lookups=packed)).total() for packed in (True, False))
    assert twice.weight_bytes - once.weight_bytes == 4 * TIED.vocab * TIED.width


def test_a_bundle_with_the_earlier_storage_verifies(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Backend, "adopt", lambda backend, options: options)
        bundle = built(tmp_path, target="torch", verify=False)
    assert tables(bundle) == 2 and not bundle.options.mixed_int4
    assert archc.verify(bundle.path, cases=["repeated"]).passed
