"""What the kernels of routed experts leave undone."""

import pytest
import torch

from archc import blocks
from archc.options import Options
from tests.operators.case import Case, node_of
from tests.operators.forms import CPU_KERNELS, GPU_KERNELS
from tests.operators.operands import mixture


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("form", [CPU_KERNELS, GPU_KERNELS], ids=lambda form: form.name)
def test_an_expert_whose_share_is_zero_is_not_read(form, tokens):
    """Those of another tensor-parallel rank have that share. Their NaN would survive a multiplication by it."""
    case = Case(Options(dtype="float32", **form.options), (0, tokens))
    node = node_of(mixture(case, blocks.SwiGlu(), bias=True, shares=torch.zeros_like))
    case.values[node.kwargs["down"]].fill_(torch.nan)
    (result,) = form.run(case, node, [(1, tokens, *node.meta["type"].shape)])
    assert not result.any()
