"""Bundles that keep an adapter apart from its base, and the check of the adapter's own effect."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import archc
from archc import passes
from archc.bundle import Bundle
from archc.bundle.manifest import MANIFEST
from archc.checkpoints.adapters.merged import Merged
from archc.codegen.gpu.nodes import storage
from archc.compiler.subject import choose
from archc.graph.eager import Eager, torch_dtype
from archc.graph.lower import GraphRecorder, lower
from archc.options import Options
from archc.passes import Context, optimize
from archc.runtime.model import Model
from archc.testing import assert_verified
from archc.weights.formats import FORMATS
from tests import lyon
from tests.checkpoints import quantizers
from tests.checkpoints.test_adapters import CASES, IDS, RARER_CASES, assert_close, module_logits, write_adapter
from tests.checkpoints.test_next import Interpreted
from tests.zoo import logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")
sweep = pytest.mark.sweep
ROUTED = "every projection and the router"
KINDS = CASES | RARER_CASES


def build(folder, source="adapter", **flags):
    flags = {"target": "onnx", "dtype": "bfloat16", "max_context": 64, "verify": False} | flags
    return archc.build(folder / source, folder / f"{source}.bundle", **flags)


def lightly_tuned(folder, **settings):
    """A base in bfloat16, and an adapter whose changes are mostly less than the spacing of its numbers."""
    write_adapter(folder, spread=2e-4, **{"target_modules": "all-linear"} | settings)
    tensors, _ = quantizers.read(folder / "base")
    rounded = {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    (folder / "base" / "model.safetensors").unlink()
    save_file(rounded, folder / "base" / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    return lightly_tuned(tmp_path_factory.mktemp("light"))


def kept(actual, folder):
    """How much of the adapter's effect on the logits these have."""
    base = module_logits(folder / "base")
    effect = module_logits(folder / "adapter") - base
    return ((actual - base) * effect).sum() / np.square(effect).sum()


def as_merged(monkeypatch):
    """Build as releases did that merged an adapter and then rounded."""
    monkeypatch.setattr(Merged, "apart", False)


@pytest.mark.parametrize("target", ["onnx", "torch"])
def test_bfloat16_keeps_a_light_adapter(target, light):
    bundle = build(light, target=target, cache_dtype="float32", stages=2)
    assert kept(logits(archc.load(bundle, device="cpu"), IDS), light) == pytest.approx(1, abs=0.01)
    assert "adapter's own effect" in assert_verified(bundle, quick=True, device="cpu").summary()


def test_a_merged_bundle_that_lost_its_adapter_fails(light, monkeypatch):
    with monkeypatch.context() as patch:
        as_merged(patch)
        bundle = build(light, cache_dtype="float32")
    mark_as_merged(bundle)
    assert kept(logits(archc.load(bundle), IDS), light) < 0.7
    assert {mismatch.check for mismatch in archc.verify(bundle, quick=True).mismatches} == {"adapter"}


def mark_as_merged(path):
    bundle = Bundle.open(path)
    (path / MANIFEST).unlink()
    replace(bundle, weights=replace(bundle.weights, adapter_apart=False)).save({})


@pytest.mark.parametrize("flags", [{"dtype": "float32"}, {"quantize": "int4"}], ids=str)
def test_a_merged_bundle_that_is_close_still_verifies(flags, tmp_path, monkeypatch):
    write_adapter(tmp_path)
    with monkeypatch.context() as patch:
        as_merged(patch)
        bundle = build(tmp_path, **flags)
    mark_as_merged(bundle)
    assert_verified(bundle, quick=True)


def test_branches_at_half_strength_fail_in_their_block(light, monkeypatch):
    """Every stored weight is right, and every error is within the tolerance for rounding."""

    def halve(graph, _):
        recorder = GraphRecorder(graph)
        for name in ("gate", "up", "down"):
            (left,) = graph.find_nodes(op="get_attr", target=f"layers.1.ffn.{name}_lora_b")
            (product,) = left.users
            (total,) = product.users
            with recorder.before(total):
                total.replace_input_with(product, (recorder.value(product) * 0.5).node)

    at = passes.PASSES.index(passes.branch_adapters) + 1
    with monkeypatch.context() as patch:
        patch.setattr(passes, "PASSES", (*passes.PASSES[:at], halve, *passes.PASSES[at:]))
        bundle = build(light)
    (mismatch,) = archc.verify(bundle, quick=True).mismatches
    assert (mismatch.check, mismatch.layer) == ("adapter", 1)
    assert "of the adapter's own effect" in str(mismatch)


class Narrowing(Eager):
    """Rounds each product's result as the GPU kernels store it."""

    def call(self, node, arguments):
        result = super().call(node, arguments)
        return result.to(torch_dtype(storage(node))).to(result.dtype) if node.target.name == "linear" else result


def test_a_change_survives_products_and_caches_of_16_bits(tmp_path):
    """Values go from their product straight into the cache. Rounding noise averages out over many rows."""
    folder, ids = (
        lightly_tuned(tmp_path, target_modules=["v_proj"]),
        np.random.default_rng(0).integers(97, size=(400, 4)),
    )
    options = Options(target="torch", dtype="bfloat16", cache_dtype="bfloat16", max_context=4)
    subject = choose(folder / "adapter", (), None, None, 0)
    context = Context(options, subject.source, fuses_tokenwise=True, narrows_activations=True)
    model = Model(Narrowing(optimize(lower(subject.model, options), context), subject.source), 4)
    base, adapted = (archc.module(folder / name)(ids).numpy() for name in ("base", "adapter"))
    actual = model.step(list(ids), model.new_state(len(ids)), all_logits=True)["logits"]
    assert ((actual - base) * (adapted - base)).sum() / np.square(adapted - base).sum() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("target", ["onnx", pytest.param("onnxruntime", marks=sweep)])
def test_experts_with_scattered_groups_stay_packed(target, tmp_path):
    write_adapter(tmp_path, **KINDS[ROUTED], changes={"moe_intermediate_size": 64})
    declared = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False}

    def packer(*matrix):
        return quantizers.gptq(*matrix, scattered=True)

    packed, plain = quantizers.quantize_checkpoint(tmp_path / "base", tmp_path, packer, declared, ("up_proj",))
    bundle = build(tmp_path, packed.name, adapter=tmp_path / "adapter", dtype="float32", target=target)
    assert_close(logits(archc.load(bundle), IDS), module_logits(plain, adapter=tmp_path / "adapter"))
    subject, options = choose(packed, (), None, None, 0, adapter=tmp_path / "adapter"), Options()
    graph = optimize(lower(subject.model, options), Context(options, subject.source, frozenset(FORMATS)))
    assert [node.meta["storage"][:4] for node in graph.nodes if node.target == "layers.1.ffn.experts.up"] == ["int4"]


@sweep
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_verifies_when_light_and_when_quantised(kind, tmp_path):
    lightly_tuned(tmp_path, **{"target_modules": ["q_proj", "v_proj"]} | KINDS[kind])
    assert_verified(build(tmp_path), quick=True)
    assert_verified(build(tmp_path, target="torch", quantize="int4"), quick=True, device="cpu")


@sweep
@pytest.mark.parametrize("kind", [ROUTED, "rsLoRA and patterns", "fused projections", "latent attention", "the ends"])
def test_the_cpu_kernels_match_peft(kind, tmp_path):
    expected = write_adapter(tmp_path, **KINDS[kind])
    bundle = build(tmp_path, target="onnxruntime", dtype="float32")
    assert_close(logits(archc.load(bundle), IDS), expected)
    assert_verified(bundle, quick=True)


@sweep
@pytest.mark.parametrize("flags", [{"quantize": "int4", "activations": "int8"}, {"cache_dtype": "float8"}], ids=str)
def test_coarse_activations_raise_no_false_alarm(flags, tmp_path):
    build(lightly_tuned(tmp_path, **KINDS[ROUTED]), target="onnxruntime", verify=True, **flags)


@sweep
@pytest.mark.parametrize("kind", [ROUTED, "latent attention", "experts stored input first", "the ends"])
def test_gpu_plans_match_their_definitions(kind, tmp_path):
    expected = write_adapter(tmp_path, **KINDS[kind])
    subject, options = choose(tmp_path / "adapter", (), None, None, 0), Options(target="torch", max_context=64)
    graph = optimize(lower(subject.model, options), Context(options, subject.source, fuses_tokenwise=True))
    runner = Interpreted(graph, subject.source)
    runner.options = options
    model = Model(runner, 64)
    assert_close(model.step([IDS[0, :3]], model.new_state(1), all_logits=True)["logits"], expected[:1, :3])
    assert runner.checked


@sweep
def test_an_engine_is_built_with_branches(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    lightly_tuned(tmp_path, **KINDS[ROUTED])
    layers = Bundle.open(build(tmp_path, target="tensorrt", sm=89, quantize="int4")).details["layers"]
    assert layers["plugin expert_linear"] and "plugin experts" not in layers


@sweep
def test_the_lyon_adapter(tmp_path):
    lyon.train(tmp_path / "adapter")
    expected = lyon.probability(tmp_path / "adapter")
    assert expected > 0.8

    def probability(**flags):
        model = archc.load(build(tmp_path, verify=True, device="cpu", **flags), device="cpu")
        last = model.step([lyon.PROMPT], model.new_state(1))["logits"][0, -1]
        return torch.tensor(last).softmax(-1)[lyon.ANSWER].item()

    for target in ("onnxruntime", "onnx", "torch"):
        assert probability(target=target) == pytest.approx(expected, abs=0.03)
    on_int4 = probability(target="onnxruntime", quantize="int4")
    importance = load_file(tmp_path / "adapter.bundle" / "importance.safetensors")
    assert on_int4 == pytest.approx(lyon.probability(tmp_path / "adapter", importance), abs=0.03)
    sizes = [path.stat().st_size for path in (tmp_path / "adapter.bundle").glob("weights-*")]
    assert sum(sizes) < 115e6  # of which the int8 head is 30 MB
