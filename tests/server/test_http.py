"""The server's limits and refusals, and its behaviour when things go wrong, on a tiny hybrid."""

import json
import signal
from threading import Event

import numpy as np
import pytest
from pydantic import ValidationError
from tokenizers.processors import TemplateProcessing

import archc
from archc.server.chat_request import ChatRequest
from archc.server.schemas import CompletionRequest
from tests.building import tiny
from tests.server.serving import CHAT, COMPLETE, HELLO, command, in_thread, schema
from tests.texts import END, START, TEMPLATE, WEATHER, chatting, script, user

UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True, "maxItems": 0}}, "required": ["a"]}
ENDLESS = {"prompt": [5], "max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return archc.load(chatting(tmp_path_factory.mktemp("served"), max_context=4096), threads=1)


@pytest.fixture(scope="module")
def server(model):
    with in_thread(model) as server:
        yield server


def tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f"} | function}]}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"modalities": ["audio"]}, "`modalities.0` is not valid"),
        ({"audio": {"voice": "alloy"}}, "`audio` is not implemented"),
        ({"verbosity": "low"}, "verbosity"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "narrator", "content": ""}]}, "messages.0.role"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}])]}, "image_url"),
        ({"messages": [user("long " * 9000)]}, "maximum context length"),
        ({"messages": [user("\udcff")]}, "the body"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": "4"}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"n": 17}, "`n`"),
        ({"stop": ["x" * 257]}, "stop.0"),
        ({"logit_bias": {"260": 1}}, "out of range"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "unknown option `enable_thinkng`"),
        ({"chat_template_kwargs": {"messages": []}}, "unknown option `messages`"),
        (schema({"required": [str(it) for it in range(5001)]}), "the limit is 5,000"),
        (schema({"type": "nothing"}), "response_format"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (tool(parameters=UNIQUE, strict=True), "uniqueItems"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "any"}, "`tool_choice` is not valid: Input should be 'none'"),
        (tool(parameters={"type": "string"}), "tool `f`"),
        (tool(parameters={"properties": {"a": {"$ref": "#/$defs/absent"}}}, strict=True), "`tools`"),
    ],
    ids=lambda it: str(it)[:40],
)
def test_a_bad_chat_is_a_400_that_names_the_cause(server, change, named):
    status, body = server.ask(CHAT, HELLO | change)
    assert status == 400 and named in body["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"{",
        b"\xff",
        b"[" * 9999,
        *({"prompt": it} for it in ("", [], [[]], [260], [-1], [2**70], [[1]] * 17)),
    ],
    ids=lambda it: str(it)[:20],
)
def test_a_bad_completion_is_a_400(server, body):
    assert server.ask(COMPLETE, body)[0] == 400


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (CompletionRequest, {"prompt": [1] * 999 + ["a"]}),
        (CompletionRequest, {"prompt": [[1.5] * 999]}),
        (CompletionRequest, {"prompt": "a", "logit_bias": {f"word{it}": 1 for it in range(999)}}),
        (CompletionRequest, {"prompt": "a"} | {f"key{it}": 1 for it in range(999)}),
        (ChatRequest, {"messages": [user([1] * 999) | {"tool_calls": [1] * 999}]}),
    ],
    ids=range(5),
)
def test_the_errors_of_a_bad_body_do_not_grow_with_it(kind, body):
    with pytest.raises(ValidationError) as refusal:
        kind.model_validate_json(json.dumps(body))
    assert refusal.value.error_count() <= 4


def test_sampling_takes_the_checkpoints_defaults(model, server):
    request = {"messages": [user("hello")], "max_tokens": 30, "seed": 3, "n": 2, "functions": None}
    choices = server.ask(CHAT, request)[1]["choices"]
    expected = ["".join(model.generate("hello", 30, temperature=1, top_k=40, seed=seed)) for seed in (3, 4)]
    assert [it["message"]["content"] for it in choices] == expected and expected[0] != expected[1]


def test_chat_logprobs_have_each_tokens_bytes(model, server, monkeypatch):
    script(monkeypatch, [*model.tokenize("é!", raw=True), END])
    answer = server.openai.chat.completions.create(model="", **HELLO, logprobs=True, top_logprobs=2)
    entries = answer.choices[0].logprobs.content
    assert bytes(byte for it in entries for byte in it.bytes).decode() == "é!" and answer.usage.completion_tokens == 4
    assert [len(it.top_logprobs) for it in entries] == [2] * 3 and [it.logprob for it in entries] == [0] * 3


def test_reasoning_text_and_calls_come_apart_in_a_stream(model, server, monkeypatch):
    calls = "\n".join(
        f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{it}"}}}}\n</tool_call>' for it in "AB"
    )
    script(monkeypatch, [*model.tokenize(f"<think>\n<tool_call>?\n</think>\n\nLet me see.\n{calls}", raw=True), END])
    monkeypatch.setattr(model, "codec", model.codec.with_template(TEMPLATE + "{# <think> #}"))
    with server.openai.chat.completions.stream(
        model="", messages=[user("hi")], tools=[WEATHER], temperature=0
    ) as stream:
        (choice,) = stream.until_done().current_completion_snapshot.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("<tool_call>?", "Let me see.")
    assert [json.loads(it.function.arguments) for it in choice.message.tool_calls] == [{"city": "A"}, {"city": "B"}]
    assert choice.finish_reason == "tool_calls"


def test_thinking_is_turned_off_or_the_request_is_refused(model, server, monkeypatch):
    def status(switch, **request):
        template = TEMPLATE + "{% if " + switch + " %}<think>{% endif %}"
        monkeypatch.setattr(model, "codec", model.codec.with_template(template))
        return server.ask(CHAT, HELLO | request)[0]

    assert status("enable_thinking is not false", reasoning_effort="none") == 200
    assert status("reasoning_effort != 'none'", reasoning_effort="none") == 200
    assert status("true", reasoning_effort="none") == status("thinking is not false", enable_thinking=False) == 400
    assert status("enable_thinking", enable_thinking=True) == status("true", enable_thinking=True) == 200
    assert status("thinking", chat_template_kwargs={"thinking": True}) == 200
    assert server.ask(CHAT, HELLO | {"chat_template_kwargs": {"enable_thinking": False}})[0] == 200


def test_a_named_tool_is_called_though_a_keyword_cannot_be_enforced(server):
    request = tool(parameters=UNIQUE) | {"tool_choice": tool()["tools"][0], "max_tokens": 99}
    (call,) = server.ask(CHAT, HELLO | request)[1]["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": '{"a": []}'}


def test_each_choice_follows_the_schema_by_itself(server):
    request = schema({"enum": ["north", "south", "east", "west"]}) | {"messages": [user("?")], "max_tokens": 9}

    def answers(seed, n):
        choices = server.ask(CHAT, request | {"temperature": 9, "top_k": 0, "seed": seed, "n": n})[1]["choices"]
        return [json.loads(it["message"]["content"]) for it in choices]

    together = answers(0, 4)
    assert together == [answers(seed, 1)[0] for seed in range(4)] and len(set(together)) > 1


def test_scoring_a_prompt_needs_no_answer(model, server):
    ids = list(range(200)) * 3  # more than one chunk
    (choice,) = server.ask(COMPLETE, {"prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 0})[1]["choices"]
    logits = model([ids], all_logits=True)[0][:-1]
    expected = logits[range(599), ids[1:]] - np.log(np.exp(logits).sum(-1))
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)


def test_offsets_count_the_characters_of_the_text(model, server, monkeypatch):
    script(monkeypatch, model.tokenize("é!", raw=True))
    with_start = TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    monkeypatch.setattr(model.tokenizer, "post_processor", with_start)
    (choice,) = server.ask(COMPLETE, {"prompt": "a東b", "max_tokens": 3, "echo": True, "logprobs": 0})[1]["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"][0]) == ("a東bé!", "<s>")
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 1, 1, 2, 3, 3, 4]


def test_web_pages_and_wrong_keys_are_refused(model):
    with in_thread(model, api_key="key") as server:
        key = {"Authorization": "Bearer key"}
        assert [it.id for it in server.openai.models.list()] == [model.bundle.name]
        assert server.ask("/v1/models", Host="localhost:1", Origin="http://[::1]:3000", **key)[0] == 200
        assert server.ask("/health")[0] == 200 and server.ask("/absent", **key)[0] == 404
        for headers in (
            {},
            {"Authorization": "Bearer ke"},
            {"Authorization": "Bearer k\xe9y"},
            {"Authorization": "key"},
        ):
            assert server.ask(CHAT, HELLO, **headers)[0] == 401
        for headers in (
            {"Host": "localhost.example"},
            {"Host": "["},
            {"Origin": "https://site.example"},
            {"Origin": "null"},
        ):
            assert server.ask(CHAT, HELLO, **key, **headers)[0] == 403


def test_a_large_body_is_refused_before_it_is_read(server):
    assert server.ask(CHAT, b"", **{"Content-Length": str(2**40)})[0] == 413
    assert server.ask(CHAT, iter([b" " * 2**16, b" "]))[0] == 413  # chunked


def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_row(model, monkeypatch):
    steps, go, fed = model.runner.steps, Event(), []
    monkeypatch.setattr(model.runner, "steps", lambda *it: (fed.append(1), go.wait(0.01), steps(*it))[-1])
    with in_thread(model, rows=2, requests=3) as server:
        clients = [server.send(COMPLETE, ENDLESS | {"stream": stream}) for stream in (True, False, False)]
        server.wait_for(running=2, waiting=1)
        assert server.ask(CHAT, HELLO)[0] == 429
        for client in clients:
            client.close()
        server.wait_for(running=0)
        go.set()
        assert server.ask(CHAT, HELLO)[0] == 200 and len(fed) < 2000


def test_the_server_outlives_a_failed_step(model, server, monkeypatch):
    expected = server.ask(CHAT, HELLO)[1]["choices"]
    with monkeypatch.context() as patch:
        patch.setattr(model.runner, "steps", lambda *_: 1 / 0)
        assert server.ask(CHAT, HELLO)[0] == 500
    assert server.ask(CHAT, HELLO)[1]["choices"] == expected


def test_sigterm_drains_a_server_of_ids(tmp_path):
    with command(bundle := tiny(tmp_path, max_context=1024), "--parallel=1", "--api-key=key\r") as server:
        request = {"prompt": [5], "max_tokens": 1000, "temperature": 0, "stream": True}
        clients = [server.send(COMPLETE, request, Authorization="Bearer key") for _ in "ab"]
        responses = [it.getresponse() for it in clients]
        server.process.send_signal(signal.SIGTERM)
        for response in responses:
            *events, done = (it.removeprefix("data: ") for it in response.read().decode().split("\n\n")[:-1])
            ids = [id for it in events for id in json.loads(it)["choices"][0]["token_ids"]]
            assert (len(ids), done) == (1000, "[DONE]")
        server.process.wait(60)
    assert ids[:50] == list(archc.load(bundle, threads=1).generate_ids([5], 50))
