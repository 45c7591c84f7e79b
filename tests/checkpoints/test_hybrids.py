"""The hybrid and windowed families beyond their one config each: siblings, released configs and refusals."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from archc.checkpoints.config.importer import import_config
from archc.cost import Ledger
from archc.errors import ArchcError
from archc.grammar import read
from archc.options import Options
from tests.building import EXAMPLES
from tests.checkpoints.test_families import assert_matches
from tests.oracle import tiny, write_checkpoint, write_config

LOCAL, GLOBAL = "sliding_attention", "full_attention"
MIMO_RELEASED = ["hybrid_layer_pattern", "moe_layer_freq", "swa_num_key_value_heads", "sliding_window_size"]


def step(without=(), **changes):
    config = tiny("step3p7")
    text = {key: value for key, value in config["text_config"].items() if key not in without}
    return config | {"text_config": text | changes}


SIBLINGS = {
    "bamba_biased": tiny("bamba", mamba_proj_bias=True, mamba_n_groups=2, attention_bias=True, mlp_bias=True),
    "falcon_h1_no_norm": tiny("falcon_h1", mamba_rms_norm=False, mamba_d_ssm=None, mamba_n_heads=8),
    "falcon_h1_biased": tiny(
        "falcon_h1",
        mamba_norm_before_gate=True,
        **dict.fromkeys(("mamba_proj_bias", "projectors_bias", "attention_bias", "mlp_bias"), True),
    ),
    "gemma2_uncapped": tiny("gemma2", attn_logit_softcapping=None, final_logit_softcapping=None, attention_bias=True),
    "gpt_oss_defaults": tiny("gpt_oss", ["rope_scaling", "layer_types"], attention_bias=False, swiglu_alpha=1.2),
    "granite_biased": tiny("granite", attention_bias=True, mlp_bias=True, tie_word_embeddings=False),
    "granite4_dense": tiny(
        "granitemoehybrid", num_local_experts=0, num_experts_per_tok=0, position_embedding_type="rope"
    ),
    "lfm2_biased": tiny("lfm2", ["layer_types"], full_attn_idxs=[1], conv_bias=True, block_ffn_dim_multiplier=1.3),
    "lfm2_unadjusted": tiny("lfm2", block_auto_adjust_ff_dim=False, tie_embedding=False, conv_L_cache=5),
    "lfm2_moe_plain": tiny("lfm2_moe", use_expert_bias=False, norm_topk_prob=False, num_dense_layers=0),
    "mamba_biased": tiny("mamba", use_bias=True, use_conv_bias=False, expand=3, time_step_rank="auto"),
    "mamba2_biased": tiny("mamba2", use_bias=True, n_groups=1, tie_word_embeddings=True),
    "mimo_listed": tiny(
        "mimo_v2_flash",
        MIMO_RELEASED,
        layer_types=[LOCAL, GLOBAL] * 3,
        mlp_layer_types=["sparse", "dense"] * 3,
        attention_bias=True,
        v_head_dim=32,
        swa_v_head_dim=32,
        n_group=2,
    ),
    "olmo3_own_theta": tiny("olmo3", ["layer_types"], rope_theta=100, attention_bias=True),
    "olmo_hybrid_rotating": tiny(
        "olmo_hybrid", ["rope_parameters", "layer_types"], linear_allow_neg_eigval=False, linear_num_key_heads=2
    ),
    "step_predicting": step(
        num_nextn_predict_layers=1,
        layer_types=[LOCAL, GLOBAL] * 3,
        rope_theta=[100.0, 900.0] * 3,
        partial_rotary_factors=[0.5, 1.0] * 3,
        swiglu_limits=[0, None, 0.5, 0, 1, 0],
        swiglu_limits_shared=[0.4, 0.3, 0, 0, 1, 0],
        query_pre_attn_scalar=9,
    ),
}


@pytest.mark.parametrize("name", SIBLINGS)
def test_sibling_matches_transformers_in_both_spellings(name, tmp_path):
    assert_matches(tmp_path, write_checkpoint(tmp_path, SIBLINGS[name]))
    given = import_config(write_config(tmp_path / "given", SIBLINGS[name]))
    assert given.model == import_config(tmp_path / "config.json").model


@pytest.mark.parametrize("name", ["granitemoehybrid", "lfm2_moe", "mimo_v2_flash", "olmo_hybrid", "step3p7"])
def test_reads_the_names_that_transformers_uses_in_memory(name, tmp_path):
    assert_matches(tmp_path, write_checkpoint(tmp_path, name, save_original_format=False))


def test_olmo_hybrid_convolutions_may_have_their_true_widths(tmp_path):
    reference = write_checkpoint(tmp_path, "olmo_hybrid")
    tensors = load_file(tmp_path / "model.safetensors")
    for first in [name for name in tensors if "q_conv1d" in name]:
        names = [first.replace("q_conv1d", f"{it}_conv1d") for it in "qkv"]
        pieces = torch.cat([tensors[name] for name in names]).split([48, 48, 96])
        tensors |= {name: piece.clone() for name, piece in zip(names, pieces, strict=True)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(tmp_path, reference)


def test_mimo_follows_the_released_keys_that_transformers_ignores_and_says_so(tmp_path):
    ropes = {
        kind: {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": 0.5}
        for kind, theta in ((GLOBAL, 900), (LOCAL, 50))
    }
    released = {"rope_theta": 900, "swa_rope_theta": 50, "partial_rotary_factor": 0.5, "layernorm_epsilon": 0.01}
    released |= {"hybrid_layer_pattern": [1, 0] * 3, "moe_layer_freq": [1, 0] * 3}
    saved = {"layer_types": [LOCAL, GLOBAL] * 3, "mlp_layer_types": ["sparse", "dense"] * 3}
    reference = write_checkpoint(
        tmp_path, tiny("mimo_v2_flash", released, rope_parameters=ropes, rms_norm_eps=0.01, **saved)
    )
    notes = import_config(write_config(tmp_path, tiny("mimo_v2_flash", **released))).notes
    assert_matches(tmp_path, reference)
    assert all(any(f"`{key}`" in note for note in notes) for key in released)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (tiny("bamba", time_step_limit=[0.0, 0.1]), "`time_step_limit` is"),
        (tiny("falcon_h1", projectors_bias=True), "`projectors_bias` must equal"),
        (tiny("falcon_h1", ssm_multipliers=[1, 1]), "`ssm_multipliers` must be a list of 5"),
        (tiny("falcon_h1", key_multiplier=0), "`key_multiplier` must be a positive number"),
        (tiny("gemma2", attn_logit_softcapping=0), "`attn_logit_softcapping` must be a positive number"),
        (tiny("gpt_oss", experts_per_token=4), "`experts_per_token` is 4"),
        (tiny("gpt_oss", initial_context_length=32), "`initial_context_length` is 32"),
        (tiny("granite", logits_scaling=0), "`logits_scaling` must be a positive number"),
        (tiny("granitemoehybrid", position_embedding_type="alibi"), "`position_embedding_type` is"),
        (tiny("lfm2", block_ff_dim=64), "`block_ff_dim` disagrees"),
        (tiny("lfm2", use_pos_enc=False), "`use_pos_enc` is false"),
        (tiny("mamba2", num_heads=4), "`num_heads` times `head_dim`"),
        (tiny("mimo_v2_flash", layer_types=[GLOBAL] * 6), "`hybrid_layer_pattern` disagrees"),
        (tiny("mimo_v2_flash", attention_value_scale=0), "`attention_value_scale` must be a positive number"),
        (tiny("mimo_v2_flash", add_full_attention_sink_bias=True), "`add_full_attention_sink_bias` is true"),
        (step(rope_theta=[1e3, 100, 200, 100, 1e3]), "`text_config.rope_theta` must be the same"),
        (step(moe_layers_enum="1-4"), "`text_config.moe_layers_enum` must be layer numbers"),
        (step(swiglu_limits=[0, 1]), "`text_config.swiglu_limits` must be a list with an entry for each"),
    ],
)
def test_refusal_names_the_key(config, message, tmp_path):
    with pytest.raises(ArchcError, match=message):
        import_config(write_config(tmp_path, config))


RELEASED = """
    LiquidAI--LFM2.5-350M XiaomiMiMo--MiMo-V2-Flash allenai--Olmo-3-1025-7B google--gemma-2-2b-it google--gemma-2-9b
    ibm-granite--granite-4.1-30b openai--gpt-oss-120b openai--gpt-oss-20b
"""


@pytest.mark.parametrize("name", RELEASED.split())
def test_a_released_config_is_the_model_that_transformers_makes_of_it(name, shared, tmp_path):
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

    imported = import_config(path := shared / "models/released" / f"{name}.json")
    fields = json.loads(path.read_text())
    if fields["model_type"] not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {fields['model_type']}")
    fields.pop("quantization_config", None)
    with torch.device("meta"):
        reference = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields))
    reference.config.save_pretrained(tmp_path)
    assert imported.model == import_config(tmp_path / "config.json").model
    assert Ledger(imported.model, Options()).total().parameters == reference.num_parameters()
    assert not any("transformers" in note for note in imported.notes)


def test_step_reads_sizes_that_lie_outside_a_text_config(shared):
    imported = import_config(shared / "models/released/stepfun-ai--Step-3.7-Flash.json")
    assert (imported.model.vocab, imported.model.layers[1].mixer.window) == (128896, 512)
    assert any("abridged" in note for note in imported.notes)


def test_the_released_gpt_oss_imports_to_its_example(shared):
    imported = import_config(shared / "models/released/openai--gpt-oss-120b.json").model
    assert imported == read(EXAMPLES / "gpt_oss.arch")


@pytest.mark.parametrize(("name", "parameters"), [("gpt_oss", 116_829_156_672), ("falcon_h1", 3_149_392_384)])
def test_an_example_has_the_parameters_of_transformers_model(name, parameters):
    assert Ledger(read(EXAMPLES / f"{name}.arch"), Options()).total().parameters == parameters
