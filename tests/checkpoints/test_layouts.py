"""Files whose tensors are laid out otherwise than transformers saves them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from archc.checkpoints.config.importer import import_config
from archc.errors import ArchcError
from tests.checkpoints.test_families import SIBLINGS
from tests.oracle import opened, reference_logits, tiny, write_checkpoint, write_config
from tests.zoo import eager, logits, prompts

IDS = prompts(vocab=192, length=20)


def rewrite(folder, change, format="pt"):
    """`change` takes a name and a tensor, and returns both."""
    file = folder / "model.safetensors"
    changed = (change(name, tensor.clone()) for name, tensor in load_file(file).items())
    save_file({name: tensor.contiguous() for name, tensor in changed}, file, {"format": format})


def assert_matches(folder, reference):
    np.testing.assert_allclose(logits(eager(*opened(folder)), IDS), reference_logits(reference, IDS), atol=2e-4)


@pytest.mark.parametrize("sign", ["metadata", "shape", "centred near 1"])
def test_a_conversion_for_mlx_is_refused_on_any_one_sign(sign, tmp_path):
    def convert(name, tensor):
        if name.endswith("conv1d.weight") and sign == "shape":
            tensor = tensor.transpose(1, 2)
        shifted = name.endswith("norm.weight") and "linear_attn" not in name
        name = name.replace("model.language_model.", "model.")
        return ("language_model." if sign == "centred near 1" else "") + name, tensor + shifted

    write_checkpoint(tmp_path, "qwen3_6")
    rewrite(tmp_path, convert, "mlx" if sign == "metadata" else "pt")
    with pytest.raises(ArchcError, match=f"converted for MLX: .*{sign}"):
        opened(tmp_path)


@pytest.mark.parametrize("name", ["llama3", "gemma3"])
def test_mlx_files_whose_norms_are_unchanged_are_read(name, tmp_path):
    reference = write_checkpoint(tmp_path, name)
    rewrite(tmp_path, lambda *same: same, "mlx")
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize(
    ("name", "suffix", "reshape"),
    [
        ("nemotron3", "conv1d.weight", lambda it: it.transpose(1, 2)),
        ("jamba", "conv1d.weight", torch.squeeze),
        ("llama3", "norm.weight", lambda it: it[None]),
        ("llama3", "q_proj.weight", lambda it: it[..., None]),
    ],
)
def test_axes_of_one_count(name, suffix, reshape, tmp_path):
    write_checkpoint(tmp_path, name)
    rewrite(tmp_path, lambda name, tensor: (name, reshape(tensor) if name.endswith(suffix) else tensor))
    with pytest.raises(ArchcError, match=f"{suffix}` has shape"):
        opened(tmp_path)


def test_a_tied_model_may_hold_only_its_head(tmp_path):
    reference = write_checkpoint(tmp_path, tiny("llama3", tie_word_embeddings=True))
    rewrite(tmp_path, lambda name, tensor: (name.replace("model.embed_tokens", "lm_head"), tensor))
    assert "model.embed_tokens.weight" not in load_file(tmp_path / "model.safetensors")
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", ["mistral3", "kimi_k25"])
def test_the_tensors_say_whether_a_silent_wrapper_is_tied(name, tied, tmp_path):
    reference = write_checkpoint(tmp_path, tiny(name, tie_word_embeddings=tied))
    write_config(tmp_path, tiny(name, ["tie_word_embeddings"]))
    assert import_config(tmp_path / "config.json").model.tied == tied
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize("input_major", [False, True])
@pytest.mark.parametrize("width", [24, 32, 64], ids=["oblong", "square gate_up_proj", "square down_proj"])
def test_qwen3_vls_experts_may_lie_either_way(width, input_major, tmp_path):
    config = tiny("qwen3_vl_moe")
    config["text_config"] |= {"moe_intermediate_size": width, "num_hidden_layers": 1}
    reference = write_checkpoint(tmp_path, config, save_original_format=False)
    if input_major:
        rewrite(tmp_path, lambda name, tensor: (name, tensor.mT if ".experts." in name else tensor))
    assert_matches(tmp_path, reference)


def test_mistral3_may_hold_ministral3(tmp_path):
    assert_matches(tmp_path, write_checkpoint(tmp_path, tiny("mistral3", text_config=SIBLINGS["ministral3"])))
    assert opened(tmp_path)[0].layers[0].mixer.temperature


def test_mimo_7b_is_qwen2_with_prediction_heads(tmp_path):
    reference, file = write_checkpoint(tmp_path, SIBLINGS["qwen2"]), tmp_path / "model.safetensors"
    save_file(load_file(file) | {"model.mtp_layers.0.input_proj.weight": torch.ones(2, 2)}, file)
    write_config(tmp_path, SIBLINGS["qwen2"] | {"model_type": "mimo", "attention_bias": True})
    assert_matches(tmp_path, reference)


def test_kimi_k2_is_deepseek_v3_by_another_name(tmp_path):
    reference = write_checkpoint(tmp_path, "deepseek_v3")
    write_config(tmp_path, json.loads((tmp_path / "config.json").read_text()) | {"model_type": "kimi_k2"})
    assert_matches(tmp_path, reference)
