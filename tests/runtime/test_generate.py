import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import archc
from archc.bundle.manifest import Text
from archc.runtime.generate import TextModel
from tests.building import cli, tiny, tiny_source

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{% generation %}{{ m.content }}{%- endgeneration %}{{ eos_token }}{% endfor %}bot:"
)
START, END = 256, 257


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Has a token for each byte."""
    folder = tmp_path_factory.mktemp("chat")
    tokenizer = Tokenizer(
        models.BPE({byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "add_bos_token": True, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    (folder / "generation_config.json").write_text('{"eos_token_id": [259]}')
    save_file(archc.module(tiny_source(folder)).state_dict(), folder / "model.safetensors")
    return archc.load(tiny(folder, weights=folder / "model.safetensors"), threads=1)


def script(monkeypatch, tokens):
    """Make every model answer with these tokens."""
    answers = iter(tokens)
    monkeypatch.setattr(TextModel, "__call__", lambda *_: np.eye(260)[[next(answers)]])


def test_the_checkpoints_settings_are_in_the_bundle(model):
    assert model.bundle.text == Text(TEMPLATE, {"bos_token": "<s>", "eos_token": "</s>"}, [END, 259])


def test_a_prompt_stays_text_inside_the_template(model):
    ids = model.tokenize("{{ 1 + 1 }}")
    assert ids[0] == START
    assert model.tokenizer.decode(ids, skip_special_tokens=False) == "<s>user: {{ 1 + 1 }}</s>bot:"


@pytest.mark.parametrize("template", ["{{ ''.__class__.__mro__ }}", "{{ raise_exception('no') }}", "{% if %}"])
def test_a_template_fails_inside_its_sandbox(model, template):
    with pytest.raises(archc.ArchcError, match="the chat template failed"):
        model.codec.with_template(template).render([{"role": "user", "content": "hello"}])


def test_streams_whole_characters_up_to_a_stop_token(model, monkeypatch):
    script(monkeypatch, [*model.tokenizer.encode("é日本🙂!").ids, END, 5])
    assert list(model.generate("hello")) == ["é", "日", "本", "🙂", "!"]


def test_run_prints_the_answer_as_it_is(model, monkeypatch, capsys):
    script(monkeypatch, [*model.tokenizer.encode("[/bold] :smile:").ids, 259])
    assert cli(capsys, "run", model.bundle.path, "--prompt", "hello") == (0, "[/bold] :smile:\n", "")


def test_greedy_tokens_are_the_likeliest(model):
    ids = [5, 6, 7, *model.generate_ids([5, 6, 7], max_tokens=12)]
    assert ids[3:] == model([ids], all_logits=True)[0].argmax(-1)[2:-1].tolist() and len(ids) == 15


def test_sampling_is_seeded_and_follows_the_softmax(model, monkeypatch):
    logits = np.full((1, 260), -np.inf)
    logits[0, :2] = 0, 2 * np.log(3)
    monkeypatch.setattr(TextModel, "__call__", lambda *_: logits)
    first, again, other = (list(model.generate_ids([1], 2000, temperature=2, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert np.mean(first) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"temperature": np.nan}, {"seed": -1}, {"prompt": "", "raw": True}, {"prompt": "\udcff"}],
)
def test_bad_requests_are_refused_before_any_text(model, options):
    with pytest.raises(archc.ArchcError):
        model.generate(**{"prompt": "hello"} | options)


def test_threads_share_a_model(model):
    def answer(id):
        return list(model.generate_ids([id], 30))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(8))) == list(map(answer, range(8)))


def test_smollm2_chats_with_the_tokens_of_transformers(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from archc.checkpoints.locate import locate

    try:
        folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    except archc.UnavailableError as error:
        pytest.skip(str(error))
    question, tokenizer = "Explain how a rainbow forms, in detail.", AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)[
        "input_ids"
    ]
    ours = archc.load(archc.build(folder, tmp_path / "out", dtype="float32", verify=False), threads=1)
    answer = list(ours.generate_ids(ids, 64))
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([ids + answer])).logits
    assert len(answer) == 64 and answer == theirs[0, len(ids) - 1 : -1].argmax(-1).tolist()
    assert "".join(ours.generate(question, 64)) == tokenizer.decode(answer)
