"""Reasoning and tool calls in the forms that models write them."""

import json

import numpy as np
import pytest

from archc.bundle.manifest import Text
from archc.runtime.text.chat import PLAIN, ChatTemplate
from archc.runtime.text.reply import MARKUPS, Reply, opened_by
from archc.runtime.text.tokenizer import Codec
from archc.server.constraint import GrammarConstraint, Vocabulary
from archc.server.tools.grammar import Grammar
from archc.server.tools.learning import learn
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
    **{it.stem: it.read_text() for it in sorted((ROOT / "archc/checkpoints/text/templates").iterdir())},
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


def allows(grammar, text):
    constraint = GrammarConstraint(VOCABULARY, grammar, [END], "tools")
    for id in [*CODEC.encode(text), END]:
        if not constraint.allowed()[id]:
            return False
        constraint.accept(id)
    return True


def grammar_of(format, schema=SCHEMA, *, several=True, optional=False):
    grammar, schemas = (
        Grammar(strict=False),
        {"weather": schema, "weather2": {"type": "object", "additionalProperties": False}},
    )
    return grammar.source([grammar.calls(format, schemas, several=several, optional=optional)])


@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_the_grammar_takes_the_templates_own_calls_and_no_wrong_ones(source):
    format = learn(chat := ChatTemplate(source, {}), STOPS)

    def written(*arguments):
        calls = [call(f"functions.weather:{index}", **it) for index, it in enumerate(arguments)]
        text = chat.render([user("?"), {"role": "assistant", "tool_calls": calls}], add_generation_prompt=False)
        text = text.replace(PLAIN, "")
        return text[text.index(format.trigger) : max(map(text.rfind, STOPS))]

    good = [{"city": '12 "<a\né', "days": None, "unit": "F", "hours": [True]}, {}, {"city": "7", "days": 3}]
    assert format.parse(written(*good), {"weather": SCHEMA}) == [("weather", it) for it in good]
    assert format.parse(written(*good)[:-2], {"weather": SCHEMA}) is None
    assert allows(grammar_of(format), written(*good)) and not allows(grammar_of(format, several=False), written(*good))
    for bad in ({"days": 10}, {"unit": "K"}, {"other": 1}, {"hours": [1]}):
        assert not allows(grammar_of(format), written(bad))
    assert not allows(grammar_of(format, SCHEMA | {"required": ["days"]}), written({"unit": "C"}))

    optional = grammar_of(format, optional=True)
    assert allows(optional, "No call.") and allows(optional, "A call:" + written(good[2]))
    assert not allows(optional, "A call:" + written({"days": 10})) and not allows(grammar_of(format), "No call.")


@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(source):
    format, random = learn(ChatTemplate(source, {}), STOPS), np.random.default_rng(0)
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"city": {"const": "Oslo"}}, "required": ["days"]}
    for _ in range(10):
        constraint, ids = GrammarConstraint(VOCABULARY, grammar_of(format, schema), [END], "tools"), []
        while (id := int(random.choice(np.flatnonzero(constraint.allowed())))) != END:
            constraint.accept(id)
            ids.append(id)
        for name, arguments in format.parse(CODEC.decode(ids), {"weather": schema, "weather2": {}}):
            grammar = Grammar()
            assert allows(grammar.source([grammar.json(schema)]), json.dumps(arguments)) == (name == "weather")


def test_the_trigger_starts_a_call_only_outside_reasoning():
    format, grammar = learn(ChatTemplate(TEMPLATES["JSON"], {}), STOPS), Grammar()
    calls = grammar.calls(format, {"weather": SCHEMA}, several=False, optional=True, markup=MARKUPS[0])
    source, good = grammar.source([calls]), '<call>{"name": "weather", "arguments": {}}</call>'
    for lead in ("", "Say <think> ", "\n<think>A <call> then</think>"):
        assert allows(source, lead + good) and not allows(source, lead + "<call> no")


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {str(at): {"type": "array", "items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(4000)}
    grammar = Grammar()
    source = grammar.source([grammar.json({"$ref": "#/$defs/0", "$defs": links | {"4000": {"type": "null"}}})])
    assert allows(source, "[[[]]]") and not allows(source, "[null]")


def test_any_of_many_optional_properties_may_come_next():
    grammar, properties = Grammar(), {f"p{at}": {"type": "null"} for at in range(1600)}
    source = grammar.source([grammar.json({"type": "object", "properties": properties, "additionalProperties": False})])
    assert allows(source, '{"p0":null,"p1599":null}')


def test_a_tagged_argument_brings_only_the_definitions_that_it_reaches():
    format = learn(ChatTemplate(TEMPLATES["keys as tags"], {}), STOPS)
    definitions = {"list": {"type": "array", "items": {"$ref": "#/$defs/item"}}, "item": {"const": 7}, "idle": {}}
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/list"}}, "$defs": definitions}
    source = grammar_of(format, schema)
    assert "idle" not in source
    assert allows(source, "<call weather><a>[7]</a></call>") and not allows(source, "<call weather><a>[8]</a></call>")


def test_a_template_without_tools_has_no_format():
    assert learn(ChatTemplate("{% for m in messages %}{{ m.content }}{% endfor %}", {}), STOPS) is None


def test_a_schema_holds_for_the_answer_and_not_for_the_reasoning():
    def source(**options):
        grammar = Grammar()
        return grammar.source([grammar.json({"type": "boolean"})], MARKUPS[0], **options)

    assert allows(source(reasoning=True), "hm</think>\n\ntrue") and not allows(source(reasoning=True), "true")
    assert allows(source(), "<think>hm</think>true") and allows(source(), "true")
    assert not allows(source(), "<think>hm</think>yes")


K3 = "hm<|close|>think<|sep|><|open|>response<|sep|>42<|close|>response<|sep|><|close|>message<|sep|>"
HARMONY = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>42"


@pytest.mark.parametrize(
    ("begun", "text", "reasoning", "content"),
    [
        (None, " 4 <think> 2\n", "", " 4 <think> 2\n"),
        (None, "<thin", "", "<thin"),
        (None, "\n<think>\nh m\n</think>\n\n42", "h m", "42"),
        (None, "<think>cut </thi", "cut </thi", ""),
        (None, "<|channel>thought\nhm<channel|>42", "hm", "42"),
        (None, "<|channel>hm 17<channel|>42", "hm 17", "42"),
        (None, HARMONY, "hm", "42"),
        ("<think>", "hm</think>4</think>2", "hm", "4</think>2"),
        ("<|open|>think<|sep|>", K3, "hm", "42"),
    ],
)
def test_reasoning_comes_apart_however_the_text_is_cut(begun, text, reasoning, content):
    for size in (1, 3, len(text)):
        reply, fields = Reply(begun and opened_by(begun)), {"reasoning_content": "", "content": ""}
        for start in range(0, len(text), size):
            for field, new in reply.feed(text[start : start + size], last=start + size >= len(text)):
                fields[field] += new
        assert fields == {"reasoning_content": reasoning, "content": content}
