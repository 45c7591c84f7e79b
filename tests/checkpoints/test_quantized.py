"""Each variant of each quantiser's storage, against the same checkpoint dequantised by the tests' own formulas."""

import json
import re
from functools import partial
from zlib import crc32

import numpy as np
import pytest
import torch

import archc
from archc.checkpoints.config.importer import import_config
from archc.checkpoints.quantized.schemes import ACTIVATIONS, CACHE
from archc.errors import ArchcError
from archc.graph.lower import lower
from archc.options import Options
from archc.passes import Context, optimize
from archc.plugins.experts import experts
from archc.plugins.linear import linear, reorder
from archc.weights.formats import FORMATS
from tests.building import cli
from tests.checkpoints import quantizers as q
from tests.oracle import opened, tiny, write_checkpoint, write_config
from tests.zoo import eager, logits, prompts

SIZES = {"num_hidden_layers": 1, "hidden_size": 160, "intermediate_size": 96}  # neither is a multiple of 64
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MXFP8 = NVFP4 | {"quant_algo": "MXFP8"}


def compressed(format="pack-quantized", **weights):
    scheme = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32} | weights
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": {"weights": scheme}}}


def of_its_input(module):
    """Projections of one value get one order, as they do from one Hessian."""
    return crc32(re.sub(r"[qkv]_proj|w[13]$", "", module).encode())


SCATTERED = partial(q.gptq, scattered=True, seed=of_its_input), GPTQ
VARIANTS = {
    "int4-float16-g32-zero": SCATTERED,
    "int4-float16-g64": (partial(q.gptq, group=64, symmetric=True, scattered=True), GPTQ | {"group_size": 64}),
    "int4-float16-g128-zero": (
        partial(q.gptq, group=-1, version=2),
        GPTQ | {"group_size": -1, "checkpoint_format": "gptq_v2"},
    ),
    "int8-float16-g32-zero": (partial(q.gptq, bits=8), GPTQ | {"dynamic": {"+:.*": {"bits": 8}}}),
    "int4-float16-g16-zero": (partial(q.awq, group=16), AWQ | {"group_size": 16}),
    "int4": (partial(q.packed_integers, symmetric=True, scattered=True), compressed(actorder="group")),
    "int8-zero": (partial(q.packed_integers, bits=8), compressed(num_bits=8, symmetric=False)),
    "int8-bfloat16-g128": (q.int8_channels, compressed("int-quantized", num_bits=8, strategy="channel")),
    "fp8 fbgemm": (partial(q.fp8, scale_shape=lambda rows: (rows, 1)), {"quant_method": "fbgemm_fp8"}),
    "fp8 for a row": (
        partial(q.fp8, scale_shape=lambda rows: (rows,)),
        NVFP4 | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    ),
    "fp8 static": (
        partial(q.fp8, name="weight_scale_inv"),
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    ),
    "fp4-float8-g16-global": (q.nvfp4, NVFP4),
    "fp8-bfloat16-g32": (q.mxfp8, MXFP8),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("original"), tiny("minimax_m2", **SIZES))
    return folder


def optimized(folder, **options):
    (spec, source), options = opened(folder), Options(**options)
    return optimize(lower(spec, options), Context(options, source, frozenset(FORMATS)))


def storages(graph, role="matrix"):
    return {it.meta["storage"] for it in graph.find_nodes(op="get_attr") if it.meta["recipe"].role == role}


def assert_same_logits(packed, plain, bundle, **flags):
    ids = prompts(length=16)
    running = archc.load(archc.build(packed, bundle, max_context=64, **{"target": "onnx", "verify": False} | flags))
    np.testing.assert_allclose(logits(running, ids), logits(eager(*opened(plain)), ids), atol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_is_read_exactly_and_stays_packed(variant, original, tmp_path):
    packed, plain = q.quantize_checkpoint(original, tmp_path, *VARIANTS[variant])
    (spec, source), (_, expected) = opened(packed), opened(plain)
    for node in lower(spec, Options()).find_nodes(op="get_attr"):
        recipe, size = node.meta["recipe"], node.meta["recipe"].shape[0]
        for span in ((0, size), (size // 3, size - size // 5)):  # the second begins within a word of outputs
            assert torch.equal(recipe.read(source, *span), recipe.read(expected, *span))
    assert storages(optimized(packed)) == {variant.split()[0]}
    assert_same_logits(packed, plain, tmp_path / "bundle")


@pytest.mark.sweep
def test_mxfp8_runs_in_the_native_kernels(original, tmp_path):
    packed, plain = q.quantize_checkpoint(original, tmp_path, q.mxfp8, MXFP8)
    assert_same_logits(packed, plain, tmp_path / "bundle", target="onnxruntime")


def test_projections_in_one_order_share_a_gather_and_a_product(original, tmp_path):
    packed, plain = q.quantize_checkpoint(original, tmp_path, *SCATTERED)
    graph = optimized(packed)
    assert len(graph.find_nodes(op="call_function", target=reorder)) == 2  # before q, k and v, and before the output
    assert len(graph.find_nodes(op="call_function", target=linear)) == 4  # those, the router and the head
    assert_same_logits(packed, plain, tmp_path / "bundle", target="torch")


@pytest.mark.sweep
@pytest.mark.parametrize("plugins", [True, False])
def test_scattered_groups_build_an_engine(plugins, original, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    packed, _ = q.quantize_checkpoint(original, tmp_path, *SCATTERED)
    flags = {"target": "tensorrt", "dtype": "float16", "sm": 89, "max_context": 64, "verify": False}
    assert (archc.build(packed, tmp_path / "bundle", plugins=plugins, **flags) / "model.engine").stat().st_size


def test_experts_whose_gate_and_up_differ_in_order_are_dequantised(original, tmp_path):
    packer = partial(q.gptq, scattered=True, seed=lambda module: crc32(module.encode()))
    packed, plain = q.quantize_checkpoint(original, tmp_path, packer, GPTQ)
    assert storages(optimized(packed)) == {"int4-float16-g32-zero", "float32"}
    assert_same_logits(packed, plain, tmp_path / "bundle")


@pytest.mark.parametrize(("block", "stored"), [(None, "fp8"), ([128, 128], "fp8"), ([24, 128], None)])
def test_fp8_stacks_may_be_stored_inputs_first(block, stored, tmp_path):
    write_checkpoint(tmp_path, tiny("llama4", hidden_size=160))
    plain, config = q.read(tmp_path)
    packed, (rows, columns) = dict(plain), block or (1000, 1000)
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        count, inputs, outputs = plain[name].shape
        codes = packed[name] = torch.randn(count, inputs, outputs).to(torch.float8_e4m3fn)
        scales = (torch.rand(count if block else 1, -(-inputs // rows), -(-outputs // columns)) + 1) / 20
        plain[name] = codes.float() * scales[:, torch.arange(inputs) // rows][..., torch.arange(outputs) // columns]
        packed |= {f"{name}_scale_inv": scales} if block else {f"{name}_weight_scale": scales.reshape(())}
    declared = {"quant_method": "fp8", "weight_block_size": block} if block else NVFP4 | {"quant_algo": "FP8"}
    folder = q.write(tmp_path / "packed", packed, config | {"quantization_config": declared})
    assert storages(optimized(folder)) == {"float32", stored or "float32"}
    assert ["cannot stay packed" in note for note in opened(folder)[1].notes] == ([] if stored else [True])
    assert_same_logits(folder, q.write(tmp_path / "plain", plain, config), tmp_path / "bundle")


def test_gpt_oss_has_mxfp4_blocks_with_gate_and_up_in_turn(tmp_path):
    write_checkpoint(tmp_path, tiny("gpt_oss", intermediate_size=96))
    plain, config = q.read(tmp_path)
    packed = dict(plain)
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        count, inputs, outputs = packed.pop(name).shape
        packed[f"{name}_blocks"], packed[f"{name}_scales"], values = q.mxfp4_blocks(count, outputs, inputs)
        plain[name] = values.mT
    folder = q.write(tmp_path / "packed", packed, config | {"quantization_config": {"quant_method": "mxfp4"}})
    graph = optimized(folder)
    stacks = [it.kwargs[name] for it in graph.nodes if it.target is experts for name in ("gate", "up", "down")]
    assert {it.meta["storage"] for it in stacks} == {"fp4"}
    assert_same_logits(folder, q.write(tmp_path / "plain", plain, config), tmp_path / "bundle")


@pytest.mark.parametrize("target", ["onnxruntime", "onnx", "torch"])
def test_a_tied_4_bit_bundle_is_about_the_size_of_its_checkpoint(target, tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 512, "tie_word_embeddings": True}
    write_checkpoint(tmp_path, tiny("llama3", **sizes))
    packed, plain = q.quantize_checkpoint(tmp_path, tmp_path, partial(q.awq, group=64), AWQ | {"group_size": 64})
    assert_same_logits(packed, plain, tmp_path / "bundle", target=target)
    written = sum(file.stat().st_size for file in (tmp_path / "bundle").glob("weights-*"))
    assert 0.95 < written / (packed / "model.safetensors").stat().st_size < 1.15


def test_a_quantised_head_stays_packed(original, tmp_path):
    packed, plain = q.quantize_checkpoint(original, tmp_path, *SCATTERED, chosen="lm_head")
    assert storages(optimized(packed), "head") == {"float32", "int4-float16-g32-zero"}  # the first is the embedding
    assert_same_logits(packed, plain, tmp_path / "bundle")


@pytest.mark.parametrize(("quantize", "stored"), [("int4", "int4-float16-g32-zero"), ("int8", "int8")])
def test_quantize_rounds_again_only_to_another_code(quantize, stored, original, tmp_path):
    packed, _ = q.quantize_checkpoint(original, tmp_path, *SCATTERED)
    assert storages(optimized(packed, quantize=quantize)) == {stored}
    bundle = archc.build(packed, tmp_path / "bundle", target="onnx", quantize=quantize, max_context=64, verify=False)
    assert archc.verify(bundle, quick=True).passed


def test_modelopts_own_file_is_enough_and_unused_scales_are_named(original, tmp_path, capsys):
    packed, plain = q.quantize_checkpoint(original, tmp_path, VARIANTS["fp8 for a row"][0], None)
    tensors, config = q.read(packed)
    q.write(packed, tensors | {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}, config)
    declared = {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "kv_cache_quant_algo": "FP8", "exclude_modules": []}
    (packed / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": declared}))
    status, out, _ = cli(capsys, "check", packed)
    assert status == 0
    assert all(it in out for it in (CACHE, "unused cache scales (1 tensor)", "unused activation scales ("))
    assert_same_logits(packed, plain, tmp_path / "bundle")


def test_the_notes_follow_the_config(tmp_path):
    def notes(declared):
        return import_config(write_config(tmp_path, tiny("llama3", quantization_config=declared))).notes

    assert notes(NVFP4 | {"kv_cache_scheme": "FP8"}) == [ACTIVATIONS, CACHE]
    assert notes(NVFP4 | {"quant_algo": "W4A16_NVFP4"}) == notes(GPTQ) == notes(compressed()) == []


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        ({"quant_method": "bitsandbytes"}, '`quantization_config.quant_method` is "bitsandbytes"'),
        (GPTQ | {"bits": 3}, "`quantization_config.bits` is 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format` is "marlin"'),
        (GPTQ | {"dynamic": {"+:.*": {"adapter": {}}}}, "dynamic.+:.*.adapter`"),
        (GPTQ | {"rotation": "hadamard"}, "`quantization_config.rotation`"),
        (AWQ | {"version": "gemv"}, 'version` is "gemv"'),
        (NVFP4 | {"quant_algo": "W4A8_AWQ"}, 'quant_algo` is "W4A8_AWQ"'),
        (NVFP4 | {"quantized_layers": {"lm_head": {"quant_algo": "INT4_AWQ"}}}, 'lm_head.quant_algo` is "INT4_AWQ"'),
        (NVFP4 | {"group_size": 32}, "group_size` is 32"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config` is"),
        (compressed("marlin-24"), 'format` is "marlin-24"'),
        (compressed(num_bits=2), "num_bits` is 2"),
    ],
)
def test_a_config_alone_is_refused_by_name(declared, named, tmp_path):
    with pytest.raises(ArchcError, match=re.escape(named)):
        import_config(write_config(tmp_path, tiny("llama3", quantization_config=declared)))


@pytest.mark.parametrize(
    ("declared", "named"),
    [({"quant_algo": "INT4_AWQ"}, 'quant_algo` is "INT4_AWQ"'), ({"quant_algo": "FP8", "new": 1}, "quantization.new`")],
)
def test_modelopts_own_file_is_refused_by_name(declared, named, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": declared}))
    with pytest.raises(ArchcError, match=r"hf_quant_config\.json.*" + re.escape(named)):
        import_config(write_config(tmp_path, tiny("llama3")))


def changed(suffix, change):
    """Change, or with None drop, the tensor of the output projection that has this suffix."""

    def edit(tensors, config):
        name = f"model.layers.0.self_attn.o_proj.{suffix}"
        before = tensors.pop(name, None)
        tensors.update({name: change(before)} if change else {})

    return edit


ASYMMETRIC = q.packed_integers, compressed(symmetric=False)


@pytest.mark.parametrize(
    ("variant", "edit", "named"),
    [
        (SCATTERED, changed("qzeros", None), "its zero points are missing"),
        (SCATTERED, changed("scales", lambda it: it[:1]), "o_proj.scales` has shape [1, 160]"),
        (SCATTERED, changed("qweight", lambda it: it[1:]), "o_proj.qweight` has shape"),
        (SCATTERED, changed("g_idx", lambda it: it - 1), "o_proj.g_idx` has groups outside 0 to"),
        (SCATTERED, changed("bias", lambda it: it + 1), "o_proj.bias` is not part of the model"),
        (SCATTERED, lambda tensors, config: config.pop("quantization_config"), "whether it is GPTQ or AWQ"),
        (ASYMMETRIC, changed("weight_zero_point", None), "its zero points are missing"),
        (ASYMMETRIC, changed("weight_shape", lambda it: it - 1), "weight_shape` is [159, "),
        ((q.nvfp4, NVFP4), changed("weight_scale_2", None), "its global scale is missing"),
        ((q.nvfp4, NVFP4), changed("weight_scale", lambda it: it.view(torch.uint8)), "needs F8_E4M3"),
        ((q.nvfp4, NVFP4), changed("pre_quant_scale", lambda _: torch.ones(3)), "pre_quant_scale` is not part"),
        ((q.fp8, NVFP4), lambda *_: None, "declares no such quantisation"),
    ],
)
def test_a_faulty_tensor_is_named(variant, edit, named, original, tmp_path):
    packed, _ = q.quantize_checkpoint(original, tmp_path, *variant)
    edit(*(content := q.read(packed)))
    with pytest.raises(ArchcError, match=re.escape(named)):
        optimized(q.write(tmp_path / "faulty", *content))


def test_activations_are_not_rounded_beside_matrices_that_keep_their_own_format(original, tmp_path):
    packed, _ = q.quantize_checkpoint(original, tmp_path, *SCATTERED)
    with pytest.raises(ArchcError, match="stays in the checkpoint's own format; leave out --activations"):
        archc.build(packed, tmp_path / "bundle", quantize="int4", activations="int8")
