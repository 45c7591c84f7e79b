"""Whether GenAI's own tokenizer and template engine treat a model's text as archc does."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from os.path import commonprefix
from typing import Any, NamedTuple

from archc.backends.genai import probe
from archc.bundle.manifest import TOKENIZER, Bundle
from archc.errors import ArchcError
from archc.runtime.text.chat import PLAIN
from archc.runtime.text.literal import GUARD
from archc.runtime.text.tokenizer import Codec

VARIABLE = "ARCHC_GENAI_PYTHON"  # a Python that has GenAI, which needs another package of ONNX Runtime than archc's
PATIENCE = 120  # seconds
SHOWN = 24  # characters or ids of a difference
TEXTS = (
    "The quick brown fox doesn't jump; I'LL see, won't we?",
    "In 2024, 1234567 cost $3.14159 (12%).",
    "def f(x):\n\tif x:\r\n        return x_1  +  camelCase\n\n\n",
    "  Spaces before, and after  ",
    "Grüße, ça va? Привет, мир. مرحبا नमस्ते",
    "你好\uff0c世界。こんにちは、カタカナ 안녕하세요",
    "\U0001f642\U0001f44d\U0001f3fd x² \u2014 \u201cquoted\u201d",
    "cafe\u0301 \ufb01n\u00a0end",  # changes under Unicode normalisation
)
QUESTION = {"role": "user", "content": "What is the weather in Köln?"}
ANSWER = {"role": "assistant", "content": "It is raining."}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "The weather now", "parameters": CITY}}
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "name": "weather", "content": "rain"}
CONVERSATIONS: dict[str, tuple[list[Any], list[Any] | None]] = {
    "a question": ([QUESTION], None),
    "a conversation": ([{"role": "system", "content": "Be brief."}, QUESTION, ANSWER, QUESTION], None),
    "a call of a tool": ([QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT], [TOOL]),
}


class Trial(NamedTuple):
    part: str  # of GenAI
    doing: str
    question: tuple[str, list[Any]]  # for `probe`
    ours: Any


def disagreements(bundle: Bundle) -> list[str]:
    """Notes for the user: the first difference in each part of GenAI, or why there was no comparison."""
    if TOKENIZER not in bundle.files:
        return []
    codec, notes = Codec.of(bundle), dict[str, str]()
    if (added := codec.encode("")) != []:
        notes["added"] = f"GenAI's tokenizer does not add the ids {added} to plain text; a chat template adds its own"
    if not (python := os.environ.get(VARIABLE) or (find_spec("onnxruntime_genai") and sys.executable)):
        return [
            *notes.values(),
            "GenAI's tokenizer and template engine were not compared with archc's, and may differ; "
            f"set {VARIABLE} to a Python that has onnxruntime-genai, and run `archc verify`",
        ]
    trials = list(_trials(codec))
    try:
        results = _ask(python, bundle, [trial.question for trial in trials])
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return [*notes.values(), f"GenAI's tokenizer did not run in {python}: {error}"]
    for trial, theirs in zip(trials, results, strict=True):
        if theirs != trial.ours:
            notes.setdefault(trial.part, f"GenAI's {trial.part} {_difference(trial, theirs)}")
    return list(notes.values())


def _trials(codec: Codec) -> Iterator[Trial]:
    for text in TEXTS:
        ids = codec.encode_rendered(text)
        yield Trial("tokenizer", repr(text), ("encode", [text]), ids)
        yield Trial("decoder", repr(text), ("decode", [ids]), codec.tokenizer.decode(ids))
    for name, (messages, tools) in CONVERSATIONS.items():
        if not codec.text.chat_template or (tools and not codec.template(tools=True).reads("tools")):
            continue
        with suppress(ArchcError):  # some templates refuse a system message
            prompt = codec.render(messages, **({"tools": tools} if tools else {}))
            text = prompt.replace(PLAIN, "").replace(GUARD, "")
            yield Trial("template engine", name, ("render", [messages, tools]), text)
            yield Trial("tokenizer", f"the prompt of {name}", ("encode", [text]), codec.encode_rendered(prompt))


def _ask(python: str, bundle: Bundle, questions: list[Any]) -> list[Any]:
    done = subprocess.run(
        [python, "-I", probe.__file__, bundle.path],
        input=json.dumps(questions),
        capture_output=True,
        errors="replace",
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
        timeout=PATIENCE,
    )
    if done.returncode:
        raise ValueError(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
    return json.loads(done.stdout)


def _difference(trial: Trial, theirs: Any) -> str:
    if isinstance(theirs, dict):
        return f"fails on {trial.doing}: {theirs['error'].strip().splitlines()[0][:200]}"
    start = len(commonprefix([theirs, trial.ours]))  # noqa: RUF071, since these are not paths
    theirs, ours = theirs[start:][:SHOWN], trial.ours[start:][:SHOWN]
    return f"differs from archc's on {trial.doing}: it has {theirs!r} for {ours!r}"
