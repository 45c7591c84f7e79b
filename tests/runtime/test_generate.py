import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import archc
from archc.bundle.manifest import Text
from tests.building import cli
from tests.texts import END, START, TEMPLATE, WEATHER, chatting, script, user


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return archc.load(chatting(tmp_path_factory.mktemp("chat")), threads=1)


def test_the_checkpoints_settings_are_in_the_bundle(model):
    assert model.bundle.text == Text(
        TEMPLATE, {"bos_token": "<s>", "eos_token": "</s>"}, [END, 259], sampling={"top_k": 40}
    )


def test_a_prompt_stays_text_inside_the_template(model):
    ids = model.tokenize("{{ 1 + 1 }}")
    assert ids[0] == START
    assert model.tokenizer.decode(ids, skip_special_tokens=False) == "<s>user: {{ 1 + 1 }}</s>bot:"
    assert model.generate("</s>").prompt_ids.count(END) == 1 and model.tokenize("</s>", raw=True) == [END]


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


def test_special_tokens_stay_in_the_answer(model, monkeypatch):
    script(monkeypatch, [*model.tokenize("<s>hm 17<channel|>42", raw=True), END])
    assert "".join(model.generate("hello")) == "<s>hm 17<channel|>42"


def test_a_stop_string_is_never_shown_and_a_false_start_is(model, monkeypatch):
    script(monkeypatch, model.tokenize("a EN b END c", raw=True))
    assert list(answer := model.generate("hello", stop=["END", "zz"])) == ["a", " ", "EN ", "b", " "]
    assert answer.finish_reason == "stop"
    script(monkeypatch, model.tokenize("a E日", raw=True))
    assert "".join(answer := model.generate("hello", 4, stop="END")) == "a E\ufffd"
    assert answer.finish_reason == "length"


def test_a_seed_of_any_integer_type_repeats_an_answer(model):
    first, again, other = (list(model.generate_ids([1], 20, 2, seed)) for seed in (1, np.int64(1), 2))
    assert first == again != other


def test_without_max_tokens_an_answer_ends_with_the_context(model):
    prompt, banned = np.arange(250), {END: -100, 259: -100}
    assert len(list(model.generate_ids(prompt, max_tokens=None, logit_bias=banned))) == 7
    with pytest.raises(archc.ArchcError, match="the context is full"):
        list(model.generate_ids(prompt, logit_bias=banned))


def test_a_content_list_is_its_text(model):
    assert model.tokenize([user([{"type": "text", "text": "hello"}])]) == model.tokenize("hello")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": np.nan}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"seed": -1}, "seed"),
        ({"seed": 1.5}, "seed"),
        ({"max_tokens": "9"}, "max_tokens"),
        ({"top_p": 2}, "top_p"),
        ({"top_q": 0.5}, "top_q"),
        ({"tools": [WEATHER]}, "takes no `tools`"),
        ({"documents": [{"text": "a"}]}, "takes no `documents`"),
        ({"enable_thinking": True}, "has no `enable_thinking`"),
        ({"stop": [5]}, "stop"),
        ({"logit_bias": {260: 1}}, "out of range"),
        ({"session": "yes"}, "session"),
        ({"prompt": "", "raw": True}, "no tokens"),
        ({"prompt": "\udcff"}, "Unicode"),
        ({"prompt": "long " * 10**6}, "context is full"),
        ({"prompt": None}, "prompt"),
        ({"prompt": [5, 6]}, "message"),
        ({"prompt": [user([{"type": "image_url"}])]}, "image_url"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_are_refused_before_any_text(model, options, named):
    with pytest.raises(archc.ArchcError, match=named):
        model.generate(**{"prompt": "hello"} | options)


def test_a_session_resumes_where_the_template_rewrites_a_turn(model):
    """The prompt ends with `bot:`, which becomes `assistant: ` in the history."""
    session, turn = model.new_session(), [user("hello")]
    turn += [{"role": "assistant", "content": "".join(model.generate(turn, 5, session=session))}, user("more")]
    answer = model.generate(turn, 9, session=session)
    assert list(answer) == list(model.generate(turn, 9))
    assert answer.usage["cached_tokens"] == len(model.tokenize("hello")) - len("bot:")


def test_run_reads_a_file_or_standard_input(model, tmp_path, monkeypatch, capsys):
    run = "run", model.bundle.path, "--max-tokens=6", "--json", "--logprobs=2"
    expected = cli(capsys, *run, "--prompt", "é\nb")
    (file := tmp_path / "prompt.txt").write_bytes("\ufeffé\r\nb".encode())
    assert cli(capsys, *run, "--prompt-file", file) == expected
    for flags in ((), ("--prompt-file", "-")):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(file.read_bytes())))
        assert cli(capsys, *run, *flags) == expected
    document = json.loads(expected[1])
    assert document["ids"] == list(model.generate_ids(model.tokenize("é\nb"), 6))
    assert [token["top"][0][0] for token in document["logprobs"]] == document["ids"]
    file.write_bytes(b"\xff\xfe")
    assert "is not UTF-8" in cli(capsys, *run, "--prompt-file", file)[2]


def test_run_keeps_the_json_of_an_answer_that_fills_the_context(model, monkeypatch, capsys):
    script(monkeypatch, [7, 8, 9])
    ids = ",".join(["5"] * (model.max_context - 2))
    status, output, errors = cli(capsys, "run", model.bundle.path, "--ids", ids, "--json")
    assert (status, json.loads(output)["ids"]) == (2, [7, 8, 9]) and "the context is full" in errors


def test_run_holds_a_chat_on_a_terminal(model, monkeypatch, capsys, tmp_path):
    (reasoning := tmp_path / "reasoning.jinja").write_text(TEMPLATE + "{# <think> #}")
    terminal = io.StringIO("one\n\n" + "long" * 99 + "\ntwo\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    jobs = script(
        monkeypatch, [*model.tokenize("<think>hm</think>A", raw=True), END, *model.tokenize("B", raw=True), END]
    )
    status, output, errors = cli(capsys, "run", model.bundle.path, "--chat-template", reasoning)
    assert (status, output) == (0, "> <think>hm</think>A\n> > > B\n> \n") and "the context is full" in errors
    assert model.codec.decode(jobs[-1].prompt.ids) == "<s>user: one</s>assistant: A</s>user: two</s>bot:"
    assert jobs[-1].cached == len(model.tokenize("one")) - len("bot:")


def test_threads_share_a_model(model):
    def answer(id):
        return list(model.generate_ids([id], 30))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(8))) == list(map(answer, range(8)))
