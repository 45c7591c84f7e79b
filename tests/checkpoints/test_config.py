import json
import random
import re
import subprocess
import sys

import pytest

from archc import grammar
from archc.checkpoints.config.importer import import_config
from archc.errors import ArchcError
from archc.ir.builder import Recorder
from archc.options import Options
from tests.oracle import DATA, TINY, tiny, write_config

K3 = json.loads((DATA / "kimi_k3" / "config.json").read_text())
SPARSE = tiny("minimax_m3")["sparse_attention_config"]
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (tiny("llama3", model_type="gpt0"), "unknown model type `gpt0`"),
        (tiny("llama3", ["model_type"]), "`model_type`"),
        ({"model_type": "llama4"}, "`text_config` is missing"),
        (tiny("llama3", attention_multiplier=0.5), "`attention_multiplier`"),
        (tiny("llama3", hidden_act="relu"), '`hidden_act` is "relu"'),
        (tiny("llama3", partial_rotary_factor=0.5), "`partial_rotary_factor`"),
        (tiny("qwen3_6", partial_rotary_factor=0), "`partial_rotary_factor` must be a positive number, not 0"),
        (tiny("llama3", num_key_value_heads=0), "`num_key_value_heads` must be a whole number from 1"),
        (tiny("llama3", model_type="mixtral", layer_types=["sliding_attention"] * 4), "`layer_types`"),
        (tiny("deepseek_v32", rope_interleave=False), "`rope_interleave`"),
        (tiny("gemma4", ["rope_parameters"], rope_theta=500), "`rope_theta`"),
        (tiny("phi3", partial_rotary_factor=0.5), "`rope_scaling.short_factor` must be a list of 4 positive"),
        (tiny("llama3", rope_interleaved=True), "`rope_interleaved`"),
        (tiny("llama3", is_causal=False), "`is_causal`"),
        (tiny("llama3", rope_scaling={"type": "dynamic", "factor": 2}), '`rope_scaling.type` is "dynamic"'),
        (tiny("llama3", rope_scaling={"type": "linear", "factor": 2, "alpha": 3}), "`rope_scaling.alpha`"),
        (tiny("llama3", rope_scaling={"type": "linear"}), "`rope_scaling.factor` is missing"),
        (tiny("llama3", rope_parameters={"rope_theta": 5}), "`rope_scaling` disagrees"),
        (tiny("llama3", quantization_config={"quant_method": "hqq"}), '`quantization_config.quant_method` is "hqq"'),
        (tiny("llama3", quantization_config=FP8 | {"activation_scheme": "other"}), "activation_scheme`"),
        (tiny("llama3", quantization_config=FP8 | {"weight_block_size": [0, 1]}), "weight_block_size`"),
        (tiny("llama3", hidden_size="64"), '`hidden_size` must be a whole number from 1 to 16,777,216, not "64"'),
        (tiny("llama3", hidden_size=True), "`hidden_size` must be"),
        (tiny("llama3", tie_word_embeddings="false"), "`tie_word_embeddings` must be true or false"),
        (tiny("llama3", rms_norm_eps=float("nan")), "`rms_norm_eps` must be"),
        (tiny("llama3", num_hidden_layers=10**9), "`num_hidden_layers` must be a whole number from 1 to 1,024"),
        (tiny("llama3", num_key_value_heads=3), "`kv_heads` must divide `heads` (4)"),
        (tiny("llama3", rope_theta=1), "`theta` must exceed 1"),
        (tiny("jamba", num_local_experts=5), "`num_local_experts` disagrees with `num_experts`"),
        (tiny("gemma3", attn_logit_softcapping=50.0), "`attn_logit_softcapping`"),
        (tiny("gemma4", use_bidirectional_attention="all"), "`use_bidirectional_attention`"),
        (tiny("gemma4", num_hidden_layers=7), "`layer_types` has 6 entries, but there are 7 layers"),
        (tiny("gemma4", per_layer_config={"5": {"sliding_window": 3}}), "`per_layer_config.5.sliding_window`"),
        (tiny("gemma4", num_kv_shared_layers=2), "`shared_kv` needs an earlier layer"),
        (tiny("glm_5_2", indexer_types=["shared"] * 8), "reuses a selection"),
        (tiny("deepseek_v3", topk_method="greedy"), "`topk_method`"),
        (tiny("deepseek_v3", attention_bias=True), "`attention_bias`"),
        (tiny("deepseek_v4", norm_topk_prob=False), "`norm_topk_prob`"),
        (tiny("deepseek_v4", n_shared_experts=2), "`n_shared_experts`"),
        (tiny("kimi_linear", mla_use_nope=False), "`mla_use_nope`"),
        (tiny("kimi_linear", num_hidden_layers=6), "`linear_attn_config.kda_layers`"),
        (K3 | {"text_config": K3["text_config"] | {"logit_scale": 2}}, "`text_config.logit_scale`"),
        (tiny("minimax_m3", rotary_dim=4), "`rotary_dim` disagrees"),
        (tiny("minimax_m3", sparse_attention_config=SPARSE | {"sparse_init_block": 1}), ".sparse_init_block`"),
        (tiny("minimax_m3", sparse_attention_config=SPARSE | {"sparse_num_index_heads": 6}), "_index_heads`"),
        (tiny("minimax_m3", sparse_attention_config=SPARSE | {"use_sparse_attention": False}), "_attention`"),
        (tiny("minimax_text01", shared_intermediate_size=8), "`shared_intermediate_size`"),
        (tiny("nemotron3", time_step_limit=[0, 0.5]), "`time_step_limit`"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_refuses_by_name(config, named, tmp_path):
    with pytest.raises(ArchcError, match=re.escape(named)):
        import_config(write_config(tmp_path, config))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,}', "line 1"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[]", "JSON object"),
        (b"[" * 200_000, "not valid JSON"),
        (b" " * (2**24 + 1), "limit of 16 MiB"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_malformed_files_are_diagnosed(content, cause, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ArchcError, match=cause):
        import_config(tmp_path / "config.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_files_as_editors_save_them(encoding, tmp_path):
    config = tiny("llama3", _name_or_path="mod\xe8le", max_position_embeddings=512.0)
    path = tmp_path / "my config.json"
    path.write_text(json.dumps(config, indent="\t", ensure_ascii=False), encoding, newline="\r\n")
    assert import_config(path).model == import_config(DATA / "tiny" / "llama3.json").model


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_name", "unsloth/Qwen3-30B-A3B-moe"),
        ("modification_notice", "Fine-tuned from Qwen; the attention weights are unchanged."),
        ("baseModel", "owner/name"),
        ("base_model_name_or_path", "owner/name"),
        ("project_name", "mixtral"),
        ("quantized_by", "A. Lab"),
        ("created_at", "2026-03-01"),
        ("tags", ["chat", "french"]),
        ("license", None),
        ("disclaimer", "Use this at your own risk."),
        ("paper", "https://example.org/1"),
        ("training_info", {"dataset": "own", "trained_by": "A. Lab"}),
    ],
)
def test_a_description_is_ignored_and_named(key, value, tmp_path):
    imported = import_config(write_config(tmp_path, tiny("llama3", **{key: value})))
    assert imported.model == import_config(DATA / "tiny" / "llama3.json").model
    assert imported.notes == [f"ignored as descriptions of the model: `{key}`"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("activation_name", "relu"),
        ("nonlinearity_name", "gelu"),
        ("norm_type", "a layer norm before each part"),
        ("positionEncodingName", "fire"),
        ("flavour", "parallel"),
        ("flavour", "v2"),
        ("wiring", "attention and mlp side by side"),
        ("lora_source", "owner/name"),
        ("model_name", 3),
        ("skip_from", 4),
        ("share_from", "previous"),
        ("draft_model", True),
        ("training_info", {"logit_scale": 2}),
        ("tags", ["chat", 1]),
        ("unheard_of", None),
    ],
)
def test_what_may_name_a_mechanism_is_refused(key, value, tmp_path):
    with pytest.raises(ArchcError, match=f"does not implement `{key}`"):
        import_config(write_config(tmp_path, tiny("llama3", **{key: value})))


@pytest.mark.parametrize("key", ["hidden_size", "vocab_size", "rms_norm_eps"])
def test_a_wrapper_may_repeat_a_setting_but_not_contradict_it(key, tmp_path):
    own = K3["text_config"][key]
    repeated = import_config(write_config(tmp_path, K3 | {key: own}))
    assert repeated.model == import_config(DATA / "kimi_k3" / "config.json").model
    with pytest.raises(ArchcError, match=f"`{key}` disagrees with `text_config.{key}`"):
        import_config(write_config(tmp_path, K3 | {key: 2 * own}))


def test_says_what_it_skipped_and_the_precision():
    imported = import_config(DATA / "kimi_k3" / "config.json")
    assert (imported.skipped, imported.dtype) == (["the vision tower"], "bfloat16")


def test_fuzzed_configs_give_a_diagnostic_or_a_model_that_lowers(tmp_path):
    odd = [None, True, False, 0, -1, 1, 2, 3, 7, 0.5, 1e-300, 1e30, 10**400, float("inf"), "", "M", [], [0], [[]], {}]
    odd += [{"": {}}, [None] * 4, {"type": "yarn", "factor": 1e30, "beta_fast": 5e-324}]
    generator, accepted = random.Random(0), 0
    seeds = [json.dumps(config) for config in (K3, *map(tiny, TINY))]
    for _ in range(1500):
        config = json.loads(generator.choice(seeds))
        for _ in range(generator.choice((1, 1, 2))):
            owner, key = config, generator.choice(list(config))
            while isinstance(owner[key], dict | list) and owner[key] and generator.random() < 0.8:
                owner = owner[key]
                key = generator.choice(list(owner) if isinstance(owner, dict) else range(len(owner)))
            if generator.random() < 0.2:
                del owner[key]
            else:
                owner[key] = json.loads(json.dumps(generator.choice(odd)))
        try:
            model = import_config(write_config(tmp_path, config)).model
        except ArchcError:
            continue
        model.lower(Recorder(), Options())
        accepted += 1
    assert 100 < accepted < 1000


@pytest.mark.parametrize("name", TINY)
def test_imported_text_reads_back(name):
    model = import_config(DATA / "tiny" / f"{name}.json").model
    assert grammar.parse(grammar.render(model)) == model


def test_importing_needs_no_torch():
    script = "import sys, archc.checkpoints.config.importer, archc.checkpoints.locate; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
