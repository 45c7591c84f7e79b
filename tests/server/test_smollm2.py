"""A real model in float32, behind the `openai` client and beside transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
import torch
from openai.types import Completion
from pydantic import BaseModel, Field
from transformers import AutoModelForCausalLM, AutoTokenizer

import archc
from archc.checkpoints.locate import locate
from tests.server.serving import command
from tests.texts import WEATHER, user

QUESTION = [user("Explain how a rainbow forms, in detail.")]


@pytest.fixture(scope="module")
def folder():
    try:
        return locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    except archc.UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def bundle(folder, tmp_path_factory):
    return archc.build(folder, tmp_path_factory.mktemp("smollm2") / "out", dtype="float32", verify=False)


@pytest.fixture(scope="module")
def client(bundle):
    with command(bundle, "--api-key=key") as server:
        yield server.openai


@pytest.fixture(scope="module")
def reference(folder):
    """transformers' tokenizer, and its log-probabilities for some ids."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return AutoTokenizer.from_pretrained(folder), lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1)


def chat(client, messages, **options):
    return client.chat.completions.create(
        model="any", messages=messages, **{"temperature": 0, "max_tokens": 40} | options
    )


def test_chat_gives_the_tokens_of_transformers_streamed_or_not(bundle, client, reference):
    (tokenizer, logprobs), model = reference, archc.load(bundle, threads=1)
    ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    answer = list(model.generate_ids(model.tokenize(QUESTION), 40))
    assert model.tokenize(QUESTION) == ids and answer == logprobs(ids + answer)[len(ids) - 1 : -1].argmax(-1).tolist()
    text = tokenizer.decode(answer)

    whole = chat(client, QUESTION)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(ids), 40)
    *chunks, last = chat(client, QUESTION, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text and len(chunks) == 40
    assert last.usage.prompt_tokens_details.cached_tokens == len(ids) - 1

    stop = text[22:31]
    (stopped,) = chat(client, QUESTION, stop=["never said", stop]).choices
    assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(stop)], "stop")


def test_an_answer_follows_its_schema(client):
    class Capital(BaseModel):
        city: str = Field(max_length=20)
        continent: Literal["Asia", "Europe"]

    messages = [user("Give the capital of France and its continent, in JSON.")]
    answer = client.chat.completions.parse(model="any", messages=messages, response_format=Capital, temperature=0)
    assert answer.choices[0].message.parsed == Capital(city="Paris", continent="Europe")


def test_a_tool_is_called_and_its_result_is_read(client):
    messages = [user("What is the weather in Paris?")]
    (choice,) = chat(client, messages, tools=[WEATHER], tool_choice="required", parallel_tool_calls=False).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] == "Paris"
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 31 degrees in Paris."}]
    assert "31" in chat(client, messages, tools=[WEATHER], tool_choice="none").choices[0].message.content


def test_twelve_at_once_give_what_each_gives_alone(bundle, client):
    topics = ["rain", "tea", "chess", "Rome", "bees", "glass", "music", "tides", "bread", "owls", "salt", "maps"]
    prompts = [f"Tell me about {topic}." + " Be exact." * index for index, topic in enumerate(topics)]
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda prompt: chat(client, [user(prompt)], max_tokens=16), prompts))
    model = archc.load(bundle, threads=1)
    alone = ["".join(model.generate(prompt, 16, session=model.new_session(speculate=False))) for prompt in prompts]
    assert [answer.choices[0].message.content for answer in answers] == alone


def test_echo_gives_the_log_likelihoods_of_transformers(client, reference):
    """As lm-evaluation-harness asks: a batch of ids, whose last entry it drops. One answer is the stop token."""
    tokenizer, logprobs = reference
    ended = tokenizer.apply_chat_template(
        [user("What is the capital of France?")], add_generation_prompt=True
    ).input_ids
    prompts = [
        tokenizer("Water boils at 100 degrees.").input_ids,
        ended + tokenizer("The capital of France is Paris.").input_ids,
    ]
    request = {"prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True}
    answer = client.post("/completions", body=request, cast_to=Completion)
    for ids, choice in zip(prompts, answer.choices, strict=True):
        expected = logprobs(ids)[:-1]
        assert choice.text.startswith(tokenizer.decode(ids)) and choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:-1] == pytest.approx(expected[range(len(expected)), ids[1:]], abs=1e-3)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:-1]]
        assert best == pytest.approx(expected.amax(-1), abs=1e-3)
    assert [choice.finish_reason for choice in answer.choices] == ["length", "stop"]
