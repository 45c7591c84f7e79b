from random import Random

import pytest

import archc
from archc.grammar import render
from tests.building import EXAMPLES
from tests.stacks import MIXERS, random_model

# The examples that need no other package.
STANDALONE = sorted(
    path for path in EXAMPLES.rglob("*.arch") if not {"gallery", "operator"} & {*path.relative_to(EXAMPLES).parts}
)


@pytest.mark.parametrize("example", STANDALONE, ids=lambda path: path.stem)
def test_every_example_builds_and_verifies(example, tmp_path):
    report = archc.verify(archc.build(example, tmp_path / "bundle", verify=False), quick=True)
    assert report.passed, report.summary()


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("first", MIXERS, ids=lambda kind: kind.keyword)
def test_random_stacks_build_and_verify(first, target, tmp_path):
    source = tmp_path / "random.arch"
    source.write_text(render(random_model(Random(first.keyword), first=first)))
    bundle = archc.build(source, tmp_path / "bundle", target=target, size="full", verify=False)
    report = archc.verify(bundle, cases=["split", "ragged", "repeated"])
    assert report.passed, f"{source.read_text()}\n{report.summary()}"
