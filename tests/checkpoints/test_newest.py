"""The families of tests/data/newest in other settings and spellings. test_next.py takes their own configs further."""

import numpy as np
import pytest
import torch

import archc
from archc import grammar
from archc.blocks import Gqa, Rope
from archc.checkpoints.config.importer import import_config
from archc.checkpoints.locate import locate
from archc.cost import Ledger
from archc.errors import ArchcError
from archc.graph.eager import Eager
from archc.graph.lower import lower
from archc.options import Options
from archc.passes import Context, optimize
from archc.runtime.model import Model
from archc.weights.source import Seeded
from tests.checkpoints.test_next import TOKENS, assert_matches
from tests.oracle import NEWEST, opened, reference_logits, tiny, write_checkpoint, write_config
from tests.zoo import GQA, MLP, eager, logits, model, prompts

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}


def wrapped(name, without=(), **changes):
    """A multimodal config with changes to its text model."""
    text = {key: value for key, value in tiny(name)["text_config"].items() if key not in without}
    return tiny(name, text_config=text | changes)


SIBLINGS = {
    "beam_rotated_throughout": tiny(
        "beam",
        ["layer_types"],
        num_hidden_layers=3,
        mlp_layer_types=None,
        rope_parameters={"sliding_attention": None, "full_attention": YARN},
    ),
    "cohere2_biased": tiny("cohere2", attention_bias=True, sliding_window_pattern=2, tie_word_embeddings=False),
    "gpt2_scaled_by_layer": tiny("gpt2", scale_attn_by_inverse_layer_idx=True, activation_function="gelu", n_inner=40),
    "inkling_one_shared": wrapped(
        "inkling", ["log_scaling_n_floor"], n_shared_experts=1, local_layer_ids=[1], swa_head_dim=24, d_rel=3
    ),
    "inkling2_full_first": wrapped(
        "inkling2", layer_types=["hybrid", "hybrid_sliding"] * 3, n_layers_per_attn_res_block=2, conv_kernel_size=3
    ),
    "laguna_by_channel": tiny("laguna", gating="per-element", moe_router_logit_softcapping=1.5),
    "lfm3_plain": tiny("lfm3", ["layer_types"], use_attention_gate=False, use_sandwich_norm=False, conv_bias=True),
    "mistral4_grouped": wrapped("mistral4", n_group=4, topk_group=2, first_k_dense_replace=1, q_lora_rank=None),
    "mistral_large4_distant_source": wrapped(
        "mistral_large4",
        kv_source_layers=[0, 1, 2, 0, 0, 2],
        rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "muse_glimmer_default_layers": wrapped("muse_glimmer", ["layer_types", "layer_rope_theta"], num_hidden_layers=6),
    "qwen2_5_vl_windowed": tiny("qwen2_5_vl", use_sliding_window=True, tie_word_embeddings=True),
}


def assert_eager_matches(folder, reference):
    spec, weights = opened(folder)
    ids = prompts(spec.vocab, TOKENS)
    assert_matches(eager(spec, weights, Options(max_context=TOKENS)), ids, reference_logits(reference, ids))


@pytest.mark.sweep
@pytest.mark.parametrize("name", SIBLINGS)
def test_sibling_matches_transformers_in_both_spellings(name, tmp_path):
    assert_eager_matches(tmp_path, write_checkpoint(tmp_path, SIBLINGS[name]))
    given = write_config(tmp_path / "given", SIBLINGS[name])
    assert import_config(given).model == import_config(tmp_path / "config.json").model


@pytest.mark.sweep
@pytest.mark.parametrize("name", NEWEST)
def test_reads_the_names_that_transformers_uses_in_memory(name, tmp_path):
    assert_eager_matches(tmp_path, write_checkpoint(tmp_path, name, seed=1, save_original_format=False))


@pytest.mark.sweep
@pytest.mark.parametrize("name", NEWEST)
def test_default_build_verifies(name, tmp_path):
    write_checkpoint(tmp_path, name)
    assert archc.build(tmp_path, tmp_path / "bundle", dtype="bfloat16").exists()  # a mismatch raises


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (tiny("glm4_moe_lite", first_k_dense_replace=2), "`first_k_dense_replace` is 2"),
        (tiny("hy_v3", route_norm=False), "`route_norm` is false"),
        (tiny("gpt2", n_head=5), "`n_head` must divide"),
        (tiny("laguna", num_attention_heads_per_layer=[4, 6]), "`num_attention_heads_per_layer` must be a list of 5"),
        (tiny("lfm3", rope_parameters={"full_attention": YARN}), "`rope_parameters.sliding_attention` is missing"),
        (wrapped("inkling", use_sconv=False), "`text_config.use_sconv` is false"),
        (wrapped("inkling2", unpadded_vocab_size=200), "`text_config.unpadded_vocab_size` must be at most"),
        *(
            (wrapped("mistral_large4", kv_source_layers=sources), "`text_config.kv_source_layers` must name")
            for sources in ([0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 3, 3], [0, 0, 2, 1, 4, 5], [0, 9, 2, 3, 4, 5])
        ),
    ],
)
def test_refuses_by_name(config, named, tmp_path):
    with pytest.raises(ArchcError, match=named):
        import_config(write_config(tmp_path, config))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Qwen--Qwen2.5-VL-7B-Instruct", 7_615_616_512),
        ("mistralai--Mistral-Small-4-119B-2603", 118_972_826_624),
        ("zai-org--GLM-4.7-Flash", 29_943_390_976),
    ],
)
def test_released_config_has_transformers_parameters(name, parameters, shared):
    spec = import_config(shared / "models" / "released-more" / f"{name}.json").model
    assert spec == grammar.parse(grammar.render(spec))
    assert Ledger(spec, Options()).total().parameters == parameters


def test_learned_positions_bound_the_context(tmp_path):
    source = write_config(tmp_path, tiny("gpt2", n_positions=40))
    with pytest.raises(ArchcError, match="--max-context must be a whole number from 1 to 40"):
        archc.build(source, tmp_path / "bundle", max_context=41)
    assert archc.module(source).max_context == 40


def test_learned_frequencies_stay_exact_at_far_positions():
    """Scores depend only on distances, so a window of tokens gives the same logits wherever it lies."""
    spec, options = model((Gqa(**GQA, window=8, rope=Rope(learned=True)), MLP)), Options(max_context=2**20)
    graph, ids = optimize(lower(spec, options), Context(options, Seeded(0))), prompts(length=30)
    running = Model(Eager(graph, Seeded(0)), options.max_context)
    state = running.new_state(2)
    for row in range(2):
        state.assume(row, 2**20 - 30)
    far = np.stack(running(list(ids), state, all_logits=True))
    np.testing.assert_allclose(far[:, 7:], logits(eager(spec), ids)[:, 7:], atol=2e-4)


@pytest.mark.sweep
def test_gpt2s_released_weights_give_transformers_logits_and_text(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        folder = locate("openai-community/gpt2", weights=True)
    except archc.UnavailableError as error:
        pytest.skip(str(error))
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokenizer, prompt = AutoTokenizer.from_pretrained(folder), "The history of the printing press begins in"
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    written = reference.generate(ids, max_new_tokens=40, do_sample=False).numpy()

    running = archc.load(archc.build(folder, tmp_path / "bundle", verify=False))
    np.testing.assert_allclose(
        running(written, all_logits=True), reference_logits(reference, written), atol=2e-4, rtol=1e-5
    )
    text = "".join(running.generate(prompt, max_tokens=40, temperature=0))
    assert text == tokenizer.decode(written[0, ids.shape[1] :])
