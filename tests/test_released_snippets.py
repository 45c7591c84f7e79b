"""The code of the 0.1.0 manual, on today's archc."""

import re
import sys
from types import ModuleType

import numpy as np
import pytest

import archc
from tests import zoo
from tests.building import EXAMPLES, ROOT, TINY, python, tiny

PAGE = (ROOT / "tests/data/released_snippets.md").read_text()
SNIPPETS = dict(re.findall(r"^## (.*?)\n\n```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    return tmp_path


@pytest.mark.parametrize(("target", "dtype"), [("onnx", "float32"), ("onnxruntime", "bfloat16")])
def test_a_host_that_knows_no_slots_runs_a_new_bundle(tmp_path, target, dtype):
    bundle = tiny(tmp_path, target=target, dtype=dtype)
    process = python(SNIPPETS["bundles 0"], bundle, 5, 6, 7, without=("archc", "torch", "numba", "onnx", "ml_dtypes"))
    assert process.returncode == 0, process.stderr
    assert list(map(int, process.stdout.split())) == list(archc.load(bundle).generate_ids([5, 6, 7], 8))


def test_the_readme_and_the_state(clone):
    exec(SNIPPETS["README 0"], readme := {})
    exec(SNIPPETS["python 0"], names := {})
    np.testing.assert_allclose(readme["logits"], names["logits"], atol=1e-4)
    assert (names["saved"].past.tolist(), names["state"].past.tolist()) == ([5, 3], [5, 0])


@pytest.mark.sweep
def test_generating(clone, capsys):
    exec(SNIPPETS["python 1"], {"archc": archc})
    assert "Paris" in capsys.readouterr().out


def test_the_eager_module(clone):
    exec(SNIPPETS["python 2"], {})
    assert (clone / "build/own/manifest.json").exists()


def test_the_pytest_helper(clone):
    (clone / "mine.arch").write_text(TINY)
    exec(SNIPPETS["verify 0"], names := {})
    names["test_my_architecture"](clone)
    assert (clone / "mine/manifest.json").exists()


def test_the_example_mixer(monkeypatch):
    monkeypatch.setitem(sys.modules, "gla", module := ModuleType("gla"))
    exec(SNIPPETS["adding-a-mixer 0"], vars(module))
    model, ids = zoo.eager(zoo.model((module.Gla(heads=3, head_dim=10),))), zoo.prompts()
    np.testing.assert_allclose(zoo.logits(model, ids, "ragged"), zoo.logits(model, ids), atol=1e-4)


def test_the_example_family():
    """It has no imports, since it is written in a module of `families`."""
    from archc.checkpoints.families import family, llama, parts, rotary
    from archc.checkpoints.tensors import layouts

    exec(SNIPPETS["checkpoints 0"], names := vars(layouts) | vars(rotary) | vars(parts) | vars(family) | vars(llama))
    assert isinstance(names["FAMILIES"][0], family.Family)
