import json

import numpy as np
import pytest
import torch

import archc
from archc import arguments

EXAMPLE = "examples/llama3.arch"


@pytest.mark.parametrize("value", [7, np.int32(7), np.uint64(7), np.array(7), torch.tensor(7)])
def test_integers_of_any_library_become_plain(value):
    assert json.dumps([arguments.integer("n", value, 0, 7), arguments.real("n", value)]) == "[7, 7.0]"


@pytest.mark.parametrize("check", [arguments.integer, arguments.real])
@pytest.mark.parametrize("value", [None, True, np.True_, torch.tensor(True), "7", [7], 8, -1, np.nan, 10**400])
def test_what_is_no_number_in_range(check, value):
    with pytest.raises(archc.ArchcError, match=r"`n` must be .* from 0 to 7, not"):
        check("n", value, 0, 7)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("source", None),
        ("source", torch.nn.Linear(1, 1)),
        ("source", ""),
        ("output", 3),
        ("output", "a\0b"),
        ("weights", {"embedding": torch.zeros(1)}),
        ("target", None),
        ("target", ["onnx"]),
        ("dtype", torch.bfloat16),
        ("quantize", 8),
        ("size", True),
        ("seed", 1.5),
        ("seed", None),
        ("set", {"width": 64}),
        ("set", [("width", 64)]),
        ("sm", 9.0),
        ("cpu", True),
        ("verify", "false"),
        ("graph_only", "no"),
        ("stages", None),
        ("progress", True),
    ],
)
def test_build_names_an_argument_of_the_wrong_type(name, value, tmp_path):
    with pytest.raises(archc.ArchcError, match=name[:7]):
        archc.build(**{"source": EXAMPLE, "output": tmp_path / "bundle", name: value})
    assert not list(tmp_path.iterdir())


def test_numpy_arguments_mean_what_plain_ones_do(tmp_path):
    flags = {"seed": np.int64(3), "max_context": np.int32(64), "verify": np.False_, "set": None}
    bundle = archc.build(EXAMPLE, tmp_path / "bundle", target="onnx", **flags)
    expected = archc.module(EXAMPLE, seed=3)([[5, 6]])[:, -1]
    np.testing.assert_allclose(archc.load(bundle)([[5, 6]]), expected, atol=2e-4)
