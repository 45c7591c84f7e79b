"""A block's arithmetic means what the same expression means in PyTorch."""

from dataclasses import dataclass
from typing import get_args

import pytest
import torch

from archc.backends.tensorrt import limits
from archc.backends.tensorrt.backend import BACKEND
from archc.blocks import Gqa
from archc.blocks.base import Mixer
from archc.blocks.parts import project
from archc.graph.lower import GraphRecorder
from archc.ir import ops
from archc.ir.builder import Recorder
from archc.ir.types import Type
from archc.ir.value import Value, where
from archc.options import Options
from archc.plugins.tokenwise import tokenwise
from tests.backends.onnx_graphs import job_for
from tests.zoo import GQA, model

X = torch.tensor([[[-2.0, -0.5, 0.0, 1.0, 3.0]]])
N = torch.tensor([[[4, 1, 2, 1, 9]]], dtype=torch.int32)
EXPRESSIONS = [
    *("1 - x", "3 / n", "abs(x)", "2 ** x", "x ** 0", "x ** 3", "x ** 6", "n ** -2", "n ** 1.5", "n ** 0.3", "n ** x"),
    *("x < n", "x <= n", "0 > x", "x >= 1", "(x > 0) & (n > 1)", "(x > 0) | (n > 1)", "~(x > 0)", "n * 1", "x + n"),
    *("where(x > 0, x ** 0.5, n)", "where(x > 0, 0, -1e400)", "where(x < 0, 1 / x, 0)", "x.clip(n)"),
]


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_an_expression_matches_pytorch(text):
    body = GraphRecorder().trace(eval(f"lambda x, n: {text}", {"where": where}), Type((5,)), Type((5,), dtype="int32"))
    expected = eval(text, {"x": X, "n": N.float(), "where": torch.where})
    torch.testing.assert_close(tokenwise((X, N), body)[0], expected.float())


@pytest.mark.parametrize("text", ["x if x > 0 else 0", "0 < x < 1", "max(x, 0)", "(x == 0) * x", "where(x == 0, 1, x)"])
def test_what_python_would_decide_in_silence_is_refused(text):
    with pytest.raises(TypeError, match=r"truth value|x\.equals\(y\)"):
        eval(text, {"x": Value(Recorder(), None, Type((5,))), "where": where})


@dataclass(frozen=True, kw_only=True)
class Everything(Mixer):
    """Each function and each kind of arithmetic, once."""

    keyword = "everything"

    def lower(self, g, x):
        y = project(g, "y", x, *x.shape).apply("sigmoid")
        functions = (y.apply(fn) for fn in get_args(ops.Unary))
        return sum([*functions, *(ops.binary(x, y, fn) for fn in get_args(ops.Binary)), where(x > y, -2.0, 1 - x)])


@pytest.mark.sweep
@pytest.mark.parametrize("plugins", [True, False])
def test_every_function_builds_in_tensorrt(plugins, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(limits, "local_sm", lambda: None)
    options = Options(target="tensorrt", max_context=256, sm=(89,), plugins=plugins)
    spec = model((Everything(),), (Gqa(**GQA),))
    assert ("plugin tokenwise" in BACKEND.write(job_for(spec, options, tmp_path))["layers"]) == plugins
