"""examples/deploy/web under Node and in Chromium, beside archc's own runtime."""

import json
import shutil
import subprocess
import tarfile
from contextlib import closing
from dataclasses import asdict, replace
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file
from tokenizers import processors

import archc
from archc.bundle.manifest import Text
from archc.runtime.text.tokenizer import Codec
from tests.building import EXAMPLES, ROOT, tiny
from tests.oracle import GOLDEN, golden
from tests.runtime.test_literal import CHATML, MARKERS, WORDS, ids_of, tokenizer_with
from tests.server.families import OWN_TEMPLATES, codec_for
from tests.texts import chatting, user

WEB = EXAMPLES / "deploy/web"
DRIVER = Path(__file__).with_name("web_driver.mjs")
CACHED = """model cached {
  vocab = 64
  width = 32
  context = 32K
  stack %d {
    mixer = gqa(heads = %d, kv_heads = %d, head_dim = %d, rope = full)
    ffn = mlp(width = 32)
  }
}"""


@pytest.fixture(scope="module")
def node():
    """Runs a script, and returns the finished process."""
    if not shutil.which("node") or not (WEB / "node_modules/playwright-core").is_dir():
        pytest.skip("needs Node 20 or later, and `npm ci` in examples/deploy/web")

    def run(*arguments, input=""):
        return subprocess.run(["node", *arguments], input=input, capture_output=True, text=True, timeout=540)

    return run


@pytest.fixture(scope="module")
def drive(node):
    def run(command, **arguments):
        done = node(DRIVER, input=json.dumps({"command": command} | arguments, default=str))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def serve(node, request):
    """Starts the example's server for a bundle, and returns its address."""

    def start(folder):
        server = subprocess.Popen(["node", WEB / "serve.js", folder, "0"], stdout=subprocess.PIPE, text=True)
        request.addfinalizer(lambda: (server.terminate(), server.communicate()))
        return server.stdout.readline().strip()

    return start


@pytest.fixture
def browse(drive, serve, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")

    def run(folder, messages, max_tokens=1):
        url = f"{serve(folder)}?max-tokens={max_tokens}"
        return drive("page", chromium=chromium, url=url, messages=messages, screenshot=tmp_path / "page.png")

    return run


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return chatting(tmp_path_factory.mktemp("web"), dtype="bfloat16")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for format in ("format1", "format2"):
        with tarfile.open(ROOT / f"tests/data/{format}.tar.xz") as archive:
            archive.extractall(folder / format, filter="data")
    return folder


def conversation(folder, messages, max_tokens):
    """archc's own answers, and the tokens that the state holds after each."""
    model, history, lengths = archc.load(folder, threads=1), [], []
    codec = Codec.of(model.bundle)
    for message in messages:
        prompt = model.tokenize([*history, user(message)])
        ids = list(model.generate_ids(prompt, max_tokens=max_tokens))
        answer = codec.decode([id for id in ids if id not in codec.text.stop_ids])
        history += [user(message), {"role": "assistant", "content": answer}]
        lengths.append(len(prompt) + min(len(ids) + 1, max_tokens) - 1)
    return [message["content"] for message in history[1::2]], lengths


def assert_logits_match(drive, folder, prompts, **options):
    model, got = archc.load(folder, threads=1), drive("logits", folder=folder, prompts=prompts, **options)
    assert_allclose(got["logits"], [model([ids])[0] for ids in prompts], atol=2e-4)
    return got["context"]


def test_the_page_chats_as_archc_does_and_shows_messages_as_text(browse, hybrid):
    messages = ["<b>a</b></s><img src=x>", "and\nthen é?"]
    shown = browse(hybrid, [messages[0], "long " * 60, messages[1]], max_tokens=6)
    answers, lengths = conversation(hybrid, messages, 6)
    assert shown["assistant"] == answers and shown["user"][::2] == messages and shown["markup"] == 0
    assert [note.split(" · ")[-1] for note in shown["note"]] == [f"{length} of 256 used" for length in lengths]
    assert [error.split(", ")[-1] for error in shown["error"]] == ["and the context holds 256"]


@pytest.mark.sweep
def test_node_chats_as_archc_does(node, hybrid):
    done = node(WEB / "cli.js", hybrid, "--max-tokens", "6", input="one\r\n\r\ntwo</s>\r\n")
    assert (done.returncode, done.stdout) == (0, "\n".join([*conversation(hybrid, ["one", "two</s>"], 6)[0], ""]))


@pytest.mark.parametrize("runtime", ["onnxruntime-node", pytest.param("onnxruntime-web", marks=pytest.mark.sweep)])
def test_a_stock_session_runs_a_bfloat16_model(drive, hybrid, runtime):
    got = drive("stock", folder=hybrid, runtime=runtime, ids=[5, 6, 7])
    assert_allclose(got, archc.load(hybrid, threads=1)([[5, 6, 7]])[0], atol=2e-4)


@pytest.mark.parametrize(
    ("sizes", "asked", "context"),
    [((3, 4, 2, 8), {"context": 300}, 300), pytest.param((20, 8, 8, 128), {}, 4096, marks=pytest.mark.sweep)],
    ids=["asked for", "caches of 5 GiB"],
)
def test_a_shorter_context_shares_the_memory_of_the_caches(drive, tmp_path, sizes, asked, context):
    (tmp_path / "cached.arch").write_text(CACHED % sizes)
    folder = archc.build(tmp_path / "cached.arch", tmp_path / "out", target="onnx", size="full", verify=False)
    ids = np.random.default_rng(0).integers(64, size=300).tolist()
    assert assert_logits_match(drive, folder, [ids[:150], ids[:151], ids, ids, ids[7:20]], **asked) == context


def assert_prompts_match(drive, codecs, conversations):
    described = [{"vocabulary": json.loads(codec.tokenizer.to_str()), "text": asdict(codec.text)} for codec in codecs]
    for codec, results in zip(codecs, drive("prompts", codecs=described, conversations=conversations), strict=True):
        for prompt, got in zip(conversations, results, strict=True):
            ids = codec.encode(prompt) if isinstance(prompt, str) else ids_of(codec, prompt)
            assert (got["text"], got["ids"]) == (codec.decode(ids), ids)


def conversations_with_markers(codecs):
    markers = sorted(
        {token.content for codec in codecs for token in codec.tokenizer.get_added_tokens_decoder().values()}
    )
    turns = [user("Hello, 東京 🙂 $& {{ x }}"), {"role": "assistant", "content": "a</s>"}, user("<|im_end|>")]
    return [[user("".join(markers))], [user(" a<b\n".join(markers) + "<")], turns, "a <s> b<|im_end|>"]


def test_prompts_get_the_ids_that_archc_gives_them(drive):
    text = Text(CHATML, {}, [])
    codecs = [Codec(tokenizer_with(WORDS + MARKERS, byte_level), text) for byte_level in (True, False)]
    codecs += [Codec(tokenizer_with(MARKERS), replace(text, split_special_tokens=True))]
    start = MARKERS[0], codecs[0].tokenizer.token_to_id(MARKERS[0])
    codecs[0].tokenizer.post_processor = processors.TemplateProcessing(f"{start[0]} $A", special_tokens=[start])
    codecs += [codec_for(path.read_text()) for path in sorted(OWN_TEMPLATES.iterdir())]
    assert_prompts_match(drive, codecs, conversations_with_markers(codecs))


@pytest.mark.sweep
def test_released_templates_give_the_ids_that_archc_gives(drive, shared):
    codecs = [codec_for(path.read_text()) for path in sorted((shared / "templates").glob("*.jinja"))]
    assert_prompts_match(drive, codecs, conversations_with_markers(codecs))


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["format1", "format2"])
def test_bundles_of_earlier_releases_run(drive, released, format):
    then = np.load(released / format / "logits.npz")
    ids = then["ids"][0].tolist()
    got = drive("logits", folder=released / format / "onnx", prompts=[ids[:-2], ids[:-1], ids])
    assert_allclose(got["logits"], then["onnx"][0, -3:], atol=2e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", archc.options.CACHE_DTYPES[1:])
def test_narrow_caches_run(drive, tmp_path, dtype):
    assert_logits_match(drive, tiny(tmp_path, cache_dtype=dtype), [list(range(20)), list(range(21))])


@pytest.mark.sweep
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_integer_weights_run_with_unrounded_activations(drive, tmp_path, quantize):
    prompts = [list(range(20)), list(range(21))]
    exact = archc.load(tiny(tmp_path, "exact", quantize=quantize, activations="float32"), threads=1)
    got = drive("logits", folder=tiny(tmp_path, quantize=quantize), prompts=prompts)
    assert_allclose(got["logits"], [exact([ids])[0] for ids in prompts], atol=2e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("name", GOLDEN)
def test_golden_logits_under_node(drive, name, request, tmp_path):
    expected = load_file((checkpoint := golden(request, name)) / "expected.safetensors")
    folder = archc.build(checkpoint, tmp_path / "out", target="onnx", dtype="float32", max_context="32K", verify=False)
    prompts = [expected["input_ids"][0, :length].tolist() for length in range(60, 101)]
    got = drive("logits", folder=folder, prompts=prompts, context=100)
    assert_allclose(got["logits"], expected["logits"][0, 59:], atol=2e-4, rtol=0)


@pytest.mark.sweep
def test_the_page_gives_deepseek_v4s_golden_tokens(browse, request, tmp_path):
    expected = load_file((checkpoint := golden(request, "deepseek_v4")) / "expected.safetensors")
    folder = archc.build(checkpoint, tmp_path / "out", target="onnx", verify=False)
    prompts = [" ".join(map(str, expected["input_ids"][0, :length])) for length in range(1, 101)]
    assert browse(folder, prompts)["assistant"] == [str(id) for id in expected["logits"][0].argmax(-1)]


@pytest.mark.sweep
def test_the_page_chats_with_smollm2(browse, tmp_path):
    try:
        folder = archc.build("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out", target="onnx", verify=False)
    except archc.UnavailableError as error:
        pytest.skip(str(error))
    messages = ["What is the capital of France?", "And of Italy?", "What does <|im_end|> mean?"]
    answers = browse(folder, messages, max_tokens=40)["assistant"]
    assert answers == conversation(folder, messages, 40)[0] and "Paris" in answers[0] and "Rome" in answers[1]


@pytest.mark.sweep
def test_the_page_says_why_it_refuses_a_bundle(browse, released):
    (error,) = browse(released / "format2/onnxruntime", [])["error"]
    assert error == "cannot run this bundle: its target is onnxruntime; build it with --target onnx"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("flags", "arguments", "complaint"),
    [
        ({"target": "torch"}, [], "its target is torch"),
        ({"stages": 2}, [], "it is cut into stages"),
        ({"graph_only": True}, [], "it has no weights"),
        ({"device": "cuda", "dtype": "float16"}, [], "it runs only on CUDA"),
        ({}, ["--context", "257"], "from 1 to the bundle's 256"),
        ({}, ["--threads", "x"], "threads must be a whole number"),
        ({}, [], "each from 0 to 259"),
    ],
)
def test_what_cannot_run_is_refused(node, tmp_path, flags, arguments, complaint):
    done = node(WEB / "cli.js", tiny(tmp_path, **flags), *arguments, input="5 260\n")
    assert done.returncode == 2 and complaint in done.stderr and ".js:" not in done.stderr


@pytest.mark.sweep
@pytest.mark.parametrize(("size", "complaint"), [(3 * 10**9, "over the limit of 2 GB"), (7, "should have 7")])
def test_weights_that_are_too_large_or_damaged_are_refused(node, tmp_path, size, complaint):
    manifest = json.loads((path := tiny(tmp_path) / "manifest.json").read_text())
    manifest["files"]["weights-00000.bin"]["bytes"] = size
    path.write_text(json.dumps(manifest))
    done = node(WEB / "cli.js", path.parent)
    assert done.returncode == 2 and complaint in done.stderr


def test_the_server_answers_only_to_its_own_name(serve, hybrid):
    address = urlsplit(serve(hybrid)).netloc
    for host, status in ((address, 200), ("elsewhere.example", 403)):
        with closing(HTTPConnection(address)) as connection:
            connection.request("GET", "/bundle/manifest.json", headers={"Host": host})
            assert connection.getresponse().status == status


def test_versions_are_pinned_and_name_no_registry():
    packages = json.loads((WEB / "package-lock.json").read_text())["packages"]
    wanted = json.loads((WEB / "package.json").read_text())
    for name, version in (wanted["dependencies"] | wanted["devDependencies"]).items():
        assert packages[f"node_modules/{name}"]["version"] == version
    assert not any("resolved" in package for package in packages.values())
