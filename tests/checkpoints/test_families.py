"""Every family against transformers, and against the released spellings of its config."""

import numpy as np
import pytest
import torch

import archc
from archc.checkpoints.config.importer import import_config
from archc.checkpoints.families import FAMILIES
from tests.oracle import (
    TINY,
    opened,
    randomize,
    reference_logits,
    skip_unless_known,
    tiny,
    write_checkpoint,
    write_config,
)
from tests.zoo import eager, logits, prompts

LOCAL, GLOBAL = "sliding_attention", "full_attention"
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 20}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
GEMMA4_SMALL = {
    "layer_types": [LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL, LOCAL, LOCAL, LOCAL, LOCAL, LOCAL, GLOBAL],
    "num_hidden_layers": 11,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 4,
    "hidden_size_per_layer_input": 12,
}


def plain(model_type, without=(), **changes):
    return tiny("llama3", ["architectures", "rope_scaling", *without], model_type=model_type, **changes)


SIBLINGS = {
    "smollm2": plain("llama", tie_word_embeddings=True, is_llama_config=True, rope_interleaved=False),
    "llama_biased": plain("llama", attention_bias=True, mlp_bias=True, head_dim=10, num_key_value_heads=None),
    "mistral": plain("mistral", sliding_window=13, head_dim=24),
    "ministral3": plain(
        "ministral3",
        ["rope_theta"],
        head_dim=24,
        rope_parameters=YARN
        | {"rope_theta": 1000.0, "llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "mixtral": plain("mixtral", num_local_experts=5, num_experts_per_tok=2),
    "gemma": plain("gemma", head_dim=24, hidden_act="gelu", tie_word_embeddings=True),
    "smollm3_windowed": tiny("smollm3", vocab_size=256, use_sliding_window=True, sliding_window=9, mlp_bias=True),
    "mellum": plain(
        "mellum",
        head_dim=24,
        num_experts=6,
        sliding_window=9,
        layer_types=[LOCAL, GLOBAL, LOCAL, GLOBAL],
        mlp_layer_types=["dense", "sparse", "sparse", "sparse"],
        rope_parameters={LOCAL: {"rope_type": "default", "rope_theta": 100.0}, GLOBAL: YARN | {"rope_theta": 1000.0}},
        without=["rope_theta"],
        **MOE,
    ),
    "glm4_moe_normed": tiny("glm4_moe", vocab_size=256, use_qk_norm=True, n_group=2, routed_scaling_factor=2.5),
    "deepseek_v2_grouped": tiny(
        "deepseek_v2",
        vocab_size=256,
        q_lora_rank=40,
        topk_method="group_limited_greedy",
        n_group=4,
        topk_group=2,
        routed_scaling_factor=3.0,
    ),
    "qwen2": plain("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=2),
    "qwen2_unused_window": plain("qwen2", use_sliding_window=False, sliding_window=9, max_window_layers=0),
    "qwen3": plain("qwen3", head_dim=24, attention_bias=True, tie_word_embeddings=True),
    "qwen3_moe": plain("qwen3_moe", head_dim=24, num_experts=6, mlp_only_layers=[1], **MOE),
    "qwen3_moe_sparse_step": plain("qwen3_moe", num_experts=6, decoder_sparse_step=2, norm_topk_prob=True, **MOE),
    "qwen3_next_mixed": tiny("qwen3_next", mlp_only_layers=[0], norm_topk_prob=False, attention_bias=True),
    "qwen3_5_dense": tiny(
        "qwen3_6",
        ["architectures", "num_experts", "shared_expert_intermediate_size", *MOE],
        model_type="qwen3_5_text",
        intermediate_size=80,
    ),
    "deepseek_v3_direct_query": tiny("deepseek_v3", q_lora_rank=None, rope_interleave=False, n_shared_experts=2),
    "deepseek_v4_flash": tiny(
        "deepseek_v4",
        ["layer_types", "compress_rates"],
        compress_ratios=[0, 0, 4, 128, 4, 128, 0],
        compress_rate_hca=20,
        routed_scaling_factor=1.5,
        hc_mult=3,
        hc_sinkhorn_iters=5,
    ),
    "deepseek_v4_default_layers": tiny("deepseek_v4", ["layer_types", "rope_scaling", "num_hash_layers"]),
    "glm_periodic": tiny("glm_5_2", ["indexer_types"], index_topk_freq=3, index_skip_topk_offset=2),
    "glm_patterned": tiny("glm_5_2", ["indexer_types"], index_topk_pattern="FSFFSSFS", n_group=2),
    "kimi_linear_grouped": tiny("kimi_linear", q_lora_rank=None, num_expert_group=2, moe_renormalize=False),
    "llama4_scout": tiny(
        "llama4",
        use_qk_norm=True,
        interleave_moe_layer_step=1,
        no_rope_layers=[],
        rope_scaling={
            "rope_type": "llama3",
            "factor": 16.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 1.0,
            "original_max_position_embeddings": 32,
        },
    ),
    "llama4_listed": tiny("llama4", moe_layers=[0, 5], no_rope_layers=[0, 1, 1, 0, 1, 1, 1, 1], num_experts_per_tok=2),
    "gemma3_capped": tiny("gemma3", final_logit_softcapping=2.0, sliding_window_pattern=2, tie_word_embeddings=False),
    "gemma4_layer_inputs": tiny("gemma4", **GEMMA4_SMALL),
    "gemma4_double_wide": tiny("gemma4", ["rope_parameters"], **GEMMA4_SMALL, use_double_wide_mlp=True),
    "gemma4_experts": tiny("gemma4", enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=20),
    "gemma4_unified": tiny("gemma4", ["architectures"], model_type="gemma4_unified_text"),
    "nemotron_h_dense": tiny("nemotron3", hybrid_override_pattern="M-M*-M-M", mlp_bias=True, use_conv_bias=False),
    "nemotron_latent": tiny("nemotron3", moe_latent_size=28, n_group=2, moe_shared_expert_intermediate_size=50),
    "granitemoe": tiny("granite", model_type="granitemoe", num_local_experts=5),
    "granitemoeshared": tiny(
        "granite", model_type="granitemoeshared", shared_intermediate_size=20, num_local_experts=5
    ),
    "olmo2": tiny("olmo3", ["layer_types", "sliding_window"], model_type="olmo2", num_key_value_heads=2),
    "jamba_dense": tiny("jamba", num_experts=1, num_experts_per_tok=1, mamba_dt_rank="auto", mamba_proj_bias=True),
    "minimax_m3_local_blocks": tiny(
        "minimax_m3",
        sparse_attention_config=tiny("minimax_m3")["sparse_attention_config"]
        | {"sparse_local_block": 2, "sparse_topk_blocks": 4},
    ),
}
CONFIGS = {name: tiny(name) for name in TINY} | SIBLINGS


def assert_matches(folder, reference):
    ids = prompts(vocab=reference.config.get_text_config().vocab_size, length=75)
    np.testing.assert_allclose(logits(eager(*opened(folder)), ids), reference_logits(reference, ids), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_matches_transformers_in_both_spellings(name, tmp_path):
    assert_matches(tmp_path, write_checkpoint(tmp_path, CONFIGS[name]))
    given = import_config(write_config(tmp_path / "given", CONFIGS[name]))
    assert given.model == import_config(tmp_path / "config.json").model


@pytest.mark.parametrize("name", ["deepseek_v4", "deepseek_v32", "jamba", "kimi_linear", "minimax_text01", "nemotron3"])
def test_reads_the_names_that_transformers_uses_in_memory(name, tmp_path):
    assert_matches(tmp_path, write_checkpoint(tmp_path, name, save_original_format=False, max_shard_size="200KB"))


def test_gemma4s_one_norm_for_layer_inputs_reaches_every_stage(tmp_path):
    reference, ids = write_checkpoint(tmp_path, SIBLINGS["gemma4_layer_inputs"]), prompts(vocab=256, length=20)
    bundle = archc.build(tmp_path, tmp_path / "bundle", target="onnx", stages=2, max_context=64, verify=False)
    np.testing.assert_allclose(logits(archc.load(bundle), ids), reference_logits(reference, ids), atol=2e-4, rtol=0)


WRAPPED = {
    "gemma3": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    "gemma4": None,
    "qwen3_6": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64},
    "llama4": {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2},
    "minimax_m3": {"hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
}


@pytest.mark.parametrize("name", WRAPPED)
def test_reads_multimodal_wrappers_that_transformers_saves(name, tmp_path):
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = tiny(name, ["architectures"])
    narrow = {"llama4": ("projector_input_dim", "projector_output_dim", "vision_output_dim")}.get(name, ())
    vision = WRAPPED[name] and WRAPPED[name] | dict.fromkeys(narrow, 16)
    options = {"projector_hidden_size": 16} if name == "minimax_m3" else {}
    config = AutoConfig.for_model(
        text["model_type"].removesuffix("_text"), text_config=text, vision_config=vision, **options
    )
    reference = randomize(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    reference.save_pretrained(tmp_path)
    assert_matches(tmp_path, reference)
    assert any("vision" in part for part in opened(tmp_path)[1].skipped) == bool(vision)


@pytest.mark.parametrize("model_type", sorted(set(FAMILIES) - {"minimax_text_01", "kimi_k2", "mimo", "deepseek_ref"}))
def test_missing_keys_take_transformers_defaults(model_type, tmp_path):
    from transformers import AutoConfig

    skip_unless_known(config := {"model_type": model_type})
    if model_type == "minimax_m3_vl_text":  # transformers saves a `rotary_dim` that means this, and then ignores it
        config["partial_rotary_factor"] = 0.5
    if model_type == "deepseek_v2":  # which has no default
        config["num_experts_per_tok"] = 6
    if model_type == "glm4_moe":  # whose default sizes would rotate an odd number of channels
        config["head_dim"] = 128
    if model_type == "qwen4_exp_text":  # whose indexer has no defaults
        config |= {key: value for key, value in tiny("qwen4_exp", indexer_head_dim=256).items() if "indexer" in key}
    AutoConfig.for_model(**config).save_pretrained(tmp_path)
    bare = import_config(write_config(tmp_path / "bare", config))
    assert bare.model == import_config(tmp_path / "config.json").model


def test_released_minimax_text_01_rotates_only_its_rotary_dim(tmp_path):
    """transformers ignores the key, so its tables are narrowed here and the other channels left unturned."""
    saved = tiny("minimax_text01")
    gains = {"full_attn": "full_attention", "linear_attn": "linear_attention", "mlp": "mlp"}
    released = {key: value for key, value in saved.items() if not key.endswith(("_factor", "layer_types", "k_size"))}
    released |= {
        f"layernorm_{new}_{it}": saved[f"{old}_{it}_factor"] for old, new in gains.items() for it in ("alpha", "beta")
    }
    released |= {"model_type": "minimax_text_01", "attn_type_list": [0, 0, 0, 1], "postnorm": True, "rotary_dim": 12}
    released |= {"shared_intermediate_size": 0, "shared_moe_mode": "sigmoid", "sliding_window": None}
    reference = write_checkpoint(tmp_path, saved)
    write_config(tmp_path, released)

    # Pairs (i, i + 6) of the first 12 channels become pairs (i, i + 12) of all 24.
    order = [*range(6), *range(12, 18), *range(6, 12), *range(18, 24)]
    attention = reference.model.layers[3].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.weight.data = projection.weight.view(-1, 24, 64)[:, order].reshape(-1, 64)
    reference.model.rotary_emb.inv_freq = torch.cat([1000 ** (-torch.arange(6) / 6), torch.zeros(6)])
    assert_matches(tmp_path, reference)
