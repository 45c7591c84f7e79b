import inspect
import json

import pytest

import archc
from archc import grammar
from archc.cli.build import build
from archc.runtime.model import Model
from archc.sources import resolve
from tests.building import EXAMPLES, ROOT, cli, python, tiny, tiny_source

CONFIG = ROOT / "tests/data/tiny/qwen3_6.json"
HEAVY = ("torch", "numba", "onnx", "onnx_graphsurgeon", "triton")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("bundle"), stages=2)


def test_build_says_what_it_made(tmp_path, capsys):
    flags = ["--target", "onnx", "--max-context", "1k", "--set", "local.window=5", "--seed", 7]
    code, output, _ = cli(capsys, "build", tiny_source(tmp_path), "-o", tmp_path / "[/b] out", *flags)
    lines = output.splitlines()
    assert code == 0
    assert lines[0] == "building a miniature of tiny with seeded random weights (seed 7)"
    assert "context 1,024" in lines[1] and "attend" in lines[3] and "verified" in output
    assert lines[-1] == f"wrote {tmp_path}/[/b] out"
    assert grammar.read(tmp_path / "[/b] out" / "model.arch").layers[0].mixer.window == 5


def test_a_target_that_cannot_run_is_built_and_not_executed(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", list)
    flags = ["-o", tmp_path / "out", "--target", "onnx", "--device", "cuda"]
    code, output, _ = cli(capsys, "build", tiny_source(tmp_path), *flags)
    assert code == 0 and "built, not executed" in output
    assert cli(capsys, "verify", tmp_path / "out", "--device", "cuda")[0] == 3


def test_a_torch_bundle_checked_on_the_cpu_claims_no_kernel(tmp_path):
    bundle = tiny(tmp_path, target="torch", max_context=4)
    report = archc.verify(bundle, quick=True, device="cpu")
    assert report.passed and report.kernels == [] and "no Triton kernel was executed" in report.summary()


@pytest.mark.parametrize(("step", "phases"), [("lower", True), ("tabulate_phases", False)])
def test_dumps_the_graph_after_a_pass(tmp_path, capsys, step, phases):
    tiny(tmp_path, dump_after=step)
    listing = capsys.readouterr().out
    assert "= attend(" in listing and ("= phases(" in listing) == phases


def test_every_flag_is_a_keyword():
    assert set(inspect.signature(build).parameters) <= set(inspect.signature(archc.build).parameters)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build absent.arch", "absent.arch: no such file"),
        ("build absent", "does not exist"),
        ("build . --target onnx", "has no config.json"),
        ("build tiny.arch --target [x]", "unknown target `[x]`"),
        ("build tiny.arch --dtype float64", "choose from float32"),
        ("build tiny.arch --sm 90", "--sm is for --target tensorrt"),
        ("build tiny.arch --size huge", "unknown size"),
        ("build tiny.arch --dump-after fold", "choose from lower, "),
        ("build tiny.arch --max-context 0", "--max-context must be"),
        ("build tiny.arch --max-context 1.5G", "is not a count"),
        ("build tiny.arch --stages 3", "from 1 to 2"),
        ("build tiny.arch --set local.windw=3", "window"),
        ("build tiny.arch --graph-only --weights .", "cannot be combined"),
        ("build tiny.arch --target onnx -o tiny.arch/out", "cannot build"),
        ("run absent --prompt hello", "is not a bundle"),
        ("run BUNDLE", "--prompt or --ids"),
        ("run BUNDLE --prompt hello", "has no tokenizer"),
        ("run BUNDLE --ids 1,x", "whole numbers"),
        ("run BUNDLE --ids 260", "out of range"),
        ("bench BUNDLE --json", "larger --max-context"),
        ("bench BUNDLE --decode 0", "at least 1"),
    ],
)
def test_bad_input_is_a_message_and_status_2(bundle, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tiny_source(tmp_path).parent)
    code, _, errors = cli(capsys, *(bundle if word == "BUNDLE" else word for word in arguments.split()))
    assert code == 2 and message in errors


def test_import_writes_the_model_and_spares_an_edited_file(tmp_path, capsys):
    file = tmp_path / "model.arch"
    assert cli(capsys, "import", CONFIG, "-o", file)[0] == 0
    assert grammar.read(file) == resolve(CONFIG).model
    assert cli(capsys, "import", CONFIG)[1] == file.read_text()
    file.write_text("# edited")
    assert (cli(capsys, "import", CONFIG, "-o", file)[0], file.read_text()) == (2, "# edited")
    assert cli(capsys, "import", CONFIG, "-o", file, "--force")[0] == 0


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_bench_feeds_the_depth_and_prints_only_json(tmp_path, capsys, monkeypatch, target):
    bundle = tiny(tmp_path, target=target, stages=2)
    seen, call = [], Model.__call__
    monkeypatch.setattr(
        Model, "__call__", lambda self, ids, state: (call(self, ids, state), seen.append(state.past.tolist()))
    )
    flags = ["--depth", 100, "--prefill", 20, "--decode", 2, "--batch", 2, "--threads", 1, "--profile", "--json"]
    code, output, _ = cli(capsys, "bench", bundle, *flags, "--rounds", 3)
    result = json.loads(output)
    assert code == 0 and seen[-10:] == [[100, 100], *[[120, 120], [121, 121], [122, 122]] * 3]
    for phase in ("prefill", "decode"):
        slowest, middle, fastest = sorted(result[f"{phase}_rounds"])
        assert result[f"{phase}_tokens_per_second"] == middle > 0
        assert result[f"{phase}_spread"] == pytest.approx((fastest - slowest) / middle)
        assert {"attend", "recur", "linear"} <= set(result[f"{phase}_microseconds"])


def test_light_commands_need_no_compiler(bundle):
    commands = [
        ["--help"],
        ["check", EXAMPLES / "kimi_k3.arch", CONFIG],
        ["cost", EXAMPLES / "kimi_k3.arch"],
        ["import", CONFIG],
        ["run", bundle, "--ids", "1,2", "--max-tokens", "2"],
        ["bench", bundle, "--prefill", "4"],
    ]
    code = """
import json, archc.cli
for command in json.loads(sys.argv[1]):
    try:
        archc.cli.main(command)
    except SystemExit as exit:
        assert exit.code == 0, command
archc.cli.main(["verify", sys.argv[2]])
"""
    process = python(code, json.dumps(commands, default=str), bundle, without=HEAVY)
    assert process.returncode == 3, process.stderr
    assert "is not installed" in process.stderr and "Traceback" not in process.stderr
