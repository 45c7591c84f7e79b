"""A model that builds in a moment, and ways to run the command line on it."""

import subprocess
import sys
from pathlib import Path

import pytest

import archc
from archc.cli import main

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
FLAGSHIPS = ("deepseek_v4", "kimi_k3", "glm_5_2", "minimax_m3", "llama4", "qwen3_6", "gemma4", "nemotron3")
# For tests that are slow on each flagship: two run by default, and the rest with --sweep.
TWO_FLAGSHIPS = [pytest.param(name, marks=() if name in FLAGSHIPS[:2] else pytest.mark.sweep) for name in FLAGSHIPS]
TINY = """
model tiny {
  vocab = 260
  width = 32
  context = 256
  mixer local = gqa(heads = 2, kv_heads = 1, head_dim = 16, window = 8, rope = full)
  mixer delta = gdn(key_heads = 1, value_heads = 1, head_dim = 16)
  ffn dense = mlp(width = 48)
  stack 2 {
    mixer = [local, delta]
    ffn = dense
  }
}
"""


def tiny_source(folder):
    (folder / "tiny.arch").write_text(TINY)
    return folder / "tiny.arch"


def tiny(folder, name="out", **flags):
    return archc.build(tiny_source(folder), folder / name, **{"target": "onnx", "verify": False} | flags)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def cli(capsys, *arguments):
    """The exit status, standard output and standard error, in this process."""
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    return exit.value.code, *capsys.readouterr()


def python(code, *arguments, without=(), **options):
    """Run code in a new process, in which the packages `without` cannot be imported."""
    command = [sys.executable, "-c", f"import sys; sys.modules.update(dict.fromkeys({without!r}))\n{code}"]
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
