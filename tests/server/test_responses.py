"""`/v1/responses` with the `openai` client, on a tiny hybrid whose answers are scripted."""

import json
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

import archc
from archc.server.responses_request import ResponsesRequest
from tests.server.serving import in_thread
from tests.texts import END, TEMPLATE, WEATHER, chatting, script, user

TOOL = {"type": "function", **WEATHER["function"]}
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>' for city in "AB"
)
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = archc.load(chatting(tmp_path_factory.mktemp("responding"), max_context=4096), threads=1)
    model.codec = model.codec.with_template(TEMPLATE + "{# <think> </think> #}")
    return model


@pytest.fixture(scope="module")
def server(model):
    with in_thread(model) as server:
        yield server


@pytest.fixture(params=["whole", "streamed"])
def respond(request, server):
    """Gives the response, once the client's own types have validated it and its events add up to it."""

    def whole(**options):
        return Response.model_validate(server.openai.responses.create(model="", temperature=0, **options).to_dict())

    def streamed(**options):
        stream = server.openai.responses.create(model="", temperature=0, stream=True, **options)
        events = [EVENT.validate_python(event.to_dict()) for event in stream]
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
        assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
        for item in response.output:
            deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
            assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
        return response

    return whole if request.param == "whole" else streamed


def test_a_response_is_the_answer_of_the_same_chat(server, respond):
    messages = [{"role": "system", "content": "Be brief."}, user("hello")]
    chat = server.openai.chat.completions.create(model="", messages=messages, max_tokens=9, temperature=0)
    response = respond(instructions="Be brief.", input="hello", max_output_tokens=9, store=True, metadata={"a": "b"})
    assert (response.output_text, response.metadata) == (chat.choices[0].message.content, {"a": "b"})
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 9)


def test_an_empty_answer_is_an_empty_message(respond, monkeypatch):
    script(monkeypatch, [END])
    response = respond(input="hello")
    assert (response.status, [item.type for item in response.output], response.output_text) == (
        "completed",
        ["message"],
        "",
    )


def test_reasoning_text_and_calls_are_items_that_can_be_sent_back(model, respond, monkeypatch):
    script(monkeypatch, [*model.tokenize(f"<think>\nHm.\n</think>\n\nLet me see.\n{CALLS}", raw=True), END, END])
    response = respond(input="Weather?", tools=[TOOL], reasoning={"summary": "auto"})
    reasoning, message, *calls = response.output
    assert (reasoning.content[0].text, message.content[0].text, response.status) == ("Hm.", "Let me see.", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", {"city": city}) for city in "AB"]
    assert len("<think>\nHm.") <= response.usage.output_tokens_details.reasoning_tokens <= len("<think>\nHm.\n</think>")

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in calls]
    history = [
        user([{"type": "input_text", "text": "Weather?"}]),
        *(item.to_dict() for item in response.output),
        *results,
    ]
    sent = [
        {"id": call.call_id, "type": "function", "function": {"name": "weather", "arguments": call.arguments}}
        for call in calls
    ]
    assert ResponsesRequest.parse(json.dumps({"input": history}).encode()).for_chat()["messages"] == [
        user("Weather?"),
        {"role": "assistant", "reasoning_content": "Hm.", "content": "Let me see.", "tool_calls": sent},
        *({"role": "tool", "tool_call_id": call.call_id, "content": "rain"} for call in calls),
    ]
    assert respond(input=history, tools=[TOOL]).status == "completed"


def test_the_clients_helpers_parse_structured_output_and_a_named_call(model, server, monkeypatch):
    class Heading(BaseModel):
        towards: Literal["north", "south"]

    request = {"model": "", "input": "Where?", "temperature": 0, "max_output_tokens": 200}
    monkeypatch.setattr(model, "codec", model.codec.with_template(TEMPLATE))
    parsed = server.openai.responses.parse(**request, text_format=Heading).output_parsed
    with server.openai.responses.stream(**request, text_format=Heading) as stream:
        assert isinstance(parsed, Heading) and stream.get_final_response().output_parsed == parsed
    tools, named = [openai.pydantic_function_tool(Heading)], {"type": "function", "name": "Heading"}
    with server.openai.responses.stream(**request, tools=tools, tool_choice=named) as stream:
        assert isinstance(stream.get_final_response().output[-1].parsed_arguments, Heading)


def test_a_number_that_json_lacks_is_echoed_as_null(server):
    tool = {"type": "function", "name": "f", "parameters": {"type": "object", "maxProperties": float("inf")}}
    body = json.dumps({"model": "", "input": "Hi", "max_output_tokens": 1, "tools": [tool]})
    response = server.openai.post("/responses", cast_to=object, content=body.encode())
    assert response["tools"][0]["parameters"]["maxProperties"] is None


def test_a_stream_that_fails_says_so(model, server, monkeypatch):
    monkeypatch.setattr(model.runner, "steps", lambda *_: 1 / 0)
    *_, last = server.openai.responses.create(model="", input="hello", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")


@pytest.mark.parametrize(
    ("change", "param", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"background": True}, "background", "`background`"),
        ({"truncation": "auto"}, "truncation", "'disabled'"),
        ({"tools": [{"type": "web_search"}]}, "tools", "'function'"),
        ({"tools": [TOOL | {"defer_loading": True}]}, "tools", "defer_loading"),
        ({"input": []}, "input", "from 1 to"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "`input.0.type`"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input", "needs `call_id`"),
        ({"input": [user([{"type": "input_image", "image_url": ""}])]}, "input", "'input_text'"),
        ({"reasoning": {"effort": "high"}}, "reasoning", "chat template"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}, "text", "`text`"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_a_chat_cannot_do_is_refused_by_name(server, change, param, named):
    status, body = server.ask("/v1/responses", {"input": "hello", "max_output_tokens": 1} | change)
    assert (status, body["error"]["param"]) == (400, param) and named in body["error"]["message"]
