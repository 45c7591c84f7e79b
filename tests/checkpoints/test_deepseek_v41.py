import json
import shutil
from itertools import chain

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

import archc
from archc.checkpoints.config.importer import import_config
from archc.checkpoints.reader import Checkpoint, weights_of
from archc.checkpoints.text.classes import token_classes
from archc.errors import ArchcError
from archc.grammar import parse, read, render
from archc.options import Options
from tests.building import EXAMPLES
from tests.checkpoints import quantizers
from tests.gpu.whole_graphs import check_plans
from tests.oracle import opened, write_config
from tests.runtime.state_walk import Walk
from tests.zoo import SCHEDULES, eager, logits

SWEEP = pytest.mark.sweep
FP8_MODULES = ("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "engram.wkv", *(f"shared_experts.w{n}" for n in (1, 2, 3)))


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "golden" / "deepseek_v41"


@pytest.fixture(scope="module")
def expected(folder):
    return load_file(folder / "expected.safetensors")


@pytest.mark.parametrize(
    "options",
    [
        None,
        {"target": "onnxruntime"},
        pytest.param({"target": "onnx"}, marks=SWEEP),
        pytest.param({"target": "torch"}, marks=SWEEP),
        pytest.param({"target": "onnxruntime", "stages": 5}, marks=SWEEP),
        pytest.param({"target": "onnx", "stages": 5}, marks=SWEEP),
        pytest.param({"target": "onnxruntime", "tensor_parallel": 2}, marks=SWEEP),
    ],
    ids=str,
)
def test_matches_the_golden_logits(options, folder, expected, tmp_path):
    if options:
        archc.build(folder, tmp_path / "bundle", dtype="float32", max_context=128, verify=False, **options)
        model = archc.load(tmp_path / "bundle", threads=1, device="cpu")
    else:
        model = eager(*opened(folder))
    ids, golden = expected["input_ids"], expected["logits"]
    for schedule in SCHEDULES.keys() - {"token by token"} if options is None else SCHEDULES:
        np.testing.assert_allclose(logits(model, ids, schedule), golden, atol=2e-4, rtol=0, err_msg=schedule)
    model.chunk = 8  # so that early calls leave out the upper layers
    np.testing.assert_allclose(model([ids[0], ids[1, :83]]), [golden[0, -1], golden[1, 82]], atol=2e-4, rtol=0)


@SWEEP
@pytest.mark.parametrize("target", ["onnxruntime", "onnx"])
def test_verifies_and_keeps_its_state_through_every_operation(target, folder, tmp_path):
    bundle = archc.build(folder, tmp_path / "bundle", target=target, dtype="float32", max_context=400, verify=False)
    assert (report := archc.verify(bundle)).passed, report.summary()
    Walk(archc.load(bundle, threads=1), tmp_path, seed=0).run(40)


@SWEEP
def test_trains_and_its_saved_weights_need_no_tokenizer(folder, expected, tmp_path):
    module = archc.module(folder).requires_grad_()
    (got := module(torch.from_numpy(expected["input_ids"]))).square().mean().backward()
    np.testing.assert_allclose(got.detach(), expected["logits"], atol=2e-4, rtol=0)
    assert all(weight.grad.any() for name, weight in module.named_parameters() if "lookup" in name)
    save_file(module.state_dict(), tmp_path / "saved.safetensors")
    model = import_config(folder / "config.json").model
    saved = eager(model, Checkpoint(tmp_path / "saved.safetensors", model))
    np.testing.assert_allclose(logits(saved, expected["input_ids"]), expected["logits"], atol=2e-4, rtol=0)


@SWEEP
def test_its_gpu_plans_match_the_definitions(folder):
    check_plans(import_config(folder / "config.json").model, Options(max_context=128), 60)


def test_the_released_config_imports_to_the_example(shared, tmp_path):
    config = json.loads((shared / "models/released/deepseek-ai--DeepSeek-V4.1-Flash.json").read_text())
    del config["quantization_config"]  # the snapshot omits its content
    model = import_config(write_config(tmp_path, config)).model
    assert model == read(EXAMPLES / "deepseek_v41.arch") == parse(render(model))


def test_the_releases_fp8_and_fp4_are_read_exactly(folder, tmp_path):
    def pack(module, outputs, inputs):
        fp4, rows = ".experts." in module, 32 if module.endswith(FP8_MODULES) else 1
        exponents = torch.randint(120, 124, (-(-outputs // rows), -(-inputs // 32)))
        scales = 2.0 ** (exponents.repeat_interleave(rows, 0).repeat_interleave(32, 1)[:outputs, :inputs] - 127)
        if fp4:
            codes = torch.randint(16, (outputs, inputs))
            stored, values = (codes[:, ::2] + 16 * codes[:, 1::2]).byte().view(torch.int8), quantizers.E2M1[codes]
        else:
            values = (stored := (torch.randn(outputs, inputs) * 4).to(torch.float8_e4m3fn)).float()
        return {"weight": stored, "scale": exponents.byte().view(torch.float8_e8m0fnu)}, values * scales

    declared = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}
    chosen = (*FP8_MODULES, "engram.embed", "w1", "w2", "w3")
    folders = quantizers.quantize_checkpoint(folder, tmp_path, pack, declared, chosen)
    for each in folders:
        shutil.copyfile(folder / "tokenizer.json", each / "tokenizer.json")
    (model, packed), (_, plain) = map(opened, folders)
    weights = weights_of(model)
    for name, weight in weights.items():
        assert torch.equal(*(source.read(weight, 0, weight.shape[0]).float() for source in (packed, plain))), name
    kept = ("mixer.lookup.k", "mixer.lookup.v", "mixer.out_groups", "mixer.index.q", "ffn.experts.up")
    assert all(packed.format(weights[f"layers.4.{name}"]) for name in kept)


def test_tokens_that_differ_in_case_accents_and_spacing_share_a_class():
    groups = [["A", " a", "\u00e4\t", "\uff21"], [" ", "\n\n"], ["a b", "A \r\n b"], ["\u0301"], ["\u00a0x"], ["\x1c"]]
    groups += [["\ufffda"], ["\ufffdA"]]
    tokenizer = Tokenizer(models.WordLevel({token: id for id, token in enumerate(chain(*groups))}, "A"))
    tokenizer.decoder = decoders.Fuse()
    assert token_classes(tokenizer).tolist() == [number for number, group in enumerate(groups) for _ in group]


def test_a_missing_or_foreign_tokenizer_is_refused(folder, tmp_path):
    path = quantizers.write(tmp_path / "model", *quantizers.read(folder)) / "tokenizer.json"
    Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a")).save(str(path))
    with pytest.raises(ArchcError, match="is not this model's: it has 3 tokens in 3 classes, and the model has 384 in"):
        opened(path.parent)
    path.unlink()
    with pytest.raises(ArchcError, match=r"tokenizer\.json is missing, and the model needs it"):
        archc.build(path.parent, tmp_path / "bundle")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compress_ratios": [0, 2, 2, 2, 2, 2, 1, 1, 1, 1]}, "gives layer 1 the rate 2"),
        ({"compress_ratios": [0, 0, 2, 2, 2, 2, 1, 2, 1, 1]}, "gives layer 7 the rate 2"),
        ({"compress_ratios": [0, 0, 2]}, "fewer entries"),
        ({"index_source_layer_ids": [2, 6, 8]}, "must list every layer of"),
        ({"kv_source_layer_ids": [2, 4, 10]}, "must list layers from 0 to 9"),
        ({"candidate_source_layer_id": 7}, "must be one of"),
        ({"candidate_source_layer_id": 4}, "another rate than the layer that keeps its candidates"),
        ({"candidate_topk_blocks": 2}, "can leave fewer entries"),
        ({"engram_num_embeddings": [384, 553]}, "engram_num_embeddings"),
        ({"engram_pad_token_id": 384}, "must exceed the `pad` token"),
    ],
)
def test_a_config_whose_layers_do_not_fit_together_is_refused(change, message, folder, tmp_path):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= change
    with pytest.raises(ArchcError, match=message):
        import_config(write_config(tmp_path, config))
