"""Forgetting attention far into a context, where its running sums are large."""

import numpy as np
import pytest

import archc
from archc import grammar
from tests.gallery.test_gallery import alone, gallery  # noqa: F401
from tests.zoo import eager, prompts


@pytest.mark.parametrize(
    "target", [None, *(pytest.param(name, marks=pytest.mark.sweep) for name in ("onnx", "onnxruntime"))]
)
def test_only_the_differences_of_its_sums_count(target, tmp_path):
    """A single float32 near 1e5 is good to 0.008, which would move the logits by about 1e-3."""
    spec, ids = alone("forgetting", {}), prompts(length=40)
    expected, model = eager(spec)(ids, all_logits=True), eager(spec)
    if target:
        (source := tmp_path / "model.arch").write_text(grammar.render(spec))
        model = archc.load(archc.build(source, tmp_path / "bundle", target=target, size="full", verify=False))
    state = model.new_state(2)
    for layer in range(2):
        sums = state.memory.read(name := f"layers.{layer}.mixer.forgotten", 0)
        sums[0] = -1e5
        state.memory.write(name, 0, 0, sums)
    np.testing.assert_allclose(model(ids, state, all_logits=True), expected, atol=2e-5, rtol=0)
    assert (state.memory.read("layers.0.mixer.terms", 0, slice(0, 40))[0] < -1e5).all()
