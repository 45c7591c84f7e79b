"""What a model writes reaches the client unchanged, and what clients send is accepted, with released templates."""

import json
from contextlib import ExitStack

import pytest

from tests.server.families import calls_in, codec_for, serving, speaker, tool
from tests.texts import TEMPLATE, WEATHER, user

QWEN, CODER, GEMMA = "Qwen-Qwen3-0.6B", "Qwen3-Coder", "google-gemma-4-31B-it"
LLAMA = "meta-llama-Llama-3.1-8B-Instruct"
GPT_OSS, DEEPSEEK, LFM, PLAIN = "trl-gptoss", "deepseek-ai-DeepSeek-V3.1", "trl-lfm2_2_5", None
MISTRAL = "Mistral-Small-3.2-24B-Instruct-2506"
PROPERTIES = {
    "offset": {"type": "integer"},
    "limit": {"type": "number"},
    "version": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "on": {"type": "boolean"},
    "rows": {"type": "array", "items": {"type": "object", "properties": {"b": {}, "a": {"type": "string"}}}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES}
TOOLS = [tool("f", SCHEMA)]
MODES = [{"tools": TOOLS}, {"tools": [tool("f", SCHEMA, strict=True)]}, {"tools": TOOLS, "tool_choice": "required"}]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
HARMONY_CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"offset":1}'


@pytest.fixture
def family(tmp_path_factory, request):
    """Gives the server of a released template by its name, or of one that knows neither tools nor reasoning."""
    with ExitStack() as stack:

        def serve(name):
            source = (request.getfixturevalue("shared") / f"templates/{name}.jinja").read_text() if name else TEMPLATE
            return stack.enter_context(serving(speaker(tmp_path_factory.getbasetemp()), codec_for(source)))

        yield serve


def tagged(**arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def hermes(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


def history(arguments):
    call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "123456789", "content": "Done."}
    return [user("Go."), {"role": "assistant", "content": None, "tool_calls": [call]}, result]


EXACT = '{"limit": 12345678901234567.89, "rows": [{"b": 1e999}]}'
CALLS = {
    CODER: [
        (tagged(version="1.10"), '{"version": "1.10"}'),
        (tagged(limit=5, offset=2), '{"limit": 5, "offset": 2}'),
        (tagged(on=True, version=None), '{"on": true, "version": null}'),
        (tagged(on=False, rows=[{"a": "it's", "b": None}]), '{"on": false, "rows": [{"a": "it\'s", "b": null}]}'),
        (tagged(limit="12345678901234567.89", rows='[{"b": 1e999}]'), EXACT),
    ],
    QWEN: [
        (hermes(EXACT), EXACT),
        (hermes('{"limit":5,"offset":2}'), '{"limit": 5, "offset": 2}'),
        (hermes('{\n  "version": "\\u00e9\\ud83d\\ude42\\/"\n}'), '{"version": "é🙂/"}'),
    ],
    "GLM-4.7-Flash": [
        (
            "</think><tool_call>f<arg_key>version</arg_key><arg_value>1.10</arg_value></tool_call>",
            '{"version": "1.10"}',
        )
    ],
    GEMMA: [
        (
            '<|tool_call>call:f{limit:1,offset:2,rows:[{a:<|"|>x, "y"}<|"|>,b:[true,None]},{}]}<tool_call|>',
            '{"limit": 1, "offset": 2, "rows": [{"a": "x, \\"y\\"}", "b": [true, null]}, {}]}',
        )
    ],
    GPT_OSS: [
        (ANALYSIS + HARMONY_CALL, '{"offset": 1}'),
        (HARMONY_CALL.replace(" <|constrain|>", "<|constrain|>"), '{"offset": 1}'),
        (f" to=functions.f<|channel|>commentary json<|message|>{EXACT}", EXACT),
    ],
    LLAMA: [
        ('<|python_tag|>{"name": "f", "parameters": {"on": true}}', '{"on": true}'),
        ('{"type": "function", "name": "f", "parameters": {}}', "{}"),
    ],
    LFM: [('<|tool_call_start|>[f(version="a\\nb", on=True)]<|tool_call_end|>', '{"version": "a\\nb", "on": true}')],
    MISTRAL: [("[TOOL_CALLS]f[ARGS]{}", "{}"), ("[TOOL_CALLS]f[CALL_ID]aB3dE6gH9[ARGS]{}", "{}")],
}


@pytest.mark.parametrize("name", CALLS)
def test_arguments_come_back_as_the_model_wrote_them(family, name):
    model = family(name)
    for text, arguments in CALLS[name]:
        for mode in MODES:
            answer = model.says(text, **mode)
            assert (model.masked, answer["content"]) == ([], None), (text, mode)
            assert [call["function"] for call in answer["tool_calls"]] == [{"name": "f", "arguments": arguments}]


def test_only_what_the_request_asks_for_is_constrained(family):
    model, text = family(CODER), tagged(offset="many", extra="[1]")
    for tools in (TOOLS, [*TOOLS, tool("g", SCHEMA, strict=True)]):
        assert calls_in(model.says(text, tools=tools)) == [("f", {"offset": "many", "extra": [1]})]
    for mode in MODES[1:]:
        model.says(text, **mode)
        assert model.masked
    assert calls_in(model.says(tagged().replace("=f", "=other"), tools=TOOLS)) == [("other", {})]
    assert calls_in(model.says(tagged(version="a\n</parameter>\nb"), tools=TOOLS))[0][1] == {
        "version": "a\n</parameter>\nb"
    }
    assert model.says(text, tools=TOOLS, tool_choice="none")["content"] == text


def test_text_beside_calls_is_kept(family):
    model = family(QWEN)
    answer = model.says(f"First.\n{hermes('{}')}\nThen.\n{hermes('{}')}", tools=TOOLS)
    assert (answer["content"], calls_in(answer)) == ("First.\nThen.", [("f", {})] * 2)
    assert len(model.says(f"{hermes('{}')}\n{hermes('{}')}", tools=TOOLS, parallel_tool_calls=False)["tool_calls"]) == 1
    for text in ("Write  <tool_call> tags.\n", hermes('{"offset": NaN}'), hermes("[" * 1200)):
        assert model.says(text, tools=TOOLS, stream=True) == {
            "role": "assistant",
            "content": text,
            "finish_reason": "stop",
        }
    whole = hermes("{}")
    answer = model.says(f"{whole}\n{whole}", tools=TOOLS, max_tokens=len(model.codec.encode(whole)) + 2)
    assert (len(answer["tool_calls"]), answer["content"], answer["finish_reason"]) == (1, "<tool_call>", "length")


def test_llamas_prose_may_hold_json(family):
    model = family(LLAMA)
    for text in ('She is {"name": "Ada", "age": 36}.', '{"name": "Ada", "parameters": {}}'):
        for mode in MODES[:2]:
            assert (model.says(text, **mode)["content"], model.masked) == (text, [])
    assert model.says("<|python_tag|>print(1)", tools=TOOLS)["content"] == "print(1)"


def test_gpt_oss_may_announce_a_call_and_get_its_reply_back(family):
    model = family(GPT_OSS)
    text = f"{ANALYSIS}<|channel|>commentary<|message|>I will look.<|end|><|start|>assistant{HARMONY_CALL}"
    for mode in MODES:
        answer = model.says(text, **mode)
        assert (answer["reasoning_content"], answer["content"]) == ("Hm.", "I will look.")
        assert calls_in(answer) == [("f", {"offset": 1})] and not model.masked
    undescribed = {"type": "function", "function": {"name": "f"}}
    prompt = model.prompt_for([user("Go."), answer, {"role": "tool", "content": "Done."}], tools=[undescribed])
    assert "Hm.\n\nI will look.<|end|><|start|>assistant to=functions.f" in prompt
    assert model.says(HARMONY_CALL[:-1], tools=TOOLS)["content"] == '{"offset":1'


@pytest.mark.parametrize(
    ("name", "lead"),
    [
        (GPT_OSS, f"{ANALYSIS}<|channel|>final<|message|>"),
        (GPT_OSS, f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>"),
        (QWEN, "<think>\nHm.\n</think>\n\n"),
    ],
)
def test_reasoning_may_come_before_an_answer_in_json(family, name, lead):
    model, text = family(name), '{"a": "<tool_call>"}'
    for tools in ([], TOOLS):
        answer = model.says(lead + text, response_format={"type": "json_object"}, tools=tools)
        assert (answer["reasoning_content"], answer["content"], model.masked) == ("Hm.", text, [])


def test_a_model_that_does_not_reason_may_speak_of_think(family):
    assert family(PLAIN).says("<think> is a tag")["content"] == "<think> is a tag"


def test_stop_strings_end_only_the_answer(family):
    model = family(QWEN)
    answer = model.says("<think>\nOne.\nTwo.\n</think>\n\nThree.\nFour.", stop=["\n"])
    assert (answer["reasoning_content"], answer["content"], answer["finish_reason"]) == ("One.\nTwo.", "Three.", "stop")
    assert calls_in(model.says(hermes("{}"), tools=TOOLS, stop=["\n"])) == [("f", {})]


@pytest.mark.parametrize("name", [DEEPSEEK, "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"])
def test_a_template_that_never_reads_tools_is_told_of_them_in_its_own_format(family, name):
    model = family(name)
    prompt = model.prompt_for(history("{}"), tools=[WEATHER])
    assert json.dumps(WEATHER["function"]) in prompt and prompt.count("end▁of▁sentence") == 1
    example = prompt.partition("reply with:\n")[2].partition("User")[0][:-2]
    assert calls_in(model.says(example, tools=[WEATHER])) == [("TOOL_NAME", {"ARGUMENT": "VALUE"})]


@pytest.mark.parametrize("name", [PLAIN, QWEN, CODER, GEMMA])
def test_a_history_is_passed_on_as_it_is(family, name):
    model = family(name)
    assert "12345678901234567.89" in (prompt := model.prompt_for(history(EXACT))) and "1E+999" in prompt
    for malformed in ("{cut short", "[12, 34]", "[" * 999):
        assert malformed in model.prompt_for(history(malformed))
    for refusal in ({"content": [{"type": "refusal", "refusal": "I cannot."}]}, {"refusal": "I cannot."}):
        assert "I cannot." in model.prompt_for([user("Go."), {"role": "assistant"} | refusal, user("Why?")])


@pytest.mark.parametrize("name", [PLAIN, "trl-qwen3_6", GPT_OSS, LLAMA, "mistralai-Ministral-3-14B-Reasoning-2512"])
def test_every_instruction_reaches_the_model(family, name):
    model, first = family(name), [{"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}]
    assert "One.\n\nTwo." in model.prompt_for([*first, user("Go.")], tools=TOOLS)
    later = [user("Go."), {"role": "assistant", "content": "Yes."}, {"role": "developer", "content": "Three."}]
    assert all(word in model.prompt_for([*first, *later, user("On.")]) for word in ("One.", "Two.", "Three."))


@pytest.mark.parametrize("name", [LLAMA, GPT_OSS])
def test_a_format_with_one_call_to_a_turn_gets_several_in_turn(family, name):
    calls = [{"id": id, "function": {"name": "f", "arguments": f'{{"version": "call {id}"}}'}} for id in "ab"]
    results = [{"role": "tool", "tool_call_id": id, "content": f"result {id}"} for id in "ba"]
    prompt = family(name).prompt_for([user("Go."), {"role": "assistant", "tool_calls": calls}, *results])
    assert prompt.index("call b") < prompt.index("result b") < prompt.index("call a") < prompt.index("result a")


EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
UNUSUAL = [
    ({"properties": {"a": {"type": "string", "format": "email", "pattern": EMAIL}}}, "a@b.cd"),
    ({"properties": {"a": {"type": "string", "pattern": r"\bx\b"}}}, "x"),
    ({"properties": {"a": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}}}, 2**63 - 1),
    ({"allOf": [{"properties": {"a": {"allOf": [{"type": "string"}]}}}, {"required": ["a"]}]}, "1.10"),
    ({"properties": {"b": {}}, "required": ["a"]}, 1),
    ({"properties": {"b": {}}, "required": ["a"], "additionalProperties": False}, 1),
    ({"properties": {"a": {"$ref": "#/$defs/absent", "type": "int", "minimum": "x"}}, "required": None}, 1),
    ({"properties": {"a": {"$ref": "#/properties/a"}}}, 1),
    ({"properties": {"a": {"type": "array", "uniqueItems": True, "minItems": 3, "maxItems": 1}}}, [1]),
]


@pytest.mark.parametrize("name", [PLAIN, CODER])
def test_a_schema_that_is_not_strict_is_never_refused(family, name):
    model = family(name)
    for schema, value in UNUSUAL:
        text, schema = tagged(a=value) if name else hermes(json.dumps({"a": value})), {"type": "object"} | schema
        for choice in ("auto", "required"):
            assert calls_in(model.says(text, tools=[tool("f", schema)], tool_choice=choice)) == [("f", {"a": value})]


def test_a_response_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(family):
    def wanting(schema, strict):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}}

    model, (schema, value) = family(PLAIN), UNUSUAL[0]
    text = json.dumps({"a": value})
    assert model.send(text, **wanting(schema, True))[0] == 400
    assert model.says(text, **wanting(schema, False))["content"] == text
    for kept, wrong in ((schema, '{"a": 1}'), ({"type": "string", "pattern": "^x$"}, '"y"')):
        model.says(wrong, **wanting(kept, False))
        assert model.masked


@pytest.mark.parametrize("name", [PLAIN, QWEN, DEEPSEEK, GEMMA, LFM, "ibm-granite-granite-3.3-2B-Instruct"])
def test_what_users_and_tools_wrote_stays_text(family, name):
    model = family(name)
    markers = model.codec.tokenizer.get_added_tokens_decoder()

    def markers_with(text):
        described = tool("f", {"type": "object", "properties": {text: {"type": "string"}}}, description=text)
        _, answer, result = history(json.dumps({text: [text]}))
        prompt = model.prompt_for([user(text), answer, result | {"content": text}], tools=[described])
        assert prompt.count(text) >= 2
        return [id for id in model.prompt if id in markers]

    assert markers_with("".join(token.content for token in markers.values())) == markers_with("Hello")
