import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from archc.checkpoints.reader import Checkpoint
from archc.errors import ArchcError
from archc.ir.builder import Recorder
from archc.options import Options
from archc.weights.quantize import FP4_VALUES
from archc.weights.source import Seeded
from tests.oracle import DATA, opened, tiny, write_checkpoint, write_config
from tests.zoo import ZOO

UP = "model.layers.1.mlp.up_proj.weight"


def weights(model):
    return {weight.name: weight for weight in model.lower(Recorder(), Options())[0].weights}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("originals")


@pytest.fixture
def edited(originals, tmp_path):
    """Writes a tiny checkpoint after `edit` has changed its tensors, with changes to its config."""

    def write(name, edit=lambda tensors: None, **changes):
        source = DATA / name if name == "kimi_k3" else originals / name
        if not source.exists():
            write_checkpoint(source, name)
        tensors = {key: value for file in source.glob("model*.safetensors") for key, value in load_file(file).items()}
        edit(tensors)
        save_file({key: value.clone() for key, value in tensors.items()}, tmp_path / "model.safetensors")
        write_config(tmp_path, json.loads((source / "config.json").read_text()) | changes)
        return tmp_path

    return write


def put(name, value):
    return lambda tensors: tensors.update({name: value(tensors) if callable(value) else value})


def changed(suffix, change):
    return lambda tensors: tensors.update({key: change(it) for key, it in tensors.items() if key.endswith(suffix)})


def dropped(suffix):
    return lambda tensors: tensors.pop(next(key for key in sorted(tensors) if key.endswith(suffix)))


FREQUENCIES = "model.layers.0.self_attn.rotary_emb.inv_freq"
FAULTS = [
    ("llama3", dropped(UP), f"`{UP}` is missing"),
    ("llama3", dropped("model.norm.weight"), "`model.norm.weight` is missing"),
    ("llama3", dropped("lm_head.weight"), "`lm_head.weight` is missing"),
    ("gemma3", dropped("pre_feedforward_layernorm.weight"), "0.pre_feedforward_layernorm.weight` is missing"),
    ("minimax_text01", dropped("0.w3.weight"), "`model.layers.0.block_sparse_moe.experts.0.w3.weight` is missing"),
    ("llama3", put("model.layers.0.self_attn.q_proj.bias", torch.ones(64)), "q_proj.bias` is not part of the model"),
    ("llama3", put("model.layers.4.input_layernorm.weight", torch.ones(64)), "4.input_layernorm.weight` is not part"),
    ("llama3", put("norm.weight", torch.ones(64)), "norm.weight` is not part"),
    ("llama3", put(UP, torch.ones(64, 96)), f"`{UP}` has shape [64, 96], but the model needs [96, 64]"),
    ("llama3", changed(UP, torch.Tensor.int), f"`{UP}` is stored as I32"),
    ("llama3", changed(UP, lambda it: it.to(torch.float8_e4m3fn)), "its scales are missing"),
    ("llama3", put(UP + "_scale_inv", torch.ones(1, 1)), "weight_scale_inv` is not part"),
    ("llama3", put(FREQUENCIES, 10000 ** (-torch.arange(8) / 8)), "inv_freq` disagrees"),
    ("gemma3", put("lm_head.weight", lambda it: it["model.embed_tokens.weight"].roll(1)), "differs from the embedding"),
    ("minimax_text01", changed("2.self_attn.slope_rate", lambda it: it * 1.1), "slope_rate` disagrees"),
    ("minimax_text01", changed("key_decay", lambda it: it.flip(1)), "key_decay` disagrees"),
    ("deepseek_v4", changed("tid2eid", lambda it: it + 1), "tid2eid` has numbers outside 0 to 7"),
    ("deepseek_v4", changed("tid2eid", lambda it: it - 2**32), "tid2eid` has numbers outside"),
    ("kimi_k3", changed("A_log", lambda it: it + 1), "A_log` must hold 4 values, followed by nothing but zeros"),
    ("kimi_k3", changed("A_log", lambda it: it[:3]), "A_log` must hold 4 values"),
    ("kimi_k3", changed("w1.weight_scale", lambda it: it[:, :1]), "weight_scale` has shape [32, 1]"),
]


@pytest.mark.parametrize(("name", "edit", "named"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_names_the_faulty_tensor(name, edit, named, edited):
    with pytest.raises(ArchcError, match=re.escape(named)) as caught:
        opened(edited(name, edit))
    assert len(str(caught.value).splitlines()) < 15


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("llama3", put(FREQUENCIES, (1000 ** (-torch.arange(8) / 8)).half())),
        ("gemma3", put("lm_head.weight", lambda it: it["model.embed_tokens.weight"])),
        ("minimax_text01", changed("", torch.Tensor.bfloat16)),
    ],
)
def test_accepts_stored_copies_that_agree(name, edit, edited):
    assert opened(edited(name, edit))[1].skipped == []


def test_skips_only_the_prediction_layers_that_the_config_declares(edited):
    head = put("model.layers.4.eh_proj.weight", torch.ones(2, 2))
    _, source = opened(edited("deepseek_v3", head, num_nextn_predict_layers=1))
    assert source.skipped == [
        "the multi-token prediction heads (1 tensor)",
        "the model's prediction head, since the checkpoint's files do not have it",
    ]
    with pytest.raises(ArchcError, match="eh_proj"):
        opened(edited("deepseek_v3", head))


@pytest.mark.parametrize("name", ["kimi_k3", "qwen3_next", "llama4", "minimax_m3", "jamba"])
def test_any_range_is_a_slice_of_the_whole(name, edited):
    model, source = opened(edited(name))
    for weight in weights(model).values():
        size = weight.shape[0]
        whole = source.read(weight, 0, size)
        assert whole.shape == weight.shape
        for start, stop in ((0, 1), (size // 3, size - size // 4), (size - 1, size)):
            assert torch.equal(source.read(weight, start, stop), whole[start:stop])
            if source.format(weight):
                assert torch.equal(source.read_quantized(weight, start, stop).dequantize(), whole[start:stop])


def test_reads_only_the_range_and_keeps_its_type(edited):
    folder = edited("llama3", changed("", torch.Tensor.half))
    model, source = opened(folder)
    assert source.dtype == "float16"
    head, file = weights(model)["final.head"], folder / "model.safetensors"
    expected = load_file(file)["lm_head.weight"][:2].clone()  # the first tensor of the file
    with file.open("r+b") as stream:
        stream.truncate(8 + int.from_bytes(stream.read(8), "little") + expected.nbytes)
    assert source.read(head, 0, 2).dtype == torch.float16
    assert torch.equal(source.read(head, 0, 2), expected)
    with pytest.raises(ArchcError, match="truncated"):
        source.read(head, 0, 3)


@pytest.mark.parametrize("scale_type", [torch.float32, torch.float8_e8m0fnu])
@pytest.mark.parametrize("block", [(128, 128), (10, 128), (10, 24)])
def test_fp8_blocks_may_be_partial_within_each_stacked_expert(block, scale_type, edited):
    name, (rows, columns) = "model.layers.1.mlp.experts.gate_up_proj", block
    torch.manual_seed(0)
    codes = torch.randn(8, 48, 64).to(torch.float8_e4m3fn)
    scales = (torch.rand(8, -(-48 // rows), -(-64 // columns)) + 0.1).to(scale_type)
    expected = codes.float() * scales.float()[:, torch.arange(48) // rows][..., torch.arange(64) // columns]
    folder = edited(
        "minimax_m3",
        lambda tensors: tensors.update({name: codes, f"{name}_scale_inv": scales}),
        quantization_config={"quant_method": "fp8", "weight_block_size": block},
    )
    model, source = opened(folder)
    up = weights(model)["layers.1.ffn.experts.up"]
    assert torch.equal(source.read(up, 2, 7), expected[2:7, 24:])
    assert source.format(up) == ("fp8" if columns == 128 else None)
    if source.format(up):
        assert torch.equal(source.read_quantized(up, 2, 7).dequantize(), expected[2:7, 24:])


def test_experts_of_one_weight_may_be_stored_differently(edited):
    expert = "language_model.model.layers.1.block_sparse_moe.experts.{}.w1.weight"
    plain = torch.randn(32, 64).bfloat16()

    def edit(tensors):
        del tensors[expert.format(0) + "_packed"], tensors[expert.format(0) + "_scale"]
        tensors[expert.format(0)] = plain
        tensors[expert.format(1) + "_packed"] = torch.arange(1024).byte().view(32, 32)
        tensors[expert.format(1) + "_scale"] = torch.full((32, 2), 129, dtype=torch.uint8)

    model, source = opened(edited("kimi_k3", edit))
    gate, up = (weights(model)[f"layers.1.ffn.experts.{name}"] for name in ("gate", "up"))
    assert (source.format(gate), source.format(up)) == (None, "fp4")
    first, second = source.read(gate, 0, 2)
    assert torch.equal(first, plain.float())
    assert second.flatten()[:512].tolist() == [4 * FP4_VALUES[code] for n in range(256) for code in (n % 16, n // 16)]


@pytest.mark.parametrize("name", ZOO)
def test_reads_archcs_own_names(name, tmp_path):
    seeded, named = Seeded(3), weights(ZOO[name])
    tensors = {key: seeded.read(weight, 0, weight.shape[0]).contiguous() for key, weight in named.items()}
    save_file(tensors, tmp_path / "mine.safetensors")
    write_config(tmp_path, {"unrelated": True})
    for path in (tmp_path, tmp_path / "mine.safetensors"):
        source = Checkpoint(path, ZOO[name])
        assert all(torch.equal(source.read(it, 0, it.shape[0]), tensors[key]) for key, it in named.items())


def test_fingerprint_follows_the_values_and_not_the_files(edited):
    original = opened(DATA / "kimi_k3")[1].fingerprint()
    assert opened(edited("kimi_k3"))[1].fingerprint() == original
    nudged = changed("embed_tokens.weight", lambda it: it.index_put((torch.tensor(200), torch.tensor(50)), it[0, 0]))
    assert opened(edited("kimi_k3", nudged))[1].fingerprint() != original


def test_a_missing_head_is_not_taken_for_a_tied_one(tmp_path):
    write_checkpoint(tmp_path, tiny("llama3", tie_word_embeddings=True))
    write_config(tmp_path, tiny("llama3"))
    with pytest.raises(ArchcError, match=re.escape("`lm_head.weight` is missing")):
        opened(tmp_path)


SHARD, INDEX = "model-00002-of-000002.safetensors", "model.safetensors.index.json"


def index_to(name):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": {"a": name}}))


def replaced(pattern, name):
    def damage(folder):
        for file in folder.glob(pattern):
            file.unlink()
        (folder / name).write_bytes(b"not to be opened")

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-1]), f"{SHARD} is truncated"),
        (lambda folder: (folder / SHARD).write_bytes(b""), f"{SHARD} is truncated"),
        (lambda folder: (folder / SHARD).write_text("version https://git-lfs"), "not a safetensors file"),
        (lambda folder: (folder / SHARD).unlink(), f"{SHARD} is missing"),
        (lambda folder: shutil.copy(next(folder.glob("model-00001*")), folder / SHARD), "is in both"),
        (index_to(f"../{SHARD}"), "points outside its folder"),
        (index_to(str(DATA / "kimi_k3" / SHARD)), "points outside its folder"),
        (index_to("a\0b"), "is missing"),
        (index_to(3), "needs a `weight_map`"),
        (replaced("model*", "pytorch_model.bin"), "only pickled weights"),  # beside expected.safetensors
        (replaced("*.safetensors*", "consolidated.pth"), "only pickled weights"),
        (replaced("*.safetensors*", "README.md"), "no safetensors files; --size mini"),
    ],
)
def test_damaged_folders_are_diagnosed(damage, cause, tmp_path):
    folder = shutil.copytree(DATA / "kimi_k3", tmp_path / "copy", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    damage(folder)
    with pytest.raises(ArchcError, match=cause):
        opened(folder)
