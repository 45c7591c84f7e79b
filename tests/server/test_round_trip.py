"""Whatever calls a template writes come back over HTTP as they were, streamed or not, constrained or not."""

import json
import os
from pathlib import Path
from random import Random

import numpy as np
import pytest

from archc.runtime.generation.prefix_cache import common_length
from archc.runtime.text.chat import PLAIN
from tests.server.families import OWN_TEMPLATES, calls_in, codec_for, serving, speaker, tool
from tests.texts import user

DATA = os.environ.get("ARCHC_TEST_DATA")
TEMPLATES = sorted(OWN_TEMPLATES.iterdir()) + (sorted(Path(DATA, "templates").glob("*.jinja")) if DATA else [])
NAMES = ["get", "get_weather", "files.read", "web-search", "f2"]
KEYS = ["a", "ab", "limit", "offset", "name", "arguments", "file_path", "Z9", "max-age", "größe"]
STRINGS = ["Oslo", "", "1.10", "007", " padded ", "two\nlines\n", "\n", 'a "quote"', "it's", "C:\\new", "東京 🙂"]
STRINGS += ["<b>1 < 2</b>", '{"a": [1]}', "a, b: c)", "\tx = {}", "true", "-3"]
THOUGHT, PREAMBLE = "I need a tool.", "Let me look."


def draw_schema(random, depth=0):
    """A schema, and a function that draws a value of it."""
    match random.choice(
        ["string", "optional", "integer", "number", "boolean", "enum"] + ["array", "object"] * (2 - depth)
    ):
        case "string":
            schema = random.choice([{"type": "string"}, {"type": "string", "maxLength": 12}])
            return schema, lambda: random.choice([*STRINGS, "null", "None"])
        case "optional":
            schema = random.choice([{"type": ["string", "null"]}, {"anyOf": [{"type": "string"}, {"type": "null"}]}])
            return schema, lambda: random.choice([None, "1.10", random.choice(STRINGS)])
        case "integer":
            return random.choice([{"type": "integer"}, {"type": "integer", "minimum": -9}]), lambda: random.choice(
                [0, -7, 12345678901234567890]
            )
        case "number":
            return {"type": "number"}, lambda: random.choice([2, -0.5, 1e-07, 3.25e30])
        case "boolean":
            return {"type": "boolean"}, lambda: random.random() < 0.5
        case "enum":
            return {"type": "string", "enum": ["C", "Cel", "12", "é"]}, lambda: random.choice(["C", "Cel", "12", "é"])
        case "array":
            items, item = draw_schema(random, depth + 1)
            return {"type": "array", "items": items}, lambda: [item() for _ in range(random.randrange(3))]
    return draw_object(random, depth + 1)


def draw_object(random, depth=0):
    drawn = {key: draw_schema(random, depth) for key in random.sample(KEYS, random.randrange(5 - depth))}
    required = [key for key in drawn if random.random() < 0.5]
    schema = {"type": "object", "properties": {key: schema for key, (schema, _) in drawn.items()}, "required": required}

    def value():
        keys = [key for key in random.sample([*drawn], len(drawn)) if key in required or random.random() < 0.7]
        return {key: drawn[key][1]() for key in keys}

    return schema, value


def written(codec, tools, options, message):
    """The assistant's turn as the template writes it, from where the prompt ends up to a stop token."""
    template, calls = codec.template(), [call["function"] for call in message["tool_calls"]]
    if "tool_calls" not in template.source:  # it writes none, so these are as the prompt asks for them
        if "<|tool_call|>" in template.source:
            return f"{message['content']}<|tool_call|>{json.dumps(calls)}"
        return message["content"] + "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    prompt, whole = (
        template.render(messages, tools=tools, add_generation_prompt=len(messages) == 1, **options).replace(PLAIN, "")
        for messages in ([user("Go on.")], [user("Go on."), message])
    )
    ids = codec.encode(whole)
    ids = ids[common_length(*map(np.array, (codec.encode(prompt.rstrip()), ids))) :]
    text = codec.decode(ids[: next((at for at, id in enumerate(ids) if id in codec.text.stop_ids), None)])
    text = text.removeprefix(prompt[len(prompt.rstrip()) :])
    # R1's prompt begins reasoning that its history leaves out.
    return "</think>" + text if prompt.rstrip().endswith("<think>") and "</think>" not in text else text


def check_round_trips(family, seed):
    random, template = Random(seed), family.codec.template()
    drawn = {name: draw_object(random) for name in random.sample(NAMES, 3)}
    options = {"enable_thinking": random.random() < 0.5} if template.reads("enable_thinking") else {}
    is_harmony, is_llama = "<|channel|>" in template.source, "single tool-calls" in template.source
    names = random.choices([*drawn], k=1 if is_harmony or is_llama else random.randint(1, 3))
    calls = [(name, drawn[name][1]()) for name in names]
    listed = [
        {"id": f"call{index}abcd", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    forced = {"type": "function", "function": {"name": names[0]}} if len(names) == 1 else "required"
    for strict, choice in ((False, "auto"), (True, "auto"), (random.random() < 0.5, forced)):
        tools = [tool(name, schema, strict=strict) for name, (schema, _) in drawn.items()]
        # Gemma's template puts the content after the calls, and gpt-oss's makes it reasoning.
        has_preamble = choice == "auto" and random.random() < 0.5 and not (is_harmony or "<turn|>" in template.source)
        message = {"role": "assistant", "content": PREAMBLE * has_preamble, "tool_calls": listed}
        message |= {"reasoning_content": THOUGHT} if options.get("enable_thinking", True) else {}
        text = written(family.codec, tools, options, message)
        for stream in (False, True):
            answer = family.says(text, tools=tools, tool_choice=choice, stream=stream, **options)
            case = f"seed {seed}, strict {strict}, {choice}: {text!r}"
            assert family.masked == [], case
            assert json.dumps(calls_in(answer), sort_keys=True) == json.dumps(calls, sort_keys=True), case
            assert (answer["content"] or "") == PREAMBLE * (PREAMBLE in text), case
            assert answer.get("reasoning_content", "") == THOUGHT * (THOUGHT in text), case
            assert answer["finish_reason"] == "tool_calls"

    results = [{"role": "tool", "tool_call_id": call["id"], "content": "It is done."} for call in answer["tool_calls"]]
    prompt = family.prompt_for([user("Go on."), answer, *results], tools=tools, **options)
    assert prompt.count("It is done.") == len(calls) and all(name in prompt for name in drawn)


@pytest.mark.parametrize("draws", [1, pytest.param(12, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_calls_come_back_as_the_template_wrote_them(tmp_path_factory, path, draws):
    with serving(speaker(tmp_path_factory.getbasetemp()), codec_for(path.read_text())) as family:
        for draw in range(draws):
            check_round_trips(family, f"{path.stem} {draws} {draw}")
