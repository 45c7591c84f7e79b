"""Bundles built with --genai, in stock ONNX Runtime GenAI."""

import json
import os
import re
import subprocess
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file
from tokenizers import normalizers, processors

import archc
from archc.backends.genai.agreement import VARIABLE, disagreements
from archc.backends.genai.template import portable_template
from archc.bundle import Bundle
from archc.checkpoints.locate import locate
from archc.checkpoints.text import OWN_TEMPLATES
from archc.progress import Progress
from archc.runtime.text.chat import ChatTemplate
from tests import texts
from tests.building import EXAMPLES, ROOT, TINY, cli, contents, tiny, tiny_source
from tests.oracle import GOLDEN, golden

TARGETS = ("onnxruntime", "onnx")
CONTEXT = 600  # more than one of archc's own calls, and than one digit of the graph's count
IDS = np.random.default_rng(0).integers(1, 260, (3, CONTEXT)).tolist()  # 0 is the pad token
CACHES_ONLY = TINY.replace("window = 8, ", "").replace("[local, delta]", "local")
SPACED = """{# a comment #}
{% for message in messages %}
    {% if message.role == "user" %}
{{ message.role | capitalize }} said "{{ message.content | replace("?", "!") }}" \\ {
    {% else %}
  {{- messages.0.role }}{% raw %} {{ }}{% endraw %}
    {% endif %}
{% endfor %}
"""


@pytest.fixture(scope="module")
def python():
    if not os.environ.get(VARIABLE):
        pytest.skip(f"{VARIABLE} is not set")
    return os.environ[VARIABLE]


def outside(command, text="", **variables):
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"} | variables
    done = subprocess.run(command, input=text, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def in_genai(python, bundle, *jobs):
    """The results of the steps of each (search options, steps)."""
    asked = json.dumps([(str(bundle), *job) for job in jobs])
    return json.loads(outside([python, "-I", Path(__file__).with_name("genai_host.py")], asked))


def append(ids):
    return "append_tokens", ids


@pytest.fixture(
    scope="module",
    params=[
        "hybrid onnxruntime",
        "caches onnx",
        *(pytest.param(case, marks=pytest.mark.sweep) for case in ("hybrid onnx", "caches onnxruntime")),
    ],
)
def built(request, tmp_path_factory):
    """A bundle, whether it has only caches, and a check of some logits against those that archc gives after `rows`."""
    (source, target), folder = request.param.split(), tmp_path_factory.mktemp("genai")
    (folder / "model.arch").write_text(CACHES_ONLY if source == "caches" else TINY)
    bundle = archc.build(
        folder / "model.arch", folder / "out", target=target, genai=True, max_context=CONTEXT, verify=False
    )
    model = archc.load(bundle, threads=1)

    def check(logits, *rows):
        assert isinstance(logits, list), logits
        np.testing.assert_allclose(logits, model(rows, model.new_state(len(rows))), atol=2e-4, rtol=0)

    return bundle, source == "caches", check


def test_each_use_of_a_generator_is_exact_or_refused(python, built):
    bundle, only_caches, check = built
    first, other, _ = IDS
    rows = [row[:length] for row, length in zip(IDS, (20, 3, 11), strict=True)]
    padded = [row + [0] * (20 - len(row)) for row in rows]
    full, again, rewound, restored, failed, batch, left, beams, longer = in_genai(
        python,
        bundle,
        ({}, [append(first[:-1]), append(first[-1:]), append([5])]),
        ({}, [append(other[:30]), ("rewind_to", 0), append(first[:2])]),
        ({}, [append(first[:10] + other[:20]), ("rewind_to", 10), append(first[10:12])]),
        ({}, [append(first[:10]), ("snapshot_state",), append(other[:20]), ("rewind_to", 10), append(first[10:12])]),
        ({}, [append(first[:4]), append([260]), append([5]), ("rewind_to", 0), append(first[:4])]),
        ({"batch_size": 3}, [append(padded), ("generate_next_token",), ("rewind_to", 0), append(padded[::-1])]),
        ({"batch_size": 3}, [append([row[::-1] for row in padded])]),
        ({"num_beams": 2}, [append(first[:4])]),
        ({"max_length": CONTEXT + 1}, []),
    )
    check(full[0], first[:-1])
    check(full[1], first)
    assert "exceeds max length" in full[2] and "context_length" in longer[0]
    check(again[-1], first[:2])
    if only_caches:
        check(rewound[-1], first[:12])
    else:
        assert "cannot be partially rewound" in rewound[1] and "an earlier call failed" in rewound[2]
    check(restored[-1], first[:12])
    assert "token id" in failed[1] and "an earlier call failed" in failed[2]
    check(failed[-1], first[:4])
    check(batch[0], *rows)
    check(batch[1], *([*row, int(np.argmax(logits))] for row, logits in zip(rows, batch[0], strict=True)))
    check(batch[3], *rows[::-1])
    assert "pad rows on the right" in left[0] and "Beam search" in beams[0]


def test_one_node_updates_each_buffer_in_place_and_the_weights_are_shared(built):
    graph, own = (onnx.load(built[0] / name, load_external_data=False).graph for name in ("genai.onnx", "model.onnx"))
    writers = {name: node for node in graph.node for name in node.output}
    for output in graph.output[1:]:
        writer = writers[output.name]
        assert writer.op_type in ("Run", "ScatterND", "Identity")
        assert output.name.replace("present", "past") in writer.input[: None if writer.op_type == "Run" else 1]
    stored, originals = (
        {tensor.name: str(tensor.external_data) for tensor in model.initializer if tensor.external_data}
        for model in (graph, own)
    )
    assert stored and stored == originals


def test_a_build_only_adds_files_and_repeats_itself(tmp_path):
    plain, first, second = (contents(tiny(tmp_path, f"out{at}", genai=at > 0)) for at in range(3))
    assert first == second
    assert {name for name in first if first[name] != plain.get(name)} == {
        *("manifest.json", "genai.onnx", "genai_config.json")
    }


@pytest.mark.parametrize(
    "flags", ["--target torch", "--target tensorrt", "--device cuda", "--graph-only", "--stages 2"]
)
def test_what_genai_cannot_serve_is_refused_by_name(flags, tmp_path, capsys):
    status, _, error = cli(capsys, "build", tiny_source(tmp_path), "-o", tmp_path / "out", "--genai", *flags.split())
    assert status == 2 and f"--genai does not go with {flags.removesuffix(' 2')}" in error


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=() if (name, target) == ("kimi_k3", "onnx") else pytest.mark.sweep)
        for name in GOLDEN
        for target in TARGETS
    ],
)
def test_a_flagship_gives_its_golden_logits(name, target, python, request, tmp_path):
    folder = golden(request, name)
    options = {"target": target, "dtype": "float32", "max_context": 128, "genai": True, "verify": False}
    bundle, expected = archc.build(folder, tmp_path / "out", **options), load_file(folder / "expected.safetensors")
    for row, ends in enumerate([range(101), (0, 5, 37, 38, 91, 100)]):
        ids = expected["input_ids"][row].tolist()
        (results,) = in_genai(python, bundle, ({}, [append(ids[start:end]) for start, end in pairwise(ends)]))
        np.testing.assert_allclose(np.concatenate(results), expected["logits"][row, np.array(ends[1:]) - 1], 0, 2e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("cache_dtype", ["bfloat16", "float16", "float8"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["qwen3_6", "gemma4", "deepseek_v4"])
def test_narrow_caches_run_as_they_do_in_archc(name, target, cache_dtype, python, tmp_path):
    options = {"target": target, "cache_dtype": cache_dtype, "max_context": 128, "genai": True, "verify": False}
    bundle, ids = archc.build(EXAMPLES / f"{name}.arch", tmp_path / "out", **options), list(range(1, 41))
    ((_, logits),) = in_genai(python, bundle, ({}, [append(ids[:-1]), append(ids[-1:])]))
    model = archc.load(bundle)
    model([ids[:-1]], state := model.new_state(1))
    np.testing.assert_allclose(logits, model([ids[-1:]], state), atol=2e-4, rtol=0)


def test_stops_padding_and_sampling_reach_the_configuration(tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    said, progress = [], Progress()
    texts.chatting(tmp_path)
    texts.write(tmp_path, generation_config={"eos_token_id": 259, "temperature": 0.6, "top_p": 0.9, "min_p": 0.1})
    monkeypatch.setattr(Progress, "say", lambda _, line: said.append(line))
    bundle = tiny(tmp_path, weights=tmp_path / "model.safetensors", genai=True, progress=progress)
    model, search = json.loads((bundle / "genai_config.json").read_text()).values()
    assert (model["bos_token_id"], model["eos_token_id"], model["pad_token_id"]) == (256, [257, 259], 258)
    assert [search[name] for name in ("do_sample", "temperature", "top_p", "top_k")] == [True, 0.6, 0.9, 0]
    assert "GenAI does not follow min_p" in str(said) and "were not compared" in str(said)


def test_the_rewritten_template_renders_alike_in_both_engines(python, tmp_path):
    (tmp_path / "spaced.jinja").write_text(SPACED)
    messages = [texts.user("Why?"), {"role": "assistant", "content": "So."}]
    original, rewritten = (ChatTemplate(source, {}).render(messages) for source in (SPACED, portable_template(SPACED)))
    assert original == rewritten
    assert (
        disagreements(Bundle.open(texts.chatting(tmp_path, genai=True, chat_template=tmp_path / "spaced.jinja"))) == []
    )


@pytest.mark.sweep
@pytest.mark.parametrize("name", sorted(set(OWN_TEMPLATES.values())))
def test_own_templates_chat_in_genai(name, python, tmp_path):
    template = ROOT / "archc/checkpoints/text/templates" / f"{name}.jinja"
    notes = disagreements(Bundle.open(texts.chatting(tmp_path, genai=True, chat_template=template)))
    assert [note for note in notes if "a call of a tool" not in note] == []


def test_the_user_hears_where_genai_treats_text_otherwise(python, tmp_path, monkeypatch):
    tokenizer = texts.byte_tokenizer()
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", texts.START)])
    monkeypatch.setattr(texts, "byte_tokenizer", lambda: tokenizer)
    (tmp_path / "odd.jinja").write_text("{{ messages[0].content | center(40) }}")
    bundle = Bundle.open(texts.chatting(tmp_path, genai=True, chat_template=tmp_path / "odd.jinja"))
    notes = "\n".join(disagreements(bundle))
    assert "does not add the ids [256]" in notes
    assert "tokenizer differs from archc's on \"The quick" in notes and "template engine fails on a question" in notes
    monkeypatch.setenv(VARIABLE, str(tmp_path / "no-python"))
    assert "did not run in" in disagreements(bundle)[-1]


@pytest.mark.parametrize("target", ["onnxruntime", pytest.param("onnx", marks=pytest.mark.sweep)])
def test_the_examples_chat_with_smollm2(target, python, tmp_path):
    try:
        folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    except archc.UnavailableError as error:
        pytest.skip(str(error))
    options = {"target": target, "dtype": "float32", "max_context": 256, "genai": True, "verify": False}
    bundle = archc.build(folder, tmp_path / "smol", **options)
    model, messages, answers = archc.load(bundle), [], []
    for question in ('What is the capital of "France"?', "And of Italy?"):
        answers.append("".join(model.generate([*messages, texts.user(question)], max_tokens=64)))
        messages += [texts.user(question), {"role": "assistant", "content": answers[-1]}]
    assert "Paris" in answers[0] and "Rome" in answers[1]

    (code,) = re.findall(r"```python\n(import json.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)
    assert outside([python, "-I", "-c", code, bundle, messages[0]["content"]]) == answers[0]

    packages = Path(outside([python, "-I", "-c", "import sysconfig; print(sysconfig.get_path('platlib'), end='')"]))
    (runtime,), library = packages.glob("onnxruntime/capi/libonnxruntime.so.*"), packages / "onnxruntime_genai"
    flags = ["-Wall", "-Werror", f"-L{library}", f"-Wl,-rpath,{library}", "-lonnxruntime-genai"]
    outside(["cc", EXAMPLES / "deploy/genai_chat.c", "-o", tmp_path / "chat", *flags])
    typed = f"{messages[0]['content']}\r\n\n{messages[2]['content']}\n"
    assert outside([tmp_path / "chat", bundle], typed, ORT_LIB_PATH=str(runtime)).splitlines() == answers
