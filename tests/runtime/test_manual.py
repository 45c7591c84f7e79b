"""The manual's code, as it is written there."""

import re

import pytest

import archc
from tests.building import EXAMPLES, ROOT, python, tiny


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(("target", "dtype"), [("onnx", "float32"), ("onnxruntime", "bfloat16")])
def test_a_bundle_runs_on_onnxruntime_and_numpy_alone(tmp_path, target, dtype):
    bundle, (code,) = tiny(tmp_path, target=target, dtype=dtype), snippets("bundles.md")
    process = python(code, bundle, 5, 6, 7, without=("archc", "torch", "numba", "onnx", "ml_dtypes"))
    assert process.returncode == 0, process.stderr
    assert list(map(int, process.stdout.split())) == list(archc.load(bundle).generate_ids([5, 6, 7], 8))


def test_the_first_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    exec(snippets("python.md")[0], names := {})
    assert (names["saved"].past.tolist(), names["state"].past.tolist()) == ([5, 3], [5, 0])


def test_the_state_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    exec(snippets("state.md")[0], names := {})
    assert [names["state"].tokens(row).tolist() for row in (0, 3, 40)] == [[5, 6, 7], [5, 6, 7, 1], [8]]
