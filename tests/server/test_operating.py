"""What clients and operators count on besides answers: labels, errors that are recognised, metrics and the log."""

import openai
import pytest

import archc
from archc.server.worker import Worker
from tests.server.serving import CHAT, COMPLETE, HELLO, command, in_thread, until
from tests.texts import chatting, user

LABELS = {
    "metadata": {"team": "a"},
    "service_tier": "auto",
    "prompt_cache_key": "key",
    "prompt_cache_retention": "24h",
    "safety_identifier": "someone",
    "store": True,
    "stream_options": {"include_obfuscation": False, "continuous_usage_stats": True},
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return chatting(tmp_path_factory.mktemp("operated"), max_context=256)


@pytest.fixture(scope="module")
def model(bundle):
    return archc.load(bundle, threads=1)


@pytest.fixture(scope="module")
def server(model):
    with in_thread(model) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "body", "more"),
    [
        (CHAT, HELLO, {"modalities": ["text"], "prediction": {"type": "content", "content": "hi"}}),
        (COMPLETE, {"prompt": "hello", "temperature": 0}, {"suffix": ""}),
    ],
    ids=["chat", "completion"],
)
def test_parameters_that_cannot_change_an_answer_are_accepted(server, path, body, more):
    assert server.ask(path, body | LABELS | more)[1]["choices"] == server.ask(path, body)[1]["choices"]


def test_a_suffix_is_refused(server):
    status, body = server.ask(COMPLETE, {"prompt": "hello", "suffix": "!"})
    assert (status, body["error"]["param"]) == (400, "suffix")


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("text", "count"), [("a" * 300, r"3\d\d"), ("a" * 9000, "more than 256")], ids=["over", "far"])
def test_a_full_context_is_refused_in_openais_words(server, text, count, stream):
    client = server.openai
    for create, param, prompt in (
        (client.chat.completions.create, "messages", [user(text)]),
        (client.completions.create, "prompt", text),
        (client.responses.create, "input", text),
    ):
        words = f"This model's maximum context length is 256 tokens. However, your {param} resulted in {count} tokens"
        with pytest.raises(openai.BadRequestError, match=words) as refusal:
            create(model="", stream=stream, **{param: prompt})
        assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", param)
        assert refusal.value.code in refusal.value.body["message"]  # where LangChain looks for it


def test_the_model_is_found_by_its_name(model, server):
    (listed,) = server.openai.models.list()
    assert server.openai.models.retrieve(model.bundle.name) == listed and listed.max_model_len == 256
    with pytest.raises(openai.NotFoundError, match="only model is `tiny`"):
        server.openai.models.retrieve("some/other")


def test_health_fails_without_the_schedulers_thread(server, monkeypatch):
    monkeypatch.setattr(Worker, "is_alive", lambda _: False)
    assert server.ask("/health") == (503, {"status": "failed", "running": 0, "waiting": 0})


def test_each_request_is_counted_and_logged_without_its_text(bundle):
    with command(bundle, "--api-key=key") as server:
        secret = HELLO | {"messages": [user("SECRET")], "user": "SECRET", "model": "SECRET"}
        first, second = (server.openai.chat.completions.create(**secret) for _ in range(2))
        key = {"Authorization": "Bearer key"}
        assert server.ask(f"{CHAT}?SECRET", secret | {"SECRET": 1}, **key)[0] == 400
        assert server.ask("/SECRET", **key)[0] == server.ask("/v1/models/SECRET", **key)[0] == 404
        assert server.ask("/metrics")[0] == 401
        metrics = server.metrics()
        until(lambda: server.log.read_text().count("\n") == 7)
        log = server.log.read_text()

    lines = [line.split()[1:] for line in log.splitlines()]
    assert "SECRET" not in log and [" ".join(line[:3]) for line in lines] == [
        *[f"POST {CHAT} 200"] * 2,
        f"POST {CHAT} 400",
        "GET other 404",
        "GET /v1/models/{id} 404",
        "GET /metrics 401",
        "GET /metrics 200",
    ]
    prompt, cached = first.usage.prompt_tokens, second.usage.prompt_tokens_details.cached_tokens
    assert {f"id={second.id}", f"prompt_tokens={prompt}", f"cached_tokens={cached}"} < set(lines[1]) and cached > 0
    assert (metrics["archc_requests_total", CHAT, "200"], metrics["archc_requests_total", CHAT, "400"]) == (2, 1)
    assert [metrics[f"archc_{kind}_tokens_total",] for kind in ("prompt", "cached", "completion")] == [
        2 * prompt,
        cached,
        8,
    ]
    assert (metrics["archc_time_to_first_token_seconds_count",], metrics["archc_answers_running",]) == (2, 0)
