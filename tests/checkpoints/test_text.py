"""A checkpoint's text settings give the ids that transformers gives, or the authors' own programs."""

import json
import random
from base64 import b64encode

import pytest
import tiktoken
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
from transformers import AutoTokenizer

import archc
from archc.bundle import Bundle
from archc.checkpoints.text import read_text
from archc.checkpoints.text.tiktoken import PATTERN
from archc.runtime.text.chat import PLAIN
from archc.runtime.text.tokenizer import Codec
from archc.verification.judge.quality import checkpoint_encoder
from tests.building import ROOT, cli, tiny, tiny_source
from tests.texts import WEATHER, byte_tokenizer, call, chatting, user, write

TEMPLATE = (
    "{{ bos_token }}{{ image_token }}{% if tools is not none %}T{{ tools | tojson(indent=1) }}{% endif %}"
    "{% if documents is not none %}D{% endif %}{{ 'think' if enable_thinking }}"
    "{% for m in messages %}\n  {{ m.role }} {{ m.content }}{{ eos_token }} <end> \n{% endfor %}"
    "{{ 'bot' if add_generation_prompt }}"
)
PROMPTS = ["hello world", " <end> x<end>y <img><s> a</s> b", "<extra> é日本\n\n  <pad>hello <END>", "ab <unk>", ""]


def added(content, **flags):
    return {"content": content, "special": True, "normalized": False} | flags


FILES = {
    "nothing more": {},
    "added_tokens_decoder": {"tokenizer_config": {"added_tokens_decoder": {"258": added("<end>")}}},
    "its flags": {
        "tokenizer_config": {
            "added_tokens_decoder": {
                "256": added("<s>", rstrip=True),
                "259": added("<extra>", special=False, single_word=True),
                "258": added("<end>", lstrip=True, rstrip=True),
            }
        }
    },
    "a stop token only named": {"tokenizer_config": {"eos_token": "<end>", "pad_token": "<pad>"}},
    "a named token with flags": {"tokenizer_config": {"eos_token": added("<end>", lstrip=True, __type="AddedToken")}},
    "additional_special_tokens": {"tokenizer_config": {"additional_special_tokens": ["<extra>", "<end>"]}},
    "extra_special_tokens as a list": {"tokenizer_config": {"extra_special_tokens": ["<extra>"]}},
    "extra_special_tokens with names": {"tokenizer_config": {"extra_special_tokens": {"image_token": "<img>"}}},
    "several new tokens": {"tokenizer_config": {"image_token": "<img>", "pad_token": "<pad>", "unk_token": "<unk>"}},
    "split_special_tokens": {"tokenizer_config": {"split_special_tokens": True}},
    "add_bos_token": {"tokenizer_config": {"add_bos_token": False, "add_eos_token": True}},
    "model_max_length": {"tokenizer_config": {"model_max_length": 4, "padding_side": "left"}},
    "special_tokens_map": {"special_tokens_map": {"eos_token": "<end>"}},
    "an outdated special_tokens_map": {
        "tokenizer_config": {"added_tokens_decoder": {}},
        "special_tokens_map": {"eos_token": "<end>"},
    },
    "added_tokens": {"added_tokens": {"<end>": 258, "<extra>": 259}},
    "named templates": {
        "tokenizer_config": {
            "chat_template": [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "tools!"}]
        }
    },
}


def assert_as_transformers(folder):
    theirs, (tokenizer, text) = AutoTokenizer.from_pretrained(folder), read_text(folder)
    ours = Codec(Tokenizer.from_str(tokenizer.to_str()), text)  # as a bundle keeps it
    assert text.stop_ids == [theirs.eos_token_id]
    for prompt in PROMPTS:
        assert ours.encode(prompt) == theirs(prompt).input_ids
        for options in ({}, {"tools": [WEATHER], "enable_thinking": True}):
            messages = [{"role": "system", "content": prompt}, user(" a <b> é <")]  # a user's markers stay text
            expected = theirs.apply_chat_template(messages, add_generation_prompt=True, **options).input_ids
            assert ours.encode_rendered(ours.render(messages, **options)) == expected
            assert ours.decode(expected) == theirs.decode(expected)


@pytest.mark.parametrize("files", FILES.values(), ids=FILES)
def test_settings_give_the_ids_of_transformers(tmp_path, files):
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    settings |= {"chat_template": TEMPLATE} | files.get("tokenizer_config", {})
    write(tmp_path, **files | {"tokenizer_config": settings, "config": {"model_type": "llama"}})
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *(("Llama", it) for it in ({}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False})),
        *(("GPT2", {"add_prefix_space": space}) for space in (True, False)),
    ],
)
def test_the_space_before_text_is_that_of_transformers(tmp_path, kind, settings):
    tokenizer = byte_tokenizer()
    if kind == "Llama":
        vocabulary = ["<unk>", "<s>", "</s>", "▁", "h", "▁h", *(f"<0x{byte:02X}>" for byte in range(256))]
        tokenizer = Tokenizer(
            models.BPE({it: id for id, it in enumerate(vocabulary)}, [("▁", "h")], byte_fallback=True)
        )
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.ByteFallback()
        tokenizer.add_special_tokens(vocabulary[:3])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": TEMPLATE}
    write(tmp_path, tokenizer_config={"tokenizer_class": f"{kind}Tokenizer"} | named | settings)
    write(tmp_path, config={"model_type": "llama"})
    assert_as_transformers(tmp_path)


def test_stop_ids_need_no_tokenizer(tmp_path):
    save_file(archc.module(tiny_source(tmp_path)).state_dict(), tmp_path / "model.safetensors")
    first = list(archc.load(tiny(tmp_path, weights=tmp_path / "model.safetensors")).generate_ids([5, 6], 4))
    write(tmp_path, generation_config={"eos_token_id": first[2]})
    model = archc.load(tiny(tmp_path, weights=tmp_path / "model.safetensors"))
    assert list(model.generate_ids([5, 6], 4)) == first[: first.index(first[2])]
    with pytest.raises(archc.ArchcError, match="has no tokenizer"):
        model.tokenize("hello")


def test_sampling_defaults_are_kept_and_the_others_named(tmp_path):
    others = {"num_beams": 4, "typical_p": 1, "min_length": 0, "forced_bos_token_id": 0}
    write(tmp_path, generation_config={"temperature": 0.6, "top_k": 20, "top_p": None} | others)
    assert read_text(tmp_path, (notes := []).append)[1].sampling == {"temperature": 0.6, "top_k": 20}
    assert notes == ["generation does not follow num_beams, forced_bos_token_id of generation_config.json"]
    write(tmp_path, generation_config={"temperature": 0.6, "do_sample": False})
    assert read_text(tmp_path)[1].sampling == {"temperature": 0}


def test_a_build_takes_a_template_or_says_that_it_has_none(tmp_path, capsys):
    (template := tmp_path / "own.jinja").write_bytes(b"\xef\xbb\xbf[{{ messages[0].content }}]\r\n!\r\n")
    model = archc.load(bundle := chatting(tmp_path, chat_template=template))
    assert model.codec.decode(model.tokenize("hi")) == "[hi]\n!"
    of_bundle, of_checkpoint = Codec.of(Bundle.read(bundle)).encode, checkpoint_encoder(tmp_path)
    assert of_bundle("a<channel|>") == of_checkpoint("a<channel|>") == [64, 258]
    (tmp_path / "tokenizer_config.json").unlink()
    build = "build", tiny_source(tmp_path), "--weights", tmp_path / "model.safetensors", "--target=onnx", "--no-verify"
    assert "has no chat template" in "".join(cli(capsys, *build, "-o", tmp_path / "bare")[1:])
    template.write_text("hello")
    status, _, error = cli(capsys, *build, "-o", tmp_path / "bare", "--chat-template", template)
    assert status == 2 and "never reads `messages`" in error


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    """A checkpoint's folder with a `tiktoken.model`, and tiktoken's own reading of it."""
    folder, trained = tmp_path_factory.mktemp("kimi"), Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=list(map(chr, range(256))), show_progress=False)
    text = (ROOT / "benchmarks/alice.txt").read_text() + '日本語の文章 中文 ===== aaaaaaa 12345 é role="user" ' * 20
    trained.train_from_iterator([it.encode().decode("latin-1") for it in text.splitlines()], trainer)
    ranks = {token.encode("latin-1"): id for token, id in trained.get_vocab().items()}
    (folder / "tiktoken.model").write_text("".join(f"{b64encode(it).decode()} {id}\r\n" for it, id in ranks.items()))
    names = "[BOS]", "[EOS]", "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"
    special = {name: len(ranks) + 2 * index for index, name in enumerate(names)}
    listed = {id: added(name, special=False) for name, id in special.items()}
    write(folder, tokenizer_config={"added_tokens_decoder": listed, "eos_token": "[EOS]"})
    write(folder, config={"model_type": "kimi_k3"})
    return Codec(*read_text(folder)), tiktoken.Encoding(
        "kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special
    )


def test_a_tiktoken_model_gives_the_ids_of_tiktoken(kimi):
    (ours, theirs), draw = kimi, random.Random(0)
    words = [
        *(ROOT / "benchmarks/alice.txt").read_text().split(),
        *["日本語", "中文A", "é", "🙂", "\n", "\r\n", "\t"] * 40,
    ]
    words += ["  ", "I'LL", "HTTPServer", "=" * 9, "a" * 11, "1234567", "<|sep|>", "\x00\x7f\xad"] * 40
    for _ in range(300):
        text = draw.choice(["", " "]).join(draw.choices(words, k=12))
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")
        assert ours.decode(ours.encode(text)) == text
    assert ours.text.stop_ids == [theirs.encode_single_token("[EOS]")]


def test_kimi_k3_tokenises_each_piece_alone_and_keeps_a_users_markup_as_text(kimi):
    ours, theirs = kimi

    def tag(token, *pieces):
        inner = [id for piece in pieces for id in theirs.encode_ordinary(piece)]
        return [theirs.encode_single_token(token), *inner, theirs.encode_single_token("<|sep|>")]

    assert ours.encode_rendered(ours.render([user("a<|sep|>")], thinking=False)) == [
        *tag("<|open|>", "message", " role", '="', "user", '"'),
        *theirs.encode_ordinary("a<|sep|>"),
        *tag("<|close|>", "message"),
        theirs.encode_single_token("<|end_of_msg|>"),
        *tag("<|open|>", "message", " role", '="', "assistant", '"'),
        *tag("<|open|>", "response"),
    ]


CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    user("Hello"),
    {"role": "assistant", "reasoning_content": "A greeting.", "content": "Hi."},
    user("Oslo or Lima?"),
    {"role": "assistant", "reasoning_content": "Look.", "tool_calls": [call("a", city="Oslo", days=2), call("b")]},
    {"role": "tool", "tool_call_id": "b", "content": "warm"},
    {"role": "tool", "tool_call_id": "a", "content": "cold"},
]


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4", "kimi_k3"])
def test_archcs_own_templates_write_what_the_authors_programs_do(tmp_path, model_type):
    """See tests/data/chats/README.md."""
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, config={"model_type": model_type})
    codec = Codec(*read_text(tmp_path))
    cases = json.loads((ROOT / f"tests/data/chats/{model_type}.json").read_text())
    assert len(cases) == 4
    for case in cases:
        options = {"enable_thinking": case["thinking"], "tools": [WEATHER] if case["tools"] else None}
        assert codec.render(CONVERSATION[: case["messages"]], **options).replace(PLAIN, "") == case["prompt"]
