"""Reasoning and tool calls in the forms that models write them."""

import json
from functools import cache, partial
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field

from archc.bundle.manifest import Text
from archc.runtime.text.chat import PLAIN, ChatTemplate
from archc.runtime.text.reply import HARMONY, MARKUPS, Reasoning
from archc.runtime.text.tokenizer import Codec
from archc.server.constraint import GrammarConstraint, Vocabulary
from archc.server.schemas import RequestError
from archc.server.tools.grammar import Allowed, grammar_of
from archc.server.tools.learning import learn
from archc.server.tools.reading import split_calls
from archc.server.tools.schema import Resolver
from tests.building import ROOT
from tests.texts import END, byte_tokenizer, call, user


def template(each_call):
    return (
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
        "{% set name = c.function.name %}{% set arguments = c.function.arguments %}"
        + each_call
        + "{% endfor %}</s>{% endfor %}"
    )


TEMPLATES = {
    "JSON": template('<call>{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}</call>'),
    "the name in the id": template("<call>{{ c.id }}<is>{{ arguments | tojson }}</call>"),
    "tags without types": template(
        "<call>\n<f={{ name }}>\n{% for k, v in arguments.items() %}"
        "<p={{ k }}>\n{{ v if v is string else v | tojson }}\n</p>\n{% endfor %}</call>"
    ),
    "keys as tags": template(
        "<call {{ name }}>{% for k, v in arguments.items() %}"
        "<{{ k }}>{{ v if v is string else v | tojson }}</{{ k }}>{% endfor %}</call>"
    ),
    "quoted by tokens": template(
        "<call>{{ name }}[{% for k, v in arguments.items() %}{{ ',' if not loop.first }}"
        "{{ k }}:{{ '<q>' ~ v ~ '<q>' if v is string else v | tojson }}{% endfor %}]</call>"
    ),
    **{path.stem: path.read_text() for path in sorted((ROOT / "archc/checkpoints/text/templates").iterdir())},
}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/unit"},
        "hours": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
CODEC = Codec(byte_tokenizer(), Text(None, {}, [END]))
CODEC.tokenizer.add_special_tokens(["<call>", "<|open|>", "<|close|>", "<|sep|>", "｜DSML｜"])  # noqa: RUF001
VOCABULARY = Vocabulary(CODEC, 270)
STOPS = ["</s>", "<|end_of_msg|>", "<｜end▁of▁sentence｜>"]  # noqa: RUF001
THINK, NO_REASONING = Reasoning((MARKUPS[0],)), Reasoning()
NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def allows(grammar, text):
    constraint = compiled(grammar).fork()
    for id in [*CODEC.encode(text), END]:
        if not constraint.allowed()[id]:
            return False
        constraint.accept(id)
    return True


@cache
def compiled(grammar):
    return GrammarConstraint(VOCABULARY, grammar, [END], "tools")


@cache
def format_of(source):
    return learn(ChatTemplate(source, {}), STOPS)


def calling(format, schema=SCHEMA, *, strict=True, reasoning=NO_REASONING, **options):
    tools = {"weather": schema, "weather2": NO_ARGUMENTS}
    return grammar_of(Allowed(tools=tools, strict_tools=tools if strict else (), **options), reasoning, format)


def answering(schema, reasoning=NO_REASONING, **options):
    return grammar_of(Allowed(json=schema, **options), reasoning)


def written(source, *arguments):
    calls = [call(f"functions.weather:{index}") for index in range(len(arguments))]
    for each, given in zip(calls, arguments, strict=True):
        each["function"]["arguments"] = given
    messages = [user("?"), {"role": "assistant", "tool_calls": calls}]
    text = ChatTemplate(source, {}).render(messages, add_generation_prompt=False).replace(PLAIN, "")
    return text[text.index(format_of(source).trigger) : max(map(text.rfind, STOPS))]


def read(format, text, schema=SCHEMA):
    return [(name, json.loads(given)) for name, given in split_calls(text, format, {"weather": schema})[1]]


@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_the_grammar_takes_the_templates_own_calls_and_no_wrong_ones(source):
    format, text = format_of(source), partial(written, source)
    good = [{"hours": [True], "unit": "F", "city": '12 "<a\né', "days": None}, {}, {"city": "7", "days": 3}]
    assert read(format, text(*good)) == [("weather", arguments) for arguments in good]
    assert split_calls(cut := text(good[0])[:-2], format, {"weather": SCHEMA}) == (cut, [])
    assert allows(calling(format), text(*good)) and not allows(calling(format, several=False), text(*good))
    for bad in ({"days": 10}, {"unit": "K"}, {"other": 1}, {"hours": [1]}, {"hours": [True] * 3}, {"city": "a" * 13}):
        assert not allows(calling(format), text(bad))
    assert not allows(calling(format, SCHEMA | {"required": ["days"]}), text({"unit": "C"}))

    optional = calling(format, text=True)
    assert allows(optional, "No call.") and allows(optional, "A call:" + text(good[2]))
    assert not allows(optional, "A call:" + text({"days": 10})) and not allows(calling(format), "No call.")


@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(source):
    class Arguments(BaseModel, extra="forbid", strict=True):
        days: Annotated[int, Field(ge=1, le=9)] | None
        city: str = Field("", max_length=12)
        unit: Literal["C", "F"] = "C"
        hours: list[bool] = Field([], max_length=2)

    format, random, schema = format_of(source), np.random.default_rng(0), SCHEMA | {"required": ["days"]}
    for _ in range(10):
        constraint, ids = compiled(calling(format, schema)).fork(), []
        while (id := int(random.choice(np.flatnonzero(constraint.allowed())))) != END:
            constraint.accept(id)
            ids.append(id)
        rest, calls = split_calls(CODEC.decode(ids), format, {"weather": schema})
        assert calls and not rest
        for name, arguments in calls:
            assert Arguments.model_validate_json(arguments) if name == "weather" else arguments == "{}"


@pytest.mark.parametrize("source", [TEMPLATES["JSON"], TEMPLATES["tags without types"]], ids=["JSON", "tags"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"allOf": [{"properties": {"a": {"type": "integer"}}}, {"properties": {"b": {}}, "required": ["b"]}]},
            [{"b": 1, "a": 2}, {"b": "x", "c": [1]}],
            [{"a": 2}, {"b": 1, "a": []}],
        ),
        (
            {"properties": {"next": {"$ref": "#"}, "n": {"type": "integer"}, "m": {"$ref": "#/properties/n"}}},
            [{"m": 1, "next": {"n": 2, "next": {}}}],
            [{"next": {"next": {"m": True}}}],
        ),
        (
            {"properties": {"a": {"type": "array", "prefixItems": [{"$ref": "#/properties/b"}]}, "b": {"const": 1}}},
            [{"b": 1, "a": [1, "x"]}],
            [{"a": [2]}],
        ),
        (
            {"properties": {"a": {"type": "array", "items": {"type": "string", "pattern": "^x+$"}, "minItems": 2}}},
            [{"a": ["x", "xx"]}],
            [{"a": ["x"]}, {"a": ["x", "y"]}],
        ),
        (
            {"properties": {"a": {"enum": [{"x": [1, None], "y": "é"}, 1.5]}, "b": False}},
            [{"a": {"y": "é", "x": [1, None]}}, {"a": 1.5}],
            [{"a": {"y": "é"}}, {"b": 1}],
        ),
        (
            {"required": [f"k{at}" for at in range(60)], "additionalProperties": {"type": "null"}},
            [dict.fromkeys(f"k{at}" for at in [*range(47, -1, -1), 99, *range(48, 60)])],
            [dict.fromkeys(f"k{at}" for at in range(59)), dict.fromkeys(f"k{at}" for at in range(1, 60))],
        ),
    ],
    ids=["allOf", "references", "a keyword for llguidance", "a pattern", "listed values", "many keys"],
)
def test_a_strict_tool_takes_what_its_schema_does(source, schema, good, bad):
    grammar = calling(format_of(source), schema | {"type": "object"})
    assert all(allows(grammar, written(source, arguments)) for arguments in good)
    assert not any(allows(grammar, written(source, arguments)) for arguments in bad)


@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_a_string_cannot_end_before_its_least_length(source):
    grammar = calling(format_of(source), {"properties": {"a": {"type": "string", "minLength": 2}}, "type": "object"})
    assert allows(grammar, written(source, {"a": "<b"}))
    assert not allows(grammar, written(source, {"a": "b"})) and not allows(
        grammar, written(source, {"a": ""}, {"a": "bc"})
    )


def test_a_key_comes_once():
    grammar, start = calling(format_of(TEMPLATES["JSON"])), '<call>{"name": "weather", "arguments": {"days": 1, '
    assert allows(grammar, start + '"unit": "C"}}</call>') and not allows(grammar, start + '"days": 2}}</call>')


def test_a_limit_that_a_format_cannot_have_is_refused_only_if_strict():
    schema, format = {"properties": {"a": {"pattern": "^x$"}}}, format_of(TEMPLATES["keys as tags"])
    assert allows(calling(format, schema, strict=False), "<call weather><a>y</a></call>")
    with pytest.raises(RequestError, match="`pattern` cannot be enforced"):
        calling(format, schema)


def test_the_trigger_starts_a_call_only_outside_reasoning():
    source = calling(format_of(TEMPLATES["JSON"]), text=True, reasoning=THINK)
    for lead in ("", "Say <think> ", "\n<think>A <call> then</think>"):
        assert allows(source, lead + '<call>{"name": "weather", "arguments": {}}</call>')
        assert not allows(source, lead + "<call> no")


@pytest.mark.parametrize("strict", [True, False])
def test_a_long_chain_of_references_does_not_overflow_the_stack(strict):
    links = {str(at): {"type": "array", "items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(4000)}
    source = answering({"$ref": "#/$defs/0", "$defs": links | {"4000": {"type": "null"}}}, strict_json=strict)
    assert allows(source, "[[[]]]") and not allows(source, "[null]")


@pytest.mark.parametrize("strict", [True, False])
def test_any_of_many_optional_properties_may_come_next(strict):
    schema = NO_ARGUMENTS | {"properties": {f"p{at}": {"type": "null"} for at in range(1600)}}
    assert allows(answering(schema, strict_json=strict), '{"p0":null,"p1599":null}')


@pytest.mark.parametrize("strict", [True, False])
def test_json_may_be_indented_but_not_padded(strict):
    source = answering(SCHEMA, strict_json=strict)
    assert allows(source, json.dumps({"city": "Oslo", "hours": [True, False]}, indent=4))
    assert not allows(source, "{" + " " * 99 + "}") and not allows(source, "{" + "\n" * 9 + "}")


def test_a_part_brings_only_the_definitions_that_it_reaches():
    definitions = {"list": {"type": "array", "items": {"$ref": "#/$defs/item"}}, "item": {"const": 7}, "idle": {}}
    part = Resolver({"$defs": definitions}).standalone({"$ref": "#/$defs/list"})
    assert len(part["$defs"]) == 2 and allows(answering(part), "[7]") and not allows(answering(part), "[8]")


def test_a_template_without_tools_has_no_format():
    assert format_of("{% for m in messages %}{{ m.content }}{% endfor %}") is None


def test_a_schema_holds_for_the_answer_and_not_for_the_reasoning():
    begun, possible = (answering({"type": "boolean"}, THINK._replace(stage=stage)) for stage in ("begun", "possible"))
    assert allows(begun, "hm</think>\n\ntrue") and not allows(begun, "true")
    assert allows(possible, "\n<think>hm</think>true") and allows(possible, "true")
    assert not allows(possible, "<think>hm</think>yes")


K3 = "hm<|close|>think<|sep|><|open|>response<|sep|>42<|close|>response<|sep|><|close|>message<|sep|>"
CHANNELS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>42"
GEMMA = Reasoning(MARKUPS[4:6])


@pytest.mark.parametrize(
    ("before", "text", "reasoning", "content"),
    [
        (THINK, " 4 <think> 2\n", "", " 4 <think> 2\n"),
        (THINK, "<thin", "", "<thin"),
        (THINK, "\n<think>\nh m\n</think>\n\n42", "h m", "42"),
        (THINK, "<think>cut </thi", "cut </thi", ""),
        (THINK, "<think>STOP</think>4 STOP 2", "STOP", "4 "),
        (THINK._replace(stage="over"), "\n<think>hm</think>", "", "<think>hm</think>"),
        (THINK._replace(stage="begun"), "hm</think>4</think>2", "hm", "4</think>2"),
        (GEMMA, "<|channel>thought\nhm<channel|>42", "hm", "42"),
        (GEMMA, "<|channel>hm 17<channel|>42", "hm 17", "42"),
        (Reasoning((MARKUPS[6],), "begun"), K3, "hm", "42"),
        (Reasoning((HARMONY,)), CHANNELS, "hm", "42"),
        (Reasoning((HARMONY,)), "<|channel|>commentary<|message|>So:<|end|>" + CHANNELS, "hm", "So:\n\n42"),
        (Reasoning((HARMONY,)), CHANNELS[:-9], "hm", ""),
        (Reasoning((HARMONY,)), "to be", "", "to be"),
    ],
)
def test_reasoning_comes_apart_however_the_text_is_cut(before, text, reasoning, content):
    for size in (1, 3, len(text)):
        reply, fields = before.reply(stops=["STOP"]), {"reasoning_content": "", "content": ""}
        for start in range(0, len(text), size):
            for field, new in reply.feed(text[start : start + size], last=start + size >= len(text)):
                fields[field] += new
            if reply.stopped:
                break
        assert fields == {"reasoning_content": reasoning, "content": content}
