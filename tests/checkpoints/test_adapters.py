"""Adapters that PEFT wrote, against PEFT's own logits before any merging."""

import json
import re
import shutil
from fnmatch import fnmatch

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import archc
from archc.compiler.subject import choose
from archc.errors import ArchcError, UnavailableError
from archc.graph.eager import Eager
from archc.graph.lower import lower
from archc.options import Options
from archc.passes import Context, optimize
from archc.runtime.model import Model
from tests.building import cli
from tests.checkpoints import quantizers
from tests.checkpoints.test_quantized_golden import assert_matches
from tests.oracle import reference_logits, tiny, write_checkpoint
from tests.zoo import logits, prompts

IDS = prompts(length=12)
ATTENTION, ENDS = ["q_proj", "v_proj"], ["embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
SQUARE, SOME_TOKENS = {"intermediate_size": 64}, [int(IDS[0, 3]), int(IDS[0, 0])]


def write_adapter(folder, family="llama3", changes=(), vocab=None, spread=0.05, **settings):
    """Write `folder`/base and `folder`/adapter, with all that PEFT would train random, and return its logits."""
    peft = pytest.importorskip("peft")
    config = tiny(family, **dict(changes))
    model = write_checkpoint(folder / "base", config | ({"num_hidden_layers": 2} if family == "llama3" else {}))
    model.name_or_path = str(folder / "base")
    torch.manual_seed(0)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ATTENTION} | settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += spread * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return reference_logits(model, IDS)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-4, rtol=0)


def module_logits(source, **flags):
    return archc.module(source, max_context=IDS.shape[1], **flags)(IDS).numpy()


CASES = {
    "every projection": {"target_modules": "all-linear", "lora_alpha": 16},
    "rsLoRA and patterns": {
        "use_rslora": True,
        "rank_pattern": {r"1\.self_attn\.q_proj": 2, "q_proj": 6, "proj": 9},
        "alpha_pattern": {"v_proj": 3, "^model.layers.0.self_attn.q_proj": 20},
    },
    "some layers": {"layers_to_transform": [1], "exclude_modules": ["v_proj"]},
    "DoRA": {"use_dora": True, "target_modules": ["k_proj", "down_proj"]},
    "biases": {"changes": {"attention_bias": True}, "bias": "all"},
    "saved modules": {"modules_to_save": [*ENDS, "input_layernorm", "mlp"]},
    "the ends": {"target_modules": ENDS},
    "a tied embedding": {"changes": TIED, "target_modules": ["embed_tokens"]},
    "a tied head": {"changes": TIED, "target_modules": ["lm_head"]},
    "a saved tied head": {"changes": TIED, "modules_to_save": ["lm_head"]},
    "a saved tied embedding": {"changes": TIED, "modules_to_save": ["embed_tokens"]},
    "kept ties": {"changes": TIED, "target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "kept ties of a copy": {"changes": TIED, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "added tokens": {"vocab": 261, "modules_to_save": ENDS},
    "added tied tokens": {"vocab": 261, "changes": TIED},
    "a scaled embedding": {"family": "gemma3", "target_modules": ["embed_tokens", "o_proj"]},
    "fused projections": {"family": "phi3", "target_modules": ["qkv_proj", "gate_up_proj"], "use_dora": True},
    "latent attention": {"family": "deepseek_v3", "target_modules": ["kv_b_proj", "q_a_proj"]},
    "a wrapper": {"family": "qwen3_vl", "target_modules": ["q_proj", "qkv"]},
    "stacked experts": {"family": "minimax_m2", "target_parameters": STACKS, "rank_pattern": {"down_proj": 2}},
    "experts stored input first": {"family": "llama4", "target_parameters": STACKS},
    "square experts alone": {"family": "gpt_oss", "changes": SQUARE, "target_parameters": STACKS[1:]},
    "every projection and the router": {"family": "glm4_moe", "target_modules": "all-linear"},
    "trained tokens": {"trainable_token_indices": SOME_TOKENS},
    "trained tied tokens": {"changes": TIED, "vocab": 261, "trainable_token_indices": [260, *SOME_TOKENS]},
    "tokens of each end": {"changes": TIED, "trainable_token_indices": {"embed_tokens": SOME_TOKENS, "lm_head": [5]}},
}
RARER_CASES = {
    **{name: {"family": name, "target_modules": "all-linear"} for name in ("deepseek_v3", "qwen3_next")},
    "a grouped matrix": {"family": "deepseek_v4", "target_modules": [], "target_parameters": ["o_a_proj.weight"]},
    "interleaved experts": {"family": "gpt_oss", "target_parameters": STACKS},
    "square output-first": {"family": "minimax_m2", "changes": SQUARE, "target_parameters": STACKS[1:]},
    "square input-first": {"family": "llama4", "changes": SQUARE, "target_parameters": STACKS[1:]},
    "saved experts": {"family": "minimax_m2", "modules_to_save": ["experts"]},
    "a router's own rank": {
        "family": "glm4_moe",
        "target_parameters": ["gate.weight"],
        "rank_pattern": {"gate.weight": 2},
    },
    "more tokens than channels": {"trainable_token_indices": list(range(90))},
    "tokens of the head alone": {"changes": TIED, "trainable_token_indices": {"lm_head": [5]}},
    "added tokens with factors": {"vocab": 261, "target_modules": ENDS},
}


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied weights and saved embeddings
@pytest.mark.parametrize("case", [*CASES, *(pytest.param(case, marks=pytest.mark.sweep) for case in RARER_CASES)])
def test_matches_peft(case, tmp_path):
    """Merged, as the reference has it, and in branches, as a bundle has it."""
    expected = write_adapter(tmp_path, **(CASES | RARER_CASES)[case])
    assert_close(module_logits(tmp_path / "adapter"), expected)
    subject, options = choose(tmp_path / "adapter", (), None, None, 0), Options(max_context=IDS.shape[1])
    graph = optimize(lower(subject.model, options), Context(options, subject.source))
    assert_close(logits(Model(Eager(graph, subject.source), options.max_context), IDS), expected)
    base = module_logits(tmp_path / "base")
    assert np.abs(base - expected[..., : base.shape[-1]]).max() > 0.01


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_the_golden_adapter_finds_its_sibling(target, shared, tmp_path):
    folder = shared / "golden" / "quantised" / "peft-lora"
    bundle = archc.build(folder, tmp_path / "bundle", target=target, dtype="float32", max_context=128, verify=False)
    assert_matches(archc.load(bundle), folder)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    return folder, write_adapter(folder, target_modules=["q_proj", "up_proj"])


@pytest.fixture
def pair(written, tmp_path):
    """Copies of a base and its adapter, which names it as a sibling, and their logits."""
    for name in ("base", "adapter"):
        shutil.copytree(written[0] / name, tmp_path / name)
    configure(tmp_path / "adapter", base_model_name_or_path="base")
    return tmp_path / "base", tmp_path / "adapter", written[1]


def configure(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit(adapter, change):
    tensors = {name: it.clone() for name, it in load_file(adapter / "adapter_model.safetensors").items()}
    change(tensors)
    save_file(tensors, adapter / "adapter_model.safetensors")


def test_every_way_to_name_them_is_one_model(pair, tmp_path):
    base, adapter, expected = pair
    assert_close(module_logits(base, adapter=adapter), expected)
    assert_close(module_logits(base / "config.json", weights=base, adapter=adapter), expected)
    assert_close(module_logits(base / "config.json", weights=adapter), expected)
    configure(adapter, base_model_name_or_path="/gone")
    assert_close(module_logits(adapter, weights=base), expected)
    with pytest.raises(ArchcError, match="its base '/gone' is neither a checkpoint here nor a hub id"):
        archc.module(adapter)
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    assert_close(module_logits(base), expected)
    with pytest.raises(ArchcError, match="has an adapter already"):
        archc.module(base, adapter=adapter)


def test_a_copy_of_the_config_does_not_make_an_adapter_a_base(pair):
    base, adapter, expected = pair
    shutil.copy(base / "config.json", adapter)
    assert_close(module_logits(adapter), expected)


def test_both_may_be_on_the_hub(pair, tmp_path, monkeypatch, capsys):
    base, adapter, expected = pair
    configure(adapter, base_model_name_or_path="owner/base", revision="v2")
    asked = set()

    def download(repository, revision, allow_patterns):
        asked.add((repository, revision))
        (folder := tmp_path / "hub" / repository).mkdir(parents=True, exist_ok=True)
        for path in (tmp_path / repository.removeprefix("owner/")).iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, folder)
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert "an adapter for owner/base@v2" in cli(capsys, "check", "owner/adapter")[1]
    assert not list((tmp_path / "hub").rglob("*.safetensors"))
    assert_close(module_logits("owner/adapter"), expected)
    assert_close(module_logits(base, adapter="owner/adapter"), expected)
    assert ("owner/base", "v2") in asked


def test_verify_finds_the_adapter_again_and_knows_it(pair, tmp_path, capsys):
    base, adapter, expected = pair
    bundle, moved = tmp_path / "bundle", tmp_path / "moved"
    flags = "--target", "onnx", "--max-context", 64, "--no-verify"
    assert f"and the adapter of {adapter}" in "".join(
        cli(capsys, "build", base, "--adapter", adapter, "-o", bundle, *flags)[1:]
    )
    assert_close(logits(archc.load(bundle), IDS), expected)
    assert archc.verify(bundle, quick=True, against="transformers").passed
    adapter.rename(moved)
    with pytest.raises(UnavailableError, match=r"adapter is no longer at .* --adapter"):
        archc.verify(bundle, quick=True)
    assert cli(capsys, "verify", bundle, "--quick", "--adapter", moved)[0] == 0
    configure(moved, lora_alpha=9)
    with pytest.raises(ArchcError, match="is not the one that"):
        archc.verify(bundle, quick=True, weights=moved)
    configure(moved, lora_alpha=8)
    edit(moved, lambda tensors: next(iter(tensors.values())).mul_(2))
    with pytest.raises(ArchcError, match="is not the one that"):
        archc.verify(bundle, quick=True, adapter=moved)


def test_a_bundle_of_the_base_alone_is_not_verified_as_the_pair(pair, tmp_path):
    base, adapter, _ = pair
    bundle = archc.build(base, tmp_path / "bundle", target="onnx", max_context=64, verify=False)
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    with pytest.raises(ArchcError, match="was built without it"):
        archc.verify(bundle, quick=True)
    archc.build(base, bundle, target="onnx", max_context=64, verify=False)
    assert archc.verify(bundle, quick=True, against="transformers").passed


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_added_tokens_bring_their_tokenizer_and_verify(tmp_path):
    write_adapter(tmp_path, changes=TIED, vocab=261, modules_to_save=ENDS)
    for name, id in (("base", 5), ("adapter", 260)):
        Tokenizer(WordLevel({"?": 0, "word": id}, "?")).save(str(tmp_path / name / "tokenizer.json"))
    model = archc.load(archc.build(tmp_path / "adapter", tmp_path / "bundle", target="onnx", max_context=64))
    assert list(model.tokenize("word")) == [260]


def test_a_quantised_base_stays_packed(pair, tmp_path, capsys):
    base, adapter, _ = pair
    declared = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    packed, plain = quantizers.quantize_checkpoint(base, tmp_path, quantizers.nvfp4, declared)
    flags = "--target", "onnx", "--max-context", 64, "--no-verify", "--dump-after", "choose_storage"
    said = "".join(cli(capsys, "build", packed, "--adapter", adapter, "-o", tmp_path / "bundle", *flags)[1:])
    assert said.count("fp4-float8-g16-global") == 2 * 7
    assert_close(logits(archc.load(tmp_path / "bundle"), IDS), module_logits(plain, adapter=adapter))


def test_only_some_experts_may_be_adapted(pair, tmp_path):
    """As PEFT wrote them while each expert was a module."""
    _, adapter, _ = pair
    write_checkpoint(base := tmp_path / "experts", tiny("minimax_m2", num_hidden_layers=1))
    (tensors, config), module = quantizers.read(base), "model.layers.0.block_sparse_moe.experts.1.w2"
    outputs, inputs = tensors[f"{module}.weight"].shape
    factors = {"A": torch.randn(4, inputs), "B": torch.randn(outputs, 4) / 10}
    named = {f"base_model.model.{module}.lora_{name}.weight": it for name, it in factors.items()}
    save_file(named, adapter / "adapter_model.safetensors")
    configure(adapter, target_modules=["w2"])
    tensors[f"{module}.weight"] = tensors[f"{module}.weight"] + 8 / 4 * factors["B"] @ factors["A"]
    merged = quantizers.write(tmp_path / "merged", tensors, config)
    assert_close(module_logits(base, adapter=adapter), module_logits(merged))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "IA3"}, '`peft_type` is "IA3"'),
        ({"task_type": "SEQ_CLS"}, '`task_type` is "SEQ_CLS"'),
        ({"init_lora_weights": "pissa"}, '`init_lora_weights` is "pissa"'),
        ({"layer_replication": [[0, 2]]}, "`layer_replication` is set"),
        ({"alora_invocation_tokens": [3]}, "`alora_invocation_tokens` is set"),
        ({"trainable_token_indices": [0, 0]}, "`trainable_token_indices` lists a token twice"),
        ({"fan_in_fan_out": True}, "`fan_in_fan_out` is set"),
        ({"use_new_lora": True}, "does not implement `use_new_lora`"),
        ({"rank_pattern": {"(": 2}}, "`rank_pattern.(` is not a regular expression"),
        ({"r": 8}, "gives them a rank of 8"),
        ({"use_dora": True}, "must have exactly `lora_A`, `lora_B`, `lora_magnitude_vector`"),
        ({"target_modules": ["q_proj"]}, "up_proj` has factors, but is not among the modules"),
        ({"layers_to_transform": 0}, "layers.1.self_attn.q_proj` has factors"),
    ],
)
def test_a_setting_is_refused_by_name(changes, named, pair):
    configure(pair[1], **changes)
    with pytest.raises(ArchcError, match=re.escape(named)):
        archc.module(pair[1])


Q = "base_model.model.model.layers.{}.self_attn.q_proj.lora_{}.weight"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda it: it.pop(Q.format(0, "B")), "0.self_attn.q_proj` must have exactly"),
        (lambda it: it.update({Q.format(7, x): it.pop(Q.format(0, x)) for x in "AB"}), "is not for any part"),
        (lambda it: it.update({Q.format(0, "A"): torch.ones(4, 63)}), "[64, 63], but the model has [64, 64]"),
        (lambda it: it.update({"base_model.model.score.weight": torch.ones(2, 64)}), "score.weight` is not for any"),
        (lambda it: it.update({"base_model.model.lm_head.weight": torch.ones(300, 64)}), "no `embedding` of that size"),
        (dict.clear, "no tensors for the text model"),
    ],
)
def test_a_tensor_is_refused_by_name(change, named, pair):
    edit(pair[1], change)
    with pytest.raises(ArchcError, match=re.escape(named)):
        archc.module(pair[1])


def test_what_cannot_take_an_adapter_says_so(pair):
    base, adapter, _ = pair
    for source, flags, cause in (
        (base, {"adapter": base}, "is not an adapter"),
        (base, {"adapter": adapter, "size": "mini"}, "cannot go with --size mini"),
        (base / "config.json", {"adapter": adapter}, "name them with --weights"),
    ):
        with pytest.raises(ArchcError, match=cause):
            archc.module(source, **flags)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(ArchcError, match="only a pickled adapter"):
        archc.module(adapter)
