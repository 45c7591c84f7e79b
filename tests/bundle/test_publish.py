import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

import archc
from archc.backends.weight_store import WeightStore
from archc.bundle import Bundle, publish
from archc.progress import Progress
from archc.weights.recipes import Recipe
from tests.building import cli, contents, python, tiny, tiny_source

KILLED = """
import itertools, os, archc
from archc.progress import Progress
class Dying(Progress):
    calls = itertools.count()
    def advance(self, done):
        if next(self.calls) == 15:
            os.kill(os.getpid(), 9)
archc.build(*sys.argv[1:], target="onnx", seed=1, progress=Dying())
"""


class Heard(Progress):
    text = ""

    def say(self, line):
        self.text += line


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("atomic", [True, False])
def test_a_rebuild_replaces_only_what_archc_wrote(tmp_path, monkeypatch, atomic):
    if not atomic:
        monkeypatch.setattr(publish, "_exchange", lambda *_: False)
    out = tiny(tmp_path, stages=2)
    own = {"notes.txt": b"a", "stage-1/notes.txt": b"b", "more/weights-00009.bin": b"c"}
    for name, data in own.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(data)
    (out / "empty").mkdir()
    (out / "link").symlink_to("nowhere")
    for _ in range(2):
        tiny(tmp_path, seed=1)
    assert contents(out) == contents(tiny(tmp_path, "fresh", seed=1)) | own
    assert (out / "empty").is_dir() and (out / "link").is_symlink() and not (out / "stage-0").exists()
    assert names(tmp_path) == ["fresh", "out", "tiny.arch"]


@pytest.mark.parametrize(
    ("file", "message"),
    [("out", "is a file"), ("out/model.onnx", "is not a bundle"), ("out/manifest.json", "cannot tell which files")],
)
def test_refuses_an_output_that_is_not_a_bundle(tmp_path, file, message):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("{}")
    with pytest.raises(archc.ArchcError, match=message):
        tiny(tmp_path)
    assert (tmp_path / file).read_text() == "{}"


def test_refuses_to_overwrite_a_users_file(tmp_path):
    out = tiny(tmp_path, stages=2)
    (out / "model.onnx").write_text("mine")
    before = contents(out)
    with pytest.raises(archc.ArchcError, match="which archc did not write"):
        tiny(tmp_path)
    assert contents(out) == before


def test_builds_through_a_link(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "out").symlink_to("real")
    assert tiny(tmp_path).is_symlink()
    Bundle.open(tmp_path / "real")


def test_a_killed_build_keeps_the_old_bundle_and_resumes(tmp_path):
    before = contents(out := tiny(tmp_path))
    assert python(KILLED, tmp_path / "tiny.arch", out).returncode == -signal.SIGKILL
    assert contents(out) == before
    archc.build(tmp_path / "tiny.arch", out, target="onnx", seed=1, verify=False, progress=(heard := Heard()))
    assert "resumed after" in heard.text
    assert contents(out) == contents(tiny(tmp_path, "fresh", seed=1))


@pytest.mark.parametrize(
    ("fail", "status", "message"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), 130, "error: interrupted"),
        (lambda: Path("/dev/full").write_text("weights"), 2, "no space left on device"),
    ],
)
def test_an_interruption_loses_nothing_and_taints_no_other_build(tmp_path, monkeypatch, capsys, fail, status, message):
    before, add, calls = contents(out := tiny(tmp_path)), WeightStore.add, count()

    def failing(*arguments):
        if next(calls) == 5:
            fail()
        return add(*arguments)

    monkeypatch.setattr(WeightStore, "add", failing)
    code, _, errors = cli(capsys, "build", tmp_path / "tiny.arch", "-o", out, "--target", "onnx", "--seed", 1)
    assert code == status and message in errors
    assert contents(out) == before
    assert contents(tiny(tmp_path)) == before


def test_a_bundle_that_fails_verification_replaces_nothing(tmp_path, monkeypatch, capsys):
    before, stored = contents(out := tiny(tmp_path)), Recipe.stored
    with monkeypatch.context() as patch:
        patch.setattr(Recipe, "stored", lambda *arguments: stored(*arguments) * 1.1)
        code, _, errors = cli(capsys, "build", tmp_path / "tiny.arch", "-o", out, "--target", "onnx")
    assert code == 1 and "failed verification" in errors
    assert contents(out) == before
    assert contents(tiny(tmp_path)) == before


def test_refuses_a_build_that_cannot_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    with pytest.raises(archc.ArchcError, match="not enough disk space"):
        tiny(tmp_path)
    assert names(tmp_path) == ["tiny.arch"]


def test_builds_of_one_output_take_turns(tmp_path):
    source, out = tiny_source(tmp_path), tmp_path / "out"
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda seed: archc.build(source, out, target="onnx", seed=seed, verify=False), range(3)))
    assert names(tmp_path) == ["out", "tiny.arch"]
    assert contents(out) == contents(tiny(tmp_path, "alone", seed=Bundle.open(out).weights.seed))
