"""Command lines that would lose part of what they say, and files of the wrong kind."""

import gzip
import pickle
import shutil

import onnx
import pytest
import torch
import typer
from safetensors.torch import save_file

from archc import grammar
from archc.cli.app import app
from tests.building import ROOT, TINY, cli, tiny_source

OPTIONS = [
    (name, option)
    for name, command in typer.main.get_command(app).commands.items()
    for option in command.params
    if option.param_type_name == "option"
]


def test_no_flag_drops_a_value(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    single = [(name, option.opts) for name, option in OPTIONS if not (option.is_flag or option.multiple)]
    assert ("build", ["--adapter"]) in single
    for name, spellings in single:
        status, _, error = cli(capsys, name, "absent", spellings[0], "1", f"{spellings[-1]}=2")
        assert status == 2 and f"{spellings[-1]} takes one value, but is given 2 times" in error
    assert "only one of --thinking and --no-thinking" in cli(capsys, "run", "absent", "--thinking", "--no-thinking")[2]


def test_a_repeat_that_loses_nothing_is_taken(tmp_path, capsys):
    flags = "--json", "--json", "--set", "local.window=4", "--set", "dense.width=8"
    assert cli(capsys, "cost", tiny_source(tmp_path), *flags)[0] == 0


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("local.window=4", "Local.Window=5", "`local.window` is set twice"),
        ("depth=4", "stack.depth=6", "`depth` is set twice"),
        ("local.window=4", "local=local(window=5)", "`local.window` is set twice"),
        ("dense=mlp(width=8)", "dense=mlp(width=16)", "`dense` is set twice"),
        ("dense.width=8", "dense=mlp(width=16)", "undoes the earlier `--set dense.width`"),
        ("local.rope.theta=50", "local.rope=none", "undoes the earlier `--set local.rope.theta`"),
    ],
)
def test_an_override_cannot_undo_an_earlier_one(first, second, message):
    with pytest.raises(grammar.SourceError, match=message):
        grammar.parse(TINY, overrides=[first, second])


def test_an_override_may_refine_an_earlier_one():
    overrides = ["dense=mlp(width=16)", "dense.width=8", "local.window=4", "local=local(head_dim=8)"]
    layer = grammar.parse(TINY, overrides=overrides).layers[0]
    assert (layer.ffn.width, layer.mixer.window, layer.mixer.head_dim) == (8, 4, 8)


TENSORS = {"weight": torch.ones(2)}
WRITERS = {
    "model.gguf": (lambda path: path.write_bytes(b"GGUF\x03" + bytes(19)), "a GGUF file"),
    "sha256-1f": (lambda path: path.write_bytes(b"GGUF\x03\xff" + bytes(2**21)), "a GGUF file"),
    "model.onnx": (lambda path: onnx.save(onnx.helper.make_model(onnx.GraphProto(name="g")), path), "an ONNX graph"),
    "model.pt": (lambda path: torch.save(TENSORS, path), "pickled weights"),
    "model.pkl": (lambda path: path.write_bytes(pickle.dumps({})), "pickled weights"),
    "model.tar.gz": (lambda path: path.write_bytes(gzip.compress(b"")), "an archive"),
    "model.safetensors": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS pointer"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_of_another_kind_is_named(name, tmp_path, capsys):
    (write, what), source, out = WRITERS[name], tiny_source(tmp_path), ("-o", tmp_path / "out")
    (folder := tmp_path / "folder").mkdir()
    write(file := folder / name)
    commands = [(command, file) for command in ("check", "import", "cost", "bench")] + [("run", file, "--ids", 1)]
    commands += [("build", file, *out), ("build", source, "--weights", file, *out)]
    commands += [("build", source, "--weights", tmp_path, "--adapter", file, *out)]
    if name in ("model.gguf", "model.onnx", "model.pt", "model.safetensors"):
        commands += [("check", folder), ("build", source, "--weights", folder, *out)]
        shutil.copytree(folder, described := tmp_path / "described")
        shutil.copy(ROOT / "tests/data/next/phi3.json", described / "config.json")
        commands += [("build", described, *out)]
    for command in commands:
        status, _, error = cli(capsys, *command)
        assert status == 2 and what in error, command


def test_weights_alone_are_not_a_source(tmp_path, capsys):
    save_file(TENSORS, file := tmp_path / "model.safetensors")
    assert "holds weights but no architecture" in cli(capsys, "check", file)[2]
    assert "a GGUF file" in cli(capsys, "check", "owner/name-GGUF/model.Q4_K_M.gguf")[2]
