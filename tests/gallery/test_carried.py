"""What the gallery's recurrences carry from call to call, through the CPU's journal, and from stage to stage."""

import pytest

import archc
from archc.testing import assert_verified
from tests.packages import GALLERY, installed_gallery
from tests.runtime.state_walk import Walk


@pytest.mark.parametrize("name", ["rwkv7", "mamba3", pytest.param("delta_product", marks=pytest.mark.sweep)])
def test_any_mix_of_operations_equals_a_fresh_run(name, tmp_path):
    flags = {"target": "onnxruntime", "dtype": "float32", "max_context": 160, "verify": False}
    with installed_gallery(tmp_path / "site"):
        bundle = archc.build(GALLERY / "models" / f"{name}.arch", tmp_path / "bundle", **flags)
    Walk(archc.load(bundle, threads=1), tmp_path, seed=0).run(80)


@pytest.mark.sweep
def test_the_first_layers_value_reaches_a_later_stage(tmp_path):
    with installed_gallery(tmp_path / "site"):
        bundle = archc.build(GALLERY / "models" / "rwkv7.arch", tmp_path / "bundle", stages=2, verify=False)
        assert_verified(bundle, quick=True)
