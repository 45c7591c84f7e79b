"""Siblings of the families with pooled indexers, n-grams and new residuals, and what their importers refuse."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from archc.checkpoints.config.importer import import_config
from archc.errors import ArchcError
from archc.grammar import read
from tests.building import EXAMPLES
from tests.oracle import opened, reference_logits, tiny, write_checkpoint, write_config
from tests.zoo import eager, logits, prompts

PLE = "model.layers.1.ple.ple_embedding."
SHARDS = [f"{PLE}ngram_embedding.shard_{number}.weight" for number in range(12)]
YARN = {"rope_type": "yarn", "rope_theta": 1000, "factor": 4.0, "original_max_position_embeddings": 32}


def glm(without=(), **changes):
    config = tiny("glm5_next")
    return config | {"text_config": {k: v for k, v in (config["text_config"] | changes).items() if k not in without}}


SIBLINGS = {
    "two tables": tiny("qwen4_moe", ple_layer_ids=[3, 1], ngram_size=4, eos_token_id=[0, 2], split_ngram_parts=11),
    "silu gate, yarn": tiny(
        "qwen4",
        output_gate_type=None,
        hc_count=3,
        attention_bias=True,
        indexer_compress_ratio=3,
        rope_parameters=YARN | {"partial_rotary_factor": 0.25},
    ),
    "no tables": tiny("qwen4_exp", ple_layer_ids=[], norm_topk_prob=False, indexer_compress_ratio=1),
    "reused groups": glm(
        layer_types=["linear_attention", "full_attention", "full_attention", "linear_attention", "full_attention"],
        indexer_types=["shared", "full", "shared", "full", "full"],
        linear_attn_config={"num_heads": 2, "head_dim": 16, "gate_lower_bound": None, "safe_gate": False},
        index_kpool=3,
    ),
    "default patterns": tiny(
        "hy_v4",
        ["indexer_types", "mlp_layer_types"],
        hc_magnitude=1.3,
        hc_eps=0.01,
        rms_norm_eps=0.01,
        rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    ),
    "unbounded decay": tiny("bailing_hybrid", kda_safe_gate=False, q_lora_rank=20, share_expert_swiglu_limit_list=None),
}


def assert_matches(folder, reference):
    ids = prompts(192, 60)
    ids[0, 20], ids[1, 30:32] = 0, 2
    np.testing.assert_allclose(logits(eager(*opened(folder)), ids), reference_logits(reference, ids), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", SIBLINGS)
def test_a_sibling_matches_transformers(name, tmp_path):
    assert_matches(tmp_path, write_checkpoint(tmp_path, SIBLINGS[name]))
    assert import_config(write_config(tmp_path / "given", SIBLINGS[name])).model == opened(tmp_path)[0]


@pytest.fixture
def with_table(tmp_path):
    """A model with an n-gram table in twelve shards, and a function that edits its checkpoint."""
    reference = write_checkpoint(tmp_path, tiny("qwen4_moe", split_ngram_parts=len(SHARDS)))

    def edit(change):
        tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, tmp_path / "model.safetensors")

    return reference, edit


def test_stored_multipliers_and_a_table_in_fp8_with_one_scale_are_followed(with_table, tmp_path):
    reference, edit = with_table
    table = reference.model.layers[1].ple.ple_embedding
    table.layer_multipliers.copy_(torch.tensor([2**63 - 25, -3, 12345]))
    table.ngram_embedding.weight.data = (table.ngram_embedding.weight * 8).to(torch.float8_e4m3fn).float() / 8

    def change(tensors):
        tensors |= {name: (tensors[name] * 8).to(torch.float8_e4m3fn) for name in SHARDS}
        tensors[f"{PLE}ngram_embedding.weight_scale"] = torch.tensor([1 / 8])
        tensors[f"{PLE}layer_multipliers"] = table.layer_multipliers

    edit(change)
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(SHARDS[10]), "has 200 rows in shards 0 to 9, but the model needs 240"),
        (lambda tensors: tensors[f"{PLE}ngram_heads_offsets"].add_(1), "ngram_heads_offsets` disagrees"),
        (lambda tensors: tensors[f"{PLE}ngram_heads_vocab_sizes"].sub_(1), "ngram_heads_vocab_sizes` disagrees"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(change, message, with_table, tmp_path):
    with_table[1](change)
    with pytest.raises(ArchcError, match=message):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (tiny("qwen4", indexer_budget=22), "`indexer_budget` must be a multiple of `indexer_compress_ratio` (4)"),
        (tiny("qwen4", ple_layer_ids=[2]), "does not implement `ple_layer_ids`"),
        (tiny("qwen4_exp", ["indexer_n_heads"]), "`indexer_n_heads` is missing"),
        (tiny("qwen4_moe", eos_token_id=[]), "`eos_token_id` must be given"),
        (tiny("qwen4_moe", ple_layer_ids=[0]), "`ple_layer_ids` must list layers from 1 to 4"),
        (tiny("qwen4_moe", ple_embed_dim=0), "`ple_embed_dim` must be a whole number from 1"),
        (glm(index_kpool_always_select_tail=False), "index_kpool_always_select_tail` is false"),
        (glm(indexer_types=["full"] * 3 + ["shared"] * 2), "layer 3, but the layer before has no indexer"),
        (glm(["mlp_layer_types"]), "first_k_dense_replace` is 1"),
        (glm(swiglu_limit=0), "swiglu_limit` must be a positive number"),
        (tiny("hy_v4", gating_type="headwise"), "`gating_type` is"),
        (tiny("hy_v4", indexer_types=["shared"] * 6), "no earlier layer has"),
        (tiny("bailing_hybrid", kda_lower_bound=0), "`kda_lower_bound` must be a negative number"),
        (tiny("bailing_hybrid", partial_rotary_factor=0.25), "rotates all of `qk_rope_head_dim`"),
        (tiny("bailing_hybrid", expert_swiglu_limit_list=[1]), "`expert_swiglu_limit_list` must be a list of 6"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(config, message, tmp_path):
    with pytest.raises(ArchcError, match=re.escape(message)):
        import_config(write_config(tmp_path, config))


@pytest.mark.parametrize(
    ("name", "example"),
    [("Qwen--Qwen3.8-Flash-Next", "qwen3_8_flash_next"), ("zai-org--GLM-5.3-Flash", "glm_5_3_flash")],
)
def test_a_released_config_is_its_example(name, example, shared, tmp_path):
    config = json.loads((shared / "models" / "released" / f"{name}.json").read_text())
    config.pop("quantization_config", None)  # this copy of GLM's has a placeholder for it
    assert import_config(write_config(tmp_path, config)).model == read(EXAMPLES / f"{example}.arch")
